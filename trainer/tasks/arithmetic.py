"""The math task: generated questions, and a reward of 1 if the final answer is the reference."""

from dataclasses import dataclass

from rollscope_core.verifier.answers import has_answer, verify_answer

_LARGEST_FACTOR = 12


@dataclass(frozen=True)
class ArithmeticProblems:
    """Sums, differences and products. The fields are `task.options`.

    Each pair of operands occurs in one order only, so no validation problem is trained on.
    """

    largest: int = 20

    def __post_init__(self) -> None:
        if not (isinstance(self.largest, int) and 3 <= self.largest <= 500):
            raise ValueError("largest must be a whole number from 3 to 500")

    def __call__(self) -> list[dict[str, str]]:
        return [
            {"question": f"What is {a} {sign} {b}?", "answer": str(answer)}
            for a in range(2, self.largest + 1)
            for b in range(2, a + 1)
            for sign, answer in (("+", a + b), ("-", a - b), ("*", a * b))
            if sign != "*" or a <= _LARGEST_FACTOR
        ]


def reward(response: str, answer: str | None) -> dict[str, float]:
    correct = float(verify_answer(response, answer or "") == "right")
    format_score = max(correct, float(has_answer(response)))
    return {"reward": correct, "correct": correct, "answered": format_score}
