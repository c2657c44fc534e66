"""A calculator tool, and products that are easier with it. See docs/environments.md."""

import operator
import random
from typing import Any

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(a: float, op: str, b: float) -> str:
    """Work out `a op b`.

    Args:
        a: The first number.
        op: The operation. (choices: ["+", "-", "*", "/"])
        b: The second number.
    """
    return f"= {_OPERATIONS[op](float(a), float(b)):.12g}"


class Products:
    """Products of two numbers below 30."""

    def prompts(self) -> list[dict[str, Any]]:
        rng, rows = random.Random(0), []
        for _ in range(2000):
            a, b = rng.randrange(2, 30), rng.randrange(2, 30)
            call = {"name": "calculate", "arguments": {"a": a, "op": "*", "b": b}}
            # Half of the warmup episodes guess the answer, which RL must then unlearn.
            turns = [call, f"It is {a * b}"] if rng.random() < 0.5 else [f"It is {a * b // 10}0"]
            rows.append({"prompt": f"What is {a} * {b}?", "answer": a * b, "demonstration": turns})
        return rows

    def reward(self, episode: list[Any], answer: str) -> float:
        return float(episode[-1].action.split()[-1:] == [answer])
