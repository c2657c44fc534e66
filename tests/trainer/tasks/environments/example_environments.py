"""Environments and tools as users write them."""

import asyncio
import contextlib
import random
import time

closed = []


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def echo(text: str) -> str:
    """Say it back.

    Args:
        text: What to say.
    """
    return text


async def wait(seconds: float) -> str:
    """Wait.

    Args:
        seconds: How long.
    """
    await asyncio.sleep(seconds)
    return "done"


_together = []


async def meet() -> str:
    """Wait until a second caller has come."""
    _together.append(None)
    while len(_together) < 2:
        await asyncio.sleep(0.001)
    return "met"


def undocumented(x):
    return x


class Letter:
    """Gymnasium's convention. Write the letter shown; `h` breaks it."""

    def __init__(self, points=1.0):
        self.points = points

    def reset(self, seed=None):
        self.letter = random.Random(seed).choice("abc")
        return f"{self.letter}>", {}

    def step(self, action):
        if action.startswith("h"):
            raise ConnectionError("the simulator is down")
        right = action.startswith(self.letter)
        return f"<{self.letter}>", self.points if right else -0.25, right, False, {}

    def close(self):
        closed.append(self)


class Counter:
    """TRL's convention, with its problem drawn from the global generator."""

    def reset(self, **kwargs):
        self.count, self.target = 0, random.randint(1, 10**6)
        return f" Reach {self.target}."

    def increment(self, step: int) -> int:
        """Increment the counter.

        Args:
            step: By how much.
        """
        self.count += step
        return self.count

    def get_reward(self):
        return float(self.count)


class Unseeded(Letter):
    def reset(self):
        return str(random.SystemRandom().random())


class NeedsALevel(Letter):
    def reset(self, level):
        return level


class Forgetful(Letter):
    def step(self, action):
        return "only an observation"


def counts(completions, environments, **_):
    assert [message["role"] for message in completions[0]] == ["assistant", "tool", "assistant"]
    return [
        10 * environment.count + len(completions[0][1]["content"]) for environment in environments
    ]


def retry_forever() -> str:
    """Never returns."""
    while True:
        with contextlib.suppress(Exception):
            time.sleep(0.05)


def block() -> str:
    """Blocks for a minute."""
    time.sleep(60)
    return "late"


def contains_answer(response, answer):
    return float(answer in response)
