"""Batch collection: prompt sampling, group filtering and dynamic sampling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from rollscope.records import Group, StopReason
from rollscope_core.group_filters import select_groups
from trainer.config import RunConfig
from trainer.rollouts.generation import GroupRequest
from trainer.rollouts.mixture import DataSource, PromptOrder
from trainer.rollouts.mixture_generator import MixtureGenerator
from trainer.rollouts.pipeline import RolloutPipeline
from trainer.rollouts.prompt_queue import PromptQueue, advance_data_state
from trainer.runtime.processes import DistributedContext
from trainer.runtime.state import TrainerState
from trainer.runtime.stop_signals import StopRequest
from trainer.runtime.timers import StepTimer
from trainer.web.client import ServiceError

CollectionProgressCallback = Callable[[int, int, int], None]
"""Called with how many groups are accepted, rejected and running."""
_FAILURE_SOURCES = {"reward_error": "The reward", "tool_error": "The environment"}
_FAILURES: dict[str, StopReason] = {"reward_error": "reward", "tool_error": "service"}


@dataclass
class CollectedBatch:
    groups: list[Group]
    """Both the kept and the dropped ones."""
    warnings: list[str] = field(default_factory=list)
    stop: StopRequest | None = None

    @property
    def kept_groups(self) -> list[Group]:
        return [group for group in self.groups if group.kept]

    @property
    def counts(self) -> tuple[int, int]:
        """Groups accepted and rejected."""
        return len(self.kept_groups), len(self.groups) - len(self.kept_groups)


class RolloutCollector:
    def __init__(
        self,
        config: RunConfig,
        sources: Sequence[DataSource],
        generator: MixtureGenerator,
        processes: DistributedContext,
    ) -> None:
        self._config, self._generator, self._processes = config, generator, processes
        asynchronous = config.asynchronous.enabled
        self._pipeline = RolloutPipeline(config, generator, processes) if asynchronous else None
        self.order = PromptOrder(sources, config)
        self._prompts = PromptQueue(config, self.order)
        self.validation_rows = [
            row
            for source in sources
            for row in source.dataset.validation[: source.config.eval.prompts]
        ]
        self._warned_of_long_prompts = False

    def collect_batch(
        self, state: TrainerState, timer: StepTimer, progress: CollectionProgressCallback
    ) -> CollectedBatch:
        """Collect one step's groups. If a server fails, `state` is unchanged."""
        filter_settings, required_groups = self._config.filter, self._config.batch.groups
        is_dynamic_sampling = filter_settings.strategy == "zero_variance"
        collection = CollectedBatch([])
        for refill_round in range(filter_settings.max_rounds if is_dynamic_sampling else 1):
            batches = self._prompts.pop_batches(state, self._count_prefetch_batches(state))
            progress(*collection.counts, len(batches) * required_groups)
            groups = self._generate_batch(batches, timer, self._pipeline)
            self._inject_reward_faults(groups, state.step + 1)
            for group in groups:
                group.refill_round = refill_round
            self._filter_groups(groups, state.step)
            collection.groups += groups
            progress(*collection.counts, (len(batches) - 1) * required_groups)
            if len(collection.kept_groups) >= required_groups:
                break
        advance_data_state(state, collection.groups)
        for group in collection.kept_groups[required_groups:]:
            group.mark_dropped("surplus")
        collection.warnings += format_failure_warnings(collection.groups)
        self._report_long_prompts(collection)
        if is_dynamic_sampling and len(collection.kept_groups) < required_groups:
            self._report_exhaustion(collection)
        self._check_empty(collection, state)
        return collection

    def run_evaluation(self, step: int) -> list[Group]:
        """Generate the validation groups, with the same random numbers at every `step`."""
        samples = self._config.eval.samples
        first = step * 10 ** len(str(samples * len(self.validation_rows)))
        requests = [
            GroupRequest(
                row, first + i, range(first + i * samples, first + (i + 1) * samples), key=i
            )
            for i, row in enumerate(self.validation_rows)
        ]
        return self._generate_batch([requests], StepTimer(), None, training=False)

    def close(self) -> None:
        if self._pipeline:
            self._pipeline.cancel_jobs()

    def _count_prefetch_batches(self, state: TrainerState) -> int:
        """Return how many later batches may start now without exceeding the staleness bound."""
        lag = state.step - self._generator.engine.version
        steps_left = self._config.total_steps - state.step - 1
        return max(0, min(self._config.asynchronous.staleness_bound - lag, steps_left))

    def _generate_batch(
        self,
        batches: list[list[GroupRequest]],
        timer: StepTimer,
        pipeline: RolloutPipeline | None,
        training: bool = True,
    ) -> list[Group]:
        """Return the first of `batches`, rewarded and gathered across ranks; start the others."""
        local_requests, groups, failure = self._processes.get_local_items(batches[0]), [], None
        try:
            if pipeline:
                for batch in batches:
                    pipeline.submit_batch(batch)
                groups = pipeline.wait_for_batch(batches[0], timer)
            else:
                groups = self._generator.generate_groups(local_requests, timer, training)
            self._generator.assign_rewards(local_requests, groups, timer, training)
        except ServiceError as error:
            failure = error
        with timer.time_phase("gather"):
            self._processes.raise_on_any_failure(failure)
            return self._processes.gather_items(groups)

    def _inject_reward_faults(self, groups: list[Group], step: int) -> None:
        faults = self._config.faults
        if faults.dead_reward and step >= faults.from_step:
            for rollout in (rollout for group in groups for rollout in group.rollouts):
                rollout.reward, rollout.reward_components = 0.0, {}
        if faults.outlier_reward is not None and step == faults.from_step and groups:
            groups[0].rollouts[0].reward = faults.outlier_reward

    def _filter_groups(self, groups: list[Group], version: int) -> None:
        filter_settings = self._config.filter
        oldest = version - self._config.asynchronous.staleness_bound
        for group in groups:
            if not group.rewards:
                group.mark_dropped(group.rollouts[0].drop_reason or "reward_error")
            elif any((rollout.policy_version or 0) < oldest for rollout in group.rollouts):
                group.mark_dropped("stale")
        scored_groups = [group for group in groups if group.kept]
        kept_indices = set(
            select_groups(
                np.array([group.reward_std or 0.0 for group in scored_groups]), filter_settings
            )
        )
        for index, group in enumerate(scored_groups):
            if index not in kept_indices:
                group.mark_dropped(filter_settings.strategy)

    def _report_long_prompts(self, collection: CollectedBatch) -> None:
        context, limit = self._generator.context, self._config.sampling.max_new_tokens
        longest = max(len(group.prompt_token_ids) for group in collection.groups)
        if longest + limit >= context and not self._warned_of_long_prompts:
            self._warned_of_long_prompts = True
            collection.warnings.append(
                f"Some prompts and their responses fill the context of {context} "
                "tokens, so they are truncated. Set data.max_prompt_tokens to limit "
                "the prompt length."
            )

    def _report_exhaustion(self, collection: CollectedBatch) -> None:
        filter_settings, kept_count = self._config.filter, len(collection.kept_groups)
        message = (
            f"Dynamic sampling reached filter.max_rounds={filter_settings.max_rounds}: "
            f"{kept_count} of {len(collection.groups)} groups had nonzero reward "
            f"variance, and the batch needs {self._config.batch.groups}."
        )
        if filter_settings.on_exhausted == "train":
            collection.warnings.append(f"{message} Training on those." if kept_count else message)
            return
        for group in collection.kept_groups:
            group.mark_dropped("surplus")
        suggestion = "Fork with other prompts or a larger batch.group_size."
        collection.stop = StopRequest("empty_batches", f"{message} {suggestion}")

    def _check_empty(self, collection: CollectedBatch, state: TrainerState) -> None:
        state.empty_steps = 0 if collection.kept_groups else state.empty_steps + 1
        if collection.kept_groups or collection.stop:
            return
        reasons = ", ".join(sorted({str(group.drop_reason) for group in collection.groups}))
        collection.warnings.append(f"Every group was dropped ({reasons}), so there is no update.")
        never_rewarded = state.scores.count == 0 and reasons in _FAILURES
        if never_rewarded and state.step + 1 == self._config.steps:
            text = f"{_FAILURE_SOURCES[reasons]} failed on every rollout of the run. Fix it."
            collection.stop = StopRequest(_FAILURES[reasons], text)
        elif state.empty_steps >= self._config.filter.max_empty_steps:
            collection.stop = StopRequest(
                _FAILURES.get(reasons, "empty_batches"),
                f"No groups to train on for {state.empty_steps} consecutive "
                f"step{'' if state.empty_steps == 1 else 's'} ({reasons}). Fix the "
                "failure, or fork with other prompts or another filter.",
            )


def format_failure_warnings(groups: list[Group], kind: str = "rollouts") -> list[str]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    warnings = []
    for reason, subject in _FAILURE_SOURCES.items():
        if errors := [r.reward_error for r in rollouts if r.drop_reason == reason]:
            warnings.append(
                f"{subject} failed on {len(errors)} of {len(rollouts)} {kind}, which "
                f"are dropped. First error: {errors[0]}"
            )
    return warnings
