"""Exact tests for two sets of independent runs, and how many runs they need."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations

import numpy as np
import scipy  # It loads `stats`, which is slow, on first use.

from workbench.experiments.statistics import ALPHA

Split = tuple[tuple[int, ...], tuple[int, ...]]
"""The indices of the control runs, and those of the fix runs."""

MIN_RUNS = 3
"""On each side. With fewer, no outcome is significant."""
_MAX_SPLITS, _MAX_RUNS, _POWER = 4_999, 60, 0.8
_ROUNDING = 1 + 1e-9


def is_significant(p_value: float) -> bool:
    return p_value <= ALPHA * _ROUNDING


@cache
def compute_fisher_p_value(failures: int, runs: int, other_failures: int, other_runs: int) -> float:
    """Return the one-sided Fisher exact p-value that the first side fails more often."""
    table = [[failures, runs - failures], [other_failures, other_runs - other_failures]]
    return float(scipy.stats.fisher_exact(table, alternative="greater")[1])  # pyright: ignore[reportArgumentType]


def compute_rank_p_value(values: Sequence[float], others: Sequence[float]) -> float:
    """Return the one-sided exact Mann-Whitney p-value that `values` exceed `others`.

    Ties are losses.
    """
    wins = sum(value > other for value in values for other in others)
    return _compute_rank_tail(wins, len(values), len(others)) if wins else 1.0


@cache
def _compute_rank_tail(wins: int, size: int, other_size: int) -> float:
    """Return that p-value from `wins`, on which alone it depends, by constructing two samples."""
    beaten = np.diff(np.minimum(wins, other_size * np.arange(size + 1)))
    values = beaten - np.linspace(0.25, 0.75, size)
    test = scipy.stats.mannwhitneyu(
        values, range(other_size), alternative="greater", method="exact"
    )
    return float(test.pvalue)


def run_permutation_test(
    compute_p_value: Callable[[Split], float], control_count: int, fix_count: int
) -> float:
    """Return a permutation p-value for `compute_p_value`, which selects its metric from the
    controls.

    That selection biases its p-value, so it is re-evaluated for every assignment of `control_count`
    runs to the control side. Under the null hypothesis, the true assignment is as likely as any
    other to give the smallest value.
    """
    observed_p_value = compute_p_value(
        (tuple(range(control_count)), tuple(range(control_count, control_count + fix_count)))
    )
    if observed_p_value >= 1:
        return 1.0
    as_small = [
        compute_p_value(split) <= observed_p_value * _ROUNDING
        for split in _generate_splits(control_count, fix_count)
    ]
    return max(observed_p_value, sum(as_small) / len(as_small))


def _generate_splits(control_count: int, fix_count: int) -> Iterator[Split]:
    """Yield all assignments, or the true one and a seeded sample, which keeps the test valid."""
    indices = range(control_count + fix_count)
    all_splits = combinations(indices, control_count)
    if math.comb(len(indices), control_count) > _MAX_SPLITS:
        random = np.random.default_rng(0)
        sampled_splits = (
            random.permutation(indices)[:control_count].tolist() for _ in range(_MAX_SPLITS)
        )
        all_splits = (tuple(sorted(side)) for side in (indices[:control_count], *sampled_splits))
    return ((side, tuple(i for i in indices if i not in side)) for side in all_splits)


def estimate_runs_for_failures(
    control_rate: float, fix_rate: float, min_runs: int = MIN_RUNS
) -> int | None:
    """Return the runs per side for 80% power of Fisher's test, at these failure rates."""
    if control_rate > fix_rate:
        for runs in range(max(min_runs, MIN_RUNS), _MAX_RUNS + 1):
            control_failures, fix_failures = np.ogrid[: runs + 1, : runs + 1]
            p_values = scipy.stats.hypergeom.sf(
                control_failures - 1, 2 * runs, control_failures + fix_failures, runs
            )
            chances = scipy.stats.binom.pmf(control_failures, runs, control_rate)
            chances = chances * scipy.stats.binom.pmf(fix_failures, runs, fix_rate)
            if chances[p_values <= ALPHA * _ROUNDING].sum() >= _POWER:
                return runs
    return None


def estimate_runs_for_rewards(win_fraction: float, min_runs: int = MIN_RUNS) -> int | None:
    """Return the runs per side for 80% power of the rank test, by Noether's approximation.

    `win_fraction` is the fraction of pairs in which the fix run is above the control run.
    """
    if win_fraction == 0.5:
        return None
    quantiles = scipy.stats.norm.ppf([1 - ALPHA, _POWER]).sum()
    runs = max(min_runs, math.ceil(quantiles**2 / (6 * (win_fraction - 0.5) ** 2)))
    return runs if runs <= _MAX_RUNS else None
