"""Values and query results as text. Whatever the data holds stays text."""

import csv
import io
import json
import math
import re
from typing import Any

from diagnosis.rules import BY_NAME
from rollscope.strict_json import to_strict_json
from store.sql.console import QueryResult

ABSENT = "\N{EN DASH}"
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMERAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def format_number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return ABSENT
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "inf" if value > 0 else "-inf"
    if isinstance(value, int):
        return str(value)
    if 10**digits - 0.5 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value + 0.0:.{digits}g}"


def format_fixed(value: float | None) -> str:
    """Two decimals where that loses little, so that a column lines up."""
    if value is not None and abs(value) < 1000:
        return f"{round(value, 2) + 0.0:.2f}"
    return format_number(value)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def format_latency(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    if 0 < seconds < 1e-4:
        return "<0.1 ms"
    return (
        f"{format_number(1000 * seconds)} ms" if seconds < 0.9995 else f"{format_number(seconds)} s"
    )


def format_setting(value: Any) -> str:
    """Format `value` as it would be written after `key=`."""
    return value if isinstance(value, str) else json.dumps(value)


def get_rule_title(name: str) -> str:
    return BY_NAME[name].title if name in BY_NAME else name


def format_cell(value: Any) -> str:
    """NULL, NaN and infinity are each spelt out."""
    if value is None:
        return "NULL"
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:.6g}"
    return format_setting(to_strict_json(value))


def to_json(result: QueryResult) -> str:
    rows = [dict(zip(result.columns, row, strict=True)) for row in result.rows]
    return json.dumps(to_strict_json(rows), allow_nan=False)


def is_formula(text: str) -> bool:
    """Return whether a spreadsheet would evaluate `text`."""
    return bool(_FORMULA.match(text)) and not _NUMERAL.fullmatch(text)


def to_csv(result: QueryResult) -> str:
    """NULL is an empty field. Text that a spreadsheet would evaluate gets a leading apostrophe."""

    def format_field(value: Any) -> str:
        if isinstance(value, str):
            return f"'{value}" if is_formula(value) else value
        return "" if value is None else format_setting(to_strict_json(value))

    text = io.StringIO()
    csv.writer(text).writerows(map(format_field, row) for row in [result.columns, *result.rows])
    return text.getvalue()
