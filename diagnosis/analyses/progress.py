"""Whether a run is learning, from its training and validation reward."""

from dataclasses import dataclass

import pandas as pd

from diagnosis import limits, statistics
from diagnosis.evidence import Evidence
from diagnosis.findings import Outcome
from diagnosis.series import estimate_noise_std
from diagnosis.statistics import MeanDifference


class ProgressLimits(limits.Limits, section="outcome"):
    steps: int = limits.define_count(6, "Logged rewards needed to detect a change.")
    margins: float = limits.define_amount(
        1.3, "Required change, as a multiple of the half-width of its 95% confidence interval."
    )
    p_value: float = limits.define_fraction(
        0.005, "The p-value below which a monotonic trend counts by itself."
    )
    flat_steps: int = limits.define_count(
        50, "Steps needed before an unchanged reward counts as not learning."
    )
    flat_points: int = limits.define_count(15, "Logged rewards needed for that.")
    worthwhile: float = limits.define_amount(
        0.7,
        "Gain, in stds of single rewards, that the confidence interval must exclude for "
        "`not-learning`.",
    )
    negligible: float = limits.define_fraction(
        0.03, "Required gain, as a fraction of the reward's level."
    )
    hint: float = limits.define_amount(
        0.6,
        "Gain, in half-widths of its confidence interval, from which the outcome is "
        "`unknown` instead of `not-learning`.",
    )
    still_kl: float = limits.define_amount(
        0.002, "KL per token below which the policy counts as unchanged."
    )
    least_score: float = limits.define_amount(
        0.1, "Lower bound of the reward level that relative changes are measured against."
    )
    held_up: float = limits.define_fraction(
        0.25,
        "Fraction of a drop in training reward that the validation reward may show, and "
        "still count as stable.",
    )
    held_out_prompts: int = limits.define_count(
        200, "Validation prompts assumed if there are too few evaluations to estimate their noise."
    )
    decline: float = limits.define_fraction(
        0.3, "Fraction of its best level that a reward must lose to count as declined."
    )
    ceiling: float = limits.define_fraction(
        0.85, "Normalized reward, from 0 to 1, from which it counts as saturated."
    )


@dataclass(frozen=True)
class RewardTrend:
    """The changes of one reward series over a run."""

    series: pd.Series
    gain: MeanDifference
    """From its first steps to its last quarter."""
    since_best: MeanDifference
    late: MeanDifference
    """From its third quarter to its last."""
    rose: bool
    fall_step: int | None
    """The step at which it fell from its best level, if it did."""

    @property
    def fell(self) -> bool:
        return self.fall_step is not None

    @property
    def kept_up(self) -> bool:
        return not self.fell and self.gain.get_sign(1) >= 0


def compute_reward_trend(evidence: Evidence, signal: str) -> RewardTrend | None:
    """Return the trend of `signal`, or None if it has too few values or is constant."""
    series, limits = evidence.get_finite(signal), evidence.get_limits(ProgressLimits)
    is_validation = signal == "eval_reward"
    if len(series) < (2 if is_validation else limits.steps) or _is_constant(series):
        return None
    count, std = len(series), statistics.estimate_long_run_std(series)
    if is_validation and count < limits.steps:  # Too few evaluations to estimate their noise.
        std = max(std, _estimate_reward_std(evidence, series) / limits.held_out_prompts**0.5)
    quarter = max(1 if is_validation else 2, count // 4)
    last = series.iloc[-quarter:]

    def compare_windows(before: pd.Series, after: pd.Series) -> MeanDifference:
        return statistics.compare_means(before, after, std, max(count, limits.steps))

    # All of the gain may occur in the first few steps.
    sizes = {quarter, max(1 if is_validation else 2, count // 12)}
    starts = [compare_windows(series.iloc[:size], last) for size in sorted(sizes, reverse=True)]
    significant = [start for start in starts if start.get_sign(limits.margins)]
    gain = max(significant, key=lambda start: abs(start.change), default=starts[0])
    tau, p_value = statistics.run_trend_test(series)
    steady = p_value < limits.p_value and tau * gain.change > 0 and gain.get_sign(0.7)
    direction = gain.get_sign(limits.margins) or steady
    rose = direction > 0 and _is_sizeable(evidence, signal, gain)

    def has_lost(change_since_best: MeanDifference) -> bool:
        # The best window is selected from many, so a drop from it needs a wider margin.
        has_declined = -change_since_best.change > limits.decline * _compute_reward_scale(
            evidence, signal, change_since_best.before
        )
        return has_declined and (
            direction < 0 or change_since_best.get_sign(limits.margins + 0.4) < 0
        )

    # All of the drop may occur in the first or last few steps.
    bests = [
        _find_best_window(series, quarter),
        _find_best_window(series, max(min(sizes), count // 8)),
        series.iloc[:2],
    ]
    pairs = [
        *((best_window, last) for best_window in bests),
        (bests[0], last.iloc[-max(5, count // 12) :]),
    ]
    best_window, end = next((pair for pair in pairs if has_lost(compare_windows(*pair))), pairs[0])
    since_best, fall = compare_windows(best_window, end), None
    if has_lost(since_best):
        fall = statistics.find_change_point(series.loc[best_window.index[0] :])
        since_best = min(
            since_best,
            compare_windows(best_window, end.loc[fall:]),
            key=lambda change_since_best: change_since_best.after,
        )
    late = compare_windows(series.iloc[-2 * quarter : -quarter], last)
    return RewardTrend(series, gain, since_best, late, rose, fall)


def _find_best_window(series: pd.Series, size: int) -> pd.Series:
    end = int(series.rolling(size).mean().to_numpy()[size - 1 :].argmax()) + size
    return series.iloc[end - size : end]


def _is_constant(series: pd.Series) -> bool:
    """Return whether `series` is constant, up to float32 rounding."""
    return len(series) > 0 and series.max() - series.min() <= 1e-5 * max(series.abs().max(), 1e-3)


def _compute_reward_scale(evidence: Evidence, signal: str, level: float) -> float:
    """Return the reward scale at `level`: the larger of its magnitude and part of its spread."""
    width = (evidence.get_finite("reward_max") - evidence.get_finite("reward_min")).max()
    spreads = [s for s in (evidence.get_finite("reward_std").median() / 2, width / 20) if s > 0]
    if signal == "eval_reward" or not spreads:  # It may differ in scale from single rewards.
        spreads = [evidence.get_limits(ProgressLimits).least_score]
    return float(max(abs(level), *spreads))


def _estimate_reward_std(evidence: Evidence, series: pd.Series) -> float:
    """Estimate the std of single rewards. A `series` in [0, 1] is treated as a binary accuracy."""
    mean, logged_stds = float(series.mean()), evidence.get_finite("reward_std", "group_reward_std")
    if series.between(0, 1).all():
        return (mean * (1 - mean)) ** 0.5
    return max(
        float(logged_stds.mean()) if len(logged_stds) else abs(mean) / 3, float(series.std())
    )


def assess_progress(evidence: Evidence) -> tuple[Outcome, str]:
    """Return the run's outcome, and a sentence with the reward's change and confidence interval."""
    training = compute_reward_trend(evidence, "reward")
    validation = compute_reward_trend(evidence, "eval_reward")
    named_trends = [
        (n, c) for n, c in (("reward", training), ("validation reward", validation)) if c
    ]
    outcome, verdict = _classify_outcome(evidence, training, validation)
    descriptions = [
        _describe_trend(name, trend, outcome == "declined")
        for name, trend in sorted(named_trends, key=lambda pair: not pair[1].fell)
    ]
    if outcome == "learning" and training and _is_below_first_value(training):
        first_step, first_value = next(iter(training.series.items()))
        verdict = "The reward is recovering from an early drop"
        descriptions.insert(0, f"it was {first_value:.3g} at step {first_step}")
    detail = f": {'; '.join(descriptions)}" if descriptions else ""
    change_step = evidence.reward_change_step
    since = f" The reward function changed after step {change_step}, so earlier steps are excluded."
    return outcome, f"{verdict}{detail}.{since if change_step else ''}"


def _classify_outcome(
    evidence: Evidence, training: RewardTrend | None, validation: RewardTrend | None
) -> tuple[Outcome, str]:
    limits, reward = evidence.get_limits(ProgressLimits), evidence.get_finite("reward")
    if (validation and validation.fell) or (
        training and training.fell and not _is_due_to_harder_prompts(evidence, training)
    ):
        return "declined", "The run declined"
    if rising_trends := [
        reward_trend
        for reward_trend in (training, validation)
        if reward_trend and reward_trend.rose
    ]:
        # It has plateaued if the last quarter's gain is confidently below a quarter of the total.
        has_plateaued = all(
            c.late.change + c.late.margin < c.gain.change / 4 for c in rising_trends
        )
        if has_plateaued and not any(
            reward_trend.late.get_sign(1) > 0 for reward_trend in rising_trends
        ):
            return "plateaued", "The run learned, and has plateaued"
        return "learning", "The run is learning"
    by_design = len(reward) >= limits.steps and _is_constant(reward) and _has_advantages(evidence)
    if evidence.get_setting("distillation") or by_design:
        return "unknown", "The reward does not measure this run's progress"
    if reward.empty and not validation:
        return "unknown", "No reward is logged, so learning progress is unknown"
    primary = training or validation
    series = primary.series if primary else reward
    if len(series) < limits.flat_points or evidence.count_steps(series) < limits.flat_steps:
        has_plateaued = (
            f": the reward is {series.iloc[0]:.3g} in every step"
            if len(series) > 1 and _is_constant(series)
            else ""
        )
        return "unknown", f"The run is too short to tell whether it learns{has_plateaued}"
    if _is_saturated(evidence, series) or _is_continued(evidence, series):
        return "plateaued", "The run is on a plateau"
    if not primary:
        has_plateaued = f"The reward is {series.iloc[0]:.3g} in every step"
        return (
            ("not-learning", f"{has_plateaued}, so the run is not learning")
            if series.iloc[0] <= 0
            else ("unknown", has_plateaued)
        )
    if _is_filtered(evidence) and not validation:
        return "unknown", (
            "Dynamic sampling keeps the training reward constant, and no validation reward is "
            "logged"
        )
    trends, spread = filter(None, (training, validation)), _estimate_reward_std(evidence, series)
    # An unchanged policy is evidence at any noise level.
    is_policy_unchanged = compute_late_kl(evidence) < limits.still_kl
    if any(
        _may_rise(evidence, reward_trend, 1 if is_policy_unchanged else limits.hint)
        for reward_trend in trends
    ):
        return (
            "unknown",
            "The reward may be rising, but the gain is not yet statistically significant",
        )
    if (
        primary.gain.change + primary.gain.margin > limits.worthwhile * spread
        and not is_policy_unchanged
    ):
        return "unknown", "The reward is too noisy to tell whether the run learns"
    return "not-learning", "The run is not learning"


def has_reward_improved(evidence: Evidence) -> bool:
    """Return whether the training or the validation reward rose, and neither fell."""
    trends = [
        reward_trend
        for name in ("reward", "eval_reward")
        if (reward_trend := compute_reward_trend(evidence, name))
    ]
    return any(reward_trend.rose for reward_trend in trends) and not any(
        reward_trend.fell for reward_trend in trends
    )


def compute_late_kl(evidence: Evidence) -> float:
    """Return the last quarter's median per-token KL to the reference, or NaN if not logged."""
    kl = evidence.get_token_kl()
    return float(kl.iloc[-max(3, len(kl) // 4) :].abs().median())


def _is_sizeable(evidence: Evidence, signal: str, gain: MeanDifference) -> bool:
    least = evidence.get_limits(ProgressLimits).negligible * _compute_reward_scale(
        evidence, signal, gain.before
    )
    return abs(gain.change) > least


def _may_rise(evidence: Evidence, reward_trend: RewardTrend, margins: float) -> bool:
    has_weak_gain = reward_trend.gain.get_sign(margins) > 0
    return has_weak_gain and _is_sizeable(
        evidence, str(reward_trend.series.name), reward_trend.gain
    )


def _is_due_to_harder_prompts(evidence: Evidence, training: RewardTrend) -> bool:
    return bool(
        explain_harder_prompts(evidence, training.fall_step or 0, -training.since_best.change)
    )


def explain_harder_prompts(evidence: Evidence, onset: int, drop: float) -> str | None:
    """Return why a `drop` in training reward at `onset` reflects harder prompts, or None."""
    validation = evidence.get_finite("eval_reward")
    retires = evidence.get_setting("filter.retire_after")
    before, after = validation.loc[:onset], validation.loc[onset + 1 :]
    if before.empty and len(after) > 1:
        before, after = after.iloc[:1], after.iloc[1:]
    if before.empty or after.empty:
        return "solved prompts are removed from the dataset" if retires else None
    # An evaluation long before the onset is no valid baseline.
    recent = before.index[-1] >= onset / 2 or retires
    level = before.iloc[-1]  # It may differ in scale from the training reward.
    allowed_drop = evidence.get_limits(ProgressLimits).held_up * min(drop, abs(level))
    is_stable = recent and after.min() > level - allowed_drop
    return "the validation reward was stable, so the prompts got harder" if is_stable else None


def _has_advantages(evidence: Evidence) -> bool:
    return bool(evidence.get_finite("advantage_max", "group_reward_std", "reward_std").any())


def _is_saturated(evidence: Evidence, series: pd.Series) -> bool:
    lowest, highest = get_reward_range(evidence, series)
    return bool(
        series.mean() >= lowest + evidence.get_limits(ProgressLimits).ceiling * (highest - lowest)
    )


def get_reward_range(evidence: Evidence, series: pd.Series) -> tuple[float, float]:
    """Return the minimum and maximum reward of a rollout, or NaNs if they are unknown."""
    lowest = evidence.get_finite("reward_min").min()
    highest = evidence.get_finite("reward_max").max()
    if highest > lowest:
        return float(lowest), float(highest)
    return (0.0, 1.0) if series.between(0, 1).all() else (float("nan"), float("nan"))


def _is_continued(evidence: Evidence, series: pd.Series) -> bool:
    """Return whether `series` starts in mid-run, so that earlier learning is not visible."""
    return series.index[0] > series.index[-1] / 5 and not evidence.imported.get("counted")


def _is_filtered(evidence: Evidence) -> bool:
    refills = (evidence.get_finite("refill_rounds") > 1).any() or evidence.get_finite(
        "dropped_groups"
    ).any()
    return bool(evidence.is_external and refills)


def _is_below_first_value(trend: RewardTrend) -> bool:
    """Return whether the reward rose only after a drop, and ends well below its first value."""
    shortfall = trend.series.iloc[0] - trend.gain.after
    return trend.rose and bool(shortfall > 2 * estimate_noise_std(trend.series))


def _describe_trend(name: str, trend: RewardTrend, has_declined: bool) -> str:
    from_peak = trend.fell and has_declined
    change = trend.since_best if from_peak else trend.gain
    description = (
        f"the mean {name} went from {'a peak of ' if from_peak else ''}{change.before:.3g} "
        f"({change.before_steps}) to {change.after:.3g} ({change.after_steps}; 95% CI of the "
        f"change {change.format_interval()})"
    )
    if trend.fell and not has_declined:
        peak = trend.since_best
        description += f", below its peak of {peak.before:.3g} ({peak.before_steps})"
    return description


def compare_reward_after(evidence: Evidence, onset: int, soon: bool = False) -> int | None:
    """Return 1 if the reward ended above its pre-`onset` level, -1 if below, 0 if within noise.

    Return None if no reward follows `onset`. With `soon`, only the steps that a transient event
    could affect are compared.
    """
    reward = evidence.get_finite("reward", "eval_reward")
    before, after = reward.loc[:onset], reward.loc[onset + 1 :]
    if before.empty or len(after) < 2 or _is_constant(reward):
        return None
    size = max(3, len(reward) // 8)
    after = after.iloc[:size] if soon else after
    std = statistics.estimate_long_run_std(reward)
    latest = after.iloc[-max(size, len(after) // 3) :]
    before = before if len(before) > 2 else reward.iloc[: max(2, size // 2)]
    change = statistics.compare_means(before.iloc[-size:], latest, std, len(reward))
    return change.get_sign(1) * _is_sizeable(evidence, str(reward.name), change)


def describe_reward_change(direction: int | None) -> list[str]:
    descriptions = {1: "rose", 0: "did not change significantly", -1: "fell"}
    return (
        []
        if direction is None
        else [f"After the onset, the mean reward {descriptions[direction]}."]
    )
