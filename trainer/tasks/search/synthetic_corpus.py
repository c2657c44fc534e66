"""A synthetic corpus of people and firms, with two-hop questions.

Each person occurs in one question only, so validation answers cannot be memorized.
"""

import random
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from trainer.retrieval import Passage

_FIRST_NAMES = """Anna Ben Carl Clara David Emma Eric Frank Grace Hannah Henry Irene Jack Julia
    Karl Laura Leo Maria Mark Nina Oscar Paul Peter Rose Sam Sarah Simon Tom Victor Walter"""
_LAST_NAMES = """Adams Baker Bell Brown Clark Cook Davis Evans Fisher Ford Gray Hall Harris Hill
    Jones King Lee Lewis Miller Moore Nelson Parker Reed Scott Smith Stone Taylor Turner Ward
    Young"""
_BRANDS = """Apple Arrow Blue Bridge Crown Delta Eagle Falcon Forest Globe Gold Harbor Iron Lake
    Lion Maple Moon Oak Ocean Pine River Rock Silver Star Sun Tiger Tower Union Valley Wolf"""
_TRADES = "Bank Books Foods Glass Labs Media Metals Motors Music Paper"
_CITIES = """Athens Berlin Boston Cairo Chicago Dallas Delhi Denver Dublin Geneva Houston Lima
    Lisbon London Madrid Miami Milan Moscow Munich Oslo Oxford Paris Prague Rome Seattle Seoul
    Sydney Tokyo Toronto Vienna"""
_QUESTION_TEMPLATES = ("Where is {}'s employer based?", "In which city does {} work?")


@dataclass(frozen=True)
class SyntheticCorpus:
    """The fields are `task.options`."""

    people: int = 600
    firms: int = 300

    def __post_init__(self) -> None:
        for name, maximum in (("people", 900), ("firms", 300)):
            if not (isinstance(getattr(self, name), int) and 1 <= getattr(self, name) <= maximum):
                raise ValueError(f"{name} must be a whole number from 1 to {maximum}")

    def get_questions(self) -> list[dict[str, Any]]:
        return self._generated[0]

    def get_passages(self) -> list[Passage]:
        return self._generated[1]

    @cached_property
    def _generated(self) -> tuple[list[dict[str, Any]], list[Passage]]:
        rng, cities = random.Random(0), _CITIES.split()

        def sample_names(first: str, second: str, count: int) -> list[str]:
            return rng.sample(list(map(" ".join, product(first.split(), second.split()))), count)

        firm_cities = {
            firm: rng.choice(cities) for firm in sample_names(_BRANDS, _TRADES, self.firms)
        }
        texts = {firm: f"{firm} is in {city}." for firm, city in firm_cities.items()}
        questions = []
        for person in sample_names(_FIRST_NAMES, _LAST_NAMES, self.people):
            firm = rng.choice(list(firm_cities))
            texts[person] = f"{person} has a job at {firm}."
            question = rng.choice(_QUESTION_TEMPLATES).format(person)
            questions.append(
                {"question": question, "answer": firm_cities[firm], "gold_titles": [person, firm]}
            )
        passages = [Passage(str(n), title, text) for n, (title, text) in enumerate(texts.items())]
        return questions, passages
