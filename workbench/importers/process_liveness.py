"""Whether the trainer of a followed log has exited after the log's last error."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import psutil

from rollscope.records import Event

_FATAL_SECONDS, _FATAL_STEPS = 60.0, 3
_UNCERTAIN_SECONDS, _UNCERTAIN_STEPS = 1800.0, 10
_CHECK_SECONDS = 30.0


class TrainerLiveness:
    """A trainer may log a caught error and then take a long step, so inactivity proves no exit."""

    def __init__(self) -> None:
        self._longest_step = 0.0
        self._last_step_at: float | None = None
        self._checked_at: float | None = None
        self._open = self._was_open = False

    def record_step(self, now: float, seconds: float, logs: Iterable[Path]) -> None:
        """`seconds` is the longest step time that the log reports."""
        if self._last_step_at is None:
            self._check_open_files(logs)
        else:
            seconds = max(seconds, now - self._last_step_at)
        self._longest_step, self._last_step_at = max(self._longest_step, seconds), now

    def has_died(self, error: Event, idle_seconds: float, now: float, logs: Iterable[Path]) -> bool:
        if idle_seconds <= _FATAL_SECONDS:
            return False
        if self._checked_at is None or now - self._checked_at > _CHECK_SECONDS:
            self._checked_at = now
            self._check_open_files(logs)
        if self._open or self._was_open:
            return not self._open
        if _is_fatal(error):
            return idle_seconds > _FATAL_STEPS * self._longest_step
        return idle_seconds > max(_UNCERTAIN_SECONDS, _UNCERTAIN_STEPS * self._longest_step)

    def is_probably_dead(self, error: Event, logs: Iterable[Path]) -> bool:
        """Return whether the trainer has probably exited, without waiting, as when the user stops
        following.
        """
        self._check_open_files(logs)
        return not self._open and (self._was_open or _is_fatal(error))

    def _check_open_files(self, logs: Iterable[Path]) -> None:
        self._open = _is_open_for_writing({str(log.resolve()) for log in logs})
        self._was_open |= self._open


def _is_fatal(error: Event) -> bool:
    return bool((error.details or {}).get("fatal"))


def _is_open_for_writing(paths: set[str]) -> bool:
    """Return whether a visible local process has one of `paths` open for writing."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            files = process.open_files() if process.pid != os.getpid() else []
            if any(file.path in paths and getattr(file, "mode", "w") != "r" for file in files):
                return True
    return False
