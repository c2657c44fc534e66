"""Records to Arrow tables."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from rollscope import failures
from rollscope.records import Event, Group, Rollout, StepRecord, Turn
from rollscope.schema import TABLES
from rollscope.secrets import redact_text, redact_tree
from rollscope.signals.formulas import compute_mean
from rollscope.spool import token_lists
from rollscope.strict_json import to_strict_json

Rows = dict[str, pa.Table]
"""Rows to add, by the name of their table."""
RowIds = Mapping[int, str]
"""The `row_id` of each group's `SourceRow`, by the identity of that object."""
_Row = dict[str, Any]

_TYPES = {
    "BIGINT": pa.int64(),
    "INTEGER": pa.int32(),
    "DOUBLE": pa.float64(),
    "FLOAT": pa.float32(),
    "BOOLEAN": pa.bool_(),
    "VARCHAR": pa.string(),
    "JSON": pa.string(),
    "TIMESTAMP": pa.timestamp("us"),
    "INTEGER[]": pa.list_(pa.int32()),
    "BIGINT[]": pa.list_(pa.int64()),
}
_CHUNK_TOKENS = 250_000
_MAY_QUOTE_SECRETS = {
    "events": "message",
    "rollouts": "reward_error",
    "tool_calls": "error",
    "imports": "path",
}


@cache
def get_arrow_schema(table: str) -> pa.Schema:
    if table in token_lists.TABLES:
        return token_lists.SCHEMA
    return pa.schema([(column.name, _TYPES[column.type]) for column in TABLES[table].columns])


def encode_rows(table: str, rows: Iterable[Mapping[str, Any]], **shared: Any) -> pa.Table:
    """Return `rows` as an Arrow table, with secrets redacted.

    `shared` columns are set in every row, absent columns are NULL, and unknown keys are ignored.
    """
    json_columns = [column.name for column in TABLES[table].columns if column.type == "JSON"]
    merged_rows = [{**row, **shared} for row in rows]
    redacted_column = _MAY_QUOTE_SECRETS.get(table.removeprefix("eval_"))
    for row in merged_rows:
        if redacted_column and row.get(redacted_column):
            row[redacted_column] = (
                redact_text(row[redacted_column]).encode(errors="replace").decode()
            )
        for name in json_columns:
            if row.get(name) is not None:
                row[name] = json.dumps(redact_tree(to_strict_json(row[name])))
    return pa.Table.from_pylist(merged_rows, get_arrow_schema(table))


def encode_events(events: Iterable[Event], attempt: int) -> pa.Table:
    return encode_rows("events", map(vars, events), attempt=attempt)


def encode_in_chunks(
    records: Sequence[StepRecord], attempt: int, row_ids: RowIds
) -> tuple[Rows, Iterator[Rows]]:
    """Return the first chunk and an iterator over the rest, to avoid copying a large step whole."""
    tokens = sum(len(r.loss_mask) for record in records for g in record.groups for r in g.rollouts)
    if tokens <= _CHUNK_TOKENS:
        return encode_steps(records, attempt, row_ids), iter(())

    def iterate_chunks() -> Iterator[Rows]:
        for record in records:
            size = max(1, sum(len(r.groups) for r in records) * _CHUNK_TOKENS // tokens)
            for start in range(0, len(record.groups), size):
                groups = record.groups[start : start + size]
                yield encode_steps([StepRecord(record.step, groups, taken=False)], attempt, row_ids)

    empty = {
        name: get_arrow_schema(name).empty_table()
        for name in (*_build_group_tables([], True, {}), "token_lists")
    }
    return empty | encode_steps(
        [replace(r, groups=[]) for r in records], attempt, row_ids
    ), iterate_chunks()


def encode_steps(records: Sequence[StepRecord], attempt: int, row_ids: RowIds) -> Rows:
    """Return the rows of `records` by table.

    Tokens are encoded as `token_lists`, which the store unnests.
    """
    rows: defaultdict[str, list[_Row]] = defaultdict(list)
    for record in records:
        for name, table_rows in _build_step_rows(record, row_ids).items():
            rows[name] += [row | {"step": record.step} for row in table_rows]
    tables = {
        name: encode_rows(name, table_rows, attempt=attempt)
        for name, table_rows in rows.items()
        if table_rows
    }
    tables["events"] = encode_events((e for record in records for e in record.events), attempt)
    for name in ("metrics", "signals", "slice_signals"):
        tables[name] = _encode_scalars(name, records, attempt)
    for prefix in ("", "eval_"):
        step_rollouts = [
            (record.step, rollout)
            for record in records
            for group in getattr(record, f"{prefix}groups")
            for rollout in group.rollouts
            if len(rollout.loss_mask)
        ]
        if step_rollouts:
            tables[f"{prefix}token_lists"] = token_lists.encode_token_lists(
                step_rollouts, attempt, not prefix
            )
    return {name: table for name, table in tables.items() if table.num_rows}


def _encode_scalars(table: str, records: Sequence[StepRecord], attempt: int) -> pa.Table:
    """Encode the scalars of `table` by column, since an import commits very many at once."""
    if table == "slice_signals":
        batches = [(r.step, *item) for r in records for item in r.slice_signals.items()]
    else:
        batches = [(record.step, None, getattr(record, table)) for record in records]
    scalars = [values for *_, values in batches]
    names, counts = [name for values in scalars for name in values], [*map(len, scalars)]
    if not names:
        return get_arrow_schema(table).empty_table()
    columns = {
        "step": np.repeat([batch[0] for batch in batches], counts),
        "name": names,
        "value": [value for values in scalars for value in values.values()],
        "inherited": np.zeros(len(names), bool),
        "attempt": np.full(len(names), attempt, np.int32),
    }
    schema = get_arrow_schema(table)
    if "slice" in schema.names:
        columns["slice"] = np.repeat(np.array([batch[1] for batch in batches], object), counts)
    return pa.table({name: columns[name] for name in schema.names}, schema=schema)


def _build_step_rows(record: StepRecord, row_ids: RowIds) -> dict[str, list[_Row]]:
    rows: dict[str, list[_Row]] = {
        "steps": [{"finished_at": record.finished_at}] if record.taken else [],
        "timings": [{"phase": name, "seconds": value} for name, value in record.timings.items()],
        "updates": [vars(update) | update.statistics for update in record.updates],
        "grad_norms": [
            vars(update) | {"kind": kind, "name": name, "grad_norm": norm}
            for update in record.updates
            for kind, norms in (("layer", update.layer_norms), ("term", update.term_norms))
            for name, norm in norms.items()
        ],
        "checkpoints": [vars(record.checkpoint)] if record.checkpoint else [],
    }
    for prefix, groups in (("", record.groups), ("eval_", record.eval_groups)):
        if groups:
            rows |= {
                prefix + name: table_rows
                for name, table_rows in _build_group_tables(groups, not prefix, row_ids).items()
            }
    return rows


def _build_group_tables(
    groups: list[Group], training: bool, row_ids: RowIds
) -> dict[str, list[_Row]]:
    pairs = [(group, rollout) for group in groups for rollout in group.rollouts]
    turns = [
        ({"rollout_id": rollout.rollout_id, "turn": turn_index}, turn)
        for _, rollout in pairs
        for turn_index, turn in enumerate(_get_turns(rollout))
    ]
    return {
        "groups": [
            _build_group_row(group, training) | {"row_id": row_ids.get(id(group.row))}
            for group in groups
        ],
        "rollouts": [_build_rollout_row(group, rollout, training) for group, rollout in pairs],
        "reward_components": [
            {"rollout_id": rollout.rollout_id, "name": name, "value": value}
            for _, rollout in pairs
            for name, value in rollout.reward_components.items()
        ],
        "turns": [turn_key | vars(turn) for turn_key, turn in turns],
        "retrievals": [
            turn_key | vars(passage) for turn_key, turn in turns for passage in turn.retrievals
        ],
        "tool_calls": [
            turn_key
            | vars(call)
            | {"call_index": index, "error_kind": failures.get_error_kind(call)}
            for turn_key, turn in turns
            for index, call in enumerate(turn.calls)
        ],
    }


def _get_turns(rollout: Rollout) -> list[Turn]:
    turn_fields = (rollout.response, rollout.finish_reason, len(rollout.loss_mask))
    return rollout.turns or [
        Turn(
            *turn_fields, rollout.policy_version, rollout.generation_seconds, reward=rollout.reward
        )
    ]


def _build_group_row(group: Group, training: bool) -> _Row:
    lengths = [rollout.response_tokens for rollout in group.rollouts]
    return vars(group) | {
        "prompt_token_ids": group.prompt_token_ids or None,
        "kept": training and group.kept,
        "size": len(group.rollouts),
        "reward_mean": compute_mean(group.rewards),
        "reward_std": group.reward_std,
        "tokens": None if None in lengths else sum(filter(None, lengths)),
        "seconds": group.seconds,
    }


def _build_rollout_row(group: Group, rollout: Rollout, training: bool) -> _Row:
    is_kept = training and rollout.kept
    trained = rollout.trained_tokens if is_kept else 0
    failure = failures.classify_failure(rollout, group.answer is not None)
    return {
        **vars(rollout),
        **rollout.summary,
        "group_id": group.group_id,
        "prompt_id": rollout.prompt_id or group.prompt_id,
        "prompt": rollout.prompt or group.prompt,
        "slice": group.slice,
        "failure": failure,
        "failure_source": failures.get_failure_source(failure),
        "generated_tokens": rollout.generated_tokens,
        "kept": is_kept,
        "response_tokens": rollout.response_tokens,
        "trained_tokens": trained if len(rollout.loss_mask) else None,
    }
