"""The advantages are nonzero, but the weights are not updated."""

import pandas as pd

from diagnosis import limits
from diagnosis.analyses import updates
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import Rule
from diagnosis.series import find_intervals, select_steps

NAME = "no-update"
EXPLANATION = """\
**Detects.** For `steps` consecutive steps, the gradient norm is exactly 0 or importance-sampling \
weights cancel the loss, although rewards differ within groups. A learning rate set to 0 is \
`info`.

**Why it matters.** The run costs as much as a healthy one and its metrics vary with the data, \
but nothing is learned.

**Evidence.** The gradient norm, the fraction of zero-variance groups, the importance-sampling \
weights and the fraction of masked tokens. A logged learning rate of 0 is ignored, since logs \
round it.

**False alarms.** A log that rounds a small gradient norm to 0. A run whose groups all have zero \
variance, but which does not log that.

**Fixes.** Check that some weights are trainable and that the loss mask is not empty. For \
weights near 0, remove the training-inference mismatch.
"""

CAUSES = {
    "importance-weights": "importance-sampling weights near 0 cancel the loss",
    "zero-gradient": "the gradient is exactly 0 although the advantages are not",
    "truncation": "all responses are truncated, and so are masked or get equal rewards",
    "zero-learning-rate": "the learning rate is set to 0",
}


class NoUpdateLimits(limits.Limits, section=NAME):
    steps: int = limits.define_count(3, "Consecutive steps.")
    truncated: float = limits.define_fraction(
        0.95, "Fraction of truncated responses that explains it."
    )
    weight: float = limits.define_fraction(
        0.05, "Mean importance weight, or fraction of tokens left unmasked, that counts as erased."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    limits, norms = evidence.get_limits(NoUpdateLimits), evidence.get_signal("grad_norm")
    weight, spread = evidence.get_finite("importance_weight"), evidence.get_reward_spread()
    reward = evidence.get_finite("reward")
    if spread.empty and reward.nunique() == 1:  # Rewards that differed would not keep one mean.
        spread = 0 * reward
    if weight.empty and evidence.get_setting("loss.behaviour_weight") != "truncate":
        weight = 1 - evidence.get_finite("capped_fraction")
    for cause, idle in (
        ("importance-weights", weight < limits.weight),
        ("zero-gradient", norms == 0),
    ):
        # Steps with nothing to learn from neither count nor interrupt a stretch.
        if intervals := find_intervals(idle.loc[spread.reindex(idle.index) != 0], limits.steps):
            onset, last = intervals[0][0], intervals[-1][1]
            cut_off = select_steps(evidence.get_finite("truncated_fraction"), onset, last).mean()
            if (
                cause == "zero-gradient"
                and cut_off > limits.truncated
                and _is_truncation_masked(evidence)
            ):
                return _build_finding(evidence, "truncation", weight, onset, last)
            is_cause_known = cause != "zero-gradient" or len(spread) > 0
            return _build_finding(evidence, cause if is_cause_known else None, weight, onset, last)
    if evidence.get_finite("grad_norm").empty:
        return NotAssessable(NAME, ["grad_norm"])
    if evidence.get_number("optimizer.lr") == 0:
        first, last, cause = int(norms.index[0]), int(norms.index[-1]), "zero-learning-rate"
        return Finding(
            NAME,
            "info",
            first,
            last,
            format_summary("The weights are not updated", CAUSES[cause]),
            cause,
        )
    if len(norms) < limits.steps and not norms.any():
        return NotAssessable(NAME, [f"{limits.steps} steps of grad_norm"])
    return None


def _is_truncation_masked(evidence: Evidence) -> bool:
    """An external trainer may mask truncated responses without logging that it does."""
    masks = evidence.get_setting("loss.mask_truncated")
    replaces = evidence.get_setting("reward.truncated_score") is not None
    return bool(replaces or masks or (masks is None and evidence.is_external))


def _build_finding(
    evidence: Evidence, cause: str | None, weight: pd.Series, onset: int, last: int
) -> Finding:
    evidence_lines, norms = [], select_steps(evidence.get_finite("grad_norm"), onset, last)
    if len(norms):
        evidence_lines.append(f"The median gradient norm in those steps is {norms.median():.3g}.")
    remedies = [Remedy({}, "Check that some weights train, and that the loss mask is not empty.")]
    if cause is None:
        evidence_lines.append("The run does not log whether the rewards differ within groups.")
    elif cause == "importance-weights":
        evidence_lines.append(
            "The mean importance-sampling weight fell to "
            f"{select_steps(weight, onset, last).min():.3g}."
        )
        remedies = [
            Remedy(
                {"loss.behaviour_weight": "truncate"},
                "Truncate importance-sampling weights (TIS) instead of masking tokens.",
            )
        ]
    elif cause == "truncation":
        remedies = [updates.suggest_longer_limit(evidence)]
    elif evidence.get_number("batch.group_size") == 1:
        evidence_lines.append("Under a group baseline, a group of one has no advantage.")
        remedies.insert(
            0, Remedy({"batch.group_size": 4}, "Sample several rollouts for each prompt.")
        )
    return Finding(
        NAME,
        "critical",
        onset,
        last,
        format_summary(f"From step {onset}, the policy gets no gradient", CAUSES.get(cause or "")),
        cause,
        evidence_lines,
        remedies,
        signals=["grad_norm", "importance_weight", "zero_advantage_fraction", "reward"],
    )


RULE = Rule(
    NAME,
    "No update",
    EXPLANATION,
    check_run,
    kind="waste",
    harm=0.9,
    leads_to=("no-learning",),
    causes=CAUSES,
    directions={"truncation": [updates.RAISE_LENGTH_LIMIT]},
    limits=NoUpdateLimits,
)
