"""User-defined environments and tools, in Gymnasium's or TRL's convention, one per rollout."""

import contextlib
import inspect
import json
import math
import random
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from transformers.utils import get_json_schema

from rollscope import InputError
from rollscope.records import ToolCall
from rollscope.secrets import redact_text
from trainer.config import RunConfig
from trainer.datafiles import DatasetRow
from trainer.tasks.environment import Environment, EnvironmentReply, EnvironmentSession, ToolRequest
from trainer.tasks.function_calls import (
    CallResult,
    call_all,
    describe_error,
    select_accepted_arguments,
    to_valid_text,
)
from trainer.tasks.rewards import RewardFunction

_REWARD_METHODS = ("get_reward", "reward")
_NOT_TOOLS = ("reset", "close", "prompts", *_REWARD_METHODS)
_SEEDS = 10_000
_MALFORMED_CALL_MESSAGE = (
    "The tool call could not be read. Write it again, in the format that was given."
)
_INCONSISTENT_RESET_MESSAGE = (
    "reset returned different texts for the same prompt, and a group's rollouts must start alike. "
    "Give reset a `seed` argument, and draw its random numbers from that."
)
_global_rng_lock = threading.Lock()


def is_environment(task: Any) -> bool:
    """Return whether `task` is an environment. With `reward` and no `step`, it is single-turn."""
    return _has_method(task, "reset") and (
        _has_method(task, "step") or not _has_method(task, "reward")
    )


class UserEnvironment(Environment):
    always_chat = True

    def __init__(
        self,
        config: RunConfig,
        functions: Sequence[Any],
        factory: Callable[[], Any] | None = None,
        prototype: Any = None,
    ) -> None:
        """`prototype` is an instance from `factory`, used only to inspect its methods."""
        self._settings, self._factory, self._prototype = config.task, factory, prototype
        self._open_instances: dict[int, Any] = (
            {} if prototype is None else {id(prototype): prototype}
        )
        self._has_step = _has_method(prototype, "step")
        self._seeds_only = not (config.data.path or _has_method(prototype, "prompts")) and bool(
            factory
        )
        if self._has_step and functions:
            raise InputError(
                f"{config.task.name} has a step method, which gets each turn's text, so task.tools "
                "would never be called. Call them from step, or set task.tools=[]."
            )
        methods = [] if self._has_step or prototype is None else _list_public_methods(prototype)
        self.tools = [_build_tool_schema(tool) for tool in (*functions, *methods)]
        self._functions = {function.__name__: function for function in functions}
        self._names = [tool["function"]["name"] for tool in self.tools]
        if duplicates := [name for name in self._names if self._names.count(name) > 1]:
            raise InputError(f"Two tools are named {duplicates[0]}. Rename one.")

    def get_prompts(self) -> Any:
        """Return the prompt rows. If `reset` generates the problem, a row is only a seed."""
        if self._seeds_only:
            return [{"prompt": f"seed {seed}", "seed": seed} for seed in range(_SEEDS)]
        return self._prototype.prompts()

    def build_reward_function(self, config: RunConfig) -> RewardFunction:
        """Return the instance's reward method as a reward function, or the sum of step rewards."""
        name = next((name for name in _REWARD_METHODS if _has_method(self._prototype, name)), None)
        if name is None and not self._has_step:
            raise InputError(
                f"{config.task.name} has no reward. Give it a get_reward method, or set "
                "reward.function."
            )
        if name is None:
            return RewardFunction(lambda episode: sum(t.reward or 0.0 for t in episode), "step")
        method = getattr(self._prototype, name)
        RewardFunction(method, f"{config.task.name}.{name}")  # Validates the signature.

        def call_reward(**sample: Any) -> Any:
            return getattr(sample["environment"], name)(**select_accepted_arguments(method, sample))

        async def call_async_reward(**sample: Any) -> Any:
            return await call_reward(**sample)

        function = call_async_reward if inspect.iscoroutinefunction(method) else call_reward
        return RewardFunction(function, name, config.reward)

    def prepare_rows(self, rows: Sequence[DatasetRow]) -> None:
        """Reset two test sessions, so that errors surface before the model loads."""
        test_sessions = [EnvironmentSession(rows[0]), EnvironmentSession(rows[0])]
        self.reset(test_sessions)
        self.release_sessions(test_sessions)
        if error := test_sessions[0].error or test_sessions[1].error:
            raise InputError(
                f"{self._settings.name} cannot start on the first prompt: {error} reset may take "
                f"these by name: {', '.join(dict.fromkeys([*_get_row_fields(rows[0]), 'seed']))}."
            )

    def reset(self, sessions: list[EnvironmentSession]) -> None:
        if self._factory is None:
            return
        results = self._call_all([partial(self._reset_session, self._factory, s) for s in sessions])
        first_observations: dict[tuple[int, int], str | None] = {}
        for session, result in zip(sessions, results, strict=True):
            if result.error:
                session.error = f"reset raised {describe_error(result.error)}."
                continue
            session.initial_observation = self._get_initial_observation(session.row, result.value)
            first = first_observations.setdefault(
                (id(session.row), session.seed), session.initial_observation
            )
            if first != session.initial_observation:
                session.error = _INCONSISTENT_RESET_MESSAGE
            elif self._seeds_only and not first:
                session.error = "reset returned no prompt. Return one, or set data.path."

    def step(self, sessions: list[EnvironmentSession]) -> list[EnvironmentReply]:
        started = [session for session in sessions if not session.error]
        replies = iter(self._step_all(started) if self._has_step else self._run_tools(started))
        return [
            _build_error_reply(session.error)
            if session.error
            else self._apply_turn_limit(session, next(replies))
            for session in sessions
        ]

    def get_demonstration(self, row: DatasetRow) -> Sequence[str | ToolRequest]:
        demonstration = row.fields.get("demonstration") or row.answer
        return demonstration if isinstance(demonstration, list) else [str(demonstration)]

    def release_sessions(self, sessions: list[EnvironmentSession]) -> None:
        self._close_instances([id(session.instance) for session in sessions])

    def close(self) -> None:
        self._close_instances(list(self._open_instances))

    def _close_instances(self, keys: list[int]) -> None:
        """Close the instances of `keys`, ignoring errors, since their rollouts are complete."""
        instances = [self._open_instances.pop(key, None) for key in keys]
        self._call_all([instance.close for instance in instances if _has_method(instance, "close")])

    def _call_all(self, calls: Sequence[Callable[[], Any]]) -> list[CallResult]:
        return call_all(calls, self._settings.concurrency, self._settings.timeout_seconds)

    def _reset_session(self, factory: Callable[[], Any], session: EnvironmentSession) -> Any:
        seed = session.row.fields["seed"] if self._seeds_only else session.seed
        with _seed_global_generators(seed):
            session.instance = instance = factory()
            self._open_instances[id(instance)] = instance
            has_seed_parameter = "seed" in inspect.signature(instance.reset).parameters
            available = ({"seed": seed} if has_seed_parameter else {}) | _get_row_fields(
                session.row
            )
            return instance.reset(**select_accepted_arguments(instance.reset, available))

    def _get_initial_observation(self, row: DatasetRow, returned: Any) -> str | None:
        """Return the first prompt: Gymnasium's observation, or `row`'s text plus TRL's."""
        observation = returned[0] if isinstance(returned, tuple) and returned else returned
        if observation is None:
            return None
        return ("" if self._has_step or self._seeds_only else row.text) + to_valid_text(observation)

    def _step_all(self, sessions: list[EnvironmentSession]) -> list[EnvironmentReply]:
        results = self._call_all([partial(s.instance.step, s.turns[-1].action) for s in sessions])
        replies = [self._parse_step_result(result) for result in results]
        for reply, result in zip(replies, results, strict=True):
            reply.seconds = result.seconds
            reply.calls = [ToolCall("step", None, None, reply.error, result.seconds)]
        return replies

    def _parse_step_result(self, result: CallResult) -> EnvironmentReply:
        if result.error:
            return _build_error_reply(f"step raised {describe_error(result.error)}.")
        try:
            observation, reward, terminated, *extra_values = result.value
            if isinstance(terminated, dict | str) or isinstance(reward, dict):
                raise TypeError("The tuple's elements are in the wrong order.")
            reward, is_done = float(reward or 0.0), bool(terminated)
            truncated = len(extra_values) == 2 and bool(extra_values[0])
        except (TypeError, ValueError):
            return _build_error_reply(
                f"step returned {to_valid_text(result.value)[:80]}. Return (observation, reward, "
                "terminated, truncated, info), or (observation, reward, done)."
            )
        if not math.isfinite(reward):
            return _build_error_reply(f"step returned the reward {reward}.")
        text = None if observation is None else self._truncate_observation(observation)
        if is_done:
            return EnvironmentReply("answer", text, "stop", reward)
        return EnvironmentReply("step", text, "max_turns" if truncated else None, reward)

    def _run_tools(self, sessions: list[EnvironmentSession]) -> list[EnvironmentReply]:
        """Run each rollout's tool calls in order, since one may affect the next."""
        calls: defaultdict[int, list[ToolCall]] = defaultdict(list)
        for call_index in range(max((len(s.requests or ()) for s in sessions), default=0)):
            pending_calls = [
                (s, r) for s in sessions for r in (s.requests or [])[call_index : call_index + 1]
            ]
            results = self._call_all([partial(self._call_tool, *pair) for pair in pending_calls])
            for (session, request), result in zip(pending_calls, results, strict=True):
                calls[id(session)].append(self._record_tool_call(request, result))
        return [_build_tool_reply(session, calls[id(session)]) for session in sessions]

    def _call_tool(self, session: EnvironmentSession, request: ToolRequest) -> Any:
        name = request["name"]
        if name not in self._names:
            raise LookupError(f"There is no tool {name!r}. Use one of: {', '.join(self._names)}.")
        tool = self._functions.get(name) or getattr(session.instance, name)
        return tool(**request["arguments"])

    def _record_tool_call(self, request: ToolRequest, result: CallResult) -> ToolCall:
        name = to_valid_text(request["name"])
        arguments = to_valid_text(json.dumps(request["arguments"], ensure_ascii=False))
        if result.error is None:
            return ToolCall(
                name, arguments, self._truncate_observation(result.value), None, result.seconds
            )
        # An error may contain an API key, and observations are stored unredacted.
        observation = {"error": redact_text(describe_error(result.error, with_location=False))}
        error = describe_error(result.error)
        return ToolCall(
            name, arguments, self._truncate_observation(observation), error, result.seconds
        )

    def _truncate_observation(self, value: Any) -> str:
        return to_valid_text(value)[: self._settings.max_observation_chars]

    def _apply_turn_limit(
        self, session: EnvironmentSession, reply: EnvironmentReply
    ) -> EnvironmentReply:
        if reply.finish_reason is None and len(session.turns) >= self._settings.max_turns:
            reply.finish_reason = "max_turns"
        return reply


def _build_tool_reply(session: EnvironmentSession, calls: list[ToolCall]) -> EnvironmentReply:
    if session.requests is None:
        return EnvironmentReply("malformed", _MALFORMED_CALL_MESSAGE)
    if not calls:
        is_truncated = session.turns[-1].outcome == "length"
        return (
            EnvironmentReply("length", None, "length")
            if is_truncated
            else EnvironmentReply("answer", None, "stop")
        )
    return EnvironmentReply(
        "tool_error" if any(call.error for call in calls) else "tool",
        "\n".join(call.result or "" for call in calls),
        calls=calls,
        seconds=sum(call.seconds or 0.0 for call in calls),
    )


def _build_error_reply(error: str) -> EnvironmentReply:
    return EnvironmentReply("environment_error", None, "environment_error", None, error=error)


def _get_row_fields(row: DatasetRow) -> dict[str, Any]:
    return {"prompt": row.prompt, "answer": row.answer} | row.fields


def _has_method(instance: Any, method: str) -> bool:
    """Look up `method` on the class, since an instance may have a `reward` or `step` value."""
    return callable(getattr(type(instance), method, None))


def _list_public_methods(instance: Any) -> list[Any]:
    names = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction))
    return [getattr(instance, n) for n in names if not n.startswith("_") and n not in _NOT_TOOLS]


def _build_tool_schema(tool: Any) -> dict[str, Any]:
    if not inspect.isroutine(tool):
        raise InputError(f"The tool {tool!r} is not a function. Correct task.tools.")
    try:
        return get_json_schema(tool)
    except Exception as error:  # It evaluates the user's annotations.
        reason = str(error).rstrip(".!")
        raise InputError(
            f"Cannot build the schema of the tool {tool.__name__}: {reason}. Give it type "
            "hints and a docstring with an `Args:` section. Prefix a method that is "
            "not a tool with `_`."
        ) from error


@contextlib.contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Seed `random` and NumPy in the block, so that `reset` gives a group the same problem."""
    with _global_rng_lock:
        python, numpy = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
