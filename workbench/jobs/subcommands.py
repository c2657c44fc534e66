"""Subprocesses for commands that import torch or the user's code, which a page must not."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rollscope import InputError, run_directory
from store.read.slice_views import SliceSelection
from workbench.jobs import launch

ROLLSCOPE_ARGUMENTS = ("-c", "from workbench.cli import main; main()")
_STDOUT_FILE = "stdout"
_POLL_SECONDS = 0.1


class JsonSubprocess:
    """A Python process that prints progress messages, and then its result as one line of JSON."""

    def __init__(self, arguments: Sequence[str], *, new_process_group: bool = False) -> None:
        """With `new_process_group`, `cancel` also ends the process's children."""
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="rollscope-")
        self._directory = Path(self._temporary_directory.name)
        self._has_process_group = new_process_group
        with (
            (self._directory / _STDOUT_FILE).open("wb") as stdout,
            (self._directory / run_directory.LOG).open("wb") as stderr,
        ):
            self._process = subprocess.Popen(
                [sys.executable, "-P", *arguments],
                stdout=stdout,
                stderr=stderr,
                env=os.environ | launch.reset_error_file(self._directory),
                process_group=0 if new_process_group else None,
            )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait_for_result(self, progress: Callable[[str], object] = lambda line: None) -> str:
        """Return the last line of JSON, and pass other lines to `progress`.

        Raises InputError if the process fails.
        """
        result = ""
        for line in self._follow_stdout():
            if line.startswith(("{", "[")):
                result = line
            else:
                progress(line.strip())
        if (exit_code := self._process.wait()) or not result:
            last_line = launch.read_log_tail(self._directory, 1) or "It may have run out of memory."
            fallback = f"The subprocess exited with code {exit_code} and no result. {last_line}"
            raise InputError(launch.read_launch_error(self._directory) or fallback)
        return result

    def cancel(self) -> None:
        if self.is_running:
            with contextlib.suppress(ProcessLookupError):
                send_signal = os.killpg if self._has_process_group else os.kill
                send_signal(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _follow_stdout(self) -> Iterator[str]:
        incomplete_line, is_running = b"", True
        with (self._directory / _STDOUT_FILE).open("rb") as stdout:
            while is_running:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_POLL_SECONDS)
                is_running = self.is_running
                *lines, incomplete_line = (incomplete_line + stdout.read()).split(b"\n")
                yield from (line.decode(errors="replace") for line in lines)


def run_json_command(
    arguments: Sequence[str], progress: Callable[[str], object] = lambda line: None
) -> str:
    """Run Python with `arguments` as a `JsonSubprocess`, and return its result."""
    process = JsonSubprocess(arguments)
    try:
        return process.wait_for_result(progress)
    finally:
        process.cancel()


def format_slice_options(selection: SliceSelection) -> list[str]:
    options = {"--slice": selection.name, "--slice-by": selection.column}
    return [f"{option}={value}" for option, value in options.items() if value]
