"""Generation and reward computation for groups of rollouts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rollscope import InputError
from rollscope.dataset_rows import SourceRow, convert_value, get_slice
from rollscope.records import OBSERVATION, PADDING, Group, Rollout
from trainer.config import RunConfig
from trainer.datafiles import DatasetRow
from trainer.inference.sampling import (
    GenerationRequest,
    GenerationResponse,
    InferenceEngine,
    StopConditions,
)
from trainer.models.packing import PromptRollout
from trainer.rollouts.episodes import Episode, EpisodeRunner, run_episodes
from trainer.rollouts.prompts import PromptRenderer
from trainer.runtime.state import RandomStream, create_rng
from trainer.runtime.timers import StepTimer
from trainer.tasks.environment import EnvironmentSession
from trainer.tasks.environment import ToolRequest as ToolRequest
from trainer.tasks.factory import Task
from trainer.tasks.reward_input import RewardInput, join_actions


@dataclass(frozen=True)
class GroupRequest:
    """A group to generate."""

    row: DatasetRow
    group_id: int
    rollout_ids: range
    key: int
    """Seeds the group's random streams."""


class RolloutGenerator:
    """Builds and rewards the groups of one dataset."""

    def __init__(
        self,
        config: RunConfig,
        engine: InferenceEngine,
        renderer: PromptRenderer,
        tokenizer: Any,
        stops: StopConditions,
        task: Task,
        rank: int,
    ) -> None:
        self._config, self._task, self._rank = config, task, rank
        self._renderer, self._tokenizer, self._stops = renderer, tokenizer, stops
        self.runner = EpisodeRunner(
            task.environment,
            tokenizer,
            config.data.chat,
            renderer.context,
            renderer.tools,
            stops.token_ids,
        )
        self._unrewarded: dict[tuple[bool, int], Episode] = {}
        """Keyed by `(training, rollout_id)`."""
        self.engine, self.context = engine, renderer.context

    def sample_turns(self, episodes: list[Episode], training: bool) -> list[GenerationResponse]:
        """Generate the next turn of `episodes`, which may belong to any dataset."""
        stream = RandomStream.TOKENS if training else RandomStream.EVAL_TOKENS
        requests = [self._build_request(episode, stream) for episode in episodes]
        return self.engine.generate(requests, self._get_temperature(training))

    def _get_temperature(self, training: bool) -> float:
        temperature = None if training else self._config.eval.temperature
        return self._config.sampling.temperature if temperature is None else temperature

    def assign_rewards(
        self, requests: list[GroupRequest], groups: list[Group], timer: StepTimer, training: bool
    ) -> None:
        function = self._task.reward if training else self._task.eval_reward or self._task.reward
        reward_inputs, sessions = [], []
        for request, group in zip(requests, groups, strict=True):
            for r in group.rollouts:
                episode = self._unrewarded.pop((training, r.rollout_id))
                sessions.append(episode.session)
                text_fields = (
                    group.prompt,
                    join_actions(r.turns),
                    group.answer,
                    request.row.fields,
                )
                if r.kept:
                    episode_fields = (str(r.finish_reason), r.turns, episode.session.instance)
                    reward_inputs.append(
                        (r, RewardInput(*text_fields, *episode_fields, episode.prompt.messages))
                    )
        with timer.time_phase("reward") as span:
            outcomes = function([reward_input for _, reward_input in reward_inputs])
            if self._task.environment:
                self._task.environment.release_sessions(sessions)
        for (rollout, _), outcome in zip(reward_inputs, outcomes, strict=True):
            rollout.reward, rollout.reward_error = outcome.reward, outcome.error
            rollout.reward_components |= outcome.components
            rollout.reward_seconds = span.seconds / len(reward_inputs)
            if outcome.reward is not None:
                *earlier_turns, last = rollout.turns
                last.reward = outcome.reward - sum(turn.reward or 0.0 for turn in earlier_turns)
            if outcome.error:
                rollout.drop_reason = "reward_error"

    def build_demonstrations(self, rows: list[DatasetRow], first_key: int) -> list[PromptRollout]:
        """Return warmup episodes for `rows`: scripted turns with the real environment's replies."""
        environment, episodes = self._task.environment, []
        sessions = [EnvironmentSession(row, key) for key, row in enumerate(rows, first_key)]
        if environment:
            environment.reset(sessions)
        for key, session in enumerate(sessions, first_key):
            rng = create_rng(0, RandomStream.WARMUP, key, 0)
            prompt = self._renderer.render_prompt(session.row, rng, session.initial_observation)
            episodes.append(Episode(prompt, (key,), session))
        run_episodes(
            [(self.runner, episodes)],
            lambda active_episodes: [self._build_scripted_turn(e) for e in active_episodes],
            StepTimer(),
        )
        if environment:
            environment.release_sessions(sessions)
        return [(e.prompt.token_ids, self._build_rollout(e.keys[0], e, None)) for e in episodes]

    def create_episodes(
        self, requests: list[GroupRequest], timer: StepTimer, training: bool
    ) -> list[list[Episode]]:
        """Create each group's episodes. Validation episodes do not depend on the run's seed."""
        seed, stream = (
            (self._config.seed, RandomStream.PROMPT) if training else (0, RandomStream.EVAL_PROMPT)
        )
        sessions = [
            [EnvironmentSession(request.row) for _ in request.rollout_ids] for request in requests
        ]
        if environment := self._task.environment:
            for request, group in zip(requests, sessions, strict=True):
                group_seed = int(create_rng(seed, stream, request.key, 1).integers(2**31))
                for session in group:
                    session.seed = group_seed
            with timer.time_phase("tools"):
                environment.reset([session for group in sessions for session in group])
        episodes = []
        with timer.time_phase("generate"):
            for request, group in zip(requests, sessions, strict=True):
                initial_observation = next(
                    (s.initial_observation for s in group if not s.error), None
                )
                rng = create_rng(seed, stream, request.key)
                prompt = self._renderer.render_prompt(request.row, rng, initial_observation)
                episodes.append([Episode(prompt, (request.key, i), s) for i, s in enumerate(group)])
                keys = ((training, rollout_id) for rollout_id in request.rollout_ids)
                self._unrewarded.update(zip(keys, episodes[-1], strict=True))
        return episodes

    def _build_request(self, episode: Episode, stream: RandomStream) -> GenerationRequest:
        context, turn = episode.context, len(episode.turns)
        keys = (*episode.keys, turn) if turn else episode.keys
        rng = create_rng(self._config.seed, stream, *keys)
        limit = min(episode.prompt.response_limit, self.context - len(context))
        return GenerationRequest(context, rng.random(limit), affinity=episode.keys[0])

    def _build_scripted_turn(self, episode: Episode) -> GenerationResponse:
        prompt, environment = episode.prompt, self._task.environment
        if environment:
            script = environment.get_demonstration(prompt.row)
            if len(episode.turns) >= len(script):
                raise InputError(
                    f"The demonstration for {prompt.row.text[:60]!r} ends before its "
                    "episode does. Add the final turn."
                )
            text = self._format_turn(script[len(episode.turns)])
            endings = [self._tokenizer.decode([token]) for token in self._stops.token_ids]
            has_stop_text = text.endswith(tuple(filter(None, [environment.stop_text, *endings])))
            end = [] if has_stop_text else self._stops.token_ids[:1]
        else:
            space = "" if prompt.text[-1:].isspace() else " "
            target_text = prompt.row.fields.get("demonstration") or prompt.row.answer
            text, end = f"{space}{target_text}", self._stops.token_ids[:1]
        token_ids = self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids + end
        token_ids = token_ids[: self.context - len(episode.context)]
        return GenerationResponse(np.array(token_ids), np.zeros(len(token_ids)), stopped=True)

    def _format_turn(self, turn: str | ToolRequest) -> str:
        if isinstance(turn, str):
            return turn
        if self._renderer.tools and isinstance(turn, dict) and set(turn) == {"name", "arguments"}:
            return self._renderer.tools.format_call(turn)
        raise InputError(
            f"A demonstration has the turn {str(turn)[:60]}. Write each turn as text, or a call "
            'of a tool as {"name": ..., "arguments": {...}}.'
        )

    def build_group(self, request: GroupRequest, episodes: list[Episode], training: bool) -> Group:
        prompt, temperature = episodes[0].prompt, self._get_temperature(training)
        if training and self._config.faults.score_padding_after_eos:
            for episode in episodes:
                missing = prompt.response_limit - episode.turns[-1].tokens
                episode.append_tokens(self._stops.token_ids[:1] * missing, PADDING)
        rollouts = [
            self._build_rollout(rollout_id, episode, temperature)
            for rollout_id, episode in zip(request.rollout_ids, episodes, strict=True)
        ]
        identity = (request.group_id, prompt.prompt_id, prompt.text, prompt.token_ids)
        row, slice_by = request.row, self._config.data.slice_by
        # Plain JSON values, since a group is pickled for other processes.
        metadata = convert_value(row.fields)
        prompt_column = row.prompt_column or "prompt"
        prompt_columns = {prompt_column: metadata.pop(prompt_column, row.prompt)}
        return Group(
            *identity,
            rollouts,
            row.answer,
            slice=(None if slice_by else row.source) or get_slice(metadata, slice_by) or row.source,
            row=SourceRow(prompt_columns, metadata),
            row_index=row.index,
        )

    def _build_rollout(
        self, rollout_id: int, episode: Episode, temperature: float | None
    ) -> Rollout:
        texts, environment = self.runner.texts, self._task.environment
        unpadded_ids = episode.token_ids[: len(episode.token_ids) - episode.roles.count(PADDING)]
        return Rollout(
            rollout_id,
            token_ids=np.array(episode.token_ids),
            roles=episode.roles,
            loss_mask=np.array([role != OBSERVATION for role in episode.roles]),
            finish_reason=str(episode.finish_reason),
            policy_version=min(turn.policy_version or 0 for turn in episode.turns),
            response=texts.decode_response(unpadded_ids)
            if environment
            else episode.turns[0].action,
            token_texts=texts.decode_tokens(episode.token_ids),
            logp_sampler=np.array(episode.logp, np.float32),
            sampler_temperature=temperature,
            reward_components=environment.compute_metrics(episode.session) if environment else {},
            reward_error=episode.error,
            drop_reason="tool_error" if episode.error else None,
            rank=self._rank,
            generation_seconds=episode.generation_seconds,
            tool_seconds=episode.tool_seconds if environment else None,
            turns=episode.turns,
            is_episode=environment is not None,
        )
