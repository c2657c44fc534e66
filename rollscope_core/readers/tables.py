"""The table reader for prompts, corpora and metrics, in Parquet, JSON or CSV."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollscope import InputError
from rollscope_core.readers import csv_rows, json_rows, text
from rollscope_core.readers.lines import InputFile
from rollscope_core.readers.rows import ColumnPredicate, TableRow

_BATCH_BYTES, _BATCH_ROWS = 2**24, 1024
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_table(source: InputFile, is_known: ColumnPredicate) -> Iterable[TableRow] | None:
    """Return the rows of `source`, or None if it is not a table.

    `is_known` identifies a CSV header.
    """
    path, start = source.path, text.read_head(source.path)
    if is_parquet(start):
        return read_parquet_rows(source)
    suffix, sample = get_format_suffix(path), source.create_decoder().decode(start).lstrip("\ufeff")
    if suffix in (".parquet", ".pq") and sample:
        raise InputError(f"{path} is not a Parquet file. Give it the extension of its format.")
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(sample):
        return json_rows.read_json(path)
    header = csv_rows.find_header(sample, is_known)
    first_line = next(islice(filter(str.strip, sample.splitlines()), 1), "")
    has_known_header = (
        header and header.known_count and len(header.names) > 1 and header.text == first_line
    )
    if header and (suffix in (".csv", ".tsv") or has_known_header):
        return csv_rows.CsvRows(source, header)
    if suffix in (".csv", ".tsv") and first_line:
        raise InputError(
            f"{path}: '{first_line[:60]}' is data, not a column name. Add a header row."
        )
    return None


def is_parquet(start: bytes) -> bool:
    return start.startswith(b"PAR1")


def get_format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix


def read_parquet_rows(source: InputFile) -> Iterator[TableRow]:
    with text.open_binary(source.path) as (stream, _):
        try:
            table, row_count = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False), 0
            metadata = table.metadata
            size = sum(
                metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups)
            )
            batch_size = min(_BATCH_ROWS, max(1, _BATCH_BYTES * metadata.num_rows // max(1, size)))
            for batch in table.iter_batches(batch_size=batch_size):
                for fields in batch.to_pylist():
                    row_count += 1
                    yield TableRow(f"row {row_count}", fields)
                source.report_progress(
                    source.path.stat().st_size * row_count // max(1, metadata.num_rows)
                )
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise InputError(
                f"{source.path} is a damaged or truncated Parquet file. Copy it again."
            ) from error
