"""The records that a trainer writes to the store. `rollscope.schema` documents each field."""

import math
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cached_property
from typing import Any, Literal

import numpy as np

from rollscope.dataset_rows import SourceRow

GENERATED, PADDING, OBSERVATION = "generated", "padding", "observation"
TOKEN_METRICS = (
    *("logp_sampler", "logp_old", "logp_ref", "entropy"),
    *("value", "advantage", "value_target", "kl_penalty", "importance_weight"),
)
NEW_RUN = "new_run"
"""The event kind that marks the start of another run in a log without step numbers."""
GAP = "gap"
"""The event kind for data that a writer could not record."""

StopReason = Literal[
    "request", "signal", "time_limit", "guard", "reward", "service", "empty_batches", "diverged"
]
"""Why a run stopped before its last step. Its last event has it as `reason` in its details."""


def get_utc_now() -> datetime:
    return datetime.now(timezone.utc).replace(tzinfo=None)


@dataclass
class RetrievedPassage:
    """One passage that a query returned."""

    query: str
    rank: int
    passage_id: str
    score: float | None
    seconds: float
    title: str
    text: str
    gold: bool | None


@dataclass
class ToolCall:
    """One call of a tool, or of an environment's `step`."""

    name: str
    arguments: str | None
    result: str | None
    error: str | None
    seconds: float | None
    error_kind: str | None = None
    """If None, `failures.get_error_kind` infers it from `error`."""


@dataclass
class Turn:
    action: str
    outcome: str | None
    tokens: int
    """The turn's token count in the rollout: the action's tokens, then the observation's."""
    policy_version: int | None
    seconds: float | None
    observation: str | None = None
    reward: float | None = None
    retrievals: list[RetrievedPassage] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = None


@dataclass
class Rollout:
    """One response. Each array has an entry per response token, and None means not measured.

    Entries for observation tokens are undefined, and stored as NULL. An external trainer may give
    no tokens, or leave `token_ids`, `token_texts` or `roles` (then all generated) empty.
    """

    rollout_id: int
    token_ids: np.ndarray
    roles: list[str]
    loss_mask: np.ndarray
    """Tokens that enter the loss if the rollout is kept."""
    finish_reason: str | None
    policy_version: int | None
    response: str = ""
    token_texts: list[str] = field(default_factory=list)
    logp_sampler: np.ndarray | None = None
    logp_old: np.ndarray | None = None
    logp_ref: np.ndarray | None = None
    entropy: np.ndarray | None = None
    value: np.ndarray | None = None
    advantage: np.ndarray | None = None
    value_target: np.ndarray | None = None
    kl_penalty: np.ndarray | None = None
    importance_weight: np.ndarray | None = None
    sampler_temperature: float | None = None
    trainer_temperature: float | None = None
    reward: float | None = None
    reward_components: dict[str, float] = field(default_factory=dict)
    reward_error: str | None = None
    score: float | None = None
    drop_reason: str | None = None
    rank: int | None = 0
    generation_seconds: float | None = None
    reward_seconds: float | None = None
    tool_seconds: float | None = None
    queue_seconds: float | None = None
    turns: list[Turn] = field(default_factory=list)
    """If empty, the whole response is one turn."""
    is_episode: bool = False
    """Whether tools or an environment were available to it, even if it used none."""
    length: int | None = None
    """The number of tokens, where they are not given."""
    means: dict[str, float] = field(default_factory=dict)
    """An `advantage` or `entropy` that was given for the whole response."""
    prompt: str | None = None
    """Set if it may differ from its group's, as is `prompt_id`."""
    prompt_id: str | None = None

    @property
    def response_tokens(self) -> int | None:
        return len(self.loss_mask) or self.length

    @property
    def generated_tokens(self) -> int | None:
        return self.roles.count(GENERATED) if self.roles else self.response_tokens

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    @property
    def calls(self) -> list[ToolCall]:
        return [call for turn in self.turns for call in turn.calls]

    @cached_property
    def summary(self) -> dict[str, float | None]:
        """Token metrics reduced over the response.

        It is cached, so read it only after they are set.
        """
        return summarize_rollout(self)

    @property
    def kept(self) -> bool:
        return self.drop_reason is None

    @property
    def truncated(self) -> bool:
        """Whether it, or its last turn, reached a token limit."""
        return self.finish_reason in ("length", "context_overflow")

    @property
    def finite_reward(self) -> float | None:
        return self.reward if self.reward is not None and math.isfinite(self.reward) else None


def summarize_rollout(rollout: Rollout) -> dict[str, float | None]:
    """Return sums and means over the trained tokens of `rollout`, so most queries skip tokens."""
    trained = rollout.trained_tokens
    selection = slice(None) if trained == len(rollout.loss_mask) else rollout.loss_mask

    def select_values(name: str) -> np.ndarray | None:
        values = getattr(rollout, name)
        return None if values is None or not trained else values[selection].astype(np.float64)

    old, ref, sampler = map(select_values, ("logp_old", "logp_ref", "logp_sampler"))
    summary: dict[str, float | None] = dict.fromkeys(
        ("kl", "kl_k2", "kl_k3", "sampler_gap", "sampler_gap_abs", "masked_fraction")
    )
    with np.errstate(all="ignore"):  # Overflow and NaN are recorded as evidence.
        for name in ("advantage", "entropy"):
            values = select_values(name)
            summary[name] = rollout.means.get(name) if values is None else float(values.mean())
        if old is not None and ref is not None:
            difference = old - ref
            summary["kl"] = float(difference.sum())
            summary["kl_k2"] = float((difference**2).sum() / 2)
            summary["kl_k3"] = float((np.expm1(-difference) + difference).sum())
        if old is not None and sampler is not None:
            gap = np.ma.compressed(sampler - old)  # A masked entry was not measured.
            if len(gap):
                summary["sampler_gap"] = float(gap.sum())
                summary["sampler_gap_abs"] = float(np.abs(gap).mean())
        if (weights := select_values("importance_weight")) is not None:
            summary["masked_fraction"] = float(np.mean(weights == 0))
    return summary


@dataclass
class Group:
    """The rollouts of one prompt."""

    group_id: int
    prompt_id: str
    prompt: str
    prompt_token_ids: list[int]
    rollouts: list[Rollout]
    answer: str | None = None
    refill_round: int | None = 0
    drop_reason: str | None = None
    drops_recorded: bool = True
    """False if the trainer may have dropped groups without recording them."""
    slice: str | None = None
    row: SourceRow | None = None
    row_index: int | None = None
    reported_reward_std: float | None = None
    """The std of the whole group, where other steps may have some of its rollouts."""

    @property
    def kept(self) -> bool:
        return self.drop_reason is None

    @property
    def rewards(self) -> list[float]:
        """The finite rewards."""
        rewards = (rollout.finite_reward for rollout in self.rollouts)
        return [reward for reward in rewards if reward is not None]

    @property
    def reward_std(self) -> float | None:
        """The sample std of the rewards. It is shifted so that equal rewards give exactly 0."""
        if self.reported_reward_std is not None:
            return self.reported_reward_std
        rewards = self.rewards
        if len(rewards) < 2:
            return None
        with np.errstate(all="ignore"):
            return float(np.std(np.subtract(rewards, rewards[0]), ddof=1))

    @property
    def seconds(self) -> float | None:
        """The time that its rollouts spent on generation, tools and reward."""
        times = [
            seconds
            for r in self.rollouts
            for seconds in (r.generation_seconds, r.tool_seconds, r.reward_seconds)
            if seconds is not None
        ]
        return sum(times) if times else None

    def mark_dropped(self, reason: str) -> None:
        self.drop_reason = reason
        for rollout in self.rollouts:
            rollout.drop_reason = rollout.drop_reason or reason


@dataclass
class Update:
    """One optimizer step."""

    update_index: int
    model: str
    loss: float
    grad_norm: float
    lr: float
    applied: bool = True
    epoch: int = 0
    rollout_ids: list[int] = field(default_factory=list)
    tokens: int | None = None
    statistics: dict[str, float] = field(default_factory=dict)
    """Further columns of `updates`, by name."""
    layer_norms: dict[str, float] = field(default_factory=dict)
    term_norms: dict[str, float] = field(default_factory=dict)


@dataclass
class Event:
    kind: str
    message: str
    step: int | None = None
    rank: int = 0
    phase: str | None = None
    details: dict[str, Any] | None = None
    time: datetime = field(default_factory=get_utc_now)


@dataclass
class SavedCheckpoint:
    path: str
    bytes: int
    reason: str


@dataclass
class StepRecord:
    """The unit of commit: all of it reaches the store, or none."""

    step: int
    groups: list[Group] = field(default_factory=list)
    eval_groups: list[Group] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    metrics: dict[str, float | None] = field(default_factory=dict)
    signals: dict[str, float | None] = field(default_factory=dict)
    timings: dict[str, float] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    checkpoint: SavedCheckpoint | None = None
    taken: bool = True
    """False for what is added to a step, such as the evaluation that a run starts with."""
    finished_at: datetime | None = field(default_factory=get_utc_now)
    slice_signals: dict[str, dict[str, float]] = field(default_factory=dict)
    """The signals of each slice."""


@dataclass
class RunHeader:
    name: str
    config: dict[str, Any]
    source: str = "rollscope"
    synthetic: bool = False
    parent_run_id: str | None = None
    parent_name: str | None = None
    fork_step: int | None = None
    changes: dict[str, Any] | None = None
    inherited_signals: list[dict[str, Any]] = field(default_factory=list)
    """The parent's rows of `signals` and `slice_signals`, up to the fork."""
    checkpoint: SavedCheckpoint | None = None
    """The copy of the parent's checkpoint."""


@dataclass
class Attempt:
    start_step: int
    config: dict[str, Any]
    versions: dict[str, Any] | None = None
    hardware: dict[str, Any] | None = None
    git: dict[str, Any] | None = None
    launch: dict[str, Any] | None = None
    started_at: datetime = field(default_factory=get_utc_now)
