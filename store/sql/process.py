"""The worker process of the SQL console, which is killed when a query exceeds a limit.

DuckDB's memory limit does not cover single values, and its interrupt cannot stop a long function
call.
"""

import atexit
import contextlib
import multiprocessing
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import psutil

from rollscope import InputError

MEMORY_LIMIT_BYTES = 1536 * 2**20
_MAX_IDLE_BYTES = 300 * 2**20
_POLL_SECONDS = 0.01


class QueryWorker:
    def __init__(self) -> None:
        self.busy = False
        self._pipe, child_pipe = multiprocessing.Pipe()
        with child_pipe:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "store.sql.worker", str(child_pipe.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[child_pipe.fileno()],
                start_new_session=True,
            )
        self._usage = psutil.Process(self._process.pid)

    def send_request(self, request: object) -> None:
        self.busy = True
        with contextlib.suppress(OSError):  # `receive_message` reports a dead worker.
            self._pipe.send(request)

    def receive_message(self, deadline: float) -> Any:
        """Return the next message before `deadline`.

        None ends a result, and an `InputError` is raised.
        """
        try:
            message = self._poll_message(deadline)
        except (EOFError, ConnectionError, psutil.Error) as error:
            raise InputError("The query crashed its worker process. Simplify it.") from error
        self.busy = not (message is None or isinstance(message, InputError))
        if isinstance(message, InputError):
            raise message
        return message

    def is_reusable(self) -> bool:
        alive = self._process.poll() is None
        return alive and not self.busy and self._usage.memory_info().rss < _MAX_IDLE_BYTES

    def terminate_process(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def _poll_message(self, deadline: float) -> Any:
        while time.monotonic() < deadline:
            if self._usage.memory_info().rss > MEMORY_LIMIT_BYTES:
                raise InputError(
                    "The query exceeded its memory limit of "
                    f"{MEMORY_LIMIT_BYTES / 2**30:.2g} GB. Narrow it, by step for "
                    "example."
                )
            if self._pipe.poll(_POLL_SECONDS):
                return self._pipe.recv()
        raise TimeoutError


_idle_workers: list[QueryWorker] = []
_worker_lock = threading.Lock()


@contextlib.contextmanager
def acquire_worker() -> Iterator[QueryWorker]:
    """Yield the worker. Queries are serialized, so the limits apply to the whole process."""
    with _worker_lock:
        _discard_worker()
        _idle_workers[:] = _idle_workers or [QueryWorker()]
        try:
            yield _idle_workers[0]
        finally:
            _discard_worker()


def _discard_worker(force: bool = False) -> None:
    if _idle_workers and (force or not _idle_workers[0].is_reusable()):
        _idle_workers.pop().terminate_process()


atexit.register(_discard_worker, force=True)
