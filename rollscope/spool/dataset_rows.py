"""Encoding of the dataset rows that a writer has not committed yet."""

import re
from collections.abc import Container, Sequence

import pyarrow as pa

from rollscope.dataset_rows import EncodedRow
from rollscope.records import StepRecord
from rollscope.secrets import is_plain_word, list_secret_values, redact_values
from rollscope.spool.encoding import RowIds, get_arrow_schema

_JSON_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')


def encode_new_rows(
    records: Sequence[StepRecord], attempt: int, written_ids: Container[str]
) -> tuple[RowIds, pa.Table]:
    """Return the id of every row in `records`, and the rows whose id is not in `written_ids`."""
    row_ids: dict[int, str] = {}
    new_rows: dict[str, EncodedRow] = {}
    for record in records:
        for group in (*record.groups, *record.eval_groups):
            if group.row is not None:
                row = group.row.encode()
                row_ids[id(group.row)] = row.row_id
                if row.row_id not in written_ids:
                    new_rows[row.row_id] = row
    # A setting such as `teacher_key=data_source` must not erase that word from the data.
    secrets = [s for s in list_secret_values() if not is_plain_word(s)] if new_rows else []
    columns = {
        "row_id": list(new_rows),
        "prompt": [row.prompt for row in new_rows.values()],
        "metadata": [_redact_json(row.metadata, secrets) for row in new_rows.values()],
        "attempt": [attempt] * len(new_rows),
    }
    return row_ids, pa.table(columns, schema=get_arrow_schema("dataset_rows"))


def _redact_json(text: str, secrets: list[str]) -> str:
    """Redact `secrets` in the strings of the JSON `text`. A number may equal one by chance."""
    if not any(secret in text for secret in secrets):
        return text
    return _JSON_STRING.sub(lambda match: f'"{redact_values(match[1], secrets)}"', text)
