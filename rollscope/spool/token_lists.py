"""The spool's token layout: a row for each rollout, with a list for each per-token field.

No value is repeated per token and no absent field is filled, so a commit costs about one copy of
the caller's arrays.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rollscope.records import TOKEN_METRICS, Rollout

TABLES = ("token_lists", "eval_token_lists")
_SCALARS = {
    **dict.fromkeys(("step", "rollout_id", "policy_version"), pa.int64()),
    "attempt": pa.int32(),
    **dict.fromkeys(("sampler_temperature", "trainer_temperature", "mean_advantage"), pa.float32()),
    "kept": pa.bool_(),
}
_LISTS = {
    "loss_mask": pa.bool_(),
    **dict.fromkeys(("token_ids", "turns"), pa.int32()),
    "policy_versions": pa.int64(),
    **dict.fromkeys(("token_texts", "roles"), pa.string()),
    **dict.fromkeys(TOKEN_METRICS, pa.float32()),
}
SCHEMA = pa.schema([*_SCALARS.items(), *((n, pa.large_list(kind)) for n, kind in _LISTS.items())])


def encode_token_lists(
    step_rollouts: Sequence[tuple[int, Rollout]], attempt: int, training: bool
) -> pa.Table:
    """Encode `step_rollouts`, which pairs each rollout with its step.

    An absent field is an empty list.
    """
    rows = [
        vars(rollout)
        | {"step": step, "attempt": attempt, "kept": training and rollout.kept}
        | {"mean_advantage": rollout.means.get("advantage"), **_expand_turns(rollout)}
        for step, rollout in step_rollouts
    ]
    columns = {name: pa.array([row[name] for row in rows], kind) for name, kind in _SCALARS.items()}
    columns |= {
        name: _build_list_array([row[name] for row in rows], kind) for name, kind in _LISTS.items()
    }
    return pa.table(columns, schema=SCHEMA)


def _expand_turns(rollout: Rollout) -> dict[str, Any]:
    if not rollout.turns:
        return {"turns": None, "policy_versions": None}
    sizes = [turn.tokens for turn in rollout.turns]
    return {
        "turns": np.repeat(np.arange(len(sizes)), sizes),
        "policy_versions": np.repeat([turn.policy_version or 0 for turn in rollout.turns], sizes),
    }


def _build_list_array(values: list[Any], kind: pa.DataType) -> pa.Array:
    values = [() if value is None else value for value in values]
    if kind == pa.string():
        return pa.array(values, pa.large_list(kind))
    dtype = {pa.bool_(): bool, pa.int32(): np.int32, pa.int64(): np.int64}.get(kind, np.float32)
    with np.errstate(over="ignore"):
        flat = np.concatenate(values, dtype=dtype, casting="unsafe")
    nulls = None
    if any(map(np.ma.isMaskedArray, values)):
        nulls = np.concatenate([np.ma.getmaskarray(value) for value in values])
    offsets = np.cumsum([0, *map(len, values)])
    return pa.LargeListArray.from_arrays(
        pa.array(offsets, pa.int64()), pa.array(np.asarray(flat), mask=nulls)
    )
