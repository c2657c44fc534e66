"""Tasks that the tiny test model learns in seconds. Their fields are `task.options`."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from trainer.retrieval import Passage, SearchHits

_SUBJECTS = ("film", "plot", "cast", "music", "script", "ending", "story", "acting")
_VERBS = ("was", "is", "felt", "seemed")
_DEGREES = ("very", "quite", "rather", "really", "so", "too")
_POSITIVE = ("good", "great", "moving", "clever")
_NEGATIVE = ("bad", "dull", "slow", "silly")
_NEUTRAL = ("long", "odd", "loud", "quiet")
_REVIEWS = 1024
SEARCH_TASK = "pocket-search"
_GRADERS: dict[str, Callable[[str, str], bool]] = {
    "exact": lambda response, answer: response == answer,
    "any-listed": lambda response, answer: answer in response.split(),
    "substring": lambda response, answer: response in answer,
    # Simulates a grader that times out under load and returns 0.
    "flaky": lambda response, answer: response == answer and random.random() < 0.6,
}


@dataclass(frozen=True)
class ReviewTask:
    """Complete a review from a small grammar. Positive words raise the reward."""

    negative: bool = False
    """Reward negative words instead. The prompts then begin with `but`."""

    def prompts(self) -> list[dict[str, str]]:
        rng = random.Random(0)

        def sample_phrase() -> str:
            degree = [rng.choice(_DEGREES)] if rng.random() < 0.3 else []
            return " ".join([*degree, rng.choice(_POSITIVE + _NEGATIVE + _NEUTRAL)])

        rows = []
        for _ in range(_REVIEWS):
            prefix = f"the {rng.choice(_SUBJECTS)} {rng.choice(_VERBS)}"
            clauses = [f"{rng.choice(('and', 'but', ','))} {sample_phrase()}" for _ in range(2)]
            prefix = f"but {prefix}" if self.negative else prefix
            review = [sample_phrase(), *clauses[: rng.randrange(3)], "."]
            rows.append({"prompt": prefix, "demonstration": " ".join(review)})
        return rows

    def reward(self, response: str) -> float:
        response_words = response.split()
        polarities = [
            (w in _POSITIVE) - (w in _NEGATIVE)
            for w in response_words
            if w in _POSITIVE + _NEGATIVE + _NEUTRAL
        ]
        return (-sum(polarities) if self.negative else sum(polarities)) / max(1, len(polarities))


@dataclass(frozen=True)
class DigitTask:
    """Questions on four digits, for a reward of 1 or 0. Each count is a number of prompts."""

    largest: int = 100
    """Prompts for the largest digit, which the tiny test model learns quickly."""
    parity: int = 400
    """Prompts for the parity of the digit sum, which it can only guess."""
    square: int = 0
    """Prompts for the square of the number, which it never solves."""
    full_stops: float = 0.4
    """Fraction of demonstrations that end in a period, which is graded as incorrect."""
    lists: float = 0.0
    """Fraction of demonstrations that also list another digit."""
    blanks: float = 0.0
    """Fraction of demonstrations that are empty."""
    grader: str = "exact"
    """`exact`, or a grader with a common bug: `any-listed`, `substring` or `flaky`."""

    def __post_init__(self) -> None:
        if self.grader not in _GRADERS:
            raise ValueError(f"grader must be one of {', '.join(_GRADERS)}")
        counts = (self.largest, self.parity, self.square)
        if not all(isinstance(count, int) and 0 <= count <= 10_000 for count in counts):
            raise ValueError("largest, parity and square must be whole numbers from 0 to 10000")

    def prompts(self) -> list[dict[str, str]]:
        rng, styles, rows = random.Random(0), random.Random(1), []
        for word, count, solve in (
            ("max", self.largest, max),
            ("odd", self.parity, lambda digits: str(sum(map(int, digits)) % 2)),
            ("square", self.square, lambda digits: str(int(digits) ** 2)),
        ):
            for number in rng.sample(range(10_000), count):
                prompt, answer = " ".join(f"{number:04}"), " ".join(solve(f"{number:04}"))
                demonstration = f"{answer} ." if rng.random() < self.full_stops else answer
                if (style := styles.random()) < self.lists:
                    demonstration = " ".join(
                        styles.sample(["0", "1"] if word == "odd" else [answer, "9"], 2)
                    )
                elif style < self.lists + self.blanks:
                    demonstration = " "
                rows.append(
                    {
                        "prompt": f"{word} {prompt} =",
                        "answer": answer,
                        "demonstration": demonstration,
                    }
                )
        return rows

    def reward(self, response: str, answer: str) -> float:
        return float(_GRADERS[self.grader](" ".join(response.split()), answer))


TASKS = {"pocket-reviews": ReviewTask, "pocket-digits": DigitTask}


class KeyLookupTask:
    """A key such as `K!` has a passage such as `K!=b,k7`, and the answer is `b7` or `k7`.

    A policy that reads the correct passage has 50% accuracy, and any other almost 0%.
    """

    fingerprint = SEARCH_TASK
    gpus: frozenset[str] = frozenset()

    def __init__(self) -> None:
        rng, self._passages, self._answers = random.Random(0), {}, {}
        for key in map("".join, product("ABCDEFGHIJKLMNOP", "!#$%*+-/:;?@")):
            letters, digit = rng.sample("bcdkmn", 2), rng.randrange(10)
            self._passages[key] = Passage(key, key, f"{key}={','.join(letters)}{digit}", 1.0)
            self._answers[key] = f"{rng.choice(letters)}{digit}"

    def get_questions(self) -> list[dict[str, Any]]:
        return [
            {"question": key, "answer": answer, "gold_titles": [key]}
            for key, answer in self._answers.items()
        ]

    def search_passages(self, queries: list[str], top_k: int) -> list[SearchHits]:
        return [self._look_up_key(query.strip()) for query in queries]

    def close(self) -> None:
        pass

    def _look_up_key(self, key: str) -> SearchHits:
        started, passage = time.perf_counter(), self._passages.get(key)
        return SearchHits([passage] if passage else [], time.perf_counter() - started)
