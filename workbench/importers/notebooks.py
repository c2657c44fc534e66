"""Jupyter notebooks, and Kaggle's logs: console output and HTML tables kept inside JSON."""

from collections.abc import Iterator
from html.parser import HTMLParser
from typing import Any

from rollscope_core.readers.lines import Line
from workbench.importers.console import ConsoleParser
from workbench.importers.console_config import ConfigFinder
from workbench.importers.items import ImportedFile, Item


def is_notebook(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("cells"), list)


def is_stream_log(document: Any) -> bool:
    first = document[0] if isinstance(document, list) and document else None
    return isinstance(first, dict) and "stream_name" in first and "data" in first


def read_notebook(document: dict[str, Any], input_file: ImportedFile) -> Iterator[Item]:
    """Yield the config from each cell's code, and the steps from its output."""
    console = ConsoleParser(input_file)
    for number, cell in enumerate(_filter_objects(document["cells"]), 1):
        finder = ConfigFinder()
        code = (
            _join_text(cell.get("source")).splitlines() if cell.get("cell_type") == "code" else []
        )
        yield from filter(None, (finder.feed_line(line.partition(" #")[0], None) for line in code))
        output_text = "".join(map(_output_text, _filter_objects(cell.get("outputs"))))
        yield from _feed_text(console, number, output_text + "\n")
    yield from console.flush_records()


def read_stream_log(chunks: Any, input_file: ImportedFile) -> Iterator[Item]:
    """Kaggle keeps stdout and stderr as chunks, which need not end with a line."""
    console = ConsoleParser(input_file)
    yield from _feed_text(
        console, 1, "".join(_join_text(chunk.get("data")) for chunk in _filter_objects(chunks))
    )
    yield from console.flush_records()


def _feed_text(console: ConsoleParser, number: int, text: str) -> Iterator[Item]:
    for line in text.splitlines():
        yield from console.feed_line(Line(number, line))


def _filter_objects(items: Any) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _join_text(value: Any) -> str:
    return "".join(map(str, value)) if isinstance(value, list) else str(value or "")


def _output_text(output: dict[str, Any]) -> str:
    if output.get("output_type") == "error":
        frames = "".join(
            f"  {line}\n" for line in _join_text(output.get("traceback")).splitlines()[1:-1]
        )
        error_line = f"{output.get('ename')}: {output.get('evalue')}"
        return f"Traceback (most recent call last):\n{frames}{error_line}\n"
    display_data = output.get("data")
    if isinstance(display_data, dict) and "text/html" in display_data:
        tables = _HtmlTableParser()
        tables.feed(_join_text(display_data["text/html"]))
        return "".join("\t".join(row) + "\n" for row in tables.rows)
    return _join_text(output.get("text"))


class _HtmlTableParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.rows: list[list[str]] = []
        self._in_cell = False

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th") and self.rows:
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag: str) -> None:
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data: str) -> None:
        if self._in_cell and self.rows[-1]:
            self.rows[-1][-1] += " ".join(data.split())
