"""Observation of the generation of one GRPO or RLOO batch: its times, tools and environments."""

import time
from typing import Any

from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.records import GENERATED, OBSERVATION
from rollscope.token_text import TokenDecoder
from rollscope.trl.episodes import build_episode_fields, list_generated_spans
from rollscope.trl.tool_calls import ToolCallLog

_TOOL_DICTIONARIES = ("_sync_tool_dicts", "_async_tool_dicts")


class GenerationObserver:
    def __init__(self, trainer: Any, tokenizer: Any, decoder: TokenDecoder) -> None:
        self._trainer, self._tokenizer, self._decoder = trainer, tokenizer, decoder
        self.reset_batch()

    def attach_to_trainer(self) -> None:
        """Wrap those of the trainer's methods that its version has."""
        trainer = self._trainer
        if hasattr(trainer, "_generate_single_turn"):
            wrap_attribute(trainer, "_generate_single_turn", self._time_round)
        if hasattr(trainer, "_tool_call_loop"):
            wrap_attribute(trainer, "_tool_call_loop", self._log_tool_calls)
            wrap_attribute(trainer, "_generate", self._capture_result)

    def reset_batch(self) -> None:
        self._round_seconds: list[float] = []
        self._call_logs: list[ToolCallLog] | None = None
        self._result: Any = None

    def complete_rollouts(self, rollouts: list[dict[str, Any]], completions: list[Any]) -> None:
        """Add roles, turns and generation times to the `rollouts` of the batch."""
        # The batch's own `tool_mask` is all zeros for a masked truncated completion.
        masks: Any = (self._result and self._result[2]) or []
        for rollout, mask in zip(rollouts, masks, strict=False):
            rollout["roles"] = [GENERATED if flag else OBSERVATION for flag in mask]
        self._add_generation_seconds(rollouts)
        if self._call_logs is not None:
            limit, seconds = self._trainer.max_tool_calling_iterations, self._round_seconds
            for rollout, messages, log in zip(rollouts, completions, self._call_logs, strict=True):
                if messages[-1].get("tool_calls"):  # TRL removed results that did not fit.
                    rollout["finish_reason"] = "context_overflow"
                elif messages[-1]["role"] == "tool":
                    rollout["finish_reason"] = "length"
                rollout |= build_episode_fields(
                    rollout, messages, log, seconds, limit, self._tokenizer
                )
        elif masks:  # A `rollout_func` gave an `env_mask`, and TRL decoded all of the tokens.
            for rollout in rollouts:
                ids, spans = rollout["token_ids"].tolist(), list_generated_spans(rollout["roles"])
                rollout["response"] = "\n".join(
                    self._decoder.decode_response(ids[s]) for s in spans
                )

    def _add_generation_seconds(self, rollouts: list[dict[str, Any]]) -> None:
        """Divide the time of each round among its rollouts, by their generated tokens."""
        turn_lengths = [
            [span.stop - span.start for span in list_generated_spans(rollout["roles"])]
            if "roles" in rollout
            else [len(rollout["token_ids"])]
            for rollout in rollouts
        ]
        for index, seconds in enumerate(self._round_seconds):
            counts = [lengths[index] if index < len(lengths) else 0 for lengths in turn_lengths]
            token_seconds = seconds / (sum(counts) or 1)
            for rollout, count in zip(rollouts, counts, strict=True):
                previous_seconds = rollout.get("generation_seconds", 0.0)
                rollout["generation_seconds"] = previous_seconds + count * token_seconds

    def _time_round(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        start_time = time.perf_counter()
        result = original(*args, **kwargs)
        self._round_seconds.append(time.perf_counter() - start_time)
        return result

    def _capture_result(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._result = original(*args, **kwargs)
        return self._result

    def _log_tool_calls(self, original: Any, prompts: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self._call_logs = logs = [ToolCallLog() for _ in prompts]
        tools = {
            name: getattr(trainer, name) for name in _TOOL_DICTIONARIES if hasattr(trainer, name)
        }
        for name, dictionaries in tools.items():
            pairs = zip(logs, dictionaries, strict=False)
            setattr(trainer, name, [log.wrap_tools(dictionary) for log, dictionary in pairs])
        try:
            return original(prompts, *args, **kwargs)
        finally:
            for name, dictionaries in tools.items():
                setattr(trainer, name, dictionaries)
