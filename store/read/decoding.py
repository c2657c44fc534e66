"""Decoding stored rows into the records that an update needs."""

import numpy as np
import pyarrow as pa

from rollscope.records import TOKEN_METRICS, Group, Rollout, StepRecord
from rollscope.spool.encoding import Rows, encode_steps
from store.read import commits, connection
from store.run import Run

BATCH_TABLES = ("groups", "rollouts", "tokens")


def read_batch(run: Run, step: int) -> list[Group]:
    with run.snapshot():
        rows = {
            name: run.arrow(
                f"SELECT COLUMNS(lambda c: c != 'metadata') FROM {name} WHERE step = ?", [step]
            )
            for name in BATCH_TABLES
        }
    return decode_batch(rows)


def encode_batch(step: int, groups: list[Group]) -> Rows:
    """Return the rows that committing `groups` at `step` would store."""
    with connection.connect_in_memory(threads=1) as db:
        queries = commits.register_commits(
            db, {"0": encode_steps([StepRecord(step, groups)], 0, {})}, "batch"
        )
        return {name: db.sql(queries[name]).to_arrow_table() for name in BATCH_TABLES}


def decode_batch(rows: Rows) -> list[Group]:
    """Return the groups in `rows`, in sampling order. Only kept rollouts have token metrics."""
    groups = {
        row["group_id"]: Group(
            row["group_id"],
            row["prompt_id"],
            row["prompt"],
            row["prompt_token_ids"],
            [],
            drop_reason=row["drop_reason"],
            slice=row.get("slice"),
        )
        for row in rows["groups"].sort_by("group_id").to_pylist()
    }
    tokens = rows["tokens"].sort_by([("rollout_id", "ascending"), ("position", "ascending")])
    rollout_ids = tokens["rollout_id"].to_numpy()
    for row in rows["rollouts"].sort_by("rollout_id").to_pylist():
        start, end = np.searchsorted(rollout_ids, [row["rollout_id"], row["rollout_id"] + 1])
        rollout_tokens = tokens.slice(start, end - start)
        rollout = Rollout(
            row["rollout_id"],
            token_ids=rollout_tokens["token_id"].to_numpy().astype(np.int64),
            roles=rollout_tokens["role"].to_pylist(),
            loss_mask=rollout_tokens["trained"].to_numpy(),
            token_texts=rollout_tokens["text"].to_pylist(),
            **{name: row[name] for name in ("finish_reason", "policy_version", "response")},
            **{name: row[name] for name in ("reward", "score", "drop_reason")},
        )
        for name in set(TOKEN_METRICS).intersection(tokens.column_names):
            setattr(rollout, name, _to_optional_array(rollout_tokens[name]))
        groups[row["group_id"]].rollouts.append(rollout)
    return list(groups.values())


def _to_optional_array(values: pa.ChunkedArray) -> np.ndarray | None:
    return None if values.null_count == len(values) else values.fill_null(0.0).to_numpy().copy()
