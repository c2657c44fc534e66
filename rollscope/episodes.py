"""Parsing of an agent episode's turns, from dictionaries, chat messages or token roles."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from rollscope import failures
from rollscope.dataset_rows import encode_json
from rollscope.errors import InputError
from rollscope.field_parser import as_text, is_conversation, parse_integer, parse_number
from rollscope.messages import normalize_messages
from rollscope.records import GENERATED, OBSERVATION, Rollout, ToolCall, Turn

TURN_FIELDS = (
    *("action", "observation", "reasoning", "outcome"),
    *("reward", "seconds", "token_count", "tool_calls"),
)
CALL_FIELDS = ("name", "arguments", "result", "error", "error_kind", "seconds")

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ERROR_OBJECT = re.compile(r"""\{\s*(["'])error\1\s*:\s*(["'])(.*)\2\s*\}""", re.S)
_ERROR_TEXT = re.compile(
    r"(?:Error(?::| when | executing | in )|[\w.]*(?:Error|Exception):"
    r"|(?:Tool|Request|Call|Execution)(?: \w+)? timed out\b)"
)

TurnFields = dict[str, Any]


def convert_messages(messages: Sequence[Mapping[str, Any]]) -> list[TurnFields]:
    """Return a dictionary of `TURN_FIELDS` for each assistant message in `messages`.

    The messages of other roles that follow it are its observation. A tool message answers the
    call with its `tool_call_id`, or else the next unanswered call with its `name`, or else any.
    """
    turns: list[TurnFields] = []
    unanswered: list[tuple[Any, TurnFields]] = []
    for message in messages:
        content = _get_content(message)
        if message["role"] == "assistant":
            requests = [_parse_request(call) for call in _list_requests(message)]
            calls = [call for _, call in requests]
            written_calls = (f"{call['name']}({call['arguments'] or ''})" for call in calls)
            reasoning = next(filter(None, map(message.get, _REASONING_KEYS)), None)
            texts = [content] if message.get("has_inline_calls") else [content, *written_calls]
            action = "\n".join(filter(None, texts))
            turns.append({"action": action, "reasoning": reasoning, "tool_calls": calls})
            unanswered = requests
        elif turns:
            previous = turns[-1].get("observation")
            turns[-1]["observation"] = content if previous is None else f"{previous}\n{content}"
            if message["role"] in ("tool", "function", "ipython"):
                call = _pop_call(unanswered, message)
                if call is None:  # The call is only in the assistant's text.
                    call = {"name": message.get("name") or "tool"}
                    turns[-1]["tool_calls"].append(call)
                call.update(result=content, error=_get_message_error(message, content))
    return turns


def detect_error(result: str) -> str | None:
    """Return the error that a framework reported in place of a tool's `result`, if any."""
    result = result.strip()
    if match := _ERROR_OBJECT.fullmatch(result):
        return match[3] or "The tool failed without a message."
    return result if _ERROR_TEXT.match(result) else None


def attach_turns(rollout: Rollout, turns: Any) -> None:
    """Set the turns of `rollout` from `turns`, or from its observation tokens if that is None.

    `turns` holds dictionaries of `TURN_FIELDS`, or chat messages.
    """
    if turns is None:
        has_observation = OBSERVATION in rollout.roles and rollout.token_texts
        turns = split_tokens(rollout.roles, rollout.token_texts) if has_observation else []
    elif is_conversation(turns := normalize_messages(turns)):
        turns = convert_messages(turns)
    elif not isinstance(turns, list | tuple):
        raise InputError("`turns` must be a list of dictionaries or of chat messages")
    if not turns:
        return
    rollout.turns = [_parse_turn(fields, rollout.policy_version) for fields in turns]
    rollout.is_episode = True
    last_turn = rollout.turns[-1]
    if last_turn.outcome in failures.FAILURES_BY_FINISH_REASON:
        rollout.finish_reason = rollout.finish_reason or last_turn.outcome
    for turn in rollout.turns:
        turn.outcome = turn.outcome or _infer_outcome(turn, turn is last_turn, rollout)
    call_seconds = [c.seconds for t in rollout.turns for c in t.calls if c.seconds is not None]
    if rollout.tool_seconds is None and call_seconds:
        rollout.tool_seconds = sum(call_seconds)
    _assign_token_counts(rollout)


def join_generated_text(turns: Sequence[Turn]) -> str:
    """Return all that the model wrote in `turns`."""
    return "\n".join(text for turn in turns for text in (turn.reasoning, turn.action) if text)


def count_turn_tokens(roles: Sequence[str]) -> list[int]:
    """Return the token count of each turn, which begins where generation follows an observation."""
    counts: list[int] = []
    for role, tokens in groupby(roles):
        if role == GENERATED or not counts:
            counts.append(0)
        counts[-1] += len(list(tokens))
    return counts


def split_tokens(roles: Sequence[str], texts: Sequence[str]) -> list[TurnFields]:
    """Return the action, observation and token count of each turn of a rollout's tokens."""
    turns, start = [], 0
    for count in count_turn_tokens(roles):
        span = slice(start, start := start + count)
        tokens = list(zip(roles[span], texts[span], strict=True))
        action, observation = (
            "".join(text for role, text in tokens if role == expected)
            for expected in (GENERATED, OBSERVATION)
        )
        turns.append({"action": action, "observation": observation or None, "token_count": count})
    return turns


def _get_content(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if not isinstance(content, list | tuple):
        return as_text(content) or ""
    return "".join(
        part["text"]
        if isinstance(part, Mapping) and isinstance(part.get("text"), str)
        else encode_json(part)
        for part in content
    )


def _list_requests(message: Mapping[str, Any]) -> list[Any]:
    requests = message.get("tool_calls")
    if requests is None:
        return [message["function_call"]] if message.get("function_call") else []
    return [requests] if isinstance(requests, str | Mapping) else list(requests)


def _parse_request(request: Any) -> tuple[Any, TurnFields]:
    """Return the id and the fields of a call in OpenAI's format, which may be JSON text."""
    if isinstance(request, str):
        try:
            request = json.loads(request)
        except ValueError:
            request = None
    function = request.get("function") or request if isinstance(request, Mapping) else None
    if not isinstance(function, Mapping):
        error = "The tool call could not be parsed."
        return None, {"name": "", "arguments": None, "error": error, "error_kind": "malformed_call"}
    fields = {"name": function.get("name") or "", "arguments": as_text(function.get("arguments"))}
    return request.get("id"), fields  # pyright: ignore[reportOptionalMemberAccess]


def _pop_call(
    unanswered: list[tuple[Any, TurnFields]], message: Mapping[str, Any]
) -> TurnFields | None:
    call_id, name = message.get("tool_call_id"), message.get("name")
    by_id = [i for i, (key, _) in enumerate(unanswered) if key is not None and key == call_id]
    by_name = [i for i, (_, call) in enumerate(unanswered) if call["name"] == name]
    index = (by_id or by_name or [0])[0]
    return unanswered.pop(index)[1] if unanswered else None


def _get_message_error(message: Mapping[str, Any], content: str) -> str | None:
    if message.get("is_error") or message.get("status") == "error":
        return content or "The tool failed without a message."
    return as_text(message.get("error") or None) or detect_error(content)


def _check_fields(fields: Any, allowed: tuple[str, ...], kind: str) -> None:
    if not isinstance(fields, Mapping):
        raise InputError(f"a {kind} must be a dictionary of {', '.join(allowed)}")
    if unknown := [name for name in fields if name not in allowed]:
        raise InputError(
            f"`{unknown[0]}` is not a {kind} field; the fields are {', '.join(allowed)}"
        )


def _parse_turn(fields: Any, policy_version: int | None) -> Turn:
    _check_fields(fields, TURN_FIELDS, "turn")
    requests = fields.get("tool_calls") or ()
    if not isinstance(requests, list | tuple):
        raise InputError("`tool_calls` must be a list of dictionaries")
    calls = [_parse_call(call) for call in requests]
    results = [call.result for call in calls if call.result is not None]
    observation = as_text(fields.get("observation"))
    return Turn(
        as_text(fields.get("action")) or "",
        as_text(fields.get("outcome")),
        parse_integer(fields, "token_count") or 0,
        policy_version,
        parse_number(fields, "seconds"),
        "\n".join(results) if observation is None and results else observation,
        parse_number(fields, "reward"),
        calls=calls,
        reasoning=as_text(fields.get("reasoning")),
    )


def _parse_call(fields: Any) -> ToolCall:
    if isinstance(fields, Mapping) and isinstance(fields.get("function"), Mapping):  # OpenAI's.
        fields = {k: v for k, v in fields.items() if k in CALL_FIELDS} | _parse_request(fields)[1]
    _check_fields(fields, CALL_FIELDS, "tool call")
    error, kind = fields.get("error") or None, fields.get("error_kind")
    if kind not in (None, *failures.CALL_ERROR_KINDS):
        raise InputError(f"`error_kind` must be one of {', '.join(failures.CALL_ERROR_KINDS)}")
    if isinstance(error, BaseException):
        error = f"{type(error).__name__}: {error}"
    name, arguments, result = (as_text(fields.get(key)) for key in CALL_FIELDS[:3])
    seconds = parse_number(fields, "seconds")
    return ToolCall(name or "", arguments, result, as_text(error) or kind, seconds, kind)


def _infer_outcome(turn: Turn, is_last: bool, rollout: Rollout) -> str | None:
    if turn.calls:
        return "tool_error" if any(call.error for call in turn.calls) else "tool"
    return rollout.finish_reason if is_last else "step"


def _assign_token_counts(rollout: Rollout) -> None:
    total, turns = len(rollout.loss_mask), rollout.turns
    if not total or sum(turn.tokens for turn in turns) == total:
        return
    counts = [total] if len(turns) == 1 else count_turn_tokens(rollout.roles)
    if len(counts) != len(turns):
        raise InputError(
            f"its {total} tokens cannot be assigned to its {len(turns)} turns; give each turn a "
            "`token_count`, or mark tool output as `observation` in `roles`"
        )
    for turn, count in zip(turns, counts, strict=True):
        turn.tokens = count
