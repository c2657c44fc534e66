"""Change detection for a run, without opening its store."""

from pathlib import Path

from rollscope import InputError, run_directory
from rollscope.spool import commit_files
from store.read import liveness

Revision = tuple[object, ...]


def compute_revision(path: Path) -> Revision:
    """Return a cache key that changes whenever a query result or the run's status may change."""
    files: list[object] = []
    for name in (run_directory.STORE, f"{run_directory.STORE}.wal", run_directory.CHECKPOINTS):
        try:
            stat = (path / name).stat()
            files.append((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_mode))
        except OSError:
            files.append(None)
    try:
        pending = tuple(file.name for file in commit_files.list_pending(path))
    except InputError:  # Opening the run reports the error.
        pending = None
    return (*files, pending, liveness.read_live_heartbeat(path) is not None)


def is_live(revision: Revision) -> bool:
    return bool(revision[-1])
