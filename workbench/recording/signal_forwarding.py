"""Running a command so that it receives each signal of its supervisor exactly once."""

import contextlib
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from workbench.jobs.console_relay import JOB_SIGNALS

_BROADCAST_SECONDS = 0.25
"""Two processes that get the same signal within this interval got it from one sender."""
# Prints each signal's number as a byte. A trap interrupts `read`, and EOF ends the loop.
_PROBE_SCRIPT = "".join(f"trap 'printf \"\\\\{n:03o}\"; again=1' {n:d}; " for n in JOB_SIGNALS) + (
    'echo; again=1; while [ "$again" ]; do again=; read -r line; done'
)


@contextlib.contextmanager
def spawn_with_signals(argv: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """Start `argv` with `subprocess.Popen(**options)`, and forward signals inside the block.

    The command stays in this process group, so job control and a group's SIGKILL still reach it.
    A terminal, `killpg` or Slurm therefore signals both processes, and that must not be forwarded.
    A handler cannot see whom else a signal reached, so an idle probe in the group reports its own.
    """
    with contextlib.ExitStack() as stack:
        read_fd, write_fd = os.pipe()
        stack.callback(os.close, write_fd)
        os.set_blocking(write_fd, False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(write_fd))
        previous = {number: signal.signal(number, _handle_signal_noop) for number in JOB_SIGNALS}
        for number, handler in previous.items():
            stack.callback(signal.signal, number, handler)
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        probe = stack.enter_context(subprocess.Popen(["/bin/sh", "-c", _PROBE_SCRIPT], **pipes))
        assert probe.stdout
        probe.stdout.read(1)
        with _ignore_signals([n for n, handler in previous.items() if handler == signal.SIG_IGN]):
            child = subprocess.Popen(argv, **options)  # It inherits what nohup has ignored.
        arguments = (child, read_fd, os.dup(probe.stdout.fileno()))
        threading.Thread(target=_forward_signals, args=arguments, daemon=True).start()
        yield child


def _handle_signal_noop(*_: object) -> None:
    """The wakeup descriptor reports the signal, also while the main thread is in native code."""


@contextlib.contextmanager
def _ignore_signals(numbers: Sequence[int]) -> Iterator[None]:
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _forward_signals(child: subprocess.Popen[Any], wakeup_fd: int, probe_fd: int) -> None:
    """Runs until `wakeup_fd` reaches EOF."""
    receive_times: dict[int, dict[int, float]] = {wakeup_fd: {}, probe_fd: {}}
    pending = receive_times[wakeup_fd]
    broadcasts = receive_times[probe_fd]
    open_fds = [wakeup_fd, probe_fd]
    while wakeup_fd in open_fds:
        timeout = _BROADCAST_SECONDS / 5 if pending else None
        for descriptor in select.select(open_fds, [], [], timeout)[0]:
            if not (numbers := os.read(descriptor, 256)):
                open_fds.remove(descriptor)
            receive_times[descriptor].update(dict.fromkeys(numbers, time.monotonic()))
        for number, received_at in list(pending.items()):
            was_broadcast = broadcasts.get(number, -1.0) > received_at - _BROADCAST_SECONDS
            if was_broadcast or time.monotonic() > received_at + _BROADCAST_SECONDS:
                del pending[number]
                if not (was_broadcast and _is_in_process_group(child)):
                    child.send_signal(number)
    os.close(wakeup_fd)
    os.close(probe_fd)


def _is_in_process_group(child: subprocess.Popen[Any]) -> bool:
    with contextlib.suppress(ProcessLookupError):
        return os.getpgid(child.pid) == os.getpgrp()
    return False
