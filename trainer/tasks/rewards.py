"""Reward function calls. A failure is recorded as an error, never as a reward."""

import asyncio
import contextlib
import inspect
import math
from collections.abc import Mapping
from typing import Any

from rollscope import InputError
from trainer.config.rollout_settings import RewardSettings
from trainer.tasks import signatures
from trainer.tasks.function_calls import describe_error, get_event_loop
from trainer.tasks.reward_input import RewardInput, RewardResult

_ARGUMENTS = ("prompt", "response", "answer", "row", "finish_reason", "episode", "environment")
_EMPTY_INPUT = RewardInput("", "", None, {}, "")


class RewardFunction:
    """A per-sample or batched reward function with Rollscope's, TRL's or verl's signature."""

    def __init__(self, function: Any, name: str, settings: RewardSettings | None = None) -> None:
        if not callable(function):
            raise InputError(f"{name} is not a function. Define it, or set reward.function to one.")
        self._function: Any = function
        self._settings = settings or RewardSettings()
        self._parameters = parameters = inspect.signature(function).parameters
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self._signature_style = next(
            (n for n in ("responses", "completions", "solution_str") if n in parameters), "response"
        )
        self._batched = self._signature_style in ("responses", "completions")
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        try:
            if self._signature_style != "completions":  # It may ask for any column of the data.
                inspect.signature(function).bind(**self._build_arguments([_EMPTY_INPUT]))
        except TypeError as error:
            raise InputError(
                f"Cannot call the reward {name}: {error}. Name its arguments among "
                f"{', '.join(_ARGUMENTS)}; or their plurals, to score a batch at once."
            ) from error

    @property
    def has_trl_signature(self) -> bool:
        return self._signature_style == "completions"

    def __call__(self, samples: list[RewardInput]) -> list[RewardResult]:
        if self._is_async:
            return asyncio.run_coroutine_threadsafe(
                self._call_async(samples), get_event_loop()
            ).result()
        if self._batched and len(samples) > 1:
            # On failure, retry each sample so that only the failing ones lose their reward.
            with contextlib.suppress(Exception, SystemExit):
                return self._parse_results(
                    self._function(**self._build_arguments(samples)), len(samples)
                )
        return [self._call_single(sample) for sample in samples]

    def _call_single(self, sample: RewardInput) -> RewardResult:
        try:
            return self._parse_results(self._function(**self._build_arguments([sample])), 1)[0]
        except (Exception, SystemExit) as error:
            return _build_error_result(error)

    async def _call_async(self, samples: list[RewardInput]) -> list[RewardResult]:
        semaphore = asyncio.Semaphore(self._settings.concurrency)
        seconds = self._settings.timeout_seconds

        async def call_batch(batch: list[RewardInput]) -> list[RewardResult]:
            deadline = None
            try:
                async with semaphore, asyncio.timeout(seconds) as deadline:
                    result = await self._function(**self._build_arguments(batch))
                return self._parse_results(result, len(batch))
            except (Exception, SystemExit) as error:
                if deadline and deadline.expired():
                    return [RewardResult(None, error=f"It timed out after {seconds:g} s.")] * len(
                        batch
                    )
                return (
                    [_build_error_result(error)]
                    if len(batch) == 1
                    else await call_individually(batch)
                )

        async def call_individually(batch: list[RewardInput]) -> list[RewardResult]:
            return [
                reward_result
                for (reward_result,) in await asyncio.gather(
                    *(call_batch([item]) for item in batch)
                )
            ]

        return await (
            call_batch(samples) if self._batched and samples else call_individually(samples)
        )

    def _build_arguments(self, samples: list[RewardInput]) -> dict[str, Any]:
        if self._signature_style == "completions":
            available = signatures.build_trl_arguments(samples)
        elif self._signature_style == "solution_str":
            available = signatures.build_verl_arguments(samples[0])
        elif self._batched:
            available = {f"{name}s": [getattr(s, name) for s in samples] for name in _ARGUMENTS}
        else:
            available = {name: getattr(samples[0], name) for name in _ARGUMENTS}
        return {k: v for k, v in available.items() if self._takes_any or k in self._parameters}

    def _parse_results(self, result: Any, count: int) -> list[RewardResult]:
        if not self._batched:
            return [
                _parse_result(
                    signatures.convert_verl_result(result)
                    if self._signature_style == "solution_str"
                    else result
                )
            ]
        if len(results := list(result)) != count:
            return [
                RewardResult(
                    None, error=f"It returned {len(results)} rewards for {count} responses."
                )
            ] * count
        return [_parse_result(item) for item in results]


def _build_error_result(error: BaseException) -> RewardResult:
    return RewardResult(None, error=describe_error(error))


def _parse_result(result: Any) -> RewardResult:
    """Parse a number, or a mapping whose total is its `reward` entry or else its sum."""
    components: dict[str, float] = {}
    if result is None or (isinstance(result, Mapping) and not result):
        return RewardResult(None, error=f"The reward function returned {result}.")
    if isinstance(result, Mapping):
        components = {str(name): float(value) for name, value in result.items()}
        result = components.pop("reward") if "reward" in components else sum(components.values())
    reward = float(result)
    error = None if math.isfinite(reward) else f"The reward function returned {reward}."
    return RewardResult(reward, components, error)
