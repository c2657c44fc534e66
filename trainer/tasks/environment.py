"""The interface of multi-turn environments: the search task, or user-defined ones."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rollscope.records import RetrievedPassage, ToolCall, Turn
from trainer.datafiles import DatasetRow
from trainer.retrieval import Retriever

ToolRequest = dict[str, Any]
"""A call that the model wrote: the tool's `name`, and its `arguments`."""


@dataclass
class EnvironmentSession:
    """The environment's state of one rollout."""

    row: DatasetRow
    seed: int = 0
    """The same for the rollouts of a group."""
    turns: list[Turn] = field(default_factory=list)
    initial_observation: str | None = None
    """Replaces the prompt's last message."""
    requests: list[ToolRequest] | None = field(default_factory=list)
    """The tool calls of the last turn, or None if they are malformed."""
    instance: Any = None
    """The user's object that holds this rollout's state."""
    error: str | None = None
    """The error raised by `reset`, if any."""


@dataclass
class EnvironmentReply:
    outcome: str
    observation: str | None = None
    finish_reason: str | None = None
    """Set if the episode is over."""
    reward: float | None = 0.0
    retrievals: list[RetrievedPassage] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    seconds: float = 0.0
    error: str | None = None
    """Set if the environment itself failed, which leaves the rollout out of training."""


class Environment(ABC):
    """An environment whose methods take a batch of sessions and may run on any thread."""

    stop_text: str | None = None
    """Ends a turn, beside the stop tokens."""
    prefill = ""
    """Text that is prefilled at the start of each turn."""
    instructions = "{prompt}"
    """The prompt's template, unless the config has one."""
    observation_delimiters = ("\n", "\n")
    """Text before and after an observation, if there is no chat template."""
    always_chat = False
    """Whether it uses the tokenizer's chat template whatever `data.chat` says."""
    tools: Sequence[dict[str, Any]] = ()
    """The JSON schemas of the functions that the model may call."""
    retriever: Retriever | None = None

    @abstractmethod
    def prepare_rows(self, rows: Sequence[DatasetRow]) -> None:
        """Receive the training `rows`, once before the first episode."""

    @abstractmethod
    def step(self, sessions: list[EnvironmentSession]) -> list[EnvironmentReply]:
        """Reply to each session's last turn."""

    @abstractmethod
    def get_demonstration(self, row: DatasetRow) -> Sequence[str | ToolRequest]:
        """Return the target turns of `row` for the warmup."""

    @abstractmethod
    def close(self) -> None: ...

    def reset(self, sessions: list[EnvironmentSession]) -> None:
        """Set each session's `instance`, and its `initial_observation` or `error`."""
        return

    def release_sessions(self, sessions: list[EnvironmentSession]) -> None:
        """Release `sessions` after their rewards are computed."""
        return

    def compute_metrics(self, session: EnvironmentSession) -> dict[str, float]:
        """Return metrics that are logged with the reward components, but not rewarded."""
        return {}
