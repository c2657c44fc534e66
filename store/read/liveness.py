"""Liveness of a run's writer."""

import fcntl
import math
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil

from rollscope import run_directory
from rollscope.spool.heartbeat import Heartbeat, read_last_heartbeat

STALE_SECONDS = 60.0
_MAX_CLOCK_SKEW_SECONDS = 5.0
_PROBE_SECONDS = 1.5
"""Longer than the heartbeat interval."""
_MAX_PROBES = 2


def is_ingesting(run: Path) -> bool:
    try:
        with (run / run_directory.INGEST_LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def read_live_heartbeat(run: Path) -> Heartbeat | None:
    """Return the heartbeat of `run` if its writer is alive.

    A local writer's exit is detected at once.
    """
    if (heartbeat := read_last_heartbeat(run)) is None:
        return None
    try:
        is_local = heartbeat.is_local
        if is_local:
            is_zombie = psutil.Process(heartbeat.pid).status() == psutil.STATUS_ZOMBIE
            if is_zombie or heartbeat.folder_inode != run.stat().st_ino:
                return None
        if is_local and heartbeat.uptime is not None:
            age_seconds = abs(time.monotonic() - heartbeat.uptime)  # It is negative after a reboot.
        else:
            age_seconds = _remote_heartbeats.estimate_age(run, heartbeat)
        return (
            None if age_seconds > STALE_SECONDS else replace(heartbeat, silent_seconds=age_seconds)
        )
    except (OSError, ValueError, TypeError, psutil.NoSuchProcess):
        return None


class _RemoteHeartbeatTracker:
    """Estimates the age of remote heartbeats without comparing the clocks of two hosts."""

    def __init__(self) -> None:
        self._observations: dict[Path, tuple[tuple[float, float], float, float]] = {}
        """By run: heartbeat timestamps, and local monotonic times of its write and last read."""
        self._probe_count = 0

    def estimate_age(self, run: Path, heartbeat: Heartbeat) -> float:
        now = time.monotonic()
        timestamps = (heartbeat.time, (run / run_directory.HEARTBEAT).stat().st_mtime)
        previous, written_at, read_at = self._observations.get(run, (None, 0.0, 0.0))
        if timestamps != previous:
            age = _read_file_system_time(run) - timestamps[1]
            # Some file systems use the writer's clock for mtime. Then only a change proves
            # liveness.
            if not -_MAX_CLOCK_SKEW_SECONDS < age <= STALE_SECONDS:
                if previous and previous[0] < heartbeat.time and now - read_at < STALE_SECONDS:
                    age = now - read_at
                # Bounds the delay of listing many dead runs.
                elif self._probe_count < _MAX_PROBES:
                    self._probe_count += 1
                    time.sleep(_PROBE_SECONDS)
                    age = 0 if read_last_heartbeat(run) != heartbeat else math.inf
            written_at = now - max(age, 0)
        self._observations[run] = timestamps, written_at, now
        return now - written_at


def _read_file_system_time(run: Path) -> float:
    """Return the file server's time (a new file's mtime), or local time if `run` is read-only."""
    try:
        with tempfile.TemporaryFile(dir=run) as probe:
            return os.fstat(probe.fileno()).st_mtime
    except OSError:
        return time.time()


_remote_heartbeats = _RemoteHeartbeatTracker()
