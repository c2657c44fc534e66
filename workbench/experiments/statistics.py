"""Exact paired tests, and how many seeds they need."""

import math
from collections.abc import Sequence

import numpy as np
import scipy  # It loads `stats`, which is slow, on first use.

ALPHA = 0.05
_MAX_SEEDS = 1000


def run_sign_test(wins: int, losses: int) -> float:
    """Return the one-sided sign test p-value. On discordant failures it is McNemar's exact test."""
    total = wins + losses
    return float(scipy.stats.binomtest(wins, total, alternative="greater").pvalue) if total else 1.0


def compute_positive_p_value(differences: Sequence[float]) -> float:
    return run_sign_test(sum(d > 0 for d in differences), sum(d < 0 for d in differences))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return Holm-corrected `p_values`, which bound the family-wise error rate by `ALPHA`."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.minimum(1.0, np.maximum.accumulate(scaled))[np.argsort(order)].tolist()


def compute_min_seeds(arms: int) -> int:
    """Return the fewest seeds with which one of `arms` arms can be significant."""
    return math.ceil(math.log2(arms / ALPHA))


def compute_sequential_p_values(
    differences: Sequence[Sequence[float]], first_counts: Sequence[int]
) -> list[float]:
    """Test whether each arm's differences are above 0, allowing for seeds added later.

    The first `first_counts` differences get the sign test with Holm's correction. That test is
    discrete, and leaves part of `ALPHA` unused. The pooled differences are tested at that part,
    by a likelihood ratio, which Ville's inequality bounds however often it is looked at. So the
    chance that any useless arm ever gets `ALPHA` or less stays at `ALPHA`.
    """
    firsts = [
        arm_differences[:count]
        for arm_differences, count in zip(differences, first_counts, strict=True)
    ]
    p_values = apply_holm_correction([compute_positive_p_value(first) for first in firsts])
    levels = range(1, len(firsts) + 1)
    for arm, (pooled_differences, first) in enumerate(zip(differences, firsts, strict=True)):
        if len(pooled_differences) > len(first):
            unused_alpha = min(
                _compute_unused_alpha(np.count_nonzero(first), ALPHA / arms) for arms in levels
            )
            wins = sum(d > 0 for d in pooled_differences)
            losses = sum(d < 0 for d in pooled_differences)
            evidence = _compute_likelihood_ratio(wins, losses) * unused_alpha
            p_values[arm] = min(p_values[arm], ALPHA / max(evidence, ALPHA))
    return p_values


def _compute_unused_alpha(pairs: int | np.integer, level: float) -> float:
    """The part of `level` that the discrete sign test on this many pairs leaves unused."""
    tails = scipy.stats.binom.sf(np.arange(pairs + 1), pairs, 0.5)
    return level - float(tails[tails <= level].max())


def _compute_likelihood_ratio(wins: int, losses: int) -> float:
    """The likelihood of a win rate uniform on (0.5, 1), over that of a win rate of 0.5."""
    above_half = scipy.stats.beta.logsf(0.5, wins + 1, losses + 1)
    log = (wins + losses + 1) * math.log(2) + scipy.special.betaln(wins + 1, losses + 1)
    return math.exp(min(log + above_half, 700))


def compute_mean_interval(values: Sequence[float]) -> tuple[float, float, float] | None:
    """Return the mean of `values`, and the bounds of its 95% t confidence interval."""
    if len(values) < 2:
        return (values[0], -np.inf, np.inf) if values else None
    mean = float(np.mean(values))
    margin = float(scipy.stats.t.ppf(1 - ALPHA / 2, len(values) - 1) * scipy.stats.sem(values))
    return mean, mean - margin, mean + margin


def compute_rate_lower_bound(failures: int, runs: int) -> float:
    """Return the one-sided 95% lower confidence bound of the failure rate."""
    return float(scipy.stats.binomtest(failures, runs, alternative="greater").proportion_ci().low)


def estimate_seeds_to_exceed(rate: float, bound: float, runs: int) -> int | None:
    """Return the total seeds at which the lower bound of a failure `rate` exceeds `bound`."""
    counts = range(runs + 1, _MAX_SEEDS + 1)
    return next(
        (n for n in counts if scipy.stats.binom.sf(int(rate * n) - 1, n, bound) < ALPHA), None
    )


def estimate_seeds_to_add(win_rate: float, loss_rate: float, arms: int, runs: int) -> int | None:
    """Seeds to add until the pooled test passes at these rates. None if 1,000 are too few."""
    if win_rate <= loss_rate:
        return None
    pairs = round(runs * (win_rate + loss_rate))
    unused_alpha = min(_compute_unused_alpha(pairs, ALPHA / count) for count in range(1, arms + 1))
    for seeds in range(runs + 1, _MAX_SEEDS + 1):
        if (
            _compute_likelihood_ratio(int(seeds * win_rate), math.ceil(seeds * loss_rate))
            * unused_alpha
            >= 1
        ):
            return seeds - runs
    return None
