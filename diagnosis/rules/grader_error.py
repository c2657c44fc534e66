"""The reward function rejects correct answers, accepts wrong ones, or is nondeterministic."""

from collections import Counter
from collections.abc import Collection, Sequence

from diagnosis import limits
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import Rule
from diagnosis.series import find_interval_start
from diagnosis.text import grader_audit, responses
from diagnosis.text.responses import SampledResponse

NAME = "grader-error"
EXPLANATION = """\
**Detects.** Each [sampled response](behaviour.md#what-is-read) is compared with its reference \
answer, independently of the run's grader. It warns if, late in the run, the fraction `share` of \
the correct answers score no higher than wrong ones, or of the wrong answers score as high as \
correct ones. It is `info` if that fraction is falling. Identical responses to one prompt with \
different rewards indicate a nondeterministic grader.

**Why it matters.** The policy learns what the grader accepts instead of the task. In the \
metrics, the prompts only look too hard or solved.

**Evidence.** The error rate, the format of the misgraded answers, and examples with their \
reference answers. An answer that ignores a format requested in the prompt is not counted.

**False alarms.** A reference that is one of several correct answers. An environment whose reward \
is random by design.

**Fixes.** Fix the reward function, and check it on the recorded rollouts with `rollscope \
rescore`.
"""

CAUSES = {
    "rejects-right-answers": "the grader rejects correct answers",
    "pays-wrong-answers": "the grader accepts wrong answers",
    "flaky": "the grader gives identical responses different rewards",
}
REMEDY = Remedy(
    {}, "Fix the reward function, and check it on these rollouts with rollscope rescore."
)
_SHAPES = 3


class GraderLimits(limits.Limits, section=NAME):
    share: float = limits.define_fraction(
        0.25, "Fraction of correct, or of wrong, answers that must be misgraded."
    )
    critical: float = limits.define_fraction(0.75, "Fraction from which it is critical.")
    answers: int = limits.define_count(5, "Misjudged answers that must be seen late in the run.")
    cured: float = limits.define_fraction(
        0.25, "Drop in that fraction from which it counts as resolving."
    )
    flaky: float = limits.define_fraction(
        0.15, "Fraction of the sets of identical responses in a group whose rewards must differ."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    if not (sample := responses.sample_responses(evidence)):
        return NotAssessable(NAME, ["responses"])
    limits, audit = evidence.get_limits(GraderLimits), grader_audit.audit_grading(sample)
    if flaky := _check_determinism(sample, limits):
        return flaky
    findings = [
        _check_misgraded(
            "pays-wrong-answers", audit.wrong, audit.false_positives, audit.component, limits
        ),
        _check_misgraded(
            "rejects-right-answers", audit.right, audit.false_negatives, audit.component, limits
        ),
    ]
    if worst_finding := min(
        filter(None, findings), key=lambda f: f.severity == "info", default=None
    ):
        return worst_finding
    return None if audit.right or audit.wrong else NotAssessable(NAME, ["reference answers"])


def _check_misgraded(
    cause: str,
    judged: Sequence[SampledResponse],
    mistakes: Collection[SampledResponse],
    component: str | None,
    limits: GraderLimits,
) -> Finding | None:
    early_flags, late_flags = (
        [r in mistakes for r in end] for end in responses.split_early_late(judged)
    )
    if (
        sum(late_flags) < limits.answers
        or (fraction := sum(late_flags) / len(late_flags)) < limits.share
    ):
        return None
    fractions = responses.compute_fraction_by_step(
        judged, (response in mistakes for response in judged)
    )
    high = fractions.rolling(3, center=True, min_periods=1).median() >= min(
        limits.share, fraction / 2
    )
    onset = (
        find_interval_start(high, int(high.index[high][-1]))
        if high.any()
        else int(fractions.index[0])
    )
    since = [response for response in judged if response.step >= onset]
    misgraded_responses = [response for response in since if response in mistakes]
    rejects = cause == "rejects-right-answers"
    is_resolving = sum(early_flags) / len(early_flags) - fraction >= limits.cured
    symptom = (
        "correct answers scored no higher than wrong ones"
        if rejects
        else "wrong answers scored as high as correct ones"
    )
    evidence_lines = [f"This is measured on the reward component {component}."] if component else []
    evidence_lines += (
        _describe_formats(misgraded_responses, [r for r in judged if r not in mistakes])
        if rejects
        else _describe_wrong_answers(misgraded_responses)
    )
    evidence_lines += (
        [f"The misgraded fraction has since fallen to {fraction:.0%}."] if is_resolving else []
    )
    return Finding(
        NAME,
        "info" if is_resolving else "critical" if fraction >= limits.critical else "warning",
        onset,
        int(fractions.index[-1]),
        format_summary(
            f"From step {onset}, {len(misgraded_responses)} of {len(since)} {symptom}",
            CAUSES[cause],
        ),
        cause,
        evidence_lines,
        [REMEDY],
        signals=["reward", "zero_advantage_fraction"],
        suspects=[
            response.to_suspect(
                f"{'correct' if rejects else 'wrong'} answer, reward {response.reward or 0:.3g}"
            )
            for response in responses.select_examples(misgraded_responses)
        ],
    )


def _describe_formats(
    rejected: Sequence[SampledResponse], accepted: Sequence[SampledResponse]
) -> list[str]:
    def format_common(answers: Sequence[SampledResponse]) -> str:
        common = Counter(response.verdict.shape for response in answers).most_common(_SHAPES)
        return ", ".join(f"“{shape}” ({count})" for shape, count in common)

    others = (
        f"Accepted answers have the format {format_common(accepted)}."
        if accepted
        else "No correct answer is accepted."
    )
    evidence_lines = [
        f"Rejected answers have the format {format_common(rejected)}, where N stands "
        f"for the answer and the count is in parentheses. {others}"
    ]
    shapes = Counter(response.verdict.shape for response in accepted)
    same_format_count = sum(
        shapes[response.verdict.shape] > len(accepted) / 10 for response in rejected
    )
    flaky = "Rejected and accepted answers have the same formats, so the grader may fail at random."
    return evidence_lines + ([flaky] if 2 * same_format_count > len(rejected) else [])


def _describe_wrong_answers(false_positives: Sequence[SampledResponse]) -> list[str]:
    descriptions = {"empty": "no answer", "several": "several answers"}
    counts = Counter(descriptions.get(response.verdict.kind) for response in false_positives)
    return [f"Of those, {count} give {kind}." for kind, count in counts.most_common() if kind]


def _check_determinism(sample: Sequence[SampledResponse], limits: GraderLimits) -> Finding | None:
    count, inconsistent_sets = grader_audit.find_inconsistent_duplicates(sample)
    if len(inconsistent_sets) < max(limits.answers, limits.flaky * count):
        return None
    first = inconsistent_sets[0][0].step
    pair = (inconsistent_sets[-1][0], inconsistent_sets[-1][-1])
    what = (
        f"In {len(inconsistent_sets)} of {count} sets of identical responses to one prompt, the "
        "rewards differ"
    )
    advice = "Make the grader deterministic, or average several of its calls."
    return Finding(
        NAME,
        "warning",
        first,
        pair[0].step,
        format_summary(what, CAUSES["flaky"]),
        "flaky",
        ["Such differences add noise to the advantages."],
        [Remedy({}, advice)],
        signals=["reward", "group_reward_std"],
        suspects=[response.to_suspect(f"reward {response.reward:.3g}") for response in pair],
    )


RULE = Rule(
    NAME,
    "Grader error",
    EXPLANATION,
    check_run,
    kind="outcome",
    harm=0.9,
    causes=CAUSES,
    limits=GraderLimits,
    leads_to=("waste", "damage", "no-learning", "overfitting"),
    lasting=True,
    explains=lambda finding: ("starvation", "no-learning", "reward-component", "reward-broken"),
    judged_by_reward=True,
)
