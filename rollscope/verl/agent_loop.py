"""Hooks in verl's agent loop workers, which trace each episode's turns, tool calls and end.

A trace reaches the driver in its trajectory's `extra_fields`. It is added after the reward is
computed, so that the reward function's `extra_info` is unchanged.
"""

import importlib
import json
import time
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from rollscope import episodes
from rollscope.failures import describe_exception, is_timeout
from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.hooks.hook_config import HookConfig
from rollscope.verl.errors import suppress_and_warn

TRACE_FIELD = "rollscope_trace"

_REJECTED_CALLS = {"Unknown function '": "unknown_tool", "Invalid JSON in": "malformed_call"}
"""The prefixes of verl's replies to calls that it does not execute."""
_trace: ContextVar[dict[str, Any] | None] = ContextVar("trace", default=None)
_tool_call: ContextVar[dict[str, Any] | None] = ContextVar("tool_call", default=None)


def get_failure_path(hook_config: HookConfig, episode_key: str) -> Path:
    """Return the file for the trace of an episode that raised, and so has no trajectory."""
    return hook_config.directory / "failures" / f"{episode_key}.json"


def patch_classes(hook_config: HookConfig) -> None:
    """Patch only classes that are pickled by reference, unlike the worker, which is a Ray actor."""
    loops = importlib.import_module("verl.experimental.agent_loop.agent_loop")
    servers = importlib.import_module("verl.workers.rollout.llm_server")
    wrap_attribute(loops.AgentLoopBase, "__init__", partial(_initialize_loop, hook_config))
    wrap_attribute(loops.AgentLoopOutput, "as_dict", _add_trace)
    wrap_attribute(servers.LLMServerClient, "generate", _generate)


def _initialize_loop(
    hook_config: HookConfig, original: Any, loop: Any, *args: Any, **kwargs: Any
) -> None:
    """verl creates a loop for each episode."""
    original(loop, *args, **kwargs)
    with suppress_and_warn("part of an episode"):
        trace = {"is_episode": type(loop).__name__ != "SingleTurnAgentLoop", "turns": []}
        wrap_attribute(loop, "run", partial(_run_episode, hook_config, trace))
        if hasattr(loop, "_handle_processing_tools_state"):
            wrap_attribute(loop, "_handle_generating_state", partial(_generate_turn, loop, trace))
            wrap_attribute(loop, "_handle_processing_tools_state", partial(_process_tools, trace))
            wrap_attribute(loop, "_call_tool", partial(_call_tool, loop, trace))


async def _run_episode(
    hook_config: HookConfig, trace: dict[str, Any], original: Any, *args: Any, **kwargs: Any
) -> Any:
    _trace.set(trace)
    try:
        return await original(*args, **kwargs)
    except Exception as error:
        with suppress_and_warn("part of an episode"):
            reason = "server_error" if trace.get("server_error") == id(error) else None
            reason = "timeout" if is_timeout(error) else reason
            path = get_failure_path(hook_config, f"{kwargs['uid']}_{kwargs['session_id']}")
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(trace | {"finish_reason": reason or "environment_error"}))
        raise


def _add_trace(original: Any, output: Any) -> Any:
    fields = original(output)
    with suppress_and_warn("part of an episode"):
        if (trace := _trace.get()) is not None:
            fields["extra_fields"][TRACE_FIELD] = trace | {"finished_at": time.time()}
    return fields


async def _generate(original: Any, *args: Any, **kwargs: Any) -> Any:
    trace, start = _trace.get() or {}, time.perf_counter()
    try:
        return await original(*args, **kwargs)
    except Exception as error:
        trace["server_error"] = id(error)
        raise
    finally:
        seconds = time.perf_counter() - start
        trace["generation_seconds"] = trace.get("generation_seconds", 0.0) + seconds


async def _generate_turn(
    loop: Any, trace: dict[str, Any], original: Any, agent_data: Any, *args: Any, **kwargs: Any
) -> Any:
    start, message_count = time.perf_counter(), len(agent_data.messages)
    state = await original(agent_data, *args, **kwargs)
    with suppress_and_warn("part of an episode"):
        offset = len(agent_data.response_mask) - len(agent_data.response_ids)
        turn = {"offset": offset, "seconds": time.perf_counter() - start, "tool_calls": []}
        trace["turns"].append(turn)
        if state.name == "TERMINATED":
            was_parsed = len(agent_data.messages) > message_count
            reason = trace["finish_reason"] = await _get_finish_reason(loop, agent_data, was_parsed)
            marker = getattr(loop.tool_parser, "tool_call_start_token", None)
            text = loop.tokenizer.decode(agent_data.response_ids)
            if reason == "stop" and marker and marker in text:
                turn["outcome"] = "malformed"
    return state


async def _get_finish_reason(loop: Any, agent_data: Any, was_parsed: bool) -> str:
    """At a limit verl does not parse the last turn, which may be an answer or another call."""
    if was_parsed:
        return "stop"
    ids, excess = agent_data.response_ids, len(agent_data.response_mask) - loop.response_length
    if excess > 0 or (excess == 0 and ids[-1] != loop.tokenizer.eos_token_id):
        return "length"
    schemas = [tool.tool_schema for tool in loop.tools.values()]
    _, calls = await loop.tool_parser.extract_tool_calls(ids, schemas)
    if not calls:
        return "stop"
    return "context_overflow" if excess == 0 else "max_turns"


async def _process_tools(trace: dict[str, Any], original: Any, *args: Any, **kwargs: Any) -> Any:
    state = await original(*args, **kwargs)
    if getattr(state, "name", None) == "TERMINATED":  # The results exceed the response length.
        trace["finish_reason"] = "context_overflow"
    return state


async def _call_tool(
    loop: Any, trace: dict[str, Any], original: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    call, start = {}, time.perf_counter()
    with suppress_and_warn("part of an episode"):
        call |= {"name": request.name, "arguments": request.arguments}
        trace["turns"][-1]["tool_calls"].append(call)
        _tool_call.set(call)  # Each call is a separate task.
        _patch_tool(loop.tools.get(request.name))
    response = await original(request, *args, **kwargs)
    with suppress_and_warn("part of an episode"):
        text = response[0].text or ""
        call |= {"result": text, "seconds": time.perf_counter() - start}
        if kind := next((k for p, k in _REJECTED_CALLS.items() if text.startswith(p)), None):
            call |= {"error": text, "error_kind": kind}
        call.setdefault("error", episodes.detect_error(text))
    return response


def _patch_tool(tool: Any) -> None:
    """verl keeps only an exception's message, which is empty for a timeout of asyncio."""
    for name in ("call", "create", "execute"):
        if hasattr(tool, name) and not getattr(getattr(tool, name), "is_traced", False):
            wrap_attribute(tool, name, _capture_tool_error)
            getattr(tool, name).is_traced = True


async def _capture_tool_error(original: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return await original(*args, **kwargs)
    except Exception as error:
        if (call := _tool_call.get()) is not None:
            call["error"] = describe_exception(error)
            call["error_kind"] = "timeout" if is_timeout(error) else None
        raise
