"""Conversion of the messages of TRL's tool loops into the turns of an episode."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from rollscope.episodes import TurnFields, convert_messages, detect_error
from rollscope.records import GENERATED
from rollscope.trl.tool_calls import ObservedCall, ToolCallLog


def build_episode_fields(
    rollout: Mapping[str, Any],
    messages: Sequence[Mapping[str, Any]],
    log: ToolCallLog,
    generation_seconds: Sequence[float],
    max_tool_rounds: int | None,
    tokenizer: Any,
) -> dict[str, Any]:
    """Return the episode fields of `rollout`, which has `tokens`, `roles` and `finish_reason`.

    `messages` follow the prompt. `generation_seconds` has the wall time of each turn's generation.
    """
    turns, unmatched_calls = convert_messages(messages), list(log.calls)
    finish_reason = rollout["finish_reason"]
    for index, turn in enumerate(turns):
        if turn["tool_calls"] and max_tool_rounds is not None and index >= max_tool_rounds:
            turn["tool_calls"], finish_reason = [], "max_turns"  # TRL did not run them.
        elif turn["tool_calls"]:
            turn.setdefault("observation", "")  # The model never saw results that did not fit.
        for call in turn["tool_calls"]:
            if log.tool_names and call["name"] not in log.tool_names:
                call["error_kind"] = "unknown_tool"
            _complete_call(call, unmatched_calls)
        if index < len(generation_seconds):
            call_seconds = sum(call.get("seconds", 0.0) for call in turn["tool_calls"])
            turn["seconds"] = generation_seconds[index] + call_seconds
    if turns and finish_reason == "stop":
        is_malformed = _has_unparsed_call(turns[-1], rollout, tokenizer)
        turns[-1]["outcome"] = "malformed" if is_malformed else "answer"
    return {
        "response": None,
        "turns": turns,
        "finish_reason": finish_reason,
        "tool_seconds": sum(call.seconds for call in log.calls) if log.calls else None,
    }


def list_generated_spans(roles: Sequence[str]) -> list[slice]:
    """Return the range of each turn's generated tokens in `roles`."""
    spans, start = [], 0
    for role, tokens in groupby(roles):
        span = slice(start, start := start + len(list(tokens)))
        if role == GENERATED:
            spans.append(span)
    return spans


def _complete_call(call: TurnFields, unmatched_calls: list[ObservedCall]) -> None:
    """Add the first of `unmatched_calls` with the name of `call`, if the tool was reached."""
    index = next((i for i, other in enumerate(unmatched_calls) if other.name == call["name"]), None)
    has_keyword_arguments = (call["arguments"] or "{}").startswith("{")
    if index is None or not has_keyword_arguments:
        return
    observed = unmatched_calls.pop(index)
    call.setdefault("result", observed.result)
    call["error"] = observed.error or call.get("error") or detect_error(observed.result or "")
    call["seconds"], call["error_kind"] = observed.seconds, observed.error_kind


def _has_unparsed_call(turn: TurnFields, rollout: Mapping[str, Any], tokenizer: Any) -> bool:
    """Return whether the last `turn` opens a tool call. TRL treats an invalid one as an answer."""
    template = getattr(tokenizer, "response_template", None) or {}
    delimiters = template.get("fields", {}).get("tool_calls", {})
    opening = delimiters.get("open")
    literals = [opening] if isinstance(opening, str) else opening or ()
    pattern = delimiters.get("open_pattern") or "|".join(map(re.escape, literals))
    spans = list_generated_spans(rollout["roles"])
    if not (pattern and spans):
        return False
    text = "".join(rollout["tokens"][spans[-1]]).replace(turn["reasoning"] or "", "", 1)
    try:
        return re.search(pattern, text, re.DOTALL) is not None
    except re.error:  # Transformers also accepts the syntax of the `regex` package.
        return False
