"""Episodes in rollout dumps: chat messages, and records that are outputs of one episode."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rollscope import episodes
from rollscope.field_parser import is_conversation
from rollscope.messages import normalize_messages
from workbench.importers.number_parsing import parse_json

Fields = dict[str, Any]
EPISODE_KEY = "_episode_key"
"""A field that has the same value in consecutive records that are outputs of one episode."""

_MILES_FINISH_REASONS = {"completed": "stop", "truncated": "length", "failed": "environment_error"}
_ART_STATISTICS = ("duration", "completion_tokens")


def parse_messages(value: Any) -> list[Fields] | None:
    """Return `value`, which may be JSON text, if it is a list of chat messages."""
    messages: Any = parse_json(value) if isinstance(value, str) and value[:1] == "[" else value
    return (
        messages
        if is_conversation(normalize_messages(messages)) and isinstance(messages, list)
        else None
    )


def split_messages(messages: list[Fields], prompt: Any = None, has_tools: bool = False) -> Fields:
    """Return the prompt and the response or turns of a whole conversation.

    Unless `prompt` is a prefix of `messages`, the first assistant message ends the prompt.
    """
    start = next(
        (i for i, m in enumerate(messages) if m.get("role", "assistant") == "assistant"),
        len(messages),
    )
    if (prefix := parse_messages(prompt)) and messages[: len(prefix)] == prefix:
        start = len(prefix)
    return {"prompt": messages[:start] or prompt or ""} | convert_completion(
        messages[start:], has_tools
    )


def convert_completion(messages: Sequence[Fields], has_tools: bool = False) -> Fields:
    """Return the `turns` of `messages`, or a `response` if they are a single plain answer."""
    messages = normalize_messages([_decode_tool_calls(message) for message in messages])
    turns = episodes.convert_messages(messages)
    if turns and (has_tools or len(turns) > 1 or turns[0]["tool_calls"] or len(messages) > 1):
        return {"turns": turns}
    reasoning, action = (turns[0]["reasoning"], turns[0]["action"]) if turns else (None, "")
    return {"response": f"<think>{reasoning}</think>{action}" if reasoning else action}


def convert_alternating_texts(texts: Sequence[str]) -> Fields:
    """Return the response or turns of `texts`, which alternate between action and observation."""
    if len(texts) < 2:
        return {"response": "".join(texts)}
    pairs = itertools.zip_longest(texts[::2], texts[1::2])
    return {"turns": [{"action": action, "observation": text} for action, text in pairs]}


def convert_miles(fields: Fields) -> Fields:
    """Convert a line of Miles' `trajectory/ID.jsonl`, which only multi-turn samples have."""
    return split_messages(fields["messages"], fields.get("prompt"), has_tools=True) | {
        EPISODE_KEY: fields["sample_index"],
        "group_id": fields["group_index"],
        "reward": fields.get("reward"),
        "finish_reason": _MILES_FINISH_REASONS.get(fields["status"], fields["status"]),
    }


def convert_art(fields: Fields) -> Fields:
    """Convert a row of ART's `trajectories/SPLIT/STEP.parquet`. It has JSON text in its columns."""
    trajectory, metrics, metadata, group_metadata = (
        parse_json(fields.get(name) or "{}")
        for name in ("trajectory_json", "metrics", "metadata", "group_metadata")
    )
    items, tools = trajectory.get("messages_and_choices") or fields["messages"], fields.get("tools")
    if exchanges := (trajectory.get("exchanges") or {}).get("chat_completions"):
        request = exchanges[-1]["request"]
        items = [*request["messages"], exchanges[-1]["response"]["choices"][0]]
        prompt, tools = exchanges[0]["request"]["messages"], request.get("tools")
    else:  # A choice is sampled, whereas an assistant message before it is an example.
        prompt = list(
            itertools.takewhile(lambda m: not (m.get("trainable") or "message" in m), items)
        )
        prompt = prompt if len(prompt) < len(items) else None
    reason = next((i["finish_reason"] for i in reversed(items) if "finish_reason" in i), None)
    return split_messages([item.get("message", item) for item in items], prompt, bool(tools)) | {
        "group_id": fields["group_index"],
        "reward": fields["reward"],
        "components": {n: value for n, value in metrics.items() if n not in _ART_STATISTICS},
        "metadata": group_metadata | metadata,
        "finish_reason": reason if reason in ("stop", "length") else None,
    }


def merge_outputs(records: Iterable[tuple[str, Fields]]) -> Iterator[tuple[str, Fields]]:
    """Merge the `records`, with their locations, that are outputs of one episode."""
    for key, group in itertools.groupby(records, lambda record: record[1].get(EPISODE_KEY)):
        if key is None:
            yield from group
            continue
        locations, outputs = zip(*group, strict=True)
        yield locations[0], outputs[0] if len(outputs) == 1 else _merge_fields(outputs)


def _merge_fields(outputs: Sequence[Fields]) -> Fields:
    """The first of `outputs` has the episode's prompt, and the last has its reward."""
    if "input" not in outputs[0]:  # Branches of a conversation repeat the turns that they share.
        turns: list[Fields] = []
        for output in outputs:
            turns += itertools.dropwhile(list(turns).__contains__, output.get("turns", ()))
        return outputs[-1] | {"prompt": outputs[0]["prompt"], "turns": turns}
    texts = [str(outputs[0]["output"])]
    for previous, output in itertools.pairwise(outputs):
        context, prompt = f"{previous['input']}{previous['output']}", str(output["input"])
        texts += [prompt[len(os.path.commonprefix([context, prompt])) :], str(output["output"])]  # noqa: RUF071
    merged = {"input": outputs[0]["input"], "output": None} | convert_alternating_texts(texts)
    return outputs[-1] | merged


def _decode_tool_calls(message: Fields) -> Fields:
    """A table may hold a message's whole list of calls as JSON text."""
    calls = message.get("tool_calls")
    is_encoded_list = isinstance(calls, str) and isinstance(calls := parse_json(calls), list)
    return message | {"tool_calls": calls} if is_encoded_list else message
