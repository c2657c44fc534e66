"""Batched multi-turn episodes. Sampled tokens are never retokenized."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollscope.records import GENERATED, OBSERVATION, Turn
from rollscope.token_text import TokenDecoder
from trainer.inference.sampling import GenerationResponse
from trainer.rollouts.observations import ObservationEncoder
from trainer.rollouts.prompts import RenderedPrompt
from trainer.rollouts.tool_formats import ToolFormat
from trainer.runtime.timers import StepTimer
from trainer.tasks.environment import Environment, EnvironmentReply, EnvironmentSession


@dataclass
class Episode:
    """A rollout that is still being generated."""

    prompt: RenderedPrompt
    keys: tuple[int, ...]
    """Seed keys of the episode's random stream."""
    session: EnvironmentSession
    token_ids: list[int] = field(default_factory=list)
    roles: list[str] = field(default_factory=list)
    logp: list[float] = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None
    generation_seconds: float = 0.0
    tool_seconds: float = 0.0

    @property
    def turns(self) -> list[Turn]:
        return self.session.turns

    @property
    def context(self) -> list[int]:
        return self.prompt.token_ids + self.token_ids

    def append_tokens(
        self, token_ids: list[int], role: str, logp: np.ndarray | None = None
    ) -> None:
        """Add tokens to the last turn."""
        self.token_ids += token_ids
        self.roles += [role] * len(token_ids)
        self.logp += [0.0] * len(token_ids) if logp is None else logp.tolist()
        self.turns[-1].tokens += len(token_ids)


Actor = Callable[[list[Episode]], list[GenerationResponse]]
"""Generates the next turn of each episode."""


class EpisodeRunner:
    def __init__(
        self,
        environment: Environment | None,
        tokenizer: Any,
        chat: bool,
        context: int,
        tools: ToolFormat | None = None,
        stop_ids: Sequence[int] = (),
    ) -> None:
        """Without an environment, an episode is one turn."""
        self._environment, self._context, self._tools = environment, context, tools
        self.texts = TokenDecoder(tokenizer)
        if environment:
            self._encoder = ObservationEncoder(environment, tokenizer, chat, tools, stop_ids)

    def record_action(self, episode: Episode, response: GenerationResponse) -> None:
        token_ids, outcome = response.token_ids.tolist(), "stop" if response.stopped else "length"
        action = self.texts.decode_response(token_ids)
        episode.turns.append(Turn(action, outcome, 0, response.version, response.seconds))
        if self._tools:
            episode.session.requests = self._tools.parse_calls(token_ids, episode.context)
        episode.append_tokens(token_ids, GENERATED, response.logp)
        if self._environment is None:
            episode.finish_reason = outcome

    def step_environment(self, active_episodes: list[Episode], timer: StepTimer) -> None:
        if not (environment := self._environment) or not active_episodes:
            return
        with timer.time_phase("tools") as span:
            replies = environment.step([episode.session for episode in active_episodes])
            for episode, reply in zip(active_episodes, replies, strict=True):
                self._record_observation(episode, reply)
        total_seconds = sum(reply.seconds for reply in replies)
        for episode, reply in zip(active_episodes, replies, strict=True):
            fraction = reply.seconds / total_seconds if total_seconds else 1 / len(active_episodes)
            episode.tool_seconds += span.seconds * fraction

    def _record_observation(self, episode: Episode, reply: EnvironmentReply) -> None:
        turn = episode.turns[-1]
        is_truncated = (turn.outcome, reply.outcome) == ("length", "malformed")
        turn.outcome = "length" if is_truncated else reply.outcome
        turn.observation, turn.reward = reply.observation, reply.reward
        turn.retrievals, turn.calls = reply.retrievals, reply.calls
        turn.seconds = (turn.seconds or 0.0) + reply.seconds
        episode.finish_reason, episode.error = reply.finish_reason, reply.error
        if is_truncated and episode.finish_reason:
            episode.finish_reason = "length"
        if episode.finish_reason is None:
            token_ids = self._encoder.encode_reply(reply, episode.token_ids[-1])
            if len(episode.context) + len(token_ids) < self._context:
                episode.append_tokens(token_ids, OBSERVATION)
            else:
                turn.outcome = episode.finish_reason = "context_overflow"


def run_episodes(
    batches: Sequence[tuple[EpisodeRunner, list[Episode]]], actor: Actor, timer: StepTimer
) -> None:
    """Run each runner's episodes to their end. One call of `actor` generates a turn for all."""
    while active := [(r, e) for r, episodes in batches for e in episodes if not e.finish_reason]:
        with timer.time_phase("generate") as span:
            responses = actor([episode for _, episode in active])
            for (runner, episode), response in zip(active, responses, strict=True):
                runner.record_action(episode, response)
        tokens = sum(len(response.token_ids) for response in responses)
        for (_, episode), response in zip(active, responses, strict=True):
            episode.generation_seconds += span.seconds * len(response.token_ids) / tokens
        for runner, _ in batches:
            runner.step_environment([e for owner, e in active if owner is runner], timer)
