"""The policy stops exploring."""

from diagnosis import limits
from diagnosis.analyses import progress, updates
from diagnosis.evidence import Evidence
from diagnosis.findings import SEVERITIES, Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import Rule
from diagnosis.series import compute_baseline, compute_rolling_median, detect_drift, select_window

NAME = "entropy-collapse"
EXPLANATION = """\
**Detects.** For three steps, the entropy is below the fraction `share` of its earlier level, or \
below `floor`. The severity is one level lower if the reward rose after the onset.

**Why it matters.** A deterministic policy cannot explore, and its groups have zero variance.

**Evidence.** Whether the reward improved, the batch size, and how far single updates moved the \
policy.

**False alarms.** Entropy falls in every run that learns, and reaches 0 on a solved task with one \
correct answer.

**Fixes.** An entropy bonus, a higher upper clip bound, a KL penalty, or a lower learning \
rate.
"""


class EntropyCollapseLimits(limits.Limits, section=NAME):
    share: float = limits.define_fraction(
        0.1,
        "Fraction of the earlier entropy below which it has collapsed. Halved while the "
        "reward improves.",
    )
    floor: float = limits.define_amount(0.005, "Nats per token that count in any run.")


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    limits, entropy = evidence.get_limits(EntropyCollapseLimits), evidence.get_finite("entropy")
    if (smooth := compute_rolling_median(entropy, select_window(entropy))).empty:
        return NotAssessable(NAME, ["3 steps of entropy" if len(entropy) else "entropy"])
    baseline = compute_baseline(entropy, highest=True)
    has_improved = progress.has_reward_improved(evidence)
    limit = (limits.share / (1 + has_improved) * baseline).clip(limits.floor)
    if not (drift_result := detect_drift(entropy, smooth < limit.reindex(smooth.index), baseline)):
        return None
    cause, evidence_lines, remedies = updates.explain_degradation(
        evidence, drift_result.onset, drift_result.last
    )
    symptom = (
        f"From step {drift_result.onset}, entropy fell from {drift_result.before:.3g} to "
        f"{drift_result.extreme:.3g}"
    )
    onset = drift_result.onset
    if drift_result.before < limits.floor:
        symptom = f"Entropy is {drift_result.before:.3g} from the start"
        onset = int(entropy.index[0])
    if evidence.get_number("loss.entropy_coef") == 0:
        remedies.append(Remedy({"loss.entropy_coef": 0.01}, "Add an entropy bonus."))
    has_improved = progress.compare_reward_after(evidence, drift_result.onset) == 1
    is_exhausted = drift_result.extreme < limits.floor
    return Finding(
        NAME,
        SEVERITIES[1 + is_exhausted - has_improved],
        onset,
        drift_result.last,
        format_summary(f"{symptom} nats per token", updates.CAUSES.get(cause or "")),
        cause,
        evidence_lines
        + (["The reward improved, so the task may simply be solved."] if has_improved else []),
        remedies,
        signals=["entropy", "reward", "zero_advantage_fraction"],
    )


RULE = Rule(
    NAME,
    "Entropy collapse",
    EXPLANATION,
    check_run,
    kind="damage",
    harm=0.45,
    onset_offset=2,
    ruled_out=updates.rule_out_causes,
    causes=updates.CAUSES,
    limits=EntropyCollapseLimits,
    leads_to=("reward-collapse", "length-drift", "starvation", "no-learning"),
    to_log=updates.TO_LOG,
    directions={None: [updates.LOWER_LR]},
)
