"""Slurm integration: the remaining job time and requeue detection."""

import math
import os
import re
import subprocess
import time
from collections import deque

JOB_VARIABLE = "SLURM_JOB_ID"
_MARGIN_SECONDS = 30.0
_SAVED_BYTES_PER_SECOND = 100e6
"""Assumed write throughput of a slow shared file system."""
_TIME_LEFT = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


def is_requeued() -> bool:
    count = os.environ.get("SLURM_RESTART_COUNT", "")
    return count.isdecimal() and int(count) > 0


class SlurmTimeLimit:
    """Slurm kills a job 30 s after its SIGTERM, which is too little for a step and a checkpoint."""

    def __init__(self, checkpoint_bytes: int) -> None:
        self._reserve = _MARGIN_SECONDS + checkpoint_bytes / _SAVED_BYTES_PER_SECOND
        self._end = _get_remaining_seconds() + time.monotonic()
        self._last_check_time = time.monotonic()
        self._step_seconds: deque[float] = deque(maxlen=100)

    def is_near(self) -> bool:
        """Return whether another step and a checkpoint might exceed the limit.

        Call once per step.
        """
        now = time.monotonic()
        self._step_seconds.append(now - self._last_check_time)
        self._last_check_time = now
        required_seconds = 1.5 * max(self._step_seconds) + self._reserve
        if self._end - now < required_seconds:  # An administrator may have extended the job.
            self._end = now + _get_remaining_seconds()
        return self._end - now < required_seconds


def _get_remaining_seconds() -> float:
    """Return the job's remaining seconds, or infinity outside a job.

    SLURM_JOB_END_TIME (Slurm 23.02) is the fallback, since it does not reflect extensions.
    """
    if job := os.environ.get(JOB_VARIABLE):
        try:
            command = ["squeue", "--noheader", "--format=%L", f"--jobs={job}"]
            output = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
        except (OSError, subprocess.SubprocessError):
            output = ""
        # A job array's id lists all its tasks, so accept only a single line.
        if match := _TIME_LEFT.fullmatch(output.strip()):
            days, hours, minutes, seconds = (int(field or 0) for field in match.groups())
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    return int(end) - time.time() if end.isdecimal() and int(end) else math.inf
