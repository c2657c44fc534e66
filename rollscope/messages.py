"""Conversion of other APIs' chat messages to OpenAI's Chat Completions format."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

Message = Mapping[str, Any]

_RESPONSES_ITEMS = ("function_call", "function_call_output", "reasoning")
_BLOCKS = ("tool_use", "tool_result", "thinking")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.S)
_TAGGED_RESULT = re.compile(r"<tool_response>\s*(.*?)\s*</tool_response>", re.S)


def normalize_messages(value: Any) -> Any:
    """Convert `value` if it is a message, or a list of them or of the Responses API's items.

    Anthropic's content blocks and `<tool_call>` tags become calls and tool messages.
    """
    items = [value] if isinstance(value, Mapping) else value
    if not (isinstance(items, list | tuple) and items and all(map(_is_item, items))):
        return value
    messages: list[Message] = []
    is_open = False  # Whether the last message is an output that further items extend.
    for item in items:
        if "role" not in item and item["type"] != "function_call_output":
            message = dict(messages.pop()) if is_open else {"role": "assistant"}
            messages.append(_add_output_item(message, item))
        elif is_open and item.get("role") == "assistant" and not messages[-1].get("content"):
            messages[-1] = {**messages[-1], **item}
        else:
            messages += _convert_message(item)
        is_open = messages[-1]["role"] == "assistant" and "type" in item
    return messages


def _is_item(item: Any) -> bool:
    return isinstance(item, Mapping) and ("role" in item or item.get("type") in _RESPONSES_ITEMS)


def _add_output_item(message: dict[str, Any], item: Message) -> Message:
    if item["type"] == "reasoning":
        parts = item.get("content") or item.get("summary") or ()
        text = "".join(str(part.get("text", "")) for part in parts if isinstance(part, Mapping))
        return message | {"reasoning": text}
    call = {**item, "id": item.get("call_id")}
    return message | {"tool_calls": [*message.get("tool_calls", ()), call]}


def _convert_message(message: Message) -> Iterator[Message]:
    content, role = message.get("content"), message.get("role")
    if role is None:
        output = message.get("output")
        yield {"role": "tool", "tool_call_id": message.get("call_id"), "content": output}
    elif isinstance(content, list) and any(_get_block_type(part) in _BLOCKS for part in content):
        yield from _convert_blocks(message, content)
    elif not isinstance(content, str) or message.get("tool_calls"):
        yield message
    elif role == "assistant" and (calls := _TAGGED_CALL.findall(content)):
        yield {**message, "tool_calls": calls, "has_inline_calls": True}
    elif role == "user" and not _TAGGED_RESULT.sub("", content).strip() and content.strip():
        yield from ({"role": "tool", "content": text} for text in _TAGGED_RESULT.findall(content))
    else:
        yield message


def _get_block_type(block: Any) -> Any:
    return block.get("type") if isinstance(block, Mapping) else None


def _convert_blocks(message: Message, content: list[Any]) -> Iterator[Message]:
    blocks = {kind: [b for b in content if _get_block_type(b) == kind] for kind in _BLOCKS}
    for block in blocks["tool_result"]:
        yield {**block, "role": "tool", "tool_call_id": block.get("tool_use_id")}
    other_blocks = [block for block in content if _get_block_type(block) not in _BLOCKS]
    if other_blocks or not blocks["tool_result"]:
        yield {
            **message,
            "content": other_blocks,
            "reasoning": "".join(str(block.get("thinking", "")) for block in blocks["thinking"]),
            "tool_calls": [{**b, "arguments": b.get("input")} for b in blocks["tool_use"]],
        }
