"""Detection of table footers: totals, notes and Markdown fences."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

NumberedCells = tuple[int, list[str]]
"""A row's line number and its cells."""
FooterCheck = Callable[[str], bool]
"""Takes the location of a footer's first row, and returns whether to drop the footer."""

_LABEL = re.compile(
    r"(?:(?:grand|sub)[ -]?)?"
    r"(?:totals?|totale|totaal|sum|summe|gesamt|average|avg|mean|count|итого|合计|总计|合計)"
    r"(?: (?:of )?(?:rows|records|items|prompts|questions|count))?\s*[:=]?\s*(?:\d[\d.,]*)?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+$€£]?\d[\d.,' ]*(?:%| \w+)?|=\w+\(.*\)")
_MAX_FOOTER_ROWS = 10


def find_footer_start(lines: Sequence[NumberedCells]) -> int:
    """Return the index of the footer's first row, or `len(lines)` if there is no footer."""
    start = len(lines)
    for index in reversed(range(max(1, len(lines) - _MAX_FOOTER_ROWS), len(lines))):
        cells = lines[index][1]
        if (
            _get_nonempty_cells(cells) == ["```"]
            or _is_total(cells, lines[:index])
            or _is_notes_start(lines, index)
        ):
            start = index
        elif len(_get_nonempty_cells(cells)) > 1 or start < len(lines):
            break
    return start


def _get_nonempty_cells(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell]


def _is_total(cells: list[str], previous_lines: Sequence[NumberedCells]) -> bool:
    label, *values = _get_nonempty_cells(cells)
    if not _LABEL.fullmatch(label) or not all(map(_NUMBER.fullmatch, values)):
        return False
    column = cells.index(label)
    is_word_counts = Counter(
        row[column].isalpha() for _, row in previous_lines if column < len(row)
    )
    if is_word_counts[True] <= is_word_counts[False] or not label.isalpha():
        return True
    # In a column of words the label may be data, unless its number is the row count or the sum.
    numbers = (
        float(row[-1]) for _, row in previous_lines if re.fullmatch(r"-?\d+(\.\d+)?", row[-1])
    )
    return bool(values) and values[-1] in (str(len(previous_lines)), f"{sum(numbers):.12g}")


def _is_notes_start(lines: Sequence[NumberedCells], index: int) -> bool:
    """Return whether row `index` is a single cell after an empty row, below multi-column rows."""
    (number, cells), (previous, before) = lines[index], lines[index - 1]
    gap = number - previous - sum(cell.count("\n") for cell in before) > 1
    return (
        gap
        and len(_get_nonempty_cells(cells)) == 1
        and all(len(row) > 1 for _, row in lines[:index])
    )
