"""An exact search for the tokens with the most extreme KL, without a full scan.

A rollout's k2 and k3 are sums of non-negative terms, so each sum bounds its tokens' terms, and most
rollouts are pruned by their summaries.
"""

import math
from typing import Literal

from rollscope import InputError
from store.read.queries import Row, build_rollout_condition
from store.run import Run

Order = Literal["kl-low", "kl-high"]
RolloutKey = tuple[int, int]

_HAS_KL = "kept AND kl NOT NULL"
_SUMMARIES = {"kl-low": "kl_k3", "kl-high": "kl_k2"}
_PRIORITIES = {"kl-low": "kl_k3", "kl-high": "kl_k2 - kl_k3"}
"""The order in which rollouts are searched.

A token's k2 exceeds its k3 only if its k1 is positive.
"""
_SIGNS = {"kl-low": -1, "kl-high": 1}
_COLUMNS = "step, rollout_id, position, text, role, kl, logp_sampler, logp_old, logp_ref"
_FIRST_ROLLOUTS = 32
_MAX_LOOKUPS = 512
"""Above this count, one scan is faster than individual lookups."""
_MAX_LOOKUPS_PER_STEP = 32
_TOLERANCE = 1e-4


def worst_tokens(run: Run, order: Order = "kl-low", limit: int = 20) -> list[Row]:
    """Return the `limit` trained tokens with lowest or highest k1 to the reference, NaN first."""
    if order not in _SUMMARIES or limit < 1:
        raise InputError("`order` must be 'kl-low' or 'kl-high', and `limit` at least 1.")
    with run.snapshot():
        initial_rows = run.rows(
            f"SELECT step, rollout_id FROM rollouts WHERE {_HAS_KL} "
            f"ORDER BY {_PRIORITIES[order]} DESC LIMIT {max(_FIRST_ROLLOUTS, int(limit))}"
        )
        keys = _get_keys(initial_rows)
        tokens = _read_top_tokens(run, order, limit, keys)
        if len(tokens) < limit:
            candidates = _scan_tokens(run, order, limit, "true")
        else:
            candidates = _find_candidates(run, order, limit, tokens[-1]["kl"])
        return (
            tokens
            if set(candidates) <= set(keys)
            else _read_top_tokens(run, order, limit, keys + candidates)
        )


def _find_candidates(run: Run, order: Order, limit: int, threshold: float) -> list[RolloutKey]:
    """Return the rollouts that may have a token beyond `threshold`. Steps with many are scanned."""
    floor = _compute_lower_bound(order, threshold) * (1 - _TOLERANCE)
    steps = run.rows(
        f"SELECT step, count(*) AS size, list(rollout_id)[:{_MAX_LOOKUPS_PER_STEP}] AS "
        f"ids FROM rollouts WHERE {_HAS_KL} AND coalesce({_SUMMARIES[order]}, 'inf') >= "
        "? GROUP BY step ORDER BY size, step",
        [floor],
    )
    lookups: list[RolloutKey] = []
    scanned_steps = []
    for row in steps:
        if row["size"] <= min(_MAX_LOOKUPS_PER_STEP, _MAX_LOOKUPS - len(lookups)):
            lookups += [(row["step"], rollout_id) for rollout_id in row["ids"]]
        else:
            scanned_steps.append(row["step"])
    if not scanned_steps:
        return lookups
    # The threshold removes most rows before the sort.
    sign, span = _SIGNS[order], f"step BETWEEN {min(scanned_steps)} AND {max(scanned_steps)}"
    outside = [key for key in lookups if not min(scanned_steps) <= key[0] <= max(scanned_steps)]
    return outside + _scan_tokens(
        run, order, limit, f"{span} AND {sign} * kl >= {sign} * '{threshold}'::FLOAT"
    )


def _compute_lower_bound(order: Order, kl: float) -> float:
    """Return the least that a token at least as extreme as `kl` adds to its rollout's summary."""
    if order == "kl-high":
        return kl * kl / 2 if kl > 0 else 0.0
    return math.expm1(min(-kl, 700)) + max(kl, -700) if kl < 0 else 0.0


def _get_keys(rows: list[Row]) -> list[RolloutKey]:
    return [(row["step"], row["rollout_id"]) for row in rows]


def _scan_tokens(run: Run, order: Order, limit: int, condition: str) -> list[RolloutKey]:
    return _get_keys(_query_extremes(run, order, limit, "step, rollout_id", condition))


def _read_top_tokens(run: Run, order: Order, limit: int, keys: list[RolloutKey]) -> list[Row]:
    return (
        _query_extremes(run, order, limit, _COLUMNS, build_rollout_condition(keys)) if keys else []
    )


def _query_extremes(run: Run, order: Order, limit: int, columns: str, condition: str) -> list[Row]:
    # DuckDB sorts NaN above every number.
    return run.rows(
        f"SELECT {columns} FROM tokens WHERE trained AND kl NOT NULL AND {condition} "
        f"ORDER BY {_SIGNS[order]} * kl DESC, step, rollout_id, position LIMIT {int(limit)}"
    )
