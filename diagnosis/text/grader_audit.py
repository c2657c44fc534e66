"""An audit of the reward against the reference answers, and of its determinism."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from diagnosis.text.responses import SampledResponse

_CORRECTNESS = re.compile(r"acc|correct|exact|(?:^|[_/])em$|verif|answer_reward", re.I)
_TOLERANCE = 0.1
"""Fraction of the reward's range within which two rewards count as equal."""
_MIN_ANSWERS = 5
_NEARLY_ALL = 0.9
NOT_RIGHT = ("wrong", "other-words", "empty", "several")


@dataclass(frozen=True)
class GradingAudit:
    component: str | None
    """The reward component that measures correctness, if one is named accordingly."""
    right: list[SampledResponse]
    wrong: list[SampledResponse]
    false_negatives: set[SampledResponse]
    """Correct answers that score no higher than a wrong one should."""
    false_positives: set[SampledResponse]
    """Wrong answers that score as high as a correct one."""


def audit_grading(responses: Sequence[SampledResponse]) -> GradingAudit:
    names = sorted({name for response in responses for name in response.components})
    component = next((name for name in names if _CORRECTNESS.search(name)), None)
    scores = {r: r.components.get(component) if component else r.reward for r in responses}
    valid_scores = {response: score for response, score in scores.items() if score is not None}
    right = [response for response in valid_scores if response.verdict.kind == "right"]
    wrong = [response for response in valid_scores if response.verdict.kind in NOT_RIGHT]
    if len(right) < _MIN_ANSWERS:  # Too few matches to trust the reference answers.
        return GradingAudit(component, right, wrong, set(), set())
    low, high = np.quantile(list(valid_scores.values()), [0.002, 0.998], method="nearest")
    if high == low:
        return GradingAudit(
            component, right, wrong, set(right if high <= 0 else ()), set(wrong if high > 0 else ())
        )
    middle, tolerance = (low + high) / 2, _TOLERANCE * (high - low)
    median_wrong_score = np.median([valid_scores[response] for response in wrong]) if wrong else low
    floor = (
        min(median_wrong_score, middle - tolerance) + tolerance
        if len(wrong) >= _MIN_ANSWERS or low <= 0
        else -np.inf
    )
    full = (
        max(np.median([valid_scores[response] for response in right]), middle + tolerance)
        - tolerance
    )
    false_negatives = {response for response in right if valid_scores[response] <= floor}
    false_positives = {response for response in wrong if valid_scores[response] >= full}
    # A grader may know aliases that the dump lacks, but not for nearly every answer.
    paraphrased_responses = {
        response for response in wrong if response.verdict.kind == "other-words"
    }
    aliases = (
        paraphrased_responses
        if len(paraphrased_responses & false_positives) < _NEARLY_ALL * len(paraphrased_responses)
        else set()
    )
    return GradingAudit(component, right, wrong, false_negatives, false_positives - aliases)


def find_inconsistent_duplicates(
    responses: Sequence[SampledResponse],
) -> tuple[int, list[list[SampledResponse]]]:
    """Return the count of in-group duplicate response sets, and the sets whose rewards differ."""
    sets: dict[tuple[int, int, int], list[SampledResponse]] = defaultdict(list)
    for response in (response for response in responses if response.reward is not None):
        sets[response.step, response.group_id, response.digest].append(response)
    duplicates = [sorted(s, key=lambda r: r.reward or 0) for s in sets.values() if len(s) > 1]
    rewards = [response.reward or 0 for members in sets.values() for response in members]
    tolerance = _TOLERANCE * np.ptp(np.quantile(rewards, [0.02, 0.98])) if rewards else 0
    return len(duplicates), [
        s for s in duplicates if (s[-1].reward or 0) - (s[0].reward or 0) > tolerance + 1e-6
    ]
