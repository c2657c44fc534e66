"""Observation of tool calls. TRL keeps only `str(error)`, which is empty for many timeouts."""

import inspect
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollscope.failures import describe_exception, is_timeout


@dataclass
class ObservedCall:
    name: str
    seconds: float = 0.0
    result: str | None = None
    """Set if the tool returned text."""
    error: str | None = None
    error_kind: str | None = None


class ToolCallLog:
    """The calls of one rollout, in the order in which they began."""

    def __init__(self) -> None:
        self.calls: list[ObservedCall] = []
        self.tool_names: set[str] = set()

    def wrap_tools(self, tools: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
        """Return `tools` with logging. That of a coroutine function returns a coroutine."""
        self.tool_names.update(tools)
        return {name: partial(self._call_tool, name, tool) for name, tool in tools.items()}

    def _call_tool(self, name: str, tool: Any, /, **arguments: Any) -> Any:
        self.calls.append(call := ObservedCall(name))
        start_time = time.perf_counter()
        try:
            result = tool(**arguments)
        except Exception as error:
            _set_error(call, error)
            if isinstance(error, TypeError) and not _accepts(tool, arguments):
                call.error_kind = "malformed_call"
            raise
        finally:
            call.seconds = time.perf_counter() - start_time
        if inspect.iscoroutinefunction(tool):
            return _await_result(call, result)
        call.result = result if isinstance(result, str) else None
        return result


async def _await_result(call: ObservedCall, awaitable: Awaitable[Any]) -> Any:
    start_time = time.perf_counter()
    try:
        result = await awaitable
    except Exception as error:
        _set_error(call, error)
        raise
    finally:
        call.seconds = time.perf_counter() - start_time
    call.result = result if isinstance(result, str) else None
    return result


def _set_error(call: ObservedCall, error: Exception) -> None:
    call.error = describe_exception(error)
    call.error_kind = "timeout" if is_timeout(error) else "tool_error"


def _accepts(tool: Any, arguments: dict[str, Any]) -> bool:
    try:
        inspect.signature(tool).bind(**arguments)
    except TypeError:
        return False
    except ValueError:  # A built-in function may have no signature.
        pass
    return True
