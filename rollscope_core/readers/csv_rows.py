"""A reader of CSV and TSV, including spreadsheet exports. DuckDB parses the rows."""

import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

import duckdb

from rollscope import InputError
from rollscope_core.readers.lines import MAX_LINE_BYTES, InputFile, Line, LineReader
from rollscope_core.readers.rows import ColumnPredicate, TableRow
from store.read import connection

_DELIMITERS, _NO_DELIMITER = ",;\t|", "\x1f"
_TITLE_ROWS = 30
_NUMBER = re.compile(r"[-+\u2212(]?[\d.,][\d.,eE+\-% )]*")
_CHUNK_CHARACTERS = 4 * 2**20
_SPARE_COLUMNS = 64
_SENTINEL = "\x1e"
"""A sentinel last row. DuckDB reports no unclosed quote, but the sentinel then goes missing."""
_PARSE = f"""
    FROM read_csv(?, delim = ?, columns = ?, header = false, auto_detect = false, quote = '"',
                  escape = '"', new_line = '\\n', null_padding = true, parallel = false,
                  max_line_size = {MAX_LINE_BYTES}, buffer_size = {2 * MAX_LINE_BYTES})"""


class CsvHeader(NamedTuple):
    text: str
    delimiter: str
    names: list[str]
    known_count: int
    """The number of `names` that the caller recognizes."""
    precedes_numbers: bool


def find_header(sample: str, is_known: ColumnPredicate) -> CsvHeader | None:
    """Return the line of `sample` with the most names that `is_known` accepts, or else the first
    with several columns. Title lines may precede it.
    """
    lines = [
        line
        for line in re.split("[\r\n]", sample.lstrip("\ufeff"), maxsplit=4 * _TITLE_ROWS)
        if line.strip()
    ]
    lines = [line for line in lines[:_TITLE_ROWS] if not re.fullmatch(r'(?i)"?sep=."?', line)]
    candidates = []
    for index, line in enumerate(lines):
        for delimiter in [d for d in _DELIMITERS if d in line] or [_NO_DELIMITER]:
            names = _split_cells(line, delimiter)
            known_count = sum(is_known(name[:400]) for name in names if name)
            if names and (known_count or not any(map(_NUMBER.fullmatch, names))):
                next_cells = (
                    c for row in lines[index + 1 : index + 3] for c in _split_cells(row, delimiter)
                )
                header = CsvHeader(
                    line, delimiter, names, known_count, any(map(_NUMBER.fullmatch, next_cells))
                )
                rank = (
                    known_count,
                    len(names) if known_count else len(names) > 1,
                    -index,
                    len(names),
                )
                candidates.append((rank, header))
    return max(candidates)[1] if candidates else None


def _split_cells(line: str, delimiter: str) -> list[str]:
    """Split one `line` into cells, accurately enough to evaluate it as a header."""
    cells = re.findall(
        rf'\s*?(?:"((?:[^"]|"")*)" *|([^{delimiter}]*))[{delimiter}]', line + delimiter
    )
    return _trim_cells(
        [quoted_cell.replace('""', '"') or unquoted_cell for quoted_cell, unquoted_cell in cells]
    )


def _trim_cells(cells: list[str], verbatim: Collection[int] = ()) -> list[str]:
    if not any(map(str.strip, cells)):
        return []
    cells = [cell if index in verbatim else cell.strip() for index, cell in enumerate(cells)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


class CsvRows:
    """An incremental reader. Each iteration resumes where the last ended, even in a quoted cell."""

    def __init__(
        self, source: InputFile, header: CsvHeader, is_verbatim: ColumnPredicate | None = None
    ) -> None:
        """Columns that `is_verbatim` accepts keep their whitespace, unless the header is padded."""
        if duplicates := [
            name for name, count in Counter(header.names).items() if name and count > 1
        ]:
            raise InputError(f"{source.path}: duplicate column name '{duplicates[0]}'. Rename one.")
        self.header, self._source = header, source
        self._lines, self._past_header = LineReader(source), False
        self._buffered_lines: list[Line] = []
        is_padded = all(cell != cell.strip(" ") for cell in header.text.split(header.delimiter)[1:])
        names = enumerate(header.names) if is_verbatim and not is_padded else ()
        self._verbatim = {index for index, name in names if is_verbatim and is_verbatim(name)}

    def __iter__(self) -> Iterator[TableRow]:
        return (self.build_row(number, cells) for number, cells in self.iterate_cells())

    def build_row(self, number: int, cells: list[str]) -> TableRow:
        names = self.header.names
        if len(cells) > len(names):
            raise InputError(
                f"{self._source.path}, line {number}: {len(cells)} cells under a header of "
                f"{len(names)}. Quote the cells that hold the separator, or save with semicolons."
            )
        padded_cells = cells + [""] * (len(names) - len(cells))
        return TableRow(
            f"line {number}", {n: cell for n, cell in zip(names, padded_cells, strict=True) if n}
        )

    def iterate_cells(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's first line number and cells, omitting blank rows and trailing blanks."""
        lines, size = iter(self._lines), 0
        if not self._past_header:
            self._past_header = any(
                line.text == self.header.text for line in islice(lines, 4 * _TITLE_ROWS)
            )
        with connection.connect_in_memory(threads=1) as db:
            for line in lines:
                self._buffered_lines.append(line)
                if (size := size + len(line.text)) > _CHUNK_CHARACTERS:
                    yield from self._parse_buffer(db, expects_more=size < MAX_LINE_BYTES)
                    size = sum(len(line.text) for line in self._buffered_lines)
            yield from self._parse_buffer(db, expects_more=self._source.growing)

    def _parse_buffer(
        self, db: connection.Connection, expects_more: bool
    ) -> Iterator[tuple[int, list[str]]]:
        """Parse the buffered lines.

        If `expects_more`, a row with an unclosed quote stays buffered.
        """
        lines, line_index = self._buffered_lines, 0
        *rows, last = self._read_csv(db, lines) or [[]]
        is_closed = last[:1] == [_SENTINEL]  # Otherwise DuckDB dropped or truncated the open row.
        for row in rows:
            while not lines[line_index].text:
                line_index += 1
            cells = _trim_cells([cell or "" for cell in row], self._verbatim)
            first = lines[line_index]
            line_index += 1 + sum(cell.count("\n") for cell in row if cell)
            # Concatenated exports repeat their header.
            if cells and cells != self.header.names:
                yield first.number, self._drop_truncated_cell(cells, lines[line_index - 1])
        self._buffered_lines = [] if is_closed else lines[line_index:]
        if self._buffered_lines and not expects_more:
            raise self._build_quote_error(
                [line for line in self._buffered_lines if line.text.count('"') % 2]
            )

    def _read_csv(self, db: connection.Connection, lines: list[Line]) -> list[list[str | None]]:
        width = len(self.header.names) + _SPARE_COLUMNS
        columns = {f"c{index}": "VARCHAR" for index in range(width)}
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", errors="replace") as chunk:
            chunk.write("".join(f"{line.text}\n" for line in lines) + f"{_SENTINEL}\n")
            chunk.flush()
            try:
                rows = db.execute(_PARSE, [chunk.name, self.header.delimiter, columns]).fetchall()
            except duckdb.InvalidInputException as error:
                line_match = re.search(r"Original Line: (.*)", str(error))
                start = (
                    i
                    for i, x in enumerate(lines)
                    if line_match and x.text.startswith(line_match[1])
                )
                raise self._build_quote_error(lines[next(start, 0) :]) from error
        return [list(row) for row in rows]

    def _drop_truncated_cell(self, cells: list[str], last: Line) -> list[str]:
        """Drop the last of `cells` if the file was truncated inside it, as it may lack digits."""
        separators = last.text.count(self.header.delimiter)
        if (
            last.ended
            or self._source.errors == "strict"
            or separators >= len(self.header.names) - 1
        ):
            return cells
        self._source.report_skipped("truncated values", f"line {last.number}")
        return cells[:separators]

    def _build_quote_error(self, lines: list[Line]) -> InputError:
        number = next((line.number for line in lines if line.text), 0)
        return InputError(
            f"{self._source.path}, line {number}: a quoted cell is not closed properly. Put the "
            'whole cell in quotes, and write each quote inside it twice ("").'
        )
