"""Symbolic comparison of two answers, in a child process with bounded time and memory."""

import atexit
import contextlib
import json
import selectors
import subprocess
import sys
import threading
from functools import lru_cache
from pathlib import Path

_STARTUP_TIMEOUT_SECONDS = 120.0
_RESPONSE_TIMEOUT_SECONDS = 10.0
"""The worker enforces its own CPU limit. This covers native code that ignores its signal."""


class _AlgebraProcess:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._kill_process)

    def compare_expressions(self, reference: str, answer: str) -> bool | None:
        with self._lock:
            response = b""
            try:
                process = self._process or self._start_process()
                assert process.stdin
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(json.dumps([reference, answer]).encode() + b"\n")
                response = _read_line(process, _RESPONSE_TIMEOUT_SECONDS)
            finally:
                if not response:  # A late response must not be taken for the next request's.
                    self._kill_process()
            return json.loads(response or "null")

    def _start_process(self) -> subprocess.Popen[bytes]:
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("symbolic_worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            start_new_session=True,  # It exits when its stdin closes, and not on Ctrl-C.
        )
        if not _read_line(self._process, _STARTUP_TIMEOUT_SECONDS):
            raise RuntimeError("The math-verify process did not start. Reinstall math-verify.")
        return self._process

    def _kill_process(self) -> None:
        if process := self._process:
            self._process = None
            with process:
                process.kill()


def _read_line(process: subprocess.Popen[bytes], timeout_seconds: float) -> bytes:
    assert process.stdout
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        return process.stdout.readline() if selector.select(timeout_seconds) else b""


_PROCESS = _AlgebraProcess()


@lru_cache(maxsize=2**14)
def check_equivalence(reference: str, answer: str) -> bool | None:
    """Whether two LaTeX expressions are equivalent, or None if deciding that exceeds a limit."""
    return _PROCESS.compare_expressions(reference, answer)
