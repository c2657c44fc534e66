"""The lock that lets one process write a run."""

import fcntl
import os
import weakref
from pathlib import Path

from rollscope import run_directory


class RunLock:
    """Any thread may release it, and a forked child neither holds it nor can release it.

    Raises `BlockingIOError` if it is held.
    """

    def __init__(self, run: Path) -> None:
        self._file = (run / run_directory.TRAINER_LOCK).open("a")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self._file.close()
            raise
        _held_locks.add(self)

    def release_lock(self) -> None:
        """Close this descriptor. The lock lasts until the last one closes, so it is fork-safe."""
        self._file.close()


_held_locks: weakref.WeakSet[RunLock] = weakref.WeakSet()


def _drop_inherited() -> None:
    for lock in _held_locks:
        lock.release_lock()


os.register_at_fork(after_in_child=_drop_inherited)
