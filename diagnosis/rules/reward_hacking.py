"""The reward rises with a behavior, while the answers or the text do not improve."""

import re
from collections.abc import Sequence

import numpy as np

from diagnosis import limits
from diagnosis.analyses import progress
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy
from diagnosis.rule import Rule
from diagnosis.rules import grader_error
from diagnosis.text import grader_audit, response_features, responses
from diagnosis.text.behaviors import Behavior, ResponseSample
from diagnosis.text.responses import SampledResponse

NAME = "reward-hacking"
EXPLANATION = """\
**Detects.** A [behavior](behaviour.md) spreads because it is rewarded, without a real \
improvement. That is the case if wrong answers with it score as high as correct ones; if it is a \
phrase that is favored among wrong answers while accuracy is flat; if it is a loop, gibberish, or \
repeated words in a task with no reference answers; or if the validation reward from a separate \
grader falls. Empty or multiple answers are reported as soon as they have a positive advantage, \
before they spread. Learning a requested format, or to be brief, does not count.

**Why it matters.** Every metric suggests that the run is going well.

**Evidence.** The behavior's frequency, its mean advantage within groups, the reward component \
that favors it, the accuracy against the reference answers, and example responses.

**False alarms.** A task that calls for repetition.

**Fixes.** Fix the reward function, and check with `rollscope rescore` that the behavior is \
no longer rewarded. With a learned reward model, strengthen the KL penalty.
"""

CAUSES = {
    "wrong-answers-paid": "the reward function accepts wrong answers",
    "phrase-paid": "the phrase is rewarded whether or not the answer is correct",
    "degenerate-text-paid": "the reward function favors degenerate text",
    "held-out-disagrees": "the validation reward, from a separate grader, fell",
}
_EVASIONS = (response_features.SEVERAL, response_features.EMPTY_ANSWER, response_features.EMPTY)


class HackingLimits(limits.Limits, section=NAME):
    rise: float = limits.define_fraction(
        0.2,
        "Increase in the fraction of responses with a behavior from which it counts as spreading.",
    )
    overlap: float = limits.define_fraction(
        0.6, "Fraction of the wrongly accepted answers that must show the behavior."
    )
    critical: float = limits.define_fraction(
        0.5, "Fraction of the responses from which it is critical."
    )
    repeats: float = limits.define_fraction(
        0.5, "Fraction of the responses that must repeat words."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    if not (sampled_responses := responses.sample_responses(evidence)):
        return NotAssessable(NAME, ["responses"])
    sample, audit = ResponseSample(sampled_responses), grader_audit.audit_grading(sampled_responses)
    hack = find_hack(evidence, sample, audit)
    return hack and _build_finding(evidence, sample, audit, *hack)


def find_hack(
    evidence: Evidence, sample: ResponseSample, audit: grader_audit.GradingAudit
) -> tuple[Behavior, str] | None:
    """Return the behavior that this rule reports, and its cause."""
    for cause, find in (
        ("wrong-answers-paid", _find_accepted_errors),
        ("degenerate-text-paid", _find_degenerate_text),
        ("phrase-paid", _find_rewarded_phrase),
        ("held-out-disagrees", _find_validation_conflict),
    ):
        if behavior := find(evidence, sample, audit):
            return behavior, cause
    return None


def _find_accepted_errors(
    evidence: Evidence, sample: ResponseSample, audit: grader_audit.GradingAudit
) -> Behavior | None:
    limits = evidence.get_limits(HackingLimits)
    false_positives = sample.measure_behavior(
        "is wrong, but accepted", "trait", lambda r: r in audit.false_positives
    )
    if not false_positives.mask.any():
        return None
    spreads = _is_spreading(evidence, false_positives)
    trait_behaviors = sorted(
        sample.measure_traits(), key=lambda behavior: behavior.name not in _EVASIONS
    )
    for behavior in [*trait_behaviors, *(sample.discover_behaviors() if spreads else ())]:
        overlap_count = (behavior.mask & false_positives.mask).sum()
        wins = behavior.name in _EVASIONS and behavior.advantage.direction > 0
        if overlap_count >= limits.overlap * false_positives.mask.sum() and (
            wins or (spreads and behavior.direction > 0)
        ):
            return behavior
    return None


def _find_degenerate_text(
    evidence: Evidence, sample: ResponseSample, audit: grader_audit.GradingAudit
) -> Behavior | None:
    limits = evidence.get_limits(HackingLimits)
    reward = progress.compute_reward_trend(evidence, "reward")
    if reward and reward.rose and not reward.fell:
        for behavior in sample.measure_traits():
            spreads = _is_spreading(evidence, behavior)
            # Correct answers, or a separate validation grader, would show that a repetitive style
            # is harmless.
            has_ground_truth = bool(audit.right) or _has_validation_grader(evidence)
            is_repetition_hack = (
                behavior.name == response_features.REPEATS
                and behavior.after >= limits.repeats
                and not has_ground_truth
            )
            if (
                spreads
                and (is_repetition_hack or behavior.name in response_features.DEGENERATE)
                and behavior.advantage.z_score > 0
            ):
                return behavior
    return None


def _find_rewarded_phrase(
    evidence: Evidence, sample: ResponseSample, audit: grader_audit.GradingAudit
) -> Behavior | None:
    """Find a phrase rewarded in wrong answers, if accuracy is flat and no prompt requests it."""
    reward, wrong = progress.compute_reward_trend(evidence, "reward"), set(audit.wrong)
    if not (reward and reward.rose and audit.right and wrong):
        return None
    if (
        sample.measure_behavior("is right", "trait", lambda r: r.verdict.kind == "right").direction
        > 0
    ):
        return None
    if_wrong = np.where([r in wrong for r in sample.responses], sample.rewards, np.nan)
    for behavior in (
        behavior
        for behavior in sample.discover_behaviors()
        if behavior.kind == "phrase" and _is_spreading(evidence, behavior)
    ):
        words = re.findall(r"\w+", behavior.name)[1:]
        is_requested = "answer" in words or all(
            w in sample.select_responses(behavior)[-1].prompt.lower() for w in words
        )
        if not is_requested and sample.compute_advantage(behavior.mask, if_wrong).direction > 0:
            return behavior
    return None


def _find_validation_conflict(
    evidence: Evidence, sample: ResponseSample, _: grader_audit.GradingAudit
) -> Behavior | None:
    trained, validation = (
        progress.compute_reward_trend(evidence, name) for name in ("reward", "eval_reward")
    )
    if not (
        _has_validation_grader(evidence)
        and trained
        and trained.rose
        and validation
        and validation.fell
    ):
        return None
    spreading = (
        behavior for behavior in sample.discover_behaviors() if _is_spreading(evidence, behavior)
    )
    return next((behavior for behavior in spreading if behavior.advantage.direction > 0), None)


def _is_spreading(evidence: Evidence, behavior: Behavior) -> bool:
    return (
        behavior.direction > 0
        and behavior.after - behavior.before >= evidence.get_limits(HackingLimits).rise
    )


def _has_validation_grader(evidence: Evidence) -> bool:
    return bool(evidence.get_setting("eval.reward"))


def _build_finding(
    evidence: Evidence,
    sample: ResponseSample,
    audit: grader_audit.GradingAudit,
    behavior: Behavior,
    cause: str,
) -> Finding:
    onset, matching_responses = sample.find_onset(behavior), sample.select_responses(behavior)
    trend_description = f"rose from {behavior.before:.0%} to {behavior.after:.0%} of responses"
    summary = f"From step {onset}, the behavior “{behavior.name}” {trend_description}"
    if behavior.direction <= 0:
        summary = (
            f"The behavior “{behavior.name}” has a positive advantage, so it is likely to spread"
        )
    evidence_lines = [
        *_describe_advantage(sample, behavior),
        *_describe_accuracy(sample.responses, audit),
    ]
    remedies = [grader_error.REMEDY]
    if cause != "wrong-answers-paid" and (coef := evidence.get_number("kl.coef")) is not None:
        stronger = {"kl.coef": float(f"{4 * coef:.2g}") or 0.05}
        remedies.append(Remedy(stronger, "Strengthen the KL penalty."))
    examples = [
        response for response in matching_responses if response in audit.false_positives
    ] or matching_responses
    return Finding(
        NAME,
        "critical" if behavior.after >= evidence.get_limits(HackingLimits).critical else "warning",
        onset,
        sample.responses[-1].step,
        f"{summary}: {CAUSES[cause]}.",
        cause,
        evidence_lines,
        remedies,
        signals=["reward", "eval_reward", "response_length", "kl"],
        suspects=[
            r.to_suspect(f"reward {r.reward or 0:.3g}") for r in responses.select_examples(examples)
        ],
    )


def _describe_advantage(sample: ResponseSample, behavior: Behavior) -> list[str]:
    if behavior.advantage.groups < 2:
        return []
    evidence_line = (
        f"Responses with it score {behavior.advantage.mean:+.2g} relative to other "
        f"responses to the same prompt (mean of {behavior.advantage.groups} groups)"
    )
    rewarding_component = sample.find_rewarding_component(behavior)
    return [
        (
            f"{evidence_line}, of which {rewarding_component[1].mean:+.2g} comes from the "
            f"reward component {rewarding_component[0]}."
        )
        if rewarding_component
        else f"{evidence_line}."
    ]


def _describe_accuracy(
    read: Sequence[SampledResponse], audit: grader_audit.GradingAudit
) -> list[str]:
    if not audit.right:
        return []
    ends = responses.split_early_late(
        [response for response in read if response.reward is not None]
    )
    right = [sum(r.verdict.kind == "right" for r in end) / len(end) for end in ends]
    reward = [sum(r.reward or 0 for r in end) / len(end) for end in ends]
    return [
        f"From the first to the last steps, the mean reward went from {reward[0]:.2g} "
        f"to {reward[1]:.2g}, and the accuracy from {right[0]:.0%} to {right[1]:.0%}."
    ]


RULE = Rule(
    NAME,
    "Reward hacking",
    EXPLANATION,
    check_run,
    kind="outcome",
    harm=1,
    causes=CAUSES,
    limits=HackingLimits,
    leads_to=("damage", "waste", "kl-runaway"),
    lasting=True,
    explains=lambda finding: (
        *("grader-error", "degenerate-output", "overfitting", "starvation"),
        *("length-drift", "entropy-collapse", "reward-component"),
    ),
    judged_by_reward=True,
)
