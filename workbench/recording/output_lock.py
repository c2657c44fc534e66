"""Whether a `record` command may write to its `--out`: as a new run, or as the next attempt."""

import contextlib
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollscope import InputError, run_directory
from rollscope.spool.writer import check_unused
from store import Run
from store.read import liveness
from workbench.recording import command as commands
from workbench.recording.command import RecordedCommand

_RANK_VARIABLES = ("NODE_RANK", "GROUP_RANK", "RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
_RANK_ARGUMENT = re.compile(r"--(?:node|machine)[-_]rank[= ](\d+)\b")
_REQUEUE_TIMEOUT_SECONDS = liveness.STALE_SECONDS + 30


def get_launch_rank(argv: Sequence[str]) -> int:
    """Return the index of this command among those of one job, such as under `srun`."""
    match = _RANK_ARGUMENT.search(" ".join(argv))
    values = [*(match.groups() if match else ()), *map(os.environ.get, _RANK_VARIABLES)]
    return max((int(value) for value in values if value and value.isdecimal()), default=0)


@contextlib.contextmanager
def lock_output(run: Path) -> Iterator[int]:
    """Yield the descriptor of the lock, which a child may hold on behalf of a killed command."""
    deadline = time.monotonic() + (_REQUEUE_TIMEOUT_SECONDS if _is_requeued() else 0)
    if not run_directory.is_run(run) and not run.is_dir():
        check_unused(run, resumable=False)
    run.mkdir(parents=True, exist_ok=True)
    with (run / run_directory.RECORD_LOCK).open("a") as file:
        # After a requeue, the lock and the heartbeat of a lost node take a while to expire.
        while not _try_lock(file.fileno()) or liveness.read_live_heartbeat(run):
            if time.monotonic() > deadline:
                raise InputError(
                    f"Another command is still training into {run}. Stop it first, or choose "
                    "another --out."
                )
            time.sleep(1)
        try:
            yield file.fileno()
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)


def prepare_output(path: Path, command: RecordedCommand, resume: bool) -> int | None:
    """Refuse a run that `command` does not continue. Return its attempt if that is unfinished."""
    if not run_directory.is_run(path):
        check_unused(path, resumable=False)
        return None
    run = Run(path)
    info, previous = run.info(), commands.get_recorded_command(run)
    is_unfinished = info.status != "finished"
    is_same_command = previous is not None and previous.is_same_invocation(command)
    if info.source == "rollscope":
        raise InputError(f"{path} holds a run of Rollscope's own trainer. Choose another --out.")
    if not (resume or (is_same_command and is_unfinished) or (previous and _is_requeued())):
        reason = "has finished" if is_same_command else "was recorded from another command"
        raise InputError(
            f"{path} already holds a run, which {reason}. Choose another --out, or add --resume "
            "if the command continues that run from a checkpoint."
        )
    if previous and not (info.recorded or info.last_step or run.rows("FROM metrics LIMIT 1")):
        # It crashed before any hook or step had named the trainer. The log keeps the traceback.
        shutil.rmtree(path / run_directory.SPOOL, ignore_errors=True)
        (path / run_directory.STORE).unlink(missing_ok=True)
        return None
    return run.get_latest_attempt() if is_unfinished else None


def _is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0")


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # Some file systems have no locks.
    return True
