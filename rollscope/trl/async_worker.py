"""Observation of `AsyncRolloutLoop`, in the process where it generates and scores rollouts.

Each scored group travels to the trainer on TRL's own queue, together with its first sample.
"""

import contextlib
import inspect
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rollscope.episodes import convert_messages, count_turn_tokens
from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.records import GENERATED, OBSERVATION
from rollscope.rollout_parser import get_reference_answer
from rollscope.token_text import TokenDecoder
from rollscope.trl.collector import build_reward_fields
from rollscope.trl.episodes import build_episode_fields
from rollscope.trl.source_rows import copy_row_fields
from rollscope.trl.tool_calls import ToolCallLog


@dataclass
class ScoredGroup:
    model_version: int
    rollouts: list[dict[str, Any]] = field(default_factory=list)
    sample_tokens: list[tuple[int, np.ndarray]] = field(default_factory=list)
    """For each training sample in order, its rollout's index and its trained tokens' positions."""
    error: str | None = None


class QueueEnvelope(NamedTuple):
    item: Any
    group: ScoredGroup


@dataclass
class _RolloutLog:
    tools: ToolCallLog = field(default_factory=ToolCallLog)
    generation_seconds: list[float] = field(default_factory=list)
    result: Any = None


_current_log: ContextVar[_RolloutLog] = ContextVar("rollscope_rollout_log")


def create_observed_loop(loop_class: Any, **kwargs: Any) -> Any:
    """Replaces `loop_class` in the arguments of the spawned process."""
    loop = loop_class(**kwargs)
    _LoopObserver(loop).attach_to_loop()
    return loop


class _LoopObserver:
    def __init__(self, loop: Any) -> None:
        self._loop, self._queue = loop, loop.rollout_buffer
        self._decoder: TokenDecoder | None = None
        self._stop_ids = {*loop.eos_token_ids, loop.tokenizer.pad_token_id}
        self._rows: dict[int, dict[str, Any]] = {}
        self._logs: dict[int, _RolloutLog] = {}
        """By the id() of the rollout's completion, which is all that its group keeps of it."""
        self._rewards: tuple[Any, float] = (None, 0.0)
        self._unsent_group: ScoredGroup | None = None

    def attach_to_loop(self) -> None:
        wrappers = {
            "_repeat_iterator": self._copy_rows,
            "generate_one": self._log_rollout,
            "generate_one_turn": self._time_turn,
            "_execute_tool_calls": self._log_tool_calls,
            "_calculate_rewards": self._capture_rewards,
            "_score_group": self._convert_group,
        }
        for name, wrapper in wrappers.items():
            if hasattr(self._loop, name):
                wrap_attribute(self._loop, name, wrapper)
        wrap_attribute(self._queue, "put_nowait", self._send_with_group)

    def _copy_rows(self, original: Any) -> Iterator[Any]:
        for group_id, row_index, row in original():
            if row is not None and group_id not in self._rows:
                with contextlib.suppress(Exception):  # Its group then reports the error.
                    self._rows[group_id] = copy_row_fields(row, "prompt", row_index)
            yield group_id, row_index, row

    async def _log_rollout(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        _current_log.set(log := _RolloutLog())  # Each rollout has its own task and context.
        log.result = await original(*args, **kwargs)
        self._logs[id(log.result.completion)] = log
        return log.result

    async def _time_turn(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        start_time = time.perf_counter()
        turn = await original(*args, **kwargs)
        _current_log.get(_RolloutLog()).generation_seconds.append(time.perf_counter() - start_time)
        return turn

    async def _log_tool_calls(self, original: Any, tool_calls: Any, tools: Any) -> Any:
        logged_tools = _current_log.get(_RolloutLog()).tools.wrap_tools(tools)
        for name, tool in tools.items():
            if inspect.iscoroutinefunction(tool):
                logged_tools[name] = partial(_await_tool, logged_tools[name])
        return await original(tool_calls, logged_tools)

    async def _capture_rewards(self, original: Any, group: Any) -> Any:
        start_time = time.perf_counter()
        rewards = await original(group)
        self._rewards = (rewards, time.perf_counter() - start_time)
        return rewards

    async def _convert_group(self, original: Any, group: Any) -> Any:
        samples = await original(group)
        try:
            self._unsent_group = self._build_group(group, is_kept=bool(samples))
        except Exception as error:  # Training must continue after any error.
            self._unsent_group = ScoredGroup(-1, error=repr(error))
        return samples

    def _send_with_group(self, original: Any, item: Any) -> None:
        """The loop queues a group's samples, or its id if it is dropped, right after scoring."""
        group, self._unsent_group = self._unsent_group, None
        original(QueueEnvelope(item, group) if group else item)

    def _build_group(self, group: Any, is_kept: bool) -> ScoredGroup:
        logs = [self._logs.pop(id(completion)) for completion in group.completions]
        row_fields, (rewards, reward_seconds) = self._rows.pop(group.group_id), self._rewards
        scored_rewards = group.rewards[np.isfinite(group.rewards)]
        shared_fields = row_fields | {
            "group_id": group.group_id,
            "answer": get_reference_answer(row_fields["metadata"]),
            "reward_seconds": reward_seconds / len(logs),
        }
        if not is_kept:
            shared_fields["drop_reason"] = "zero_variance" if len(scored_rewards) else "filter"
        elif len(scored_rewards) > 1:  # Its rollouts may be trained on in different steps.
            shared_fields["group_reward_std"] = float(np.std(scored_rewards, ddof=1))
        scored_group = ScoredGroup(group.model_version)
        for index, log in enumerate(logs):
            rollout = self._build_rollout(log) | shared_fields | {"prompt": group.prompts[index]}
            rollout |= build_reward_fields(
                rewards[:, index], np.ones(1), self._loop.reward_func_names
            )
            scored_group.rollouts.append(rollout)
            positions = np.flatnonzero(rollout["trained"])
            for sequence in group.completions_sequences[index] if is_kept else ():
                count = int(sequence.completion_mask.sum())
                scored_group.sample_tokens.append((index, positions[:count]))
                positions = positions[count:]
        return scored_group

    def _build_rollout(self, log: _RolloutLog) -> dict[str, Any]:
        loop, messages = self._loop, log.result.completion
        self._decoder = self._decoder or TokenDecoder(loop.tokenizer)
        rollout = _join_turn_tokens(log.result.turns, self._stop_ids)
        rollout["tokens"] = self._decoder.decode_tokens(rollout["token_ids"])
        rollout["generation_seconds"] = sum(log.generation_seconds) or None
        turn_count = len(count_turn_tokens(rollout["roles"]))
        if turn_count <= 1 and not loop.tools:
            return rollout | {"response": messages}
        if turn_count and turn_count != len(convert_messages(messages)):
            return rollout  # A custom `generate_one` left some out, so the roles give the turns.
        limit = loop.config.max_tool_calling_iterations
        return rollout | build_episode_fields(
            rollout, messages, log.tools, log.generation_seconds, limit, loop.tokenizer
        )


async def _await_tool(tool: Any, /, **arguments: Any) -> Any:
    return await tool(**arguments)


def _join_turn_tokens(turns: list[Any], stop_ids: set[int]) -> dict[str, Any]:
    """Return the token fields of a rollout whose `turns` each have their whole prompt."""
    ids, roles, trained, logps = [], [], [], []
    for index, turn in enumerate(turns):
        observation = _extract_observation(turns[index - 1], turn, stop_ids) if index else []
        size = len(turn.output_ids)
        ids += [*observation, *turn.output_ids]
        roles += [OBSERVATION] * len(observation) + [GENERATED] * size
        trained += [0] * len(observation) + (turn.output_mask or [1] * size)
        logps += [0.0] * len(observation) + (turn.output_log_probs or [np.nan] * size)
    sampler_logps = np.array(logps, np.float32)
    return {
        "prompt_token_ids": np.array(turns[0].prompt_ids) if turns else None,
        "token_ids": np.array(ids, np.int64),
        "roles": roles,
        "trained": np.array(trained, bool),
        "logp_sampler": np.ma.masked_array(sampler_logps, np.isnan(sampler_logps)),
        "finish_reason": ("stop" if ids[-1] in stop_ids else "length") if ids else None,
    }


def _extract_observation(previous: Any, turn: Any, stop_ids: set[int]) -> list[int]:
    """Return the tokens of the prompt of `turn` that follow the output of `previous`."""
    context, prompt = previous.prompt_ids + previous.output_ids, turn.prompt_ids
    if prompt[: len(context)] == context:
        return prompt[len(context) :]
    # The history was rendered differently, so count the stop tokens that end its messages.
    stop_positions = [position for position, token in enumerate(prompt) if token in stop_ids]
    message_count = sum(token in stop_ids for token in context[:-1])
    return (
        prompt[stop_positions[message_count] + 1 :] if message_count < len(stop_positions) else []
    )
