"""Finds the prompt and the answer among a record's fields."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NamedTuple

from rollscope import InputError
from rollscope.rollout_parser import DATASET_ANSWER_COLUMNS
from rollscope_core.readers.disk_list import LazyList, spill_to_disk
from rollscope_core.readers.rows import TableRow as Record
from rollscope_core.readers.rows import normalize_column_name

PROMPT_NAMES = ("prompt", "question", "problem", "text", "query", "input", "messages")
ANSWER_NAMES = (*DATASET_ANSWER_COLUMNS, "reward_model.ground_truth")


@dataclass(frozen=True)
class DatasetRow:
    prompt: str | list[dict[str, str]]
    """Text, or chat messages with a `role` and a `content`."""
    answer: str | None
    fields: dict[str, Any]
    """The whole source row."""
    index: int | None = None
    """Its index among the rows of its file."""
    prompt_column: str | None = None
    """The key in `fields` that holds the prompt."""
    source: str | None = None
    """The name of its dataset in the mixture."""

    @property
    def text(self) -> str:
        """The prompt, or its last message."""
        return self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]

    @property
    def is_conversational(self) -> bool:
        return not isinstance(self.prompt, str)

    def replace_text(self, text: str) -> "DatasetRow":
        if isinstance(self.prompt, str):
            return replace(self, prompt=text)
        return replace(self, prompt=[*self.prompt[:-1], self.prompt[-1] | {"content": text}])


def parse_rows(
    source_records: Iterable[Record],
    source: str,
    *,
    prompt_field: str | None,
    answer_field: str | None,
) -> Sequence[DatasetRow]:
    """Convert and validate all `source_records`, so that no row fails during training.

    An iterator is spooled to disk. A list stays in memory, since it may hold arbitrary objects.
    """
    names: dict[str, Any] = {}

    def iterate_nonblank_records() -> Iterator[tuple[str, Any]]:
        for location, fields in source_records:
            if not all(map(is_blank, fields.values())):
                names.update(dict.fromkeys(fields))
                yield location, fields

    records = (
        list(iterate_nonblank_records())
        if isinstance(source_records, list)
        else spill_to_disk(iterate_nonblank_records(), source)
    )
    if not records:
        raise InputError(f"{source} has no rows. Add at least one prompt, or change data.path.")
    table = _RecordTable(source, records, list(names))
    prompt_name = _find_column(table, "prompt", prompt_field, PROMPT_NAMES)
    prompt_name = prompt_name or _find_only_text_column(table, answer_field)
    answer_name = _find_column(table, "answer", answer_field, ANSWER_NAMES)

    normalized_names = {normalize_column_name(n) for n in (prompt_name, prompt_name.split(".")[0])}
    prompt_columns = [n for n in names if normalize_column_name(str(n)) in normalized_names]

    def parse_row(index: int) -> DatasetRow:
        location, fields = records[index]
        row_location = f"{source}, {location}"
        prompt = _parse_prompt(
            _get_field(fields, prompt_name, row_location), prompt_name, row_location
        )
        answer = (
            _parse_answer(_get_field(fields, answer_name, row_location)) if answer_name else None
        )
        # A final assistant message is the target response, not part of the prompt.
        if isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
            reply = prompt.pop()["content"]
            answer = answer if answer_name else reply
        column = next((name for name in prompt_columns if name in fields), None)
        return DatasetRow(prompt, answer, fields, index, column)

    for index in range(len(records)):
        parse_row(index)
    return LazyList(parse_row, range(len(records)))


class _RecordTable(NamedTuple):
    source: str
    records: Sequence[tuple[str, Any]]
    names: list[str]


def _get_field(fields: Any, name: str, row_location: str) -> Any:
    """Return the value of `name` in `fields`, ignoring case. Dots address nested fields."""
    if isinstance(fields, str) and fields.startswith("{"):
        fields = _parse_embedded_json(fields)
    if not isinstance(fields, Mapping):
        return None
    if name in fields:
        return fields[name]
    matches = [
        key for key in fields if normalize_column_name(str(key)) == normalize_column_name(name)
    ]
    if len(matches) > 1:
        raise InputError(
            f"{row_location}: both {' and '.join(matches)} could be '{name}'. Rename one."
        )
    if matches:
        return fields[matches[0]]
    head, dot, remainder = name.partition(".")
    return (
        _get_field(_get_field(fields, head, row_location), remainder, row_location) if dot else None
    )


def _find_column(
    table: _RecordTable, role: str, configured_name: str | None, default_names: tuple[str, ...]
) -> str | None:
    source, records, names = table
    present = {normalize_column_name(name) for name in names}
    candidate_names = [configured_name] if configured_name else default_names
    for name in candidate_names:
        if present.isdisjoint(
            {normalize_column_name(name), normalize_column_name(name.partition(".")[0])}
        ):
            continue
        if any(not is_blank(_get_field(fields, name, source)) for _, fields in records):
            return name
    if configured_name:
        raise InputError(
            f"{source} has no column '{configured_name}' with values. "
            f"Set data.{role}_field to one of: {_format_names(names)}."
        )
    return None


def _find_only_text_column(table: _RecordTable, answer_field: str | None) -> str:
    source, records, names = table
    excluded_names = {*ANSWER_NAMES, normalize_column_name(answer_field or ""), "id"}
    candidates = [
        name
        for name in names
        if normalize_column_name(name) not in excluded_names
        and any(_is_prompt_like(fields.get(name)) for _, fields in records[:1000])
    ]
    if len(candidates) != 1:
        raise InputError(
            f"Cannot determine the prompt column of {source}. Set data.prompt_field to "
            f"one of: {_format_names(names)}."
        )
    return candidates[0]


def _is_prompt_like(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], Mapping) and "role" in value[0]
    return isinstance(value, str) and any(character.isalpha() for character in value)


def _format_names(names: list[str]) -> str:
    return ", ".join(name[:60] for name in names[:40]) + (", ..." if len(names) > 40 else "")


def _parse_embedded_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _parse_prompt(value: Any, name: str, row_location: str) -> str | list[dict[str, str]]:
    if is_blank(value):
        raise InputError(
            f"{row_location}: '{name}' is missing or empty. Fill it in or delete the row."
        )
    if isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|content)"', value):
        value = _parse_embedded_json(value)
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        messages = [
            {key: _get_field(m, key, row_location) for key in ("role", "content")} for m in value
        ]
        if all(
            isinstance(field_value, str) for message in messages for field_value in message.values()
        ):
            return messages
    raise InputError(
        f"{row_location}: '{name}' is {str(value)[:60]}, not text or a list of messages "
        "with a text role and content. Correct the row, or set data.prompt_field to "
        "another column."
    )


def _parse_answer(value: Any) -> str | None:
    if is_blank(value):
        return None
    if isinstance(value, list) and len(value) == 1:
        return _parse_answer(value[0])
    if isinstance(value, float):
        value = Decimal(repr(value))
    if isinstance(value, Decimal):
        digits = f"{value:f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    if isinstance(value, bool | list | Mapping):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value).strip()


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | Mapping):
        return not value
    return value is None or value != value  # pandas writes a missing value as NaN.
