"""Group filters, which select groups by the sample std of their rewards."""

import math
from typing import Protocol

import numpy as np

ZERO_STD = 1e-10


class FilterRule(Protocol):
    """The `filter` section of a config."""

    @property
    def strategy(self) -> str: ...
    @property
    def value(self) -> float: ...
    @property
    def include_zero(self) -> bool: ...
    @property
    def top_p_mode(self) -> str: ...
    @property
    def top_p_slack(self) -> float: ...


def select_groups(stds: np.ndarray, rule: FilterRule) -> list[int]:
    """Return the ascending indices of the groups that `rule` keeps. Ties go to the lower index."""
    if rule.strategy == "none":
        return list(range(len(stds)))
    if rule.strategy == "zero_variance":
        return np.flatnonzero(stds > 0).tolist()
    ranked_indices = np.argsort(-stds, kind="stable")
    if not rule.include_zero:
        ranked_indices = ranked_indices[stds[ranked_indices] > ZERO_STD]
    count = _count_kept_groups(stds[ranked_indices], len(stds), rule) if len(ranked_indices) else 0
    return sorted(ranked_indices[:count].tolist())


def _count_kept_groups(ranked: np.ndarray, group_count: int, rule: FilterRule) -> int:
    if rule.strategy == "top_k":
        return max(1, math.floor(round(rule.value * group_count, 9)))
    if rule.strategy == "top_k_abs":
        return int(rule.value)
    if rule.strategy == "min_p":
        return int((ranked >= rule.value * ranked[0]).sum())
    if rule.value >= 1:
        return len(ranked)
    if rule.top_p_mode == "softmax":
        mass = np.exp(ranked - ranked[0])
        return int(np.searchsorted(mass.cumsum(), rule.value * mass.sum())) + 1
    required_mass = rule.value * ranked.sum() - rule.top_p_slack
    if required_mass <= 0:
        return 0
    return min(
        int(np.searchsorted(ranked.cumsum(), required_mass)) + 1, int((ranked > ZERO_STD).sum())
    )
