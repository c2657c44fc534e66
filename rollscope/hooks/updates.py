"""An optimizer step of an external trainer, with the loss gradients that a replay needs.

A loss depends on the model only through each token's log-probability and entropy. The gradients
with respect to those are captured in the trainer's backward pass, so no loss is reimplemented.
"""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollscope import run_directory
from rollscope.atomic_write import write_atomically

OUTPUTS = ("logp", "entropy")
SUPPORT = ("support_sizes", "support_ids")
"""Where `logp` is normalized over the tokens that the sampler could draw: their count for each
position, and their ids. Both are empty if the sets were too large to keep."""
_SCHEMA = pa.schema(
    {"update_index": pa.int32(), "rollout_id": pa.int64()}
    | dict.fromkeys(OUTPUTS, pa.list_(pa.float32()))
    | dict.fromkeys(SUPPORT, pa.list_(pa.int32()))
)


@dataclass
class ObservedUpdate:
    grad_norm: float | None = None
    lr: float | None = None
    lr_from_weights: float | None = None
    model: str = "policy"
    rows: list[dict[str, Any]] = field(default_factory=list)
    """For each rollout its `key`, and the loss's gradient for those of `OUTPUTS` that it uses."""

    def save_parquet(self, path: Path) -> None:
        """Write it to `path`, from where the driver process reads it."""
        scalars = {name: value for name, value in vars(self).items() if name != "rows"}
        schema = pa.schema([("key", pa.string()), *(_SCHEMA.field(name) for name in OUTPUTS)])
        _write_table(
            pa.Table.from_pylist(self.rows, schema.with_metadata({"": json.dumps(scalars)})), path
        )

    @staticmethod
    def load_parquet(path: Path) -> "ObservedUpdate":
        table = pq.read_table(path)
        return ObservedUpdate(**json.loads(table.schema.metadata[b""]), rows=convert_rows(table))


def compute_rollout_key(prompt_ids: Any, token_ids: Any, advantage: Any) -> str:
    """Return a hash that identifies a rollout in a shuffled batch by the inputs of its loss."""
    id_arrays = (np.asarray(prompt_ids, np.int64), np.asarray(token_ids, np.int64))
    first_advantage = np.ravel(advantage)[:1].astype(np.float32)
    return hashlib.blake2b(
        b"|".join(p.tobytes() for p in (*id_arrays, first_advantage))
    ).hexdigest()[:24]


def get_gradients_path(run: Path, step: int) -> Path:
    return run / run_directory.LOSS_GRADIENTS / f"{step}.parquet"


def save_gradients(run: Path, step: int, rows: list[dict[str, Any]]) -> None:
    _write_table(pa.Table.from_pylist(rows, _SCHEMA), get_gradients_path(run, step))


def convert_rows(table: pa.Table) -> list[dict[str, Any]]:
    """Return the rows of `table`, with list columns as arrays, which use 30 times less memory."""
    list_columns = [name for name in (*OUTPUTS, *SUPPORT) if name in table.column_names]
    rows = table.drop(list_columns).to_pylist()
    for name in list_columns:
        for row, values in zip(rows, table[name], strict=True):
            row[name] = values.values.to_numpy() if values.is_valid else None
    return rows


def _write_table(table: pa.Table, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with write_atomically(path, durable=False) as temporary:
        pq.write_table(table, temporary, use_dictionary=False)
