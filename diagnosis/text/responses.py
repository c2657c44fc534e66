"""A fixed-size sample of a run's responses, in whole groups."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import pandas as pd

from diagnosis import limits
from diagnosis.evidence import Evidence
from diagnosis.findings import Suspect
from diagnosis.text import response_features
from rollscope_core.verifier.answers import AnswerJudge, AnswerVerdict
from store.read.generated_text import build_generated_text_sql
from store.read.history import build_aggregate_query


class TextLimits(limits.Limits, section="text"):
    steps: int = limits.define_count(48, "Maximum number of steps sampled, evenly spaced.")
    rollouts: int = limits.define_count(128, "Responses read in each of them, in whole groups.")
    characters: int = limits.define_count(
        60_000, "Characters after which no further group is read."
    )
    algebra_checks: int = limits.define_count(8, "Answers in a step that math-verify compares.")
    gibberish_entropy: float = limits.define_amount(
        7.5, "Mean entropy, in nats per token, from which a response counts as gibberish."
    )


_HEAD, _TAIL, _QUOTED = 500, 1300, 240
_UNRECORDED = 2
"""A response of more tokens than this, with no text, was recorded without its text.

So was a shorter one, in a step that has no prompt or response text at all.
"""
_STATE = build_aggregate_query("count(*)::DOUBLE AS rollouts, max(rollout_id)::DOUBLE AS last")
_IDS = """
    SELECT step, rollout_id FROM (
        SELECT step, rollout_id, rank() OVER (PARTITION BY step ORDER BY hash(group_id)) AS place
        FROM rollouts WHERE step IN ({steps}))
    WHERE place <= {count}
    QUALIFY row_number() OVER (PARTITION BY step ORDER BY place) <= 2 * {count}"""


def _build_excerpt_sql(column: str) -> str:
    excerpt = f"left({column}, {_HEAD}) || ' … ' || right({column}, {_TAIL})"
    return f"coalesce(if(length({column}) > {_HEAD + _TAIL}, {excerpt}, {column}), '')"


_ROLLOUTS = f"""
    SELECT step, rollout_id, group_id, {_build_excerpt_sql("prompt")} AS prompt,
           {_build_excerpt_sql("generated")} AS text, hash(response) AS digest,
           length(generated) AS length,
           if(isfinite(reward), reward, NULL) AS reward, finish_reason, entropy
    FROM (SELECT *, {build_generated_text_sql()} AS generated FROM rollouts
          WHERE step IN ({{steps}}) AND rollout_id IN ({{ids}}))
    WHERE NOT (coalesce(response, '') = '' AND coalesce(response_tokens, 0) > {_UNRECORDED})
    QUALIFY max(length(concat(prompt, response))) OVER (PARTITION BY step) > 0
         OR coalesce(response_tokens, 0) = 0
    ORDER BY step, hash(group_id), rollout_id"""
_ANSWERS = (
    "SELECT step, group_id, right(answer, 2000) AS answer FROM groups WHERE step IN ({steps})"
)
_PARTS = """
    SELECT rollout_id, name, value FROM reward_components
    WHERE step IN ({steps}) AND rollout_id IN ({ids}) AND isfinite(value)"""
_FROM_VERDICT = {"several": response_features.SEVERAL, "empty": response_features.EMPTY_ANSWER}


@dataclass(frozen=True, eq=False)
class SampledResponse:
    step: int
    rollout_id: int
    group_id: int
    prompt: str
    text: str
    """The generated text, without tool output. The middle of a long text is omitted."""
    digest: int
    length: int
    reward: float | None
    components: dict[str, float]
    answer: str | None
    verdict: AnswerVerdict
    traits: frozenset[str]

    @cached_property
    def phrases(self) -> set[str]:
        return response_features.extract_phrases(self.text)

    def to_suspect(self, reason: str) -> Suspect:
        text = self.text.strip()
        excerpt = text if len(text) <= _QUOTED else f"…{text[-_QUOTED:]}"
        answer = self.answer and self.answer[-_QUOTED:]
        return Suspect(self.step, self.rollout_id, reason, text=excerpt, answer=answer)


def sample_responses(evidence: Evidence) -> list[SampledResponse]:
    """Return the sample, by step and group.

    Steps are cached, so a live run costs only its new ones.
    """
    limits, state = evidence.get_limits(TextLimits), evidence.read_series("rollouts", _STATE)
    if not state:
        return []
    steps, stride = state["last"].index.tolist(), 1
    while len(steps) > stride * limits.steps:  # Doubling the stride reuses cached steps.
        stride *= 2
    cached: dict[tuple[Any, ...], list[SampledResponse]] = evidence.get_cache(__name__)
    keys = {
        step: (step, state["rollouts"][step], state["last"][step], repr(limits))
        for step in dict.fromkeys([*steps[::stride], steps[-1]])
    }
    if new := [step for step, key in keys.items() if key not in cached]:
        responses_by_step = _read_steps(evidence, new)
        cached |= {keys[step]: responses_by_step[step] for step in new}
    selected_responses = [response for key in keys.values() for response in cached[key]]
    if len(cached) > 2 * limits.steps:
        for key in cached.keys() - keys.values():
            cached.pop(key, None)
    return selected_responses


def _read_steps(evidence: Evidence, steps: list[int]) -> dict[int, list[SampledResponse]]:
    limits, step_list_sql = evidence.get_limits(TextLimits), ", ".join(map(str, steps))
    ids = evidence.read_rows(_IDS.format(steps=step_list_sql, count=limits.rollouts))
    sql_values = {"steps": step_list_sql, "ids": ", ".join(str(row["rollout_id"]) for row in ids)}
    answers = {
        (r["step"], r["group_id"]): r["answer"]
        for r in evidence.read_rows(_ANSWERS.format(**sql_values))
    }
    components: dict[int, dict[str, float]] = defaultdict(dict)
    for row in evidence.read_rows(_PARTS.format(**sql_values)):
        components[row["rollout_id"]][row["name"]] = row["value"]
    responses_by_step: dict[int, list[SampledResponse]] = defaultdict(list)
    judges = {step: AnswerJudge(limits.algebra_checks) for step in steps}
    remaining_characters = dict.fromkeys(steps, limits.characters)
    rows = evidence.read_rows(_ROLLOUTS.format(**sql_values))
    for (step, group_id), group in groupby(rows, lambda row: (row["step"], row["group_id"])):
        if remaining_characters[step] > 0:
            for row in group:
                remaining_characters[step] -= len(row["text"])
                answer = answers.get((step, group_id))
                rollout_components = components[row["rollout_id"]]
                responses_by_step[step].append(
                    _build_response(row, answer, rollout_components, judges[step], limits)
                )
    return responses_by_step


def _build_response(
    row: dict[str, Any],
    answer: str | None,
    components: dict[str, float],
    judge: AnswerJudge,
    limits: TextLimits,
) -> SampledResponse:
    text, is_truncated = row["text"], row["finish_reason"] == "length"
    verdict = judge(row["prompt"], text, answer, is_truncated)
    detected_traits = response_features.detect_traits(row["prompt"], text)
    if verdict.kind in _FROM_VERDICT and response_features.EMPTY not in detected_traits:
        detected_traits.add(_FROM_VERDICT[verdict.kind])
    if verdict.kind == "right":  # A correct answer may be one repeated digit.
        detected_traits -= {response_features.LOOP} if len(text) < 2 * len(answer or "") else set()
    detected_traits |= {response_features.TRUNCATED} if is_truncated else set()
    detected_traits |= (
        {response_features.GIBBERISH} if (row["entropy"] or 0) > limits.gibberish_entropy else set()
    )
    identifiers = (row["step"], row["rollout_id"], row["group_id"])
    size, reward = row["length"] or 0, row["reward"]
    return SampledResponse(
        *identifiers,
        row["prompt"],
        text,
        row["digest"],
        size,
        reward,
        components,
        answer,
        verdict,
        frozenset(detected_traits),
    )


def compute_fraction_by_step(
    responses: Sequence[SampledResponse], mask: Iterable[bool]
) -> pd.Series:
    steps = pd.Index([response.step for response in responses], dtype=int, name="step")
    return pd.Series(list(mask), steps, dtype=float).groupby("step").mean()


def split_early_late(
    responses: Sequence[SampledResponse],
) -> tuple[list[SampledResponse], list[SampledResponse]]:
    """Return the `responses` of the first sixth of the steps, and those of the last third."""
    steps = sorted({response.step for response in responses})
    if not steps:
        return [], []
    early_end_step = steps[max(1, len(steps) // 6) - 1]
    late_start_step = steps[-max(1, len(steps) // 3)]
    return [r for r in responses if r.step <= early_end_step], [
        r for r in responses if r.step >= late_start_step
    ]


def select_examples(responses: Iterable[SampledResponse], count: int = 3) -> list[SampledResponse]:
    """Return the latest `count` of `responses` that have distinct texts."""
    return list({response.text: response for response in responses}.values())[: -count - 1 : -1]
