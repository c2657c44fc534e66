"""Follows each sample of `AsyncGRPOTrainer` from its queue to the step that trains or drops it."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
from accelerate.utils import gather_object

from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.hooks.tensors import to_numpy
from rollscope.trl.async_worker import QueueEnvelope, ScoredGroup, create_observed_loop
from rollscope.trl.collector import BatchCollector, ErrorGuard
from rollscope.trl.importance_weights import compute_importance_weights

_LOSS_FIELDS = ("logp_old", "entropy")


@dataclass
class _OpenRollout:
    """A rollout has several samples if its chat template rewrites earlier turns."""

    fields: dict[str, Any]
    loss_values: np.ndarray
    """A row for each of `_LOSS_FIELDS`."""
    open_sample_count: int = 0
    measured_token_count: int = 0
    dropped_positions: list[int] = field(default_factory=list)
    drop_reason: str | None = None


@dataclass
class _Sample:
    rollout: _OpenRollout
    positions: np.ndarray
    source: Any = None
    """TRL's `RolloutSample`."""


class AsyncBatchCollector(BatchCollector):
    """The main process has the queue. Every process measures the tokens that it trains on."""

    PHASES: ClassVar = {"get_batch_samples": "wait", "_sync_weight": "sync"}

    def __init__(self, trainer: Any, guard_errors: ErrorGuard) -> None:
        super().__init__(trainer, guard_errors)
        self._steps_by_version: dict[int, int] = {}
        self._expected_samples: deque[_Sample] = deque()
        self._samples: dict[int, _Sample] = {}
        """By the id() of their `metrics`, which TRL passes on to the collator."""
        self._queued_ids_by_version: defaultdict[int, set[int]] = defaultdict(set)
        self._micro_batches: deque[list[list[_Sample | None]]] = deque()
        """The samples of each process. The data loader collates ahead of training."""
        self._forward_passes: list[dict[str, Any]] = []
        self._trained_versions: list[int] = []

    def get_listeners(self) -> dict[str, Any]:
        return {}

    def attach_to_trainer(self) -> None:
        trainer = self._trainer
        wrap_attribute(trainer, "compute_loss", self._capture_forward_pass)
        for callback in trainer.callback_handler.callbacks:
            if getattr(callback, "fn", None) == trainer._sync_weight:  # It would bypass wrappers.
                callback.fn = lambda: trainer._sync_weight()
        if worker := trainer.rollout_worker:
            wrap_attribute(trainer, "_sync_weight", self._record_version)
            wrap_attribute(trainer, "get_train_dataloader", self._observe_loader)
            trainer.rollout_queue = _ObservedQueue(trainer.rollout_queue, self._receive_item)
            worker._loop_cls = partial(create_observed_loop, worker._loop_cls)

    def finish_step(self) -> None:
        passes, self._forward_passes = self._forward_passes, []
        measurements: list[Any] = [None] * len(passes)
        with self._guard_errors("its log-probabilities"):
            measurements = [_split_by_sample(forward_pass) for forward_pass in passes]
        measurements_by_rank = gather_object([measurements])
        if not self._trainer.accelerator.is_main_process:
            return
        with self._guard_errors("some of its rollouts"):
            micro_batches = [self._micro_batches.popleft() for _ in passes]
            for index, rows in enumerate(micro_batches):
                for samples, rank_measurements in zip(rows, measurements_by_rank, strict=True):
                    values = rank_measurements[index] or [None] * len(samples)
                    for sample, sample_values in zip(samples, values, strict=True):
                        if sample:
                            self._mark_trained(sample, sample_values, passes[index]["time"])

    def pop_policy_version(self) -> int | None:
        versions, self._trained_versions = self._trained_versions, []
        return min(versions, default=None)

    def _record_version(self, original: Any) -> Any:
        """TRL counts weight syncs, including the one that starts each launch, and not steps."""
        result = original()
        with self._guard_errors("its policy versions"):
            self._steps_by_version[self._trainer.model_version] = self._trainer.state.global_step
        return result

    def _observe_loader(self, original: Any) -> Any:
        loader = original()
        with self._guard_errors("its rollouts, as do the later ones"):
            batcher = loader.dataset
            wrap_attribute(loader.collate_fn, "torch_call", self._note_micro_batch)
            batcher.dataset = _ObservedIterable(batcher.dataset, self._note_dequeued)
        return loader

    def _receive_item(self, item: Any) -> Any:
        """Return the item of TRL's that `item` holds."""
        item, group = item if isinstance(item, QueueEnvelope) else (item, None)
        with self._guard_errors("some of its rollouts"):
            if group:
                self._receive_group(group)
            if self._expected_samples and not isinstance(item, int):
                sample = self._samples[id(item.metrics)] = self._expected_samples.popleft()
                sample.source, sample.rollout.fields["advantage"] = item, item.advantage
                self._queued_ids_by_version[item.model_version].add(id(item.metrics))
        return item

    def _receive_group(self, group: ScoredGroup) -> None:
        self._expected_samples.clear()
        if group.error:
            raise RuntimeError(f"the rollout process reported {group.error}")
        version = self._steps_by_version.get(group.model_version)
        rollouts = [
            _OpenRollout(
                fields | {"policy_version": version},
                np.zeros((len(_LOSS_FIELDS), len(fields["trained"])), np.float32),
            )
            for fields in group.rollouts
        ]
        for index, positions in group.sample_tokens:
            rollouts[index].open_sample_count += 1
            self._expected_samples.append(_Sample(rollouts[index], positions))
        self._finished_rollouts[True] += [r.fields for r in rollouts if not r.open_sample_count]

    def _note_dequeued(self, example: dict[str, Any]) -> None:
        """TRL takes the oldest version first, so it dropped the older samples that remain."""
        with self._guard_errors("some of its rollouts"):
            if not (sample := self._samples.get(sample_id := id(example["metrics"]))):
                return
            queued_ids, version = self._queued_ids_by_version, sample.source.model_version
            queued_ids[version].discard(sample_id)
            for older_version in [other for other in queued_ids if other < version]:
                for stale_id in queued_ids.pop(older_version):
                    self._mark_dropped(self._samples.pop(stale_id), "stale")
            if len(example["input_ids"]) > self._trainer.args.token_budget:
                self._mark_dropped(self._samples.pop(sample_id), "token_budget")

    def _note_micro_batch(self, original: Any, examples: Any) -> Any:
        with self._guard_errors("some of its rollouts"):
            self._micro_batches.append(
                [
                    [self._samples.pop(id(example["metrics"]), None) for example in row.samples]
                    for row in examples[0]
                ]
            )
        return original(examples)

    def _capture_forward_pass(
        self, original: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        forward_pass = {"inputs": inputs, "time": time.time()}
        self._forward_passes.append(forward_pass)

        def store_outputs(_module: Any, _arguments: Any, outputs: Any) -> None:
            with self._guard_errors("its log-probabilities"):
                forward_pass["outputs"] = (outputs.log_probs.detach(), outputs.entropy.detach())

        with model.register_forward_hook(store_outputs):
            return original(model, inputs, *args, **kwargs)

    def _mark_trained(self, sample: _Sample, values: np.ndarray | None, start_time: float) -> None:
        rollout = sample.rollout
        if values is not None:
            rollout.loss_values[:, sample.positions] = values
            rollout.measured_token_count += len(sample.positions)
        if (version := rollout.fields["policy_version"]) is not None:
            self._trained_versions.append(version)
        rollout.fields["kept"] = True
        self._close_sample(sample, start_time)

    def _mark_dropped(self, sample: _Sample, reason: str) -> None:
        sample.rollout.drop_reason = reason
        sample.rollout.dropped_positions += sample.positions.tolist()
        self._close_sample(sample, time.time())

    def _close_sample(self, sample: _Sample, end_time: float) -> None:
        rollout, fields = sample.rollout, sample.rollout.fields
        rollout.open_sample_count -= 1
        if rollout.open_sample_count:
            return
        fields["queue_seconds"] = end_time - sample.source.enqueued_at
        if not fields.get("kept"):
            fields["drop_reason"] = rollout.drop_reason
        elif rollout.measured_token_count < fields["trained"].sum():
            fields["trained"][rollout.dropped_positions] = False
        else:
            fields |= dict(zip(_LOSS_FIELDS, rollout.loss_values, strict=True))
            log_ratio = np.ma.filled(fields["logp_old"] - fields["logp_sampler"], 0)
            fields["importance_weight"] = compute_importance_weights(
                np.where(fields["trained"], log_ratio, 0), "token_mask", self._trainer.args
            )
        self._finished_rollouts[True].append(fields)


class _ObservedQueue:
    def __init__(self, queue: Any, receive_item: Callable[[Any], Any]) -> None:
        self._queue, self._receive_item = queue, receive_item

    def get(self, *args: Any, **kwargs: Any) -> Any:
        return self._receive_item(self._queue.get(*args, **kwargs))

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)


@dataclass
class _ObservedIterable:
    iterable: Any
    listener: Callable[[Any], None]

    def __iter__(self) -> Iterator[Any]:
        for item in self.iterable:
            self.listener(item)
            yield item


def _split_by_sample(forward_pass: dict[str, Any]) -> list[np.ndarray]:
    """Return `_LOSS_FIELDS` for the trained tokens of each sample in the packed row."""
    positions, sample_indices = (
        to_numpy(forward_pass["inputs"][name]).ravel() for name in ("token_index", "segment_id")
    )
    is_token = positions >= 0
    values = np.stack([to_numpy(output).ravel() for output in forward_pass["outputs"]])
    boundaries = np.cumsum(np.bincount(sample_indices[is_token]))[:-1]
    return np.split(values[:, positions[is_token]], boundaries, axis=1)
