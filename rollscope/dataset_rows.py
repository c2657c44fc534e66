"""The dataset row behind a group: its slice, and its encoding as JSON."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollscope.secrets import REDACTED, is_credential_name

SLICE_COLUMNS = (
    *("slice", "data_source", "task", "task_type", "task_name", "environment", "env", "env_name"),
    *("env_id", "env_class", "dataset", "dataset_name", "domain", "source"),
)
"""Column names that usually hold a row's task, in order of priority."""
MAX_SLICES = 1000
NO_SLICE = "(no slice)"
"""In `slice_signals`, the groups that have no slice, where others of their step have one."""
MAX_VALUE_LENGTH = 65_536
"""A longer string is stored as its size and hash."""
OMITTED_VALUE_PATTERN = r"<\w+ [\dx]+ sha256:[0-9a-f]{16}>"
"""Matches the result of `describe_object` for binary or large content."""

_TEXT_COLUMNS = ("task", "environment", "env", "source")
_DESCRIPTION = re.compile(r".{81}|\n|(?: \S+){5}| .*[.?:]$")
"""Matches a value of one of `_TEXT_COLUMNS` that is a task's text, and not its name."""
_MAX_DEPTH = 32
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_DATA_URL = re.compile(r"data:[\w/+.-]+;base64,")


class EncodedRow(NamedTuple):
    row_id: str
    prompt: str
    metadata: str


@dataclass(frozen=True)
class SourceRow:
    """A dataset row, as the dataset has it."""

    prompt_columns: Mapping[str, Any]
    """The columns that hold the prompt, before any template."""
    metadata: Mapping[str, Any]
    """All other columns."""

    def encode(self) -> EncodedRow:
        prompt, metadata = map(encode_json, (self.prompt_columns, self.metadata))
        return EncodedRow(_compute_hash((prompt + metadata).encode()), prompt, metadata)


def get_column(metadata: Mapping[str, Any], column: str) -> Any:
    """Return `column` of `metadata`, or None. A dotted name may select a nested field."""
    if column in metadata:
        return metadata[column]
    parent, _, child = column.partition(".")
    nested = metadata.get(parent)
    return get_column(nested, child) if child and isinstance(nested, Mapping) else None


def get_slice(metadata: Mapping[str, Any], slice_by: str | None = None) -> str | None:
    """Return the value of the column `slice_by`, or else of the first of `SLICE_COLUMNS`."""
    if slice_by:
        return format_slice(get_column(metadata, slice_by))
    for column in SLICE_COLUMNS:
        value = metadata.get(column)
        name = format_slice(value) if isinstance(value, str | int | float | np.number) else None
        if name and not (column in _TEXT_COLUMNS and _DESCRIPTION.search(name)):
            return name
    return None


def format_slice(value: Any) -> str | None:
    """Return `value` as a slice name, which is its text in the stored JSON. Blank means none."""
    value = convert_value(value)
    if value is None or value == "":
        return None
    return _replace_surrogates(value) if isinstance(value, str) else encode_json(value)


def describe_slice_overflow(column: str | None, value_count: int | None = None) -> str:
    """Return the message for a `column` with more than `MAX_SLICES` distinct values."""
    subject = f"The column '{column}'" if column else "The slice column"
    count = f"{value_count:,}" if value_count else f"over {MAX_SLICES:,}"
    return (
        f"{subject} has {count} distinct values, and a run can have at most {MAX_SLICES:,} "
        "slices. Slice by a column that many rows share, such as the task or the data source."
    )


def describe_missing_column(column: str, columns: Iterable[Any]) -> str:
    """Return the message for a `column` that is not among the dataset's `columns`."""
    names = ", ".join(sorted(map(str, columns))[:30])
    choices = f"Its columns are: {names}." if names else "No dataset columns were recorded."
    return f"The dataset has no column '{column}' to slice by. {choices}"


def encode_json(value: Any) -> str:
    """Return `value` as strict JSON, with credentials redacted and large values described."""
    text = json.dumps(convert_value(value), ensure_ascii=False, separators=(",", ":"))
    return _replace_surrogates(text)


def describe_object(value: Any) -> str:
    """Return text that depends on the content of `value`, such as an image, not on its address."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().float().numpy()
    if isinstance(value, np.generic):
        return str(value)
    if isinstance(value, bytes | bytearray) or hasattr(value, "tobytes"):
        content = value if isinstance(value, bytes | bytearray) else value.tobytes()
        shape = getattr(value, "shape", None) or getattr(value, "size", None) or [len(content)]
        kind = "image" if hasattr(value, "getpixel") else type(value).__name__
        return f"<{kind} {'x'.join(map(str, np.ravel(shape)))} sha256:{_compute_hash(content)}>"
    return _ADDRESS.sub("", str(value))


def _compute_hash(content: bytes | bytearray) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _replace_surrogates(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()


def convert_value(value: Any, depth: int = 0) -> Any:
    """Return `value`, at nesting `depth`, as the JSON types that `encode_json` writes."""
    if isinstance(value, str):
        if len(value) > MAX_VALUE_LENGTH or _DATA_URL.match(value):
            return f"<text {len(value)} sha256:{_compute_hash(value.encode(errors='replace'))}>"
        return value
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):  # Data frames use NaN for a missing value.
        return value if math.isfinite(value) else None if math.isnan(value) else json.dumps(value)
    if depth < _MAX_DEPTH and isinstance(value, Mapping):
        return {
            str(key): REDACTED
            if isinstance(item, str) and item and is_credential_name(str(key))
            else convert_value(item, depth + 1)
            for key, item in value.items()
        }
    if depth < _MAX_DEPTH and isinstance(value, list | tuple):
        if len(value) > MAX_VALUE_LENGTH:
            return f"<list {len(value)} sha256:{_compute_hash(repr(value).encode())}>"
        return [convert_value(item, depth + 1) for item in value]
    shape = getattr(value, "shape", None)
    if hasattr(value, "tolist") and shape is not None and len(shape) <= 1:
        return convert_value(value.tolist(), depth + 1)
    return describe_object(value)
