"""A timeout for a synchronous function of the user's."""

import queue
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

_MAX_TIMEOUT_SECONDS = 1e8
"""Larger values overflow the operating system's timer."""
_thread_state = threading.local()


class _DeadlineExceeded(BaseException):
    """Not an `Exception`, which a retry loop in the user's code would catch."""


def call_with_timeout[T](function: Callable[[], T], timeout_seconds: float) -> T:
    """Return `function()`, or raise TimeoutError after `timeout_seconds`.

    On the main thread a signal interrupts the call, so the function can keep using objects that
    are bound to that thread, such as a SQLite connection. Other threads cannot receive signals.
    They delegate to a worker thread, which is abandoned if it times out.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    call = _call_with_alarm if is_main_thread else _call_in_worker
    try:
        return call(function, min(timeout_seconds, _MAX_TIMEOUT_SECONDS))
    except _DeadlineExceeded:
        raise TimeoutError(f"It timed out after {timeout_seconds:g} s.") from None


def _call_with_alarm[T](function: Callable[[], T], timeout_seconds: float) -> T:
    def raise_deadline(*_: object) -> None:
        raise _DeadlineExceeded

    previous_handler = signal.signal(signal.SIGALRM, raise_deadline)
    try:
        signal.setitimer(signal.ITIMER_REAL, timeout_seconds, 1.0)  # Repeats for a bare `except`.
        return function()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def _call_in_worker[T](function: Callable[[], T], timeout_seconds: float) -> T:
    if not hasattr(_thread_state, "calls"):
        _thread_state.calls = queue.SimpleQueue()
        # A daemon, since an executor's thread would keep the process alive while it hangs.
        threading.Thread(target=_run_calls, args=[_thread_state.calls], daemon=True).start()
    future = Future[T]()
    _thread_state.calls.put((function, future))
    if not wait([future], timeout_seconds).done:
        _thread_state.calls.put(None)
        del _thread_state.calls
        raise _DeadlineExceeded
    return future.result()


def _run_calls(calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]) -> None:
    for function, future in iter(calls.get, None):
        try:
            future.set_result(function())
        except BaseException as error:  # The calling thread raises it.
            future.set_exception(error)
