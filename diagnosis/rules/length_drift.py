"""Responses grow, shrink, or run into the length limit."""

from dataclasses import replace

import pandas as pd

from diagnosis import limits
from diagnosis.analyses import progress, updates
from diagnosis.evidence import Evidence
from diagnosis.findings import SEVERITIES, Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import Rule
from diagnosis.rules import reward_component, template_mismatch
from diagnosis.series import (
    Drift,
    compute_baseline,
    compute_rolling_median,
    detect_drift,
    estimate_noise_std,
    select_steps,
    select_window,
)

NAME = "length-drift"
EXPLANATION = """\
**Detects.** The mean response length grew or shrank by `factor`, or the fraction of truncated \
responses is above `truncated`. If that fraction is not logged, a mean length that repeatedly \
equals the limit is used. It is `info` if it has ended, or if the reward rose after the onset, \
unless responses shrank to a few tokens or accuracy fell.

**Why it matters.** Shrinking responses usually indicate a shortcut, and growing ones a policy \
that no longer emits EOS. A truncated response is scored without its answer, so groups have zero \
variance. If truncated responses are masked, nothing is trained.

**Evidence.** The length, the truncated fraction, and the reward after the onset.

**False alarms.** A task that truncates long continuations on purpose.

**Fixes.** A soft overlong penalty or a higher length limit. For shrinking responses, a \
stronger KL penalty.
"""

CAUSES = {
    "growing": "responses keep growing",
    "shrinking": "responses keep shrinking",
    "truncation": "responses reach the length limit",
}


class LengthDriftLimits(limits.Limits, section=NAME):
    factor: float = limits.define_factor(3, "Factor by which the length must grow or shrink.")
    truncated: float = limits.define_fraction(
        0.5, "Fraction of responses at the length limit that counts."
    )
    short: float = limits.define_amount(
        64, "Tokens below which a limit is taken to be deliberate, unless it does harm."
    )
    tokens: float = limits.define_amount(4, "Tokens by which it must change at least.")
    steps: int = limits.define_count(5, "Steps that must be logged.")
    pinned: float = limits.define_fraction(
        0.95, "Fraction of its cap from which a mean length is at it."
    )
    empty: float = limits.define_amount(
        10, "Mean length, in tokens, below which shrinking counts even if the reward rose."
    )
    flat: float = limits.define_fraction(
        0.75, "Fraction of zero-variance groups from which truncation does harm."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    if findings := [
        f
        for f in (
            _check_truncation(evidence),
            _check_length_change(evidence, 1),
            _check_length_change(evidence, -1),
        )
        if f
    ]:
        findings.sort(key=lambda f: (-SEVERITIES.index(f.severity), f.cause != "truncation"))
        findings[0].evidence.extend(other.summary for other in findings[1:])
        same_severity_onsets = [
            other.onset_step for other in findings if other.severity == findings[0].severity
        ]
        return replace(findings[0], onset_step=min(same_severity_onsets))
    length = evidence.get_finite("response_length")
    steps = evidence.get_limits(LengthDriftLimits).steps
    if len(length) < steps:
        return NotAssessable(
            NAME, [f"{steps} steps of response_length" if len(length) else "response_length"]
        )
    return None


def _check_length_change(evidence: Evidence, direction: int) -> Finding | None:
    length, limits = evidence.get_finite("response_length"), evidence.get_limits(LengthDriftLimits)
    if len(length) < limits.steps:
        return None
    smooth = compute_rolling_median(length, select_window(length))
    baseline = compute_baseline(length, highest=direction < 0)
    # For a run that moves at once.
    initial_length = length.iloc[: select_window(length) - 1].mean()
    if direction > 0:
        baseline = baseline.clip(
            upper=min(initial_length, length.iloc[:2].mean() + 2 * estimate_noise_std(length))
        )
    # Many runs shorten their responses at first.
    elif smooth.min() < initial_length / limits.factor**2:
        baseline = baseline.clip(initial_length)
    before = baseline.reindex(smooth.index)
    exceeds_factor = (
        smooth > limits.factor * before if direction > 0 else smooth < before / limits.factor
    )
    if not (
        drift_result := detect_drift(
            length, exceeds_factor & ((smooth - before).abs() > limits.tokens), baseline
        )
    ):
        return None
    reward = progress.compare_reward_after(evidence, drift_result.onset)
    harmless = reward == 1 or (drift_result.recovered and reward != -1)
    if direction < 0 and not drift_result.recovered:
        harmless &= drift_result.extreme > limits.empty and not _has_accuracy_fallen(evidence)
    symptom = (
        f"the mean response length went from {drift_result.before:.4g} to "
        f"{drift_result.extreme:.4g} tokens"
    )
    return _build_finding(
        evidence, "growing" if direction > 0 else "shrinking", symptom, drift_result, harmless
    )


def _has_accuracy_fallen(evidence: Evidence) -> bool:
    held_out = progress.compute_reward_trend(evidence, "eval_reward")
    component_outcome = reward_component.check_run(evidence)
    return bool(held_out and held_out.fell) or (
        isinstance(component_outcome, Finding) and component_outcome.severity != "info"
    )


def _check_truncation(evidence: Evidence) -> Finding | None:
    limits = evidence.get_limits(LengthDriftLimits)
    truncated_fraction = evidence.get_finite("truncated_fraction")
    if template_mismatch.detect_false_truncation(evidence):
        return None  # They were not truncated.
    is_inferred = truncated_fraction.empty
    truncated_fraction = _flag_steps_at_limit(evidence) if is_inferred else truncated_fraction
    smooth = compute_rolling_median(truncated_fraction, select_window(truncated_fraction))
    baseline = compute_baseline(truncated_fraction)
    if not (drift_result := detect_drift(truncated_fraction, smooth > limits.truncated, baseline)):
        return None
    lengths = evidence.get_finite("response_length").loc[drift_result.onset :]
    short = not lengths.max() >= limits.short
    reward = progress.compare_reward_after(evidence, drift_result.onset)
    starves = _is_starving(evidence, truncated_fraction)
    if drift_result.extreme - drift_result.before < limits.truncated / 2:
        if short and not starves:
            return None
        drift_result = replace(drift_result, onset=int(truncated_fraction.index[0]))
        reward = progress.compare_reward_after(evidence, drift_result.onset)
    is_resolved = (
        drift_result.recovered
        and truncated_fraction.iloc[-select_window(truncated_fraction) :].mean()
        < limits.truncated / 2
    )
    harmless = reward != -1 and not starves and (is_resolved or (short and len(lengths) > 0))
    harmless |= is_inferred and reward == 1
    most = select_steps(truncated_fraction, drift_result.onset, drift_result.last).max()
    symptom = (
        f"up to {most:.0%} of the responses {'were' if is_resolved else 'are'} truncated at the "
        "length limit"
    )
    if is_inferred:
        cap = lengths.loc[truncated_fraction > 0].mode().iloc[0]
        symptom = (
            f"the mean response length {'was' if is_resolved else 'is'} at its limit of "
            f"{cap:.0f} tokens"
        )
    return _build_finding(evidence, "truncation", symptom, drift_result, harmless)


def _flag_steps_at_limit(evidence: Evidence) -> pd.Series:
    """1 where the mean length is so near its cap that most responses must have reached it."""
    length = evidence.get_finite("response_length")
    # A true cap is a whole number that the mean meets exactly, again and again, and stays under.
    cap = evidence.get_number("sampling.max_new_tokens") or length.iloc[len(length) // 10 :].max()
    if not (length == cap).sum() >= 3 or cap != round(cap) or (length > cap).mean() > 0.1:
        return length.iloc[:0]
    return (length >= evidence.get_limits(LengthDriftLimits).pinned * cap).astype(float)


def _is_starving(evidence: Evidence, share: pd.Series) -> bool:
    """Return whether the steps with truncated responses have zero-variance groups and no reward."""
    limits, reward = evidence.get_limits(LengthDriftLimits), evidence.get_finite("reward")
    steps = share.index[share > limits.truncated]
    flat = evidence.get_finite("zero_advantage_fraction").reindex(steps).mean() >= limits.flat
    return bool(
        flat
        and reward.reindex(steps).mean() <= max(0, reward.mean())
        and _is_failure(evidence, steps)
    )


def _is_failure(evidence: Evidence, steps: pd.Index) -> bool:
    reward = evidence.get_finite("reward")
    lowest, highest = progress.get_reward_range(evidence, reward)
    return not reward.reindex(steps).mean() > (lowest + highest) / 2


def _build_finding(
    evidence: Evidence, cause: str, symptom: str, drift_result: Drift, harmless: bool
) -> Finding:
    limit, remedies = int(evidence.get_number("sampling.max_new_tokens") or 0), []
    if cause == "shrinking":
        remedies.append(
            Remedy({}, "Read the short responses, and check what the reward function favors.")
        )
    elif limit:
        penalty = {"reward.overlong_tokens": max(1, limit // 4)}
        turns = evidence.get_finite("response_length").max() > limit
        room = Remedy(
            {"sampling.max_new_tokens": 2 * limit},
            "Raise the length limit, so that "
            f"{'each turn' if turns else 'the responses'} can finish.",
        )
        remedies = [
            Remedy(
                penalty, "Penalize responses that approach the length limit (overlong penalty)."
            ),
            room,
        ]
        if drift_result.onset <= evidence.logged_steps[0]:  # The limit was too low all along.
            remedies.reverse()
    evidence_lines = progress.describe_reward_change(
        progress.compare_reward_after(evidence, drift_result.onset)
    )
    return Finding(
        NAME,
        "info" if harmless else "warning",
        drift_result.onset,
        drift_result.last,
        format_summary(f"From step {drift_result.onset}, {symptom}"),
        cause,
        evidence_lines
        + ([f"It ended at step {drift_result.last}."] if drift_result.recovered else []),
        [] if harmless else remedies,
        signals=["response_length", "truncated_fraction", "reward"],
    )


RULE = Rule(
    NAME,
    "Length drift",
    EXPLANATION,
    check_run,
    kind="damage",
    harm=0.5,
    causes=CAUSES,
    limits=LengthDriftLimits,
    leads_to=("reward-collapse", "reward-component", "entropy-collapse", "no-learning", "waste"),
    explains=lambda finding: (
        ("truncation", "zero-gradient") if finding.cause == "truncation" else ()
    ),
    lasting=("truncation",),
    onset_offset=2,
    directions={
        None: [updates.RAISE_KL_COEF],
        "truncation": [updates.RAISE_LENGTH_LIMIT],
    },
)
