"""Conversion of the values in a rollout dictionary to text and numbers."""

import json
from collections.abc import Mapping
from typing import Any

from rollscope.dataset_rows import describe_object
from rollscope.errors import InputError

MAX_INTEGER = 2**31 - 1


def as_text(value: Any) -> str | None:
    """Convert `value` to text.

    Chat messages are joined, with role prefixes if there are several.
    """
    if value is None:
        return None
    if not isinstance(value, str):
        value = value.tolist() if hasattr(value, "tolist") else value
    if is_conversation(value):
        messages: Any = value
        lines = [(item["role"], as_text(item.get("content")) or "") for item in messages]
        value = "\n".join(f"{role}: {text}" if len(lines) > 1 else text for role, text in lines)
    elif isinstance(value, Mapping | list | tuple):
        value = json.dumps(value, default=describe_object, ensure_ascii=False)
    text = value if isinstance(value, str) else describe_object(value)
    return text.encode(errors="replace").decode()


def is_conversation(value: Any) -> bool:
    """Return whether `value` is a nonempty list of chat messages."""
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(item, Mapping) and "role" in item for item in value)
    )


def parse_number(fields: Mapping[str, Any], name: str) -> float | None:
    try:
        return None if fields.get(name) is None else float(fields[name])
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"`{name}` is {str(fields[name])[:40]!r}, and must be a number") from error


def parse_integer(fields: Mapping[str, Any], name: str) -> int | None:
    number = parse_number(fields, name)
    if number is not None and not (abs(number) <= MAX_INTEGER and number.is_integer()):
        raise InputError(f"`{name}` is {number:g}, and must be an integer below 2^31")
    return None if number is None else int(number)
