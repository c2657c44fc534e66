"""Calls of synchronous or asynchronous user functions, with errors captured as results."""

import asyncio
import inspect
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from trainer.tasks.timeouts import call_with_timeout


@dataclass(frozen=True)
class CallResult:
    value: Any = None
    error: BaseException | None = None
    seconds: float = 0.0


def call_all(
    calls: Sequence[Callable[[], Any]], concurrency: int, timeout: float
) -> list[CallResult]:
    """Run `calls`: synchronous ones in sequence, and up to `concurrency` coroutines at once."""
    results = [_call_sync(call, timeout) for call in calls]
    pending = {i: r.value for i, r in enumerate(results) if inspect.isawaitable(r.value)}

    async def await_all() -> None:
        semaphore = asyncio.Semaphore(concurrency)

        async def await_call(index: int) -> None:
            async with semaphore:
                results[index] = await _await_with_timeout(pending[index], timeout)

        await asyncio.gather(*map(await_call, pending))

    if pending:
        asyncio.run_coroutine_threadsafe(await_all(), get_event_loop()).result()
    return results


def _call_sync(call: Callable[[], Any], timeout: float) -> CallResult:
    started = time.perf_counter()
    try:
        return CallResult(call_with_timeout(call, timeout), None, time.perf_counter() - started)
    except (Exception, SystemExit) as error:
        return CallResult(None, error, time.perf_counter() - started)


async def _await_with_timeout(awaitable: Any, timeout: float) -> CallResult:
    started, deadline = time.perf_counter(), asyncio.timeout(timeout)
    try:
        async with deadline:
            return CallResult(await awaitable, None, time.perf_counter() - started)
    except (Exception, SystemExit) as error:
        timeout_error = TimeoutError(f"It timed out after {timeout:g} s.")
        return CallResult(
            None, timeout_error if deadline.expired() else error, time.perf_counter() - started
        )


def select_accepted_arguments(
    function: Callable[..., Any], available: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the items of `available` that `function` accepts as keyword arguments."""
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in available.items() if takes_any or name in parameters}


@cache
def get_event_loop() -> asyncio.AbstractEventLoop:
    """Return the shared event loop.

    A client's connections are bound to the loop that opened them.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="user-code", daemon=True).start()
    return loop


def describe_error(error: BaseException, with_location: bool = True) -> str:
    message, frames = f"{type(error).__name__}: {error}", traceback.extract_tb(error.__traceback__)
    if with_location and frames:
        message += f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"
    return to_valid_text(message)[:2000]


def to_valid_text(value: Any) -> str:
    """Return `value` as a string without lone surrogates, which tokenizers and the store reject."""
    return str(value).encode(errors="replace").decode()
