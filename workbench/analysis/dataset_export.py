"""Writing the dataset rows of selected prompts, to train on."""

import csv
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from diagnosis.analyses.prompts import PROMPT_KEY
from rollscope import InputError
from rollscope.atomic_write import write_atomically
from rollscope.dataset_rows import OMITTED_VALUE_PATTERN, get_slice
from rollscope.secrets import REDACTED
from store import Run
from store.read.queries import get_table_prefix
from workbench.render.formats import format_count, is_formula

SUFFIXES = (".jsonl", ".csv", ".parquet")
_BATCH_ROWS = 20_000
_OMITTED_VALUE = re.compile(OMITTED_VALUE_PATTERN)
_SELECTED = f"""
    SELECT slice, row_index, row_id, answer, if(row_id IS NULL, prompt, NULL) AS prompt
    FROM {{split}}groups WHERE {PROMPT_KEY} IN (SELECT unnest(?::UBIGINT[]))
    QUALIFY row_number() OVER (PARTITION BY {PROMPT_KEY} ORDER BY step DESC) = 1
    ORDER BY slice, row_index, group_id"""
_ROWS = "FROM dataset_rows WHERE row_id IN (SELECT unnest(?::VARCHAR[]))"


@dataclass(frozen=True)
class DatasetExport:
    columns: dict[str, list[Any]]
    notes: list[str]

    @property
    def row_count(self) -> int:
        return len(next(iter(self.columns.values())))

    def list_rows(self) -> list[dict[str, Any]]:
        return [
            dict(zip(self.columns, row, strict=True))
            for row in zip(*self.columns.values(), strict=True)
        ]

    def format_jsonl(self) -> str:
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in self.list_rows())


def read_dataset_rows(run: Run, keys: Sequence[int], evaluation: bool) -> DatasetExport:
    """Return the dataset rows of the prompts `keys`, which are values of `PROMPT_KEY`.

    A row gains `prompt`, `answer` or `slice` only if its own columns lack that information.
    """
    rows, omitted_count, templated_count, redacted_count = [], 0, 0, 0
    with run.snapshot():
        groups = run.rows(_SELECTED.format(split=get_table_prefix(evaluation)), [list(keys)])
        for start in range(0, len(groups), _BATCH_ROWS):
            batch = groups[start : start + _BATCH_ROWS]
            stored = {row["row_id"]: row for row in run.rows(_ROWS, [[g["row_id"] for g in batch]])}
            for group in batch:
                source = stored.get(group["row_id"])
                if source and _OMITTED_VALUE.search(source["prompt"] + source["metadata"]):
                    omitted_count += 1
                    continue
                templated_count += source is None
                redacted_count += source is not None and REDACTED in source["metadata"]
                rows.append(_build_row(group, source))
    notes = []
    if omitted_count:
        notes.append(
            f"{format_count(omitted_count, 'row')} with an image or another large value cannot be "
            "written, since the run has only its hash. Select them from your dataset by the "
            "`row_index` that --json lists."
        )
    if not rows:
        raise InputError(notes[0] if notes else "No prompt is selected, so nothing is written.")
    if templated_count:
        notes.append(
            f"The run has no dataset columns for {format_count(templated_count, 'row')}, so "
            "`prompt` is the recorded text, with any template already applied."
        )
    if redacted_count:
        notes.append(f"A credential is {REDACTED} in {format_count(redacted_count, 'row')}.")
    names = dict.fromkeys(name for row in rows for name in row)
    return DatasetExport({name: [row.get(name) for row in rows] for name in names}, notes)


def write_dataset(dataset: DatasetExport, path: Path) -> None:
    """Write `dataset` in the format of the suffix of `path`, which is one of `SUFFIXES`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary:
        match path.suffix.lower():
            case ".jsonl":
                temporary.write_text(dataset.format_jsonl(), encoding="utf-8")
            case ".parquet":
                pq.write_table(_build_arrow_table(dataset), temporary)
            case _:
                with temporary.open("w", encoding="utf-8", newline="") as file:
                    rows = [dataset.columns, *zip(*dataset.columns.values(), strict=True)]
                    csv.writer(file).writerows(map(_format_csv_field, row) for row in rows)


def _build_row(group: dict[str, Any], source: dict[str, str] | None) -> dict[str, Any]:
    row = json.loads(source["prompt"]) if source else {"prompt": group["prompt"]}
    metadata = json.loads(source["metadata"]) if source else {}
    additions = {"prompt": next(iter(row.values()))} if row else {}
    answer = group["answer"]
    if answer is not None and not _contains_value(metadata, answer):
        additions["answer"] = answer
    if not _contains_value(metadata, group["slice"]) and get_slice(metadata) != group["slice"]:
        additions["slice"] = group["slice"]
    row |= metadata
    return row | {name: value for name, value in additions.items() if name not in row}


def _contains_value(value: Any, text: str | None) -> bool:
    """Return whether `value`, or a field nested in it, is `text` apart from its formatting."""
    if text is None or text in (str(value).strip(), json.dumps(value, ensure_ascii=False)):
        return True
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(_contains_value(item, text) for item in items)


def _build_arrow_table(dataset: DatasetExport) -> pa.Table:
    arrays = {}
    for name, values in dataset.columns.items():
        try:
            arrays[name] = pa.array(values)
            pq.write_table(pa.table({name: arrays[name][:1]}), pa.BufferOutputStream())
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(
                f"The column '{name}' has values that Parquet cannot hold together. Write a "
                ".jsonl file, or select one --slice."
            ) from error
    return pa.table(arrays)


def _format_csv_field(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    if is_formula(value):  # Escaping it would change the training data.
        raise InputError(
            f"A spreadsheet would evaluate the value {value[:40]!r} as a formula. Write a .jsonl "
            "or .parquet file instead."
        )
    return value
