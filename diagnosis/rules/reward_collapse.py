"""The reward falls from a level that the run had reached."""

import math
from dataclasses import replace

import pandas as pd

from diagnosis import limits, statistics
from diagnosis.analyses import correlated_metrics, progress, updates
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import ANY_HARM, Rule
from diagnosis.series import Drift, compute_rolling_median, detect_drift, estimate_noise_std

NAME = "reward-collapse"
EXPLANATION = """\
**Detects.** The smoothed reward falls from its best level by the fraction `share`, and by more \
than its noise. It is smoothed over five steps, or more if it is noisy. It is `critical` unless \
it recovers. A smaller decline that lasts to the end is a `warning`. It is `info` if the \
validation reward stays stable, or if solved prompts are being removed.

**Why it matters.** It is the symptom for which most runs are stopped, but rarely the first \
metric to change. See the finding that it follows from.

**Evidence.** The levels before and after, the validation reward, the batch size, and how far \
single updates moved the policy.

**False alarms.** A curriculum that moves to harder prompts, in a run with no validation.

**Fixes.** Fork from before the onset with the fix for the root cause.
"""

CAUSES = {
    **{cause: updates.CAUSES[cause] for cause in ("small-batch", "step-too-large")},
    "failing-service": "errors or timeouts rose too, so a tool or the grader may be down",
}
_WINDOW = 5
_SIGNALS = ["reward", "eval_reward", "entropy", "response_length"]


class RewardCollapseLimits(limits.Limits, section=NAME):
    share: float = limits.define_fraction(
        0.5,
        "Fraction of the best level that must be lost: of its distance to 0 or to the lowest "
        "reward.",
    )
    noise: float = limits.define_amount(4, "Multiple of the step-to-step noise that must be lost.")
    long_run: int = limits.define_count(200, "Steps beyond which that multiple grows.")
    spread: float = limits.define_fraction(
        0.25, "Fraction of the rewards' std within a step that must be lost."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    sudden = _check_collapse(evidence)
    if isinstance(sudden, Finding) and sudden.severity != "info":
        return sudden
    return _check_slow_decline(evidence) or sudden


def _check_collapse(evidence: Evidence) -> Finding | NotAssessable | None:
    limits = evidence.get_limits(RewardCollapseLimits)
    reward = evidence.get_finite("reward", "eval_reward")
    if len(reward) <= _WINDOW:
        return NotAssessable(NAME, [f"{_WINDOW + 1} steps of reward" if len(reward) else "reward"])
    window = _select_window(evidence, reward)
    smooth = (
        compute_rolling_median(reward, window)
        if window == _WINDOW
        else reward.rolling(window).mean().dropna()
    )
    # The first steps count, for a run that falls at once.
    smoothed_reward = (
        reward.rolling(window, min_periods=2).median() if window == _WINDOW else smooth
    )
    running_max = smoothed_reward.reindex(reward.index).cummax().bfill()
    scale = running_max.abs()
    if len(lowest := evidence.get_finite("reward_min")):
        scale = scale.clip(upper=running_max - lowest.min())
    spread = evidence.get_finite("reward_std").median() * limits.spread
    # The range of noise grows with the square root of the logarithm of the run's length.
    chances = max(1, math.log(len(reward)) / math.log(1 + limits.long_run)) ** 0.5
    noise_margin = chances * limits.noise * _estimate_window_noise(reward, window)
    required_drop = (limits.share * scale).clip(max(noise_margin, 1e-9, spread))
    if not (
        drift_result := detect_drift(
            reward, smooth < (running_max - required_drop).reindex(smooth.index), running_max
        )
    ):
        return None
    if window > _WINDOW:  # Single steps cannot date it.
        best_start = int(smooth.loc[: drift_result.last].to_numpy().argmax())
        since = reward.iloc[best_start:].loc[: drift_result.last]
        extreme = float(smooth.loc[drift_result.onset : drift_result.last].min())
        drift_result = replace(
            drift_result, onset=statistics.find_change_point(since), extreme=extreme
        )
    cause, evidence_lines, remedies = _explain_cause(
        evidence, drift_result.onset, drift_result.last
    )
    harder = progress.explain_harder_prompts(
        evidence, drift_result.onset, drift_result.before - drift_result.extreme
    )
    if drift_result.recovered:
        evidence_lines.append(f"It recovered after step {drift_result.last}.")
    return Finding(
        NAME,
        "info"
        if harder or _was_brief(evidence, drift_result)
        else "warning"
        if drift_result.recovered
        else "critical",
        drift_result.onset,
        drift_result.last,
        format_summary(
            f"From step {drift_result.onset}, the mean reward fell from "
            f"{drift_result.before:.3g} to {drift_result.extreme:.3g}",
            harder or CAUSES.get(cause or ""),
        ),
        None if harder else cause,
        [] if harder else evidence_lines,
        [] if harder else remedies,
        signals=_SIGNALS,
    )


def _explain_cause(
    evidence: Evidence, onset: int, last: int
) -> tuple[str | None, list[str], list[Remedy]]:
    cause, evidence_lines, remedies = updates.explain_degradation(evidence, onset, last)
    if cause in CAUSES:
        return cause, evidence_lines, remedies
    if errors := correlated_metrics.find_error_increase(evidence, onset):
        evidence_line = f"{errors.name} went from {errors.before:.3g} to {errors.after:.3g}."
        advice = "Check the tools and the grader, then resume from before the onset."
        return "failing-service", [evidence_line], [Remedy({}, advice)]
    return None, evidence_lines, remedies


def _check_slow_decline(evidence: Evidence) -> Finding | None:
    trained, validation = (
        progress.compute_reward_trend(evidence, name) for name in ("reward", "eval_reward")
    )
    reward_trend = trained if trained and (trained.fell or trained.kept_up) else validation
    if (
        not reward_trend
        or reward_trend.fall_step is None
        or progress.assess_progress(evidence)[0] != "declined"
    ):
        return None  # A validation reward that falls alone is overfitting.
    fall, reward, onset = reward_trend.since_best, reward_trend.series, reward_trend.fall_step
    name = "reward" if reward_trend is trained else "validation reward"
    cause, evidence_lines, remedies = _explain_cause(evidence, onset, int(reward.index[-1]))
    return Finding(
        NAME,
        "warning",
        onset,
        int(reward.index[-1]),
        f"Around step {onset}, the {name} declined from {fall.before:.3g} to {fall.after:.3g}.",
        cause,
        [f"The 95% CI of the change is {fall.format_interval()}.", *evidence_lines],
        remedies,
        signals=_SIGNALS,
    )


def _was_brief(evidence: Evidence, drift_result: Drift) -> bool:
    """Return whether `drift_result` is a short dip from which the run recovered long ago."""
    steps = evidence.logged_steps
    duration_steps = ((steps >= drift_result.onset) & (steps <= drift_result.last)).sum()
    since = (steps > drift_result.last).sum()
    return bool(
        drift_result.recovered
        and since > 3 * duration_steps
        and progress.compare_reward_after(evidence, drift_result.onset - 1) in (0, 1)
    )


def _select_window(evidence: Evidence, reward: pd.Series) -> int:
    """Steps whose mean is steady enough to show that a fraction of the reward is lost."""
    limits = evidence.get_limits(RewardCollapseLimits)
    size = max(float(reward.rolling(_WINDOW, min_periods=1).mean().abs().quantile(0.9)), 1e-9)
    required_window = (limits.noise * _estimate_step_noise(reward) / (limits.share * size)) ** 2
    return (
        _WINDOW
        if required_window <= 1
        else int(max(_WINDOW + 1, min(_WINDOW * required_window, len(reward) / 8)))
    )


def _estimate_window_noise(reward: pd.Series, window: int) -> float:
    if window == _WINDOW:
        return _estimate_step_noise(reward)
    return (
        max(statistics.estimate_long_run_std(reward), _estimate_step_noise(reward))
        * (2 / window) ** 0.5
    )


def _estimate_step_noise(reward: pd.Series) -> float:
    """Steps at a floor do not vary, and would make any earlier wobble look large."""
    changed_rewards = reward.loc[reward.diff() != 0]
    return (
        estimate_noise_std(changed_rewards)
        if len(changed_rewards) > 2 * _WINDOW
        else estimate_noise_std(reward)
    )


RULE = Rule(
    NAME,
    "Reward collapse",
    EXPLANATION,
    check_run,
    kind="damage",
    harm=1,
    lasting=True,
    ruled_out=updates.rule_out_causes,
    causes=CAUSES,
    limits=RewardCollapseLimits,
    leads_to=ANY_HARM,
    onset_offset=2,
    to_log=updates.TO_LOG,
    directions={None: [updates.LOWER_LR, updates.RAISE_KL_COEF], "failing-service": []},
)
