"""Numbers as logs print them and as spreadsheets save them."""

import json
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from rollscope import InputError
from workbench.importers.items import MAX_STEP

_FINITE = r"(?:\d{1,400}(?:\.\d{0,400})?|\.\d{1,400})(?:[eE][-+]?\d{1,4})?"
NUMBER = rf"[-+]?(?:{_FINITE}|(?i:nan|inf(?:inity)?))"
WRAPPER = r"(?:(?:np\.|numpy\.|torch\.)?(?:float|int|tensor|array)\d{0,2}\(\[?['\"]?)"
_PRINTED = re.compile(rf"\s{{0,9}}{WRAPPER}?({NUMBER})(?![\w.])")
_GROUPING = re.compile("[ \u00a0\u202f\u2009'\u2019]")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_SHAPED = {
    mark: re.compile(
        rf"[-+]?(?:\d*|[1-9]\d{{0,2}}(?:\{other}\d{{2,3}})*\{other}\d{{3}})(?:\{mark}\d*)?(?:[eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_BLANK = {"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none"}


def parse_printed_number(text: str) -> float | None:
    """Parse the number at the start of `text`, also inside `np.float64(...)` or `tensor(...)`."""
    match = _PRINTED.match(text)
    return float(match[1]) if match else None


def parse_number(value: Any) -> float | None:
    """Convert a JSON or Parquet `value` to a float. Trainers quote numbers, and W&B quotes NaN."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        wrapper_match = isinstance(value, str) and re.match(WRAPPER, value)
        return parse_printed_number(value) if wrapper_match else None


def parse_step(value: Any) -> int | None:
    """Parse a step number, including ms-swift's `12/438`."""
    step = parse_number(value.partition("/")[0] if isinstance(value, str) else value)
    return int(step) if step is not None and 0 <= step < MAX_STEP and step.is_integer() else None


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _BLANK)


class CellParser:
    """Parses numeric cells. An ambiguous `1,234` follows the unambiguous cells of `sample`."""

    def __init__(self, sample: Iterable[str], decimal: str | None) -> None:
        tidy = (_normalize_cell(cell) for cell in sample if len(cell) < 64)
        votes = {marks[0] for cell in tidy if len(marks := _list_decimal_marks(cell)) == 1}
        self._mark = decimal or (votes.pop() if len(votes) == 1 else None)

    def parse_cell(self, cell: str, location: str) -> float | None:
        if self._mark != "," or "." not in cell:
            try:
                return float(cell)
            except ValueError:
                if len(cell) >= 64:
                    return None
        text, scale = _normalize_cell(cell), 0.01 if cell.rstrip().endswith("%") else 1
        marks = _list_decimal_marks(text)
        if len(marks) == 2 and "," in text and not self._mark:
            raise InputError(
                f"{location}: {cell} has either a decimal comma or a thousands separator. "
                "Specify which with --decimal , or --decimal ."
            )
        if not marks:
            return parse_number(text)
        mark = self._mark if self._mark in marks else marks[0]
        value = parse_number(text.replace("," if mark == "." else ".", "").replace(",", "."))
        return None if value is None else value * scale


def _normalize_cell(cell: str) -> str:
    text = _GROUPING.sub("", unicodedata.normalize("NFKC", cell))
    text = text.replace("\u2212", "-").removesuffix("%")
    text = f"-{text[:-1]}" if text.endswith("-") else text
    return f"-{text[1:-1]}" if text[:1] + text[-1:] == "()" else text


def _list_decimal_marks(text: str) -> list[str]:
    """Return the decimal marks under which `text` is a valid number."""
    if _EITHER.fullmatch(text):
        return [".", ","]
    matching_marks = [mark for mark, shape in _SHAPED.items() if shape.fullmatch(text)]
    return matching_marks if any(character.isdigit() for character in text) else []


def parse_json(text: str) -> Any:
    """Parse `text`, or return None if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def is_container_record(record: Any) -> bool:
    """Docker keeps each line of console output as a JSON object."""
    return isinstance(record, dict) and isinstance(record.get("log"), str) and "stream" in record
