"""JSON Lines, and whole JSON documents: `trainer_state.json`, arrays and W&B tables."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from rollscope import InputError
from rollscope_core.readers.disk_list import LazyList
from rollscope_core.readers.json_rows import extract_records, read_object
from rollscope_core.readers.lines import LineReader
from rollscope_core.readers.rows import TableRow
from rollscope_core.readers.text import UNICODE_ENCODINGS, read_head, read_text
from workbench.importers import notebooks, rows
from workbench.importers.items import ImportedFile, Item, as_config, flatten_untrusted
from workbench.importers.number_parsing import parse_json

LIMIT_BYTES = 128 * 2**20
_LAST_COMMA = re.compile(r", ?\}$")
_CONFIGS = ("config", "args", "hyperparameters", "hparams")
_DEPTH, _SAMPLE, _SHORTEST_COLUMN = 3, 20, 5
_STATE_START = re.compile(r'[\s\ufeff]*\{.*"log_history"\s*:', re.DOTALL)
_STATE_SETTINGS = ("max_steps", "logging_steps", "num_train_epochs", "train_batch_size")


class JsonLines:
    """Each iteration resumes where the last ended."""

    def __init__(self, input_file: ImportedFile) -> None:
        self._input_file, self._lines = input_file, LineReader(input_file, UNICODE_ENCODINGS)

    def __iter__(self) -> Iterator[TableRow]:
        skip = self._input_file.report_skipped
        for line in self._lines:
            if not (text := line.text.strip().removesuffix(",")):
                continue
            fields = parse_json(text) or parse_json(_LAST_COMMA.sub("}", text))
            location = f"line {line.number}"
            if not isinstance(fields, dict):
                skip("lines that are not JSON" if line.ended else "truncated lines", location)
            elif "log_history" in fields:
                skip("summaries that repeat the history", location)
            else:
                yield TableRow(location, fields)


class JsonDocumentReader:
    continues = False

    def __init__(self, input_file: ImportedFile) -> None:
        self._input_file = input_file

    def read(self) -> Iterator[Item]:
        return _read_document(self._input_file)


def _read_document(input_file: ImportedFile) -> Iterator[Item]:
    path = input_file.path
    if _STATE_START.match(input_file.create_decoder().decode(read_head(path))):
        state = read_object(path)
        if isinstance(state.get("log_history"), list | LazyList):
            return _read_trainer_state(state, input_file)
    try:
        document = json.loads(read_text(path, limit_bytes=LIMIT_BYTES))
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:100]
        raise InputError(f"{path} is not valid JSON: {cause}. Copy it again.") from error
    input_file.report_progress(path.stat().st_size)
    if notebooks.is_notebook(document) or notebooks.is_stream_log(document):
        input_file.format = "notebook"
        read_items = (
            notebooks.read_notebook if isinstance(document, dict) else notebooks.read_stream_log
        )
        return read_items(document, input_file)
    settings, records = {}, _select_records(document, input_file)
    if isinstance(document, dict) and "global_step" in document and "trajectories" in document:
        records = [{"global_step": document["global_step"]} | record for record in records]
    elif isinstance(document, dict) and not records and rows.get_record_step(document) is not None:
        records = [document]
    elif isinstance(document, dict):
        input_file.format = input_file.format if records else "config"
        config = next(
            (document[key] for key in _CONFIGS if isinstance(document.get(key), dict)), {}
        )
        settings = config or {k: v for k, v in document.items() if not (records and _is_nested(v))}
    table_rows = (TableRow(f"record {n}", r) for n, r in enumerate(records, 1))
    return chain([as_config(settings)], rows.TableReader(input_file, table_rows).read())


def _read_trainer_state(state: dict[str, Any], input_file: ImportedFile) -> Iterator[Item]:
    input_file.format, history = "trainer-state", state["log_history"]
    size = input_file.path.stat().st_size

    def iterate_records() -> Iterator[TableRow]:
        for number, record in enumerate(history, 1):
            input_file.report_progress(size * number // len(history))
            if isinstance(record, dict):
                yield TableRow(f"record {number}", record)
        input_file.report_progress(size)

    settings = {key: state[key] for key in _STATE_SETTINGS if key in state}
    return chain([as_config(settings)], rows.TableReader(input_file, iterate_records()).read())


def _select_records(document: Any, input_file: ImportedFile) -> list[dict[str, Any]]:
    """Return the list of records in `document` with the most values of known metrics."""

    def score_table(records: list[dict[str, Any]]) -> tuple[int, int]:
        names = {
            str(name) for record in records[:_SAMPLE] for name in flatten_untrusted(record, "/")
        }
        known_count = sum(
            input_file.options.mappings.is_known(name.rpartition("/")[2]) for name in names
        )
        return known_count * len(records), len(records)

    return max(_find_tables(document, _DEPTH), key=score_table, default=[])


def _find_tables(node: Any, depth: int) -> Iterator[list[dict[str, Any]]]:
    """Yield the tables in `node`: lists of records, lists by metric, or records keyed by step."""
    listed_records = node if isinstance(node, list) else extract_records(node)
    if records := [record for record in listed_records if isinstance(record, dict)]:
        yield records
    if not isinstance(node, dict):
        return
    columns = {k: v for k, v in node.items() if isinstance(v, list) and v and not _is_nested(v[0])}
    longest = max(map(len, columns.values()), default=0)
    if longest >= _SHORTEST_COLUMN:
        even = {name: column for name, column in columns.items() if len(column) == longest}
        yield [dict(zip(even, row, strict=True)) for row in zip(*even.values(), strict=True)]
    if node and all(key.isdigit() and isinstance(value, dict) for key, value in node.items()):
        yield [{"step": key} | value for key, value in node.items()]
    elif depth:
        yield from (table for child in node.values() for table in _find_tables(child, depth - 1))


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict | list)
