"""The heartbeat file, which shows that a run's writer is alive and which phase it is in."""

import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from rollscope import run_directory
from rollscope.atomic_write import write_atomically

FOLLOWING = "following the log"
"""The phase of a process that imports a growing log."""
CLOSING = "closing the store"
"""The phase of a writer that will commit nothing more."""
_STACK_AFTER_SECONDS = 5.0
_STACK_DEPTH = 4
_CLOCK_OFFSET = time.time() - time.monotonic()


def get_monotonic_time() -> float:
    """Return monotonic Unix time, which is unaffected by clock changes and system suspend."""
    return _CLOCK_OFFSET + time.monotonic()


@dataclass(frozen=True, kw_only=True)
class Activity:
    step: int
    phase: str
    phase_started: float
    """Like all times here, from the writer's `get_monotonic_time`."""
    step_started: float | None = None
    accepted: int | None = None
    """Groups that the open step has kept so far. None before its first sampling round."""
    rejected: int | None = None
    running: int | None = None
    """Groups that are queued or being generated, also for later steps."""


@dataclass(frozen=True, kw_only=True)
class Heartbeat(Activity):
    host: str
    pid: int
    time: float
    folder_inode: int
    """Distinguishes a run from a copy that was made during training."""
    stack: Sequence[str] = ()
    """The main thread's stack, innermost first. It is set only in a long phase."""
    uptime: float | None = None
    """The host's monotonic clock, which its other processes can compare with."""
    ingests: bool = True
    """False if the writer leaves its spool for readers to ingest."""
    pid_namespace: int | None = None
    """A container may share its host's name but not its process ids."""
    silent_seconds: float = 0.0
    """The heartbeat's age when `read_live_heartbeat` read it."""

    @property
    def is_local(self) -> bool:
        """Whether `pid` means the same process here."""
        return self.host == socket.gethostname() and self.pid_namespace in (
            None,
            _get_pid_namespace(),
        )

    @property
    def now(self) -> float:
        """The current time on the writer's clock, the only one comparable with its timestamps."""
        return self.time + self.silent_seconds


def write_heartbeat(run: Path, activity: Activity, ingests: bool = True) -> None:
    heartbeat = Heartbeat(
        host=socket.gethostname(),
        pid=os.getpid(),
        pid_namespace=_get_pid_namespace(),
        time=get_monotonic_time(),
        uptime=time.monotonic(),
        folder_inode=run.stat().st_ino,
        stack=_format_main_stack()
        if get_monotonic_time() - activity.phase_started > _STACK_AFTER_SECONDS
        else (),
        ingests=ingests,
        **vars(activity),
    )
    with write_atomically(run / run_directory.HEARTBEAT, durable=False) as temporary:
        temporary.write_text(json.dumps(vars(heartbeat)))


def _get_pid_namespace() -> int | None:
    try:
        return Path("/proc/self/ns/pid").stat().st_ino
    except OSError:
        return None


def _format_main_stack() -> list[str]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = traceback.extract_stack(frame, _STACK_DEPTH) if frame else []
    return [f"{f.name} ({Path(f.filename).name}, line {f.lineno})" for f in reversed(frames)]


def read_last_heartbeat(run: Path) -> Heartbeat | None:
    """Return the last heartbeat written to `run`, which remains after a trainer is killed."""
    try:
        content = json.loads((run / run_directory.HEARTBEAT).read_text())
        return Heartbeat(
            **{f.name: content[f.name] for f in fields(Heartbeat) if f.name in content}
        )
    except (OSError, ValueError, TypeError):
        return None
