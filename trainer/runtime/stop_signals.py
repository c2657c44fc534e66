"""Stop requests, and the handling of signals and hung steps."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, Self

from rollscope.records import Event, StopReason

# A launcher forwards Ctrl-C to children that have already received it from the terminal.
_REPEATED_SIGNAL_SECONDS = 1.0
GRACE_SECONDS = 20.0
_SIGNAL = signal.SIGURG  # Ignored by default. SIGALRM is reserved for timeouts in user code.


@dataclass(frozen=True)
class StopRequest:
    reason: StopReason
    text: str

    @property
    def is_failure(self) -> bool:
        return self.reason not in ("request", "signal", "time_limit")

    def to_event(self, step: int, phase: str | None = None) -> Event:
        message = f"Stopped at checkpoint {step}. {self.text}"
        return Event("stop", message, step, phase=phase, details={"reason": self.reason})


class StopSignals:
    def __init__(self) -> None:
        self.received: str | None = None
        self.limit_is_near = False
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM):
            self._previous[number] = signal.signal(number, self._handle_stop_signal)
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # As in `sbatch --signal=USR1@300`.
            self._previous[number] = signal.signal(number, self._handle_time_limit_signal)
        # A reward function's worker processes must still terminate on SIGTERM.
        os.register_at_fork(after_in_child=self.__exit__)
        return self

    def __exit__(self, *_: object) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _handle_time_limit_signal(self, *_: object) -> None:
        self.limit_is_near = True

    def _handle_stop_signal(self, number: int, _: FrameType | None) -> None:
        if self.received is None:
            self.received, self._received_at = signal.Signals(number).name, time.monotonic()
            with contextlib.suppress(OSError):  # The same Ctrl-C may have killed a `| tee`.
                os.write(2, b"\nStopping at a checkpoint after this step. Repeat to stop now.\n")
        elif time.monotonic() - self._received_at > _REPEATED_SIGNAL_SECONDS:
            raise KeyboardInterrupt


class StepAbandoned(BaseException):
    """Not an `Exception`, so that retry loops in user code cannot catch it."""

    def __init__(self, stop: StopRequest) -> None:
        self.stop = stop


class StepWatchdog:
    """Interrupts a hung main thread, and exits the process if it does not recover."""

    def __init__(self, before_exit: Callable[[StopRequest], None], interrupts: bool) -> None:
        """Set `interrupts` only for a single process, since other ranks would block on this one."""
        self._before_exit, self._interrupts = before_exit, interrupts
        self._stop: StopRequest | None = None
        self._timer: threading.Timer | None = None
        self._interruptible = False
        self._exiting = threading.Lock()

    def __enter__(self) -> Self:
        self._previous = signal.signal(_SIGNAL, self._interrupt_step)
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel_exit()
        signal.signal(_SIGNAL, self._previous)

    @contextmanager
    def allow_interruption(self) -> Iterator[None]:
        """Allow interruption in the block, which must not change weights."""
        self._interruptible = True
        try:
            yield
        finally:
            self._interruptible = False
            self.cancel_exit()

    def abandon_step(self, stop: StopRequest) -> None:
        """Interrupt the main thread with `stop`. Must be called from another thread."""
        if self._timer:
            return
        self._stop, self._timer = stop, threading.Timer(GRACE_SECONDS, self._exit_process, [stop])
        self._timer.daemon = True
        self._timer.start()
        if self._interrupts:
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def cancel_exit(self) -> None:
        """Cancel the pending exit, or block if the exit has already begun."""
        with self._exiting:
            if self._timer:
                self._timer.cancel()
            self._stop = self._timer = None

    def _interrupt_step(self, *_: object) -> None:
        if self._stop and self._interruptible:
            raise StepAbandoned(self._stop)

    def _exit_process(self, stop: StopRequest) -> None:
        self._stop = None
        self._exiting.acquire()
        try:
            self._before_exit(stop)
        finally:
            os._exit(1)
