"""The trainer and the model disagree on how a turn ends."""

import re
from collections.abc import Callable

from diagnosis import limits
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import Rule
from diagnosis.text import responses
from diagnosis.text.responses import SampledResponse

NAME = "template-mismatch"
EXPLANATION = """\
**Detects.** Most responses count as truncated, although the longest is far below the length \
limit. If the limit is not logged, the mean length is far below a maximum that changes in every \
step. In the text: responses that continue past their end-of-turn token or into the next turn, \
prompts that begin with two BOS tokens, and a format reward that requires a tag which the \
template already supplies.

**Why it matters.** The model follows its chat template, and is masked, penalized or not rewarded \
for that.

**Evidence.** The truncated fraction, the maximum response length and the limit, or example \
responses.

**False alarms.** A limit on the whole context, which truncates responses at different lengths.

**Fixes.** Make the chat template's end-of-turn token the tokenizer's EOS token.
"""

CAUSES = {
    "uncounted-stop-token": "they end with a stop token that the trainer does not recognize as EOS",
    "runs-on": "no stop token ends their turn",
    "doubled-bos": "the template adds one, and the tokenizer another",
    "tag-supplied": "the chat template opens it, but the reward expects it in the response",
}
_END_OF_TURN = re.compile(r"(?:<\|(?:im_end|eot_id|end|endoftext)\|>|<end_of_turn>)\s*[^\s<]")
_NEXT_TURN = re.compile(
    r"<\|im_start\|>user|<start_of_turn>user|<\|start_header_id\|>user|\nuser\n"
    r"|\n(?:Human|User|Question|Q): "
)
_DOUBLED = re.compile(r"\s*(<s>|<bos>|<\|begin_of_text\|>|<.begin.of.sentence.>)\s*\1")
_OPEN_TAG = re.compile(r"<(\w+)>\s*$")
_OBSERVATIONS = "SELECT 1 FROM turns WHERE observation != '' AND step <= ? LIMIT 1"
_TURNS = "SELECT 1 FROM metrics WHERE name LIKE '%turns%' AND value > 2 LIMIT 1"
_SAME_EOS = "Make the chat template's end of turn the tokenizer's EOS token."
_REMEDIES = {
    "runs-on": f"{_SAME_EOS} For a base model, stop at the next turn's first words.",
    "uncounted-stop-token": _SAME_EOS,
    "doubled-bos": "Tokenize the rendered template with add_special_tokens=False.",
    "tag-supplied": "Let the reward accept a response that only closes the tag.",
}


class TemplateLimits(limits.Limits, section=NAME):
    truncated: float = limits.define_fraction(
        0.5, "Fraction of responses that must count as truncated."
    )
    share: float = limits.define_fraction(0.3, "Fraction of the responses whose text must show it.")
    short: float = limits.define_fraction(
        0.75, "Fraction of the limit below which none can have been cut."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    sample = responses.sample_responses(evidence)
    if finding := detect_false_truncation(evidence) or _check_text(evidence, sample):
        return finding
    counted = len(evidence.get_finite("truncated_fraction")) and len(
        evidence.get_finite("response_length_max")
    )
    missing = ["responses, or the truncated fraction and the maximum response length"]
    return None if sample or counted else NotAssessable(NAME, missing)


def _check_text(evidence: Evidence, sample: list[SampledResponse]) -> Finding | None:
    late = responses.split_early_late(sample)[1]
    one_turn = not (evidence.uses_tools or evidence.read_rows(_TURNS))
    # An environment opens the tag for each turn, and its reward reads the turns without it.
    is_format_unrewarded = _has_dead_format_reward(evidence) and not evidence.read_rows(
        _OBSERVATIONS, [evidence.horizon]
    )
    signs: dict[str, tuple[str, Callable[[SampledResponse], object]]] = {
        "doubled-bos": ("prompts begin with two BOS tokens", lambda r: _DOUBLED.match(r.prompt)),
        "runs-on": (
            "responses continue into the next turn",
            lambda r: one_turn and _starts_next_turn(r),
        ),
        "uncounted-stop-token": (
            "responses continue after their end-of-turn token",
            lambda r: one_turn and _END_OF_TURN.search(r.text),
        ),
        "tag-supplied": (
            "responses close a tag without opening it",
            lambda r: is_format_unrewarded and _closes_prompt_tag(r),
        ),
    }
    for cause, (symptom, predicate) in signs.items():
        if sum(bool(predicate(r)) for r in late) > evidence.get_limits(TemplateLimits).share * len(
            late
        ):
            matches = [response for response in sample if predicate(response)]
            return Finding(
                NAME,
                "warning",
                matches[0].step,
                matches[-1].step,
                format_summary(f"{len(matches) / len(sample):.0%} of the {symptom}", CAUSES[cause]),
                cause,
                [
                    f"A prompt begins {matches[-1].prompt[:40]!r} and ends "
                    f"{matches[-1].prompt[-40:]!r}."
                ],
                [Remedy({}, _REMEDIES[cause])],
                signals=["truncated_fraction", "reward"],
                suspects=[
                    response.to_suspect("example")
                    for response in responses.select_examples(matches)
                ],
            )
    return None


def _starts_next_turn(response: SampledResponse) -> bool:
    """Return whether `response` starts another turn.

    A plain-text marker must also occur in the prompt.
    """
    match = _NEXT_TURN.search(response.text)
    return bool(match) and (match[0].startswith("<") or match[0].strip() in response.prompt)


def _closes_prompt_tag(response: SampledResponse) -> bool:
    tag = _OPEN_TAG.search(response.prompt[-40:])
    return bool(tag) and f"</{tag[1]}>" in response.text and f"<{tag[1]}>" not in response.text


def _has_dead_format_reward(evidence: Evidence) -> bool:
    formats = [s for name, s in evidence.get_components().items() if re.search("format|tag", name)]
    return any(series.max() <= 0 for series in formats or [evidence.get_finite("reward")])


def detect_false_truncation(evidence: Evidence) -> Finding | None:
    """Detect responses that an external trainer counts as truncated, although they are short."""
    limits, cut = evidence.get_limits(TemplateLimits), evidence.get_finite("truncated_fraction")
    longest = evidence.get_finite("response_length_max")
    limit = evidence.get_number("sampling.max_new_tokens")
    if cut.empty or longest.empty or not evidence.is_external:
        return None
    steps = cut.index[cut > limits.truncated]
    longest = longest.reindex(steps).dropna()
    mean = evidence.get_finite("response_length").reindex(steps)
    varies = (
        longest.nunique() > max(2, len(longest) / 2) and (mean < limits.short * longest.max()).all()
    )
    if longest.empty or not (longest.max() < limits.short * limit if limit else varies):
        return None
    cause, truncated_fraction = "uncounted-stop-token", cut.loc[steps].mean()
    evidence_lines = [f"The limit is {limit:g} tokens."] if limit else []
    if evidence.get_setting("loss.mask_truncated"):
        evidence_lines.append(
            "Truncated responses are masked, so these are excluded from the loss."
        )
    return Finding(
        NAME,
        "critical" if evidence.get_setting("loss.mask_truncated") else "warning",
        int(steps[0]),
        int(steps[-1]),
        format_summary(
            f"{truncated_fraction:.0%} of the responses count as truncated, but none is "
            f"longer than {longest.max():g} tokens",
            CAUSES[cause],
        ),
        cause,
        evidence_lines,
        [Remedy({}, _SAME_EOS)],
        signals=["truncated_fraction", "response_length_max", "response_length"],
    )


RULE = Rule(
    NAME,
    "Template mismatch",
    EXPLANATION,
    check_run,
    kind="mismatch",
    harm=0.7,
    causes=CAUSES,
    limits=TemplateLimits,
    leads_to=("no-update", "no-learning"),
    lasting=True,
    explains=lambda finding: (
        ("truncation", "stuck", "grader-error", "starvation")
        if finding.cause != "doubled-bos"
        else ()
    ),
    judges_training=False,
)
