"""Reading a file, or a hub dataset through `datasets`, which runs no dataset's own code."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rollscope import InputError
from rollscope_core.readers.csv_rows import CsvRows
from rollscope_core.readers.disk_list import spill_to_disk
from rollscope_core.readers.lines import InputFile, LineReader
from rollscope_core.readers.rows import TableRow as Record
from rollscope_core.readers.rows import normalize_column_name
from rollscope_core.readers.tables import read_table
from trainer.datafiles.footers import FooterCheck, find_footer_start
from trainer.datafiles.rows import ANSWER_NAMES, PROMPT_NAMES, DatasetRow, parse_rows

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_ENDING = re.compile(r"\.(txt|[ct]sv|jsonl?|ndjson|parquet|pq|arrow|gz|zip|xlsx?)$", re.I)
_BATCH_ROWS = 256


def load_rows(
    source: str,
    *,
    subset: str | None = None,
    split: str = "train",
    prompt_field: str | None = None,
    answer_field: str | None = None,
    is_footer: FooterCheck = lambda _: True,
) -> Sequence[DatasetRow]:
    """Load the rows of `source`. `subset` and `split` apply only to datasets, not to files."""
    path = Path(source).expanduser()
    on_hub = not path.exists() and _HUB_NAME.fullmatch(source) and not _FILE_ENDING.search(source)
    if on_hub or path.is_dir():
        records = read_dataset(source if on_hub else str(path), subset, split)
    else:
        records = _read_file(source, prompt_field, is_footer)
    return parse_rows(records, source, prompt_field=prompt_field, answer_field=answer_field)


def _read_file(source: str, prompt_field: str | None, is_footer: FooterCheck) -> Iterable[Record]:
    path = Path(source).expanduser()
    known_names = {*PROMPT_NAMES, *ANSWER_NAMES, normalize_column_name(prompt_field or "prompt")}
    table = read_table(InputFile(path), lambda name: normalize_column_name(name) in known_names)
    if isinstance(table, CsvRows):
        table = _drop_footer(table, source, is_footer)
    elif table is None:
        lines = enumerate(LineReader(InputFile(path)), 1)
        table = (Record(f"line {number}", line.text.strip()) for number, line in lines)
    return (
        Record(location, _parse_fields(value, f"{source}, {location}")) for location, value in table
    )


def _drop_footer(table: CsvRows, source: str, is_footer: FooterCheck) -> Iterable[Record]:
    if not table.header.known_count:
        for name in table.header.names:
            if len(name.split()) > 3 or name.endswith(("?", ".", "!")):
                raise InputError(
                    f"{source}: '{name[:60]}' looks like data, not a column name. Add a header "
                    "such as prompt,answer, or name the column with data.prompt_field."
                )
    lines = spill_to_disk(table.iterate_cells(), source)
    end = find_footer_start(lines)
    if end < len(lines) and not is_footer(f"{source}, line {lines[end][0]}"):
        end = len(lines)
    return (table.build_row(number, cells) for number, cells in lines[:end])


def _parse_fields(value: object, location: str) -> dict:
    if isinstance(value, dict):
        return value
    if isinstance(value, str | list):
        return {"prompt": value}
    raise InputError(
        f"{location}: {json.dumps(value)[:60]} is not a record. "
        'Write each as an object, such as {"prompt": "..."}.'
    )


def read_dataset(source: str, subset: str | None, split: str) -> Iterable[Record]:
    try:
        dataset = _load_split(source, subset, split).with_format("arrow")
    except InputError:
        raise
    except Exception as error:  # `datasets` raises a dozen unrelated types for bad input.
        cause = " ".join(str(error.__cause__ or error).split())[:300].rstrip(".")
        raise InputError(
            f"Cannot load the dataset '{source}': {cause}. Check data.path, data.subset and "
            "data.split, and the network; or point data.path at a local file."
        ) from error
    rows = (fields for batch in dataset.iter(_BATCH_ROWS) for fields in batch.to_pylist())
    return (Record(f"row {n}", fields) for n, fields in enumerate(rows, 1))


def _load_split(source: str, subset: str | None, split: str) -> Any:
    import datasets

    if any((Path(source) / name).is_file() for name in ("dataset_dict.json", "state.json")):
        saved_dataset = datasets.load_from_disk(source)
        if not isinstance(saved_dataset, datasets.DatasetDict):
            return saved_dataset
        _check_split(source, split, [str(name) for name in saved_dataset])
        return saved_dataset[split]
    builder = datasets.load_dataset_builder(source, subset)
    _check_split(source, split, [str(name) for name in builder.config.data_files or ()])
    return datasets.load_dataset(source, subset, split=split)


def _check_split(source: str, split: str, names: list[str]) -> None:
    if names and split.isidentifier() and split not in names:
        raise InputError(
            f"The dataset '{source}' has no split '{split}'. "
            f"Set data.split or data.eval_split to one of: {', '.join(names)}."
        )
