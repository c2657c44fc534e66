"""Parsers of metrics that span several lines: a block for each step, or the rows of a table."""

import re

from workbench.importers import rows
from workbench.importers.items import MAX_NAME, ImportedFile, ScalarRecord
from workbench.importers.number_parsing import NUMBER, WRAPPER, parse_printed_number, parse_step

_HEADING = re.compile(
    r"(?:.{0,200}[\]|:-] )?[\W_]{0,80}(?:(?:training|global|train)[ _])?(?:step|iteration|iter)"
    r"[ :#=]{1,3}(\d{1,12})(?: ?(?:/|of) ?\d{1,12})?"
    r"(?: ?(?:metrics|summary|results|stats|completed?|finished))?[\W_]{0,80}",
    re.I,
)
_ENTRY = re.compile(
    rf"""( *)[^\w'"]{{0,6}}['"]?([A-Za-z][\w/@.() -]{{0,{MAX_NAME}}}?)['"]?"""
    rf"""\s*(?:[:=]|[\u2502|])\s*['"]?{WRAPPER}?({NUMBER})(%?)(?![\d.:]|\w{{3}})"""
)
_SECTION = re.compile(r"( *)([a-z_][\w@.-]{0,60}):")
_MAX_LINE_LENGTH, _MAX_ENTRIES = 300, 10_000
_CELLS = re.compile(r"\s*[\t|\u2502\u2503]\s*")


class BlockParser:
    """Parses a heading with the step, followed by one name and value per line, possibly nested."""

    def __init__(self, input_file: ImportedFile) -> None:
        self._is_known = input_file.options.mappings.is_known
        self._step: int | None = None
        self._stream: str | None = None
        self._values: dict[str, float] = {}
        self._sections: list[tuple[int, str]] = []
        self._prefix = ""

    def feed_line(self, text: str, stream: str | None) -> ScalarRecord | None:
        """Parse one line. Return the previous block if this line starts a new one."""
        if len(text) > _MAX_LINE_LENGTH:
            return None
        if ("tep" in text or "ter" in text or "STEP" in text) and (new := _HEADING.fullmatch(text)):
            done = self.close()
            self._step, self._stream, self._sections, self._prefix = int(new[1]), stream, [], ""
            return done
        if self._step is not None and stream == self._stream and len(self._values) < _MAX_ENTRIES:
            self._add_entry(text)
        return None

    def close(self) -> ScalarRecord | None:
        """Return the metrics of the current block. More of the same step may follow."""
        values, self._values = self._values, {}
        return ScalarRecord(self._step, values) if any(map(self._is_known, values)) else None

    def _add_entry(self, text: str) -> None:
        if re.fullmatch(r"\W*(?:\w+ )?(?:Results|Metrics|Timing)\W*", text, re.I):
            self._prefix = "validation/" if re.search("(?i)valid|eval", text) else ""
        elif (match := _SECTION.fullmatch(text.rstrip())) or (match := _ENTRY.match(text)):
            indent = len(match[1])
            self._sections = [section for section in self._sections if section[0] < indent]
            if match.re is _SECTION:
                self._sections.append((indent, match[2]))
                return
            name = "/".join([*(name for _, name in self._sections), match[2].strip()])
            self._values.setdefault(self._prefix + name, float(match[3]) / (100 if match[4] else 1))


class TableParser:
    """Parses a header whose first column is the step, and its rows among other output."""

    def __init__(self, input_file: ImportedFile) -> None:
        self._is_known = input_file.options.mappings.is_known
        self._names: list[str] = []
        self._has_delimiters = False
        """Whether tabs or bars separate its cells, rather than only spaces."""

    def feed_line(self, text: str) -> ScalarRecord | None:
        start = text.lstrip(" |\u2502\u2503")[:12]
        # A response that the log prints may begin with a number too.
        if (
            start[:1].isdigit()
            and self._names
            and bool(_CELLS.search(text.strip())) == self._has_delimiters
        ):
            return self._parse_row(_split_cells(text))
        if start[:4].lower() in ("step", "iter", "glob"):
            cells = _split_cells(text)
            if rows.is_step_name(cells[0]) and any(map(self._is_known, cells[1:])):
                self._names, self._has_delimiters = cells[1:], bool(_CELLS.search(text.strip()))
        return None

    def _parse_row(self, cells: list[str]) -> ScalarRecord | None:
        if len(cells) != len(self._names) + 1 or (step := parse_step(cells[0])) is None:
            return None
        values = zip(self._names, map(parse_printed_number, cells[1:]), strict=True)
        numbers = {name[:MAX_NAME]: value for name, value in values if value is not None}
        return (
            ScalarRecord(step, numbers)
            if 2 * len(numbers) > len(self._names) or self._has_delimiters
            else None
        )


def _split_cells(text: str) -> list[str]:
    text = text.strip(" |\u2502\u2503")
    cells = _CELLS.split(text)
    if len(cells) > 1:
        return cells
    return re.split(r"(?<!Training)(?<!Validation)(?<!/) +(?!/)", text)
