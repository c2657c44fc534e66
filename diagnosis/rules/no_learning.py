"""The reward does not rise, over enough steps to tell."""

from diagnosis import failure_criteria, limits
from diagnosis.analyses import progress
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import Rule
from diagnosis.rules import reward_collapse
from diagnosis.series import detect_trend, estimate_noise_std

NAME = "no-learning"
EXPLANATION = """\
**Detects.** The [outcome](diagnosis.md#the-outcome) is `not-learning`: neither the training nor \
the validation reward rises, and the 95% confidence interval of the gain excludes a meaningful \
one. A run that is too short or too noisy is skipped.

**Why it matters.** Every other metric of such a run can look healthy.

**Evidence.** The learning rate, the KL to the reference, the response length and entropy, and \
the reward std within groups.

**False alarms.** A curriculum that keeps the reward constant by design, with no validation \
reward.

**Fixes.** The fix for the finding that it follows from, or else for its cause.
"""

CAUSES = {
    "steps-too-small": "the policy has barely changed",
    "stale-sampler": "the policy changes but its samples do not, as if no weights were synced",
    "uninformative-reward": "the reward barely distinguishes the responses in a group",
}
_TO_LOG = {
    "steps-too-small": "the KL to the reference, and the learning rate",
    "stale-sampler": "the training-inference log-probability difference",
    "uninformative-reward": "the std of the rewards within each group",
}


class NoLearningLimits(limits.Limits, section=NAME):
    tiny_rate: float = limits.define_amount(
        1e-7, "Learning rate below which the policy cannot move."
    )
    moved_kl: float = limits.define_amount(0.05, "KL per token from which the samples must change.")
    spread: float = limits.define_fraction(
        0.1, "Std within groups, as a fraction of that between steps, that tells nothing."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    outcome, _ = progress.assess_progress(evidence)
    reward = evidence.get_finite("reward", "eval_reward")
    if outcome == "unknown":
        return NotAssessable(
            NAME, ["enough steps of reward to show a trend" if len(reward) else "reward"]
        )
    collapse_outcome = reward_collapse.check_run(evidence) if outcome == "not-learning" else None
    if outcome != "not-learning" or (
        isinstance(collapse_outcome, Finding) and collapse_outcome.severity != "info"
    ):
        return None
    cause, evidence_lines, remedies = _explain_cause(evidence)
    first, last = int(reward.index[0]), int(reward.index[-1])
    return Finding(
        NAME,
        "warning",
        first,
        last,
        format_summary(
            f"The reward did not rise from step {first} to step {last}", CAUSES.get(cause or "")
        ),
        cause,
        evidence_lines,
        remedies,
        signals=[str(reward.name), "eval_reward", "kl_token", "kl", "lr"],
    )


def _explain_cause(evidence: Evidence) -> tuple[str | None, list[str], list[Remedy]]:
    limits = evidence.get_limits(NoLearningLimits)
    rate = evidence.get_number("optimizer.lr")
    kl = evidence.get_token_kl()
    late_kl = progress.compute_late_kl(evidence)
    evidence_lines = (
        [
            "In the last quarter of the run, the median KL to the reference is "
            f"{late_kl:.2g} nats per token."
        ]
        if len(kl)
        else []
    )
    evidence_lines += [f"The learning rate is at most {rate:.2g}."] if rate else []
    within = evidence.get_finite("group_reward_std")
    between = estimate_noise_std(evidence.get_finite("reward"))
    if len(within) and within.mean() < limits.spread * between:
        evidence_line = (
            f"The reward std is {within.mean():.2g} within groups, and {between:.2g} between steps."
        )
        advice = (
            "Score a good and a bad response to one prompt, and make sure that their rewards "
            "differ."
        )
        return "uninformative-reward", [evidence_line, *evidence_lines], [Remedy({}, advice)]
    if late_kl < evidence.get_limits(progress.ProgressLimits).still_kl or (
        rate and rate < limits.tiny_rate
    ):
        higher_lr_overrides = {"optimizer.lr": float(f"{max(10 * rate, 1e-6):.2g}")} if rate else {}
        return (
            "steps-too-small",
            evidence_lines,
            [Remedy(higher_lr_overrides, "Increase the learning rate.")],
        )
    samples = [s for name in ("response_length", "entropy") if len(s := evidence.get_finite(name))]
    is_unchanged = samples and not any(map(detect_trend, samples))
    if (
        late_kl > limits.moved_kl
        and detect_trend(kl) > 0
        and is_unchanged
        and not _is_mismatch_stable(evidence)
    ):
        advice = (
            "Check that the inference engine receives the new weights, and any adapter, after "
            "each step."
        )
        return (
            "stale-sampler",
            [*evidence_lines, "Length and entropy show no trend."],
            [Remedy({}, advice)],
        )
    advice = (
        "Read one group's responses with their rewards, and check that the better ones score "
        "higher."
    )
    return None, evidence_lines, [Remedy({}, advice)]


def _is_mismatch_stable(evidence: Evidence) -> bool:
    gap = evidence.get_finite("sampler_gap_abs", "sampler_probability_gap", "sampler_gap")
    return len(gap) > 0 and detect_trend(gap.abs()) <= 0


def _rule_out_causes(evidence: Evidence, finding: Finding) -> dict[str, object]:
    return {
        "steps-too-small": len(evidence.get_token_kl()),
        "stale-sampler": _is_mismatch_stable(evidence),
        "uninformative-reward": len(
            evidence.get_finite("group_reward_std", "zero_advantage_fraction")
        ),
    }


RULE = Rule(
    NAME,
    "No learning",
    EXPLANATION,
    check_run,
    kind="outcome",
    harm=0.7,
    causes=CAUSES,
    limits=NoLearningLimits,
    to_log=_TO_LOG,
    ruled_out=_rule_out_causes,
    directions={"steps-too-small": [("optimizer.lr", "Increase the learning rate: raise {}.")]},
    build_criterion=lambda finding, signals: failure_criteria.NON_FINITE,
)
