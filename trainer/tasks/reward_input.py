"""The input and the result of a reward function."""

from dataclasses import dataclass, field
from typing import Any

from rollscope.records import Turn


@dataclass(frozen=True)
class RewardInput:
    """A reward function receives each field that it names as a parameter."""

    prompt: str
    response: str
    """The model's own text. In an episode, its turns joined by newlines, without observations."""
    answer: str | None
    row: dict[str, Any]
    finish_reason: str
    episode: list[Turn] = field(default_factory=list)
    environment: Any = None
    """The rollout's instance of the user's environment."""
    messages: list[dict[str, str]] | None = None
    """The prompt as chat messages, if the data is conversational."""


@dataclass(frozen=True)
class RewardResult:
    reward: float | None
    components: dict[str, float] = field(default_factory=dict)
    error: str | None = None


def join_actions(episode: list[Turn]) -> str:
    """Return all that the model wrote in `episode`."""
    return "\n".join(turn.action for turn in episode)
