"""The KL to the reference grows far beyond its normal range."""

import pandas as pd

from diagnosis import failure_criteria, limits
from diagnosis.analyses import progress, updates
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import ANY_HARM, Rule
from diagnosis.series import (
    compute_baseline,
    compute_rolling_median,
    detect_drift,
    detect_trend,
    select_steps,
)

NAME = "kl-runaway"
EXPLANATION = """\
**Detects.** For three steps, the KL to the reference is above `per_token` and three times its \
initial value. Also a KL that is not near 0 in step 1, when the policy should equal the \
reference; that is `info` if it then falls, as the KL to a teacher does.

**Why it matters.** At several nats per token, the policy generates text that the reference never \
would. That is usually degenerate text that exploits the reward.

**Evidence.** The reward over the same steps, the batch size, and how far single updates moved \
the policy.

**False alarms.** A task whose correct answers are very unlikely under the reference.

**Fixes.** A larger batch, a lower learning rate, or a stronger KL penalty.
"""

CAUSES = updates.CAUSES | {"wrong-reference": "the reference model is not the initial policy"}

_TEACHER = "If the reference is a teacher, this is by design."


class KlRunawayLimits(limits.Limits, section=NAME):
    per_token: float = limits.define_amount(2, "Nats per token that count.")
    improving: float = limits.define_factor(
        2.25, "Multiple of the limit below which it is `info`, if the reward has improved."
    )
    per_response: float = limits.define_amount(
        60, "Nats per response that count, where the length is not logged."
    )
    first_step: float = limits.define_fraction(
        0.025, "Fraction of that limit which counts before the first update."
    )
    growth: float = limits.define_factor(3, "Multiple of the first KL that it must also reach.")


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    limits = evidence.get_limits(KlRunawayLimits)
    kl = evidence.get_per_token("kl")
    unit = "nats per token"
    kl, limit = (kl if len(kl) else evidence.get_finite("kl_token")), limits.per_token
    if kl.empty:
        kl, limit, unit = evidence.get_finite("kl"), limits.per_response, "nats per response"
    if kl.empty:
        return NotAssessable(NAME, ["kl"])
    smooth, baseline = compute_rolling_median(kl), compute_baseline(kl).clip(upper=kl.iloc[0])
    flags = (smooth > limit) & (smooth > limits.growth * baseline.reindex(smooth.index))
    if not (drift_result := detect_drift(kl, flags, baseline.clip(0))):
        starts_untrained = kl.index[0] <= 1 and evidence.imported.get("steps_are_exact", True)
        if (
            starts_untrained
            and not evidence.get_setting("distillation")
            and kl.iloc[0] > limits.first_step * limit
        ):
            return _build_reference_finding(kl, unit)
        return None if len(smooth) else NotAssessable(NAME, ["3 steps of kl"])
    cause, evidence_lines, remedies = updates.explain_degradation(
        evidence, drift_result.onset, drift_result.last
    )
    reward = progress.compare_reward_after(evidence, drift_result.onset)
    evidence_lines += progress.describe_reward_change(reward)
    peak = select_steps(kl, drift_result.onset, drift_result.last).max()
    # A policy that jumps in one update may get a high reward and still be damaged.
    is_justified = reward == 1 and cause != "step-too-large"
    is_far_above_limit = drift_result.extreme > limits.improving * limit
    return Finding(
        NAME,
        "info"
        if is_justified and not is_far_above_limit
        else "critical"
        if is_far_above_limit and not is_justified
        else "warning",
        drift_result.onset,
        drift_result.last,
        format_summary(
            f"From step {drift_result.onset}, the KL to the reference rose, peaking at "
            f"{peak:.3g} {unit}",
            CAUSES.get(cause or ""),
        ),
        cause,
        evidence_lines,
        remedies,
        signals=["kl", "kl_token", "reward", "entropy"],
    )


def _build_reference_finding(kl: pd.Series, unit: str) -> Finding:
    first, falls = int(kl.index[0]), detect_trend(kl) < 0
    return Finding(
        NAME,
        "info" if falls else "warning",
        first,
        int(kl.index[-1]),
        format_summary(
            f"KL is {kl.iloc[0]:.3g} {unit} before any update, where it should be 0",
            CAUSES["wrong-reference"],
        ),
        "wrong-reference",
        ["It then falls, as the KL to a teacher does." if falls else _TEACHER],
        [Remedy({}, "Use the starting policy, with any adapter, as the reference.")],
        signals=["kl", "kl_token"],
    )


RULE = Rule(
    NAME,
    "KL runaway",
    EXPLANATION,
    check_run,
    kind="damage",
    harm=0.7,
    ruled_out=updates.rule_out_causes,
    causes=CAUSES,
    limits=KlRunawayLimits,
    leads_to=ANY_HARM,
    explains=lambda finding: ["degenerate-text-paid"] if finding.cause == "step-too-large" else [],
    to_log=updates.TO_LOG,
    directions={None: [updates.RAISE_KL_COEF, updates.LOWER_LR]},
    build_criterion=failure_criteria.build_rising_criterion,
)
