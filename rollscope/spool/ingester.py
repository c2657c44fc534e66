"""Ingests a recorder's spool into run.duckdb in a subprocess, so that training is not slowed."""

import contextlib
import importlib.util
import json
import math
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from rollscope import run_directory
from rollscope.errors import InputError
from rollscope.spool import commit_files
from rollscope.spool.counters import RunCounters

LOCKED = 3
"""The exit code if another process has locked the store."""
_NICENESS, _POLL_SECONDS, _CLOSE_TIMEOUT_SECONDS = 10, 0.1, 8.0
_CLOSE_MAX_BYTES, _CLOSE_MAX_FILES = 16 * 2**20, 1024
"""The largest spool that `close` ingests, which takes about a second."""
_PACKAGE_ROOT = Path(__file__).parents[2]
# The working directory may have a store.py, so the package root replaces it in `sys.path`.
_BOOTSTRAP_CODE = (
    "import sys; sys.path[0] = sys.argv.pop(1); from store.write.command import main; main()"
)


class SubprocessIngester:
    """The `Ingest` function of a recorder. After `begin_close` its running time is bounded."""

    def __init__(self) -> None:
        self._closing = threading.Event()
        self._deadline = math.inf

    def __call__(self, run: Path) -> bool:
        is_closing = self._closing.is_set()
        if is_closing and (time.monotonic() > self._deadline or _is_spool_large(run)):
            return True
        with _start_process("ingest", run) as process:
            if not is_closing:
                with contextlib.suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, process.pid, _NICENESS)
            while self._closing.is_set() == is_closing and time.monotonic() < self._deadline:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    _read_output(process, run, _POLL_SECONDS)
                    return process.returncode != LOCKED
            process.kill()  # A spool file is deleted only after its transaction has committed.
        return True

    def begin_close(self) -> None:
        """Cancel the background ingest. What the last ingest leaves, the next reader ingests."""
        self._deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
        self._closing.set()


def create_ingester() -> SubprocessIngester | None:
    """Return an ingester, or None in a recorder-only install, where the next command ingests."""
    is_full_install = (
        sys.version_info >= (3, 12) and (_PACKAGE_ROOT / "store/write/command.py").is_file()
    )
    return SubprocessIngester() if is_full_install and importlib.util.find_spec("duckdb") else None


def read_counters(run: Path) -> RunCounters:
    """Read the counters from the store, for a `run` that has no counters file."""
    if not create_ingester():
        raise InputError(
            f"{run} has no {run_directory.COUNTERS}, and reading its store needs "
            "Rollscope's full install. Resume it with that, or record into a new "
            "directory."
        )
    with _start_process("counters", run) as process:
        return RunCounters(**json.loads(_read_output(process, run)))


def _is_spool_large(run: Path) -> bool:
    files = commit_files.list_pending(run)
    return len(files) > _CLOSE_MAX_FILES or sum(f.stat().st_size for f in files) > _CLOSE_MAX_BYTES


def _start_process(action: str, run: Path) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP_CODE, str(_PACKAGE_ROOT), action, str(run)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,  # Ctrl-C must reach only the training process.
    )


def _read_output(process: "subprocess.Popen[str]", run: Path, timeout: float | None = None) -> str:
    stdout, stderr = process.communicate(timeout=timeout)
    if process.returncode not in (0, LOCKED):
        raise InputError(stderr.strip().rpartition("\n")[2] or f"Cannot write to {run}.")
    return stdout
