"""Connecting a recorded command's stdout and stderr to the console relay."""

import contextlib
import multiprocessing
import os
import subprocess
import tty
from collections.abc import Mapping, Sequence
from pathlib import Path

from workbench.jobs import console_relay


class ConsoleCapture:
    """A stream that is a terminal here is a pseudoterminal for the command, and else a pipe."""

    def __init__(self, log: Path, environment: Mapping[str, str], lock_fds: Sequence[int]) -> None:
        """The relay redacts the secrets of `environment`, and holds `lock_fds` while it lives."""
        self._log, self._lock_fds = log, lock_fds
        # Its own modules must not be shadowed by those on the command's PYTHONPATH.
        self._environment = {**environment, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        self._targets: dict[int, int] = {}
        log.touch()
        self.stdout = self._open_stream(1)
        self.stderr = self.stdout if os.path.sameopenfile(1, 2) else self._open_stream(2)
        self._start_relay()

    def close_write_ends(self) -> None:
        """Call it once the command has inherited `stdout` and `stderr`."""
        for descriptor in {self.stdout, self.stderr}:
            os.close(descriptor)

    def restart_relay_if_dead(self) -> None:
        """This process keeps the read ends open, so the command never gets EPIPE meanwhile."""
        if self._relay.poll() is not None:
            self._control.close()
            self._start_relay()

    def close(self) -> bytes:
        """Wait until the output so far is logged, and return the lines that could not be."""
        self.restart_relay_if_dead()
        try:
            with contextlib.suppress(EOFError, OSError), self._control:
                self._control.send_bytes(b"flush")
                return self._control.recv_bytes()
            return b""
        finally:
            for descriptor in self._targets:
                os.close(descriptor)

    def _open_stream(self, target: int) -> int:
        if os.isatty(target):
            read_fd, write_fd = os.openpty()
            tty.setraw(write_fd)  # The real terminal translates line ends.
            console_relay.copy_window_size(target, read_fd)
        else:
            read_fd, write_fd = console_relay.create_pipe()
        self._targets[read_fd] = console_relay.NO_TARGET if self._is_logged(target) else target
        return write_fd

    def _is_logged(self, descriptor: int) -> bool:
        """Whether what is written to `descriptor` already ends up in the log."""
        is_relayed = os.environ.get(console_relay.LOG_VARIABLE) == str(self._log)
        return is_relayed or os.path.samestat(os.fstat(descriptor), self._log.stat())

    def _start_relay(self) -> None:
        self._control, relay_end = multiprocessing.Pipe()
        streams = [f"{source}:{target}" for source, target in self._targets.items()]
        with relay_end:
            self._relay = subprocess.Popen(
                [*console_relay.COMMAND, "relay", self._log, str(relay_end.fileno()), *streams],
                stdin=subprocess.DEVNULL,
                env=self._environment,
                pass_fds=[relay_end.fileno(), *self._targets, *self._lock_fds],
                start_new_session=True,
            )
