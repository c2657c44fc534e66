"""A streaming reader of JSON rows: concatenated values, or the items of an array of any size."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from rollscope import InputError
from rollscope_core.readers.disk_list import LazyList, spill_to_disk
from rollscope_core.readers.rows import TableRow
from rollscope_core.readers.text import open_text

_RECORD_LIST_KEYS = (
    "log_history",
    "history",
    "data",
    "rows",
    "records",
    "items",
    "prompts",
    "metrics",
    "logs",
)
_MAX_VALUE_BYTES = 512 * 2**20
_READ_AHEAD = 2**20
_MAX_LITERAL_LENGTH = 16
"""Truncation inside `-Infinity` or an escape is reported at most this many characters earlier."""
_SEPARATORS = re.compile(r"[\s,\ufeff\x1a]*")
_CHAT = re.compile(r'\[\s*\{\s*"(?:role|content)"\s*:')


def read_json(path: Path) -> Iterator[TableRow]:
    """Yield the rows of `path`.

    A single wrapper object, such as {"data": [...]}, yields its records.
    """
    with open_text(path) as text:
        values = _iterate_values(_JsonStream(text, path))
        first, second = next(values, None), next(values, None)
        if first and not second:
            wrapped = (
                TableRow(f"row {n}", item)
                for n, item in enumerate(extract_records(first.fields), 1)
            )
            if record := next(wrapped, None):
                yield from chain([record], wrapped)
                return
        if first and isinstance(first.fields, dict):
            fields = {k: list(v) if isinstance(v, LazyList) else v for k, v in first.fields.items()}
            first = TableRow(first.location, fields)
        yield from chain(filter(None, (first, second)), values)


def read_object(path: Path) -> dict[str, Any]:
    """Read `path`, which holds one JSON object of any size. Large arrays are spilled to disk."""
    with open_text(path) as text:
        stream = _JsonStream(text, path)
        members = stream.read_members()
        if stream.peek_character():
            raise stream.build_syntax_error("Extra data")
        return members


def extract_records(document: Any) -> Iterable[Any]:
    """Return the records in `document`, including row- (W&B, pandas) and column-oriented tables."""
    if not isinstance(document, dict):
        return []
    lists = {name: value for name, value in document.items() if isinstance(value, list | LazyList)}
    if "columns" in lists and "data" in lists:
        names = list(map(str, lists["columns"]))
        return (dict(zip(names, r, strict=False)) for r in lists["data"] if isinstance(r, list))
    for name in _RECORD_LIST_KEYS:
        if any(isinstance(item, dict | str | list) for item in lists.get(name, ())):
            return lists[name]
    is_columnar = (
        len(lists) == len(document) and len({len(column) for column in lists.values()}) == 1
    )
    if is_columnar and not any(isinstance(column[0], dict) for column in lists.values() if column):
        return (dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))
    return []


def _iterate_values(stream: "_JsonStream") -> Iterator[TableRow]:
    if stream.peek_character() == "[" and not stream.is_at(_CHAT):
        for number, value in enumerate(stream.iterate_items(numbered=True), 1):
            yield TableRow(f"row {number}", value)
        if stream.peek_character():
            raise stream.build_syntax_error("Extra data")
    elif stream.peek_character() == "{" and not stream.is_value_buffered():
        yield TableRow(stream.location, stream.read_members())
    while stream.peek_character():
        yield TableRow(stream.location, stream.read_value())


class _JsonStream:
    """A streaming JSON parser, since a corpus may be one array of 14 GB."""

    def __init__(self, text: TextIO, path: Path) -> None:
        self._text, self._path = text, path
        self._decoder = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys)
        self._buffer, self._position, self._counted_position = text.read(2 * _READ_AHEAD), 0, 0
        self._line, self._row, self._is_at_eof = 1, 0, False

    @property
    def location(self) -> str:
        return f"row {self._row}" if self._row else f"line {self._line}"

    def peek_character(self) -> str:
        """Return the next character other than whitespace or a comma, or "" at end of file."""
        while True:
            self._position = (
                gap.end()
                if (gap := _SEPARATORS.match(self._buffer, self._position))
                else self._position
            )
            self._line += self._buffer.count("\n", self._counted_position, self._position)
            self._counted_position = self._position
            if len(self._buffer) - self._position >= _READ_AHEAD or not self._fill_buffer(
                _READ_AHEAD
            ):
                return self._buffer[self._position : self._position + 1]

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        return pattern.match(self._buffer, self._position) is not None

    def is_value_buffered(self) -> bool:
        try:
            self._decoder.raw_decode(self._buffer, self._position)
        except (ValueError, RecursionError) as error:
            return not self._is_buffer_truncation(error)
        return True

    def read_value(self) -> Any:
        self.peek_character()
        while True:
            try:
                value, self._position = self._decoder.raw_decode(self._buffer, self._position)
                return value
            except (ValueError, RecursionError) as error:
                if not self._is_buffer_truncation(error):
                    is_too_deep = isinstance(error, RecursionError)
                    cause = "nested too deeply" if is_too_deep else getattr(error, "msg", error)
                    raise self.build_syntax_error(str(cause)) from error
                if len(self._buffer) >= _MAX_VALUE_BYTES:
                    raise InputError(
                        f"{self._path}, {self.location}: not valid JSON, or one value "
                        f"of over {_MAX_VALUE_BYTES // 2**20} MiB. Correct it, or write "
                        "one record to a line."
                    ) from error
                self._fill_buffer(len(self._buffer))

    def iterate_items(self, numbered: bool = False) -> Iterator[Any]:
        """Yield the items of an array.

        If `numbered`, errors give the item's row instead of its line.
        """
        self._expect_character("[")
        while self.peek_character() != "]":
            self._row += numbered
            yield self.read_value()
        self._expect_character("]")

    def read_members(self) -> dict[str, Any]:
        self._expect_character("{")
        members = {}
        while self.peek_character() != "}":
            if self.peek_character() != '"':
                raise self.build_syntax_error("Expecting a name in double quotes")
            if (name := self.read_value()) in members:
                raise self.build_syntax_error(f"the key '{name}' appears twice")
            self._expect_character(":")
            members[name] = (
                self._read_array() if self.peek_character() == "[" else self.read_value()
            )
        self._expect_character("}")
        return members

    def build_syntax_error(self, cause: str) -> InputError:
        return InputError(
            f"{self._path}, {self.location}: not valid JSON ({cause[:80]}). Correct or "
            "delete it, or copy the file again if it is truncated."
        )

    def _read_array(self) -> Any:
        return (
            self.read_value()
            if self.is_value_buffered()
            else spill_to_disk(self.iterate_items(), self._path)
        )

    def _expect_character(self, character: str) -> None:
        if self.peek_character() != character:
            raise self.build_syntax_error(f"Expecting '{character}'")
        self._position += 1

    def _is_buffer_truncation(self, error: Exception) -> bool:
        """Return whether `error` may be due only to the end of the buffer."""
        if self._is_at_eof or not isinstance(error, json.JSONDecodeError):
            return False
        return error.pos > len(self._buffer) - _MAX_LITERAL_LENGTH or error.msg.startswith(
            "Unterminated"
        )

    def _fill_buffer(self, size: int) -> bool:
        if more := "" if self._is_at_eof else self._text.read(size):
            self._buffer = self._buffer[self._position :] + more
            self._position = 0
            self._counted_position = 0
        self._is_at_eof = not more
        return bool(more)


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        duplicate = next(key for key, value in pairs if fields.pop(key, pairs) is pairs)
        raise ValueError(f"the key '{duplicate}' appears twice")
    return fields
