"""The total reward of TRL's completions table, where `log_extra` columns follow the rewards."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from rollscope.records import Group
from rollscope.signals.formulas import list_rollouts

_STATISTIC_NAME = re.compile(r"tokens|length|(?<![a-z])(?:len|n|num|id|idx|count|turns|seconds)\b")
_REWARD_NAME = re.compile("reward|penalty|score|bonus|func")
_MIN_CORRELATION = 0.999


def assign_total_rewards(
    groups: Sequence[Group],
    table_columns: Iterable[str],
    logged_names: Sequence[str],
    weights: object,
) -> str:
    """Set each rollout's reward, remove its other columns, and return a note on the choice.

    `table_columns` gives their order, since a reward is None in the rows of other tasks.
    `logged_names` are the reward functions in the trainer's metrics, and `weights` is the
    config's `reward_weights`.
    """
    rollouts = list_rollouts(groups)
    used_names = {name for rollout in rollouts for name in rollout.reward_components}
    columns = [name for name in table_columns if name in used_names or name in logged_names]
    names = [name for name in columns if name in logged_names] or _infer_names(groups, columns)
    is_weighted = (
        isinstance(weights, list)
        and len(weights) == len(names)
        and all(isinstance(weight, int | float) for weight in weights)
    )
    factors = weights if is_weighted and isinstance(weights, list) else [1.0] * len(names)
    weight_by_name = dict(zip(names, factors, strict=True))
    for rollout in rollouts:
        components = rollout.reward_components
        rollout.reward_components = {
            n: components[n] for n in names if not math.isnan(components.get(n, math.nan))
        }
        rollout.reward = _compute_total(components, weight_by_name)
    kind = "sum, weighted by reward_weights," if is_weighted else "unweighted sum"
    note = f"The table has no total reward, so each is the {kind} of {', '.join(names)}."
    others = [name for name in columns if name not in names]
    return f"{note} Not counted as rewards: {', '.join(others)}." if others else note


def _infer_names(groups: Sequence[Group], columns: list[str]) -> list[str]:
    """Return the longest prefix of `columns` whose sum explains the advantages."""
    candidates = columns[:1] + [name for name in columns[1:] if not _is_statistic(name)]
    prefixes = (candidates[:count] for count in range(len(candidates), 0, -1))
    return next(
        (p for p in prefixes if all(_explains_advantages(group, p) for group in groups)), candidates
    )


def _is_statistic(name: str) -> bool:
    normalized_name = name.lower().replace("_", " ")
    return bool(_STATISTIC_NAME.search(normalized_name)) and not _REWARD_NAME.search(
        normalized_name
    )


def _explains_advantages(group: Group, names: list[str]) -> bool:
    """Whether the advantages are an increasing linear function of the sum, or are absent."""
    weights = dict.fromkeys(names, 1.0)
    totals = np.array([_compute_total(r.reward_components, weights) or 0 for r in group.rollouts])
    advantages = np.array([r.means.get("advantage", math.nan) for r in group.rollouts])
    if not (np.isfinite(advantages).all() and np.isfinite(totals).all()):
        return True
    constant = [bool(np.ptp(values) < 1e-6) for values in (totals, advantages)]
    if any(constant):
        return all(constant)
    return bool(np.corrcoef(totals, advantages)[0, 1] > _MIN_CORRELATION)


def _compute_total(components: Mapping[str, float], weights: Mapping[str, float]) -> float | None:
    """TRL writes NaN where a function does not apply to a row."""
    terms = (weight * components.get(name, math.nan) for name, weight in weights.items())
    present = [term for term in terms if not math.isnan(term)]
    return sum(present) if present else None
