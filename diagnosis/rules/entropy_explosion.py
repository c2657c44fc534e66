"""The policy's entropy rises toward that of random tokens."""

from diagnosis import failure_criteria, limits
from diagnosis.analyses import updates
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import ANY_HARM, Rule
from diagnosis.series import compute_baseline, compute_rolling_median, detect_drift

NAME = "entropy-explosion"
EXPLANATION = """\
**Detects.** For three steps, the entropy is `factor` times its earlier level, or `nats` above \
it.

**Why it matters.** The policy drifts toward random tokens. The reward falls too, often tens of \
steps later.

**Evidence.** Any entropy bonus, the batch size, and how far single updates moved the policy.

**False alarms.** A change to a more open-ended task during the run.

**Fixes.** Remove the entropy bonus, lower the learning rate, or strengthen the KL penalty.
"""

CAUSES = {"entropy-bonus": "an entropy bonus rewards it"} | updates.CAUSES


class EntropyExplosionLimits(limits.Limits, section=NAME):
    factor: float = limits.define_factor(
        3, "Multiple of the earlier entropy that counts, if it is also 1 nat more."
    )
    nats: float = limits.define_amount(3, "Rise that counts from any level.")
    least: float = limits.define_amount(1, "Nats by which it must rise at least.")
    steps: int = limits.define_count(5, "Steps that must be logged.")


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    limits, entropy = evidence.get_limits(EntropyExplosionLimits), evidence.get_finite("entropy")
    if len(entropy) < limits.steps:
        return NotAssessable(
            NAME, [f"{limits.steps} steps of entropy" if len(entropy) else "entropy"]
        )
    smooth, baseline = compute_rolling_median(entropy), compute_baseline(entropy)
    limit = (
        (limits.factor * baseline).clip(baseline + limits.least).clip(upper=baseline + limits.nats)
    )
    if not (drift_result := detect_drift(entropy, smooth > limit.reindex(smooth.index), baseline)):
        return None
    cause, evidence_lines, remedies = updates.explain_degradation(
        evidence, drift_result.onset, drift_result.last
    )
    if bonus := evidence.get_number("loss.entropy_coef"):
        cause = cause if cause == "step-too-large" else "entropy-bonus"
        evidence_lines.append(f"loss.entropy_coef is {bonus:g}.")
        remedies.insert(0, Remedy({"loss.entropy_coef": 0.0}, "Remove the entropy bonus."))
    return Finding(
        NAME,
        "critical" if drift_result.extreme > drift_result.before + limits.nats else "warning",
        drift_result.onset,
        drift_result.last,
        format_summary(
            f"From step {drift_result.onset}, entropy rose from {drift_result.before:.3g} to "
            f"{drift_result.extreme:.3g} nats per token",
            CAUSES.get(cause or ""),
        ),
        cause,
        evidence_lines,
        remedies,
        signals=["entropy", "reward", "response_length"],
    )


RULE = Rule(
    NAME,
    "Entropy explosion",
    EXPLANATION,
    check_run,
    kind="damage",
    harm=0.7,
    lasting=True,
    ruled_out=updates.rule_out_causes,
    causes=CAUSES,
    limits=EntropyExplosionLimits,
    leads_to=ANY_HARM,
    to_log=updates.TO_LOG,
    directions={
        None: [("loss.entropy_coef", "Remove the entropy bonus: set {} to 0."), updates.LOWER_LR]
    },
    build_criterion=failure_criteria.build_rising_criterion,
)
