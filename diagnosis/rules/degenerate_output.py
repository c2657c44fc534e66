"""Responses are loops, gibberish or empty."""

from collections import Counter

from diagnosis import limits
from diagnosis.analyses import updates
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import Rule
from diagnosis.series import find_interval_start
from diagnosis.text import response_features, responses

NAME = "degenerate-output"
EXPLANATION = """\
**Detects.** Late in the run, at least the fraction `share` of the [sampled \
responses](behaviour.md#what-is-read) end in a loop, are empty, or are gibberish: mixed scripts, \
invalid characters, or nearly random tokens. It is `info` if the fraction is falling.

**Why it matters.** Such responses get no reward and reach the length limit. The metrics then \
show zero-variance groups and truncation, and a higher limit only costs more.

**Evidence.** The text, and its onset. An onset within the first `start` steps precedes any \
effect of training, so the fault is in the inference engine or the weights that it loaded.

**False alarms.** A task whose answers repeat one symbol, or mix several scripts.

**Fixes.** If it is present from the start, generate from the same weights with plain \
`transformers`, and check the temperature. Otherwise, fork from before the onset with a lower \
learning rate.
"""

CAUSES = {
    "sampler-or-weights": "it precedes training, so the inference engine or its weights cause it",
    "step-too-large": updates.CAUSES["step-too-large"],
    "training": "it developed during training",
}
_WORDS = {
    response_features.LOOP: "end in a loop",
    response_features.GIBBERISH: "are gibberish",
    response_features.EMPTY: "are empty",
}


class DegenerateLimits(limits.Limits, section=NAME):
    share: float = limits.define_fraction(0.3, "Fraction of the responses that must be degenerate.")
    critical: float = limits.define_fraction(0.7, "Fraction from which it is critical.")
    responses: int = limits.define_count(4, "Such responses that must be seen late in the run.")
    start: int = limits.define_count(2, "Steps within which it counts as present from the start.")
    cured: float = limits.define_fraction(
        0.25, "Drop in the fraction from which it counts as resolving."
    )
    hot: float = limits.define_amount(1.3, "Temperature from which sampling counts as the cause.")


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    if not (sample := responses.sample_responses(evidence)):
        return NotAssessable(NAME, ["responses"])
    limits = evidence.get_limits(DegenerateLimits)
    degenerate_responses = {
        r for r in sample if not r.traits.isdisjoint(response_features.DEGENERATE)
    }
    early_flags, late_flags = (
        [r in degenerate_responses for r in end] for end in responses.split_early_late(sample)
    )
    if (
        sum(late_flags) < limits.responses
        or (fraction := sum(late_flags) / len(late_flags)) < limits.share
    ):
        return None
    fractions = responses.compute_fraction_by_step(
        sample, (response in degenerate_responses for response in sample)
    )
    high = fractions.rolling(3, center=True, min_periods=1).mean() >= fraction / 2
    interval_fractions = fractions.loc[find_interval_start(high, int(high.index[high][-1])) :]
    onset = int(interval_fractions.index[interval_fractions >= fraction / 2].min())
    last = int(fractions.index[-1])
    kinds = Counter(
        t for r in degenerate_responses if r.step >= onset for t in sorted(r.traits & _WORDS.keys())
    )
    cause, evidence_lines, remedies = _explain_cause(evidence, onset, last)
    is_resolving = sum(early_flags) / len(early_flags) - fraction >= limits.cured
    symptom = " or ".join(_WORDS[kind] for kind, n in kinds.most_common() if n > kinds.total() / 5)
    return Finding(
        NAME,
        "info" if is_resolving else "critical" if fraction >= limits.critical else "warning",
        onset,
        last,
        format_summary(
            f"From step {onset}, {fractions.loc[onset:].mean():.0%} of the responses {symptom}",
            CAUSES[cause],
        ),
        cause,
        evidence_lines,
        remedies,
        signals=["response_length", "entropy", "reward"],
        suspects=[
            response.to_suspect(min(response.traits & _WORDS.keys()))
            for response in responses.select_examples(
                r for r in sample if r in degenerate_responses
            )
        ],
    )


def _explain_cause(
    evidence: Evidence, onset: int, last: int
) -> tuple[str, list[str], list[Remedy]]:
    limits, (cause, evidence_lines, remedies) = (
        evidence.get_limits(DegenerateLimits),
        updates.explain_degradation(evidence, onset, last),
    )
    if cause == "step-too-large" and onset > 1:
        return cause, evidence_lines, remedies
    if onset > limits.start:
        return "training", evidence_lines, remedies
    advice = "Generate from the same weights with plain transformers, and compare the text."
    remedies = [Remedy({}, advice)]
    if (temperature := evidence.get_number("sampling.temperature") or 0) >= limits.hot:
        remedies.insert(0, Remedy({"sampling.temperature": 1.0}, "Sample at a temperature of 1."))
        return "sampler-or-weights", [f"sampling.temperature is {temperature:g}."], remedies
    return "sampler-or-weights", [], remedies


def _list_symptoms(finding: Finding) -> tuple[str, ...]:
    symptoms = ("length-drift", "starvation", "no-update", "no-learning", "reward-component")
    return (*symptoms, "reward-collapse") if finding.cause == "sampler-or-weights" else symptoms


RULE = Rule(
    NAME,
    "Degenerate output",
    EXPLANATION,
    check_run,
    kind="damage",
    harm=1,
    causes=CAUSES,
    limits=DegenerateLimits,
    leads_to=("damage", "waste", "no-learning"),
    lasting=True,
    explains=_list_symptoms,
    onset_offset=1,
)
