"""Discovery of runs on disk, and their fork lineage. No function here reads tokens."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import duckdb

from rollscope import InputError, run_directory
from store.read import user_cache
from store.read.connection import SharedDatabase
from store.read.slice_views import SliceSelection
from store.run import Run, RunInfo

LAUNCH_RECORD = "launch.json"
"""Marks a directory as a run before its trainer has created the store."""
MAX_DEPTH = 3
"""Maximum search depth, which bounds the time to scan a home directory."""


@dataclass(frozen=True)
class CatalogEntry:
    """A run directory. If `info` and `error` are both None, the store does not exist yet."""

    key: str
    """The shortest suffix of `path` that is unique among the listed runs.

    Copies share a `run_id`.
    """
    path: Path
    info: RunInfo | None = None
    error: str | None = None
    selection: SliceSelection = field(default_factory=SliceSelection)
    """The slice that pages read through this entry."""


def find(directories: Iterable[Path]) -> dict[str, Path]:
    """Return the run directories at or below `directories`, by key."""
    paths: dict[Path, Path] = {}
    for directory in directories:
        for path in _walk_runs(
            Path(os.path.normpath(directory.expanduser().absolute())), MAX_DEPTH
        ):
            paths.setdefault(path.resolve(), path)
    return {key: path for path, key in compute_keys(paths.values()).items()}


def compute_keys(paths: Collection[Path]) -> dict[Path, str]:
    """Return the shortest unique suffix of each of `paths`."""
    paths_by_name = defaultdict(list)
    for path in paths:
        paths_by_name[path.name].append(path)
    return {path: run_directory.get_unique_suffix(path, paths_by_name[path.name]) for path in paths}


def resolve_key(
    key: str, paths: dict[str, Path], load_entry: Callable[[str, Path], CatalogEntry]
) -> str | None:
    """Return the key in `paths` that `key` refers to, or None.

    A key gets longer when a run with the same name appears, and the shorter key then refers to the
    oldest match.
    """
    if key in paths:
        return key
    parts = Path(key).parts
    matches = [
        candidate
        for candidate, path in paths.items()
        if parts and path.parts[-len(parts) :] == parts
    ]
    return min(
        matches,
        key=lambda candidate: _get_creation_time(load_entry(candidate, paths[candidate])),
        default=None,
    )


def _walk_runs(directory: Path, depth: int) -> Iterator[Path]:
    try:
        if (
            run_directory.is_run(directory)
            or (directory / LAUNCH_RECORD).is_file()
            or _has_native_checkpoint(directory)
        ):
            yield directory
            return
        children = sorted(directory.iterdir()) if depth else []
    except OSError:
        return
    for child in children:
        if not child.name.startswith("."):
            yield from _walk_runs(child, depth - 1)


def _has_native_checkpoint(directory: Path) -> bool:
    """Return whether `directory` has a checkpoint of Rollscope's trainer, as its manifest shows."""
    return any((directory / run_directory.CHECKPOINTS).glob(f"*/{run_directory.MANIFEST}"))


def read_entry(key: str, path: Path, database: SharedDatabase | None = None) -> CatalogEntry:
    """Read the catalog entry of the run in `path`.

    Errors go to `error`, so that one damaged run does not hide the others.
    """
    if not run_directory.is_run(path):
        missing_store_error = (
            f"{path} has checkpoints but no {run_directory.STORE}. Copy the whole directory again."
        )
        return CatalogEntry(
            key, path, error=missing_store_error if _has_native_checkpoint(path) else None
        )
    try:
        return CatalogEntry(
            key,
            path,
            info=user_cache.get_or_compute(path, RunInfo, Run(path, database=database).info),
        )
    except InputError as error:
        return CatalogEntry(key, path, error=str(error))
    except (duckdb.Error, OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        message = f"Cannot read {path / run_directory.STORE} ({cause}). Restore it from a copy."
        return CatalogEntry(key, path, error=message)


def scan_directories(directories: Iterable[Path]) -> list[CatalogEntry]:
    paths, database = find(directories), SharedDatabase()
    database.allow_runs(paths.values())
    return [read_entry(key, path, database) for key, path in paths.items()]


def find_parent(child: CatalogEntry, entries: Sequence[CatalogEntry]) -> CatalogEntry | None:
    """Return the parent of `child` in `entries`. Of several copies, it is the nearest on disk."""
    parent_run_id = child.info.parent_run_id if child.info else None
    if parent_run_id is None:
        return None
    copies = [
        e for e in entries if e.info and e.info.run_id == parent_run_id and e.path != child.path
    ]
    return max(copies, key=lambda e: len(os.path.commonpath([e.path, child.path])), default=None)


def sort_by_lineage(entries: Sequence[CatalogEntry]) -> list[tuple[CatalogEntry, int]]:
    """Return each entry with its depth in the fork tree, in preorder, newest tree first."""
    children: dict[str | None, list[CatalogEntry]] = defaultdict(list)
    for entry in sorted(entries, key=_get_creation_time):
        parent = find_parent(entry, entries)
        children[parent.key if parent else None].append(entry)

    def list_subtree(entry: CatalogEntry, depth: int) -> list[tuple[CatalogEntry, int]]:
        descendants = [
            row for child in children[entry.key] for row in list_subtree(child, depth + 1)
        ]
        return [(entry, depth), *descendants]

    trees = [list_subtree(root, 0) for root in children[None]]
    trees.sort(key=lambda rows: max(_get_creation_time(entry) for entry, _ in rows), reverse=True)
    return [row for rows in trees for row in rows]


def _get_creation_time(entry: CatalogEntry) -> datetime:
    if entry.info:
        return entry.info.created_at
    return datetime.min if entry.error else datetime.max
