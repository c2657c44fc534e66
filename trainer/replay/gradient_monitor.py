"""Gradient inspection between the backward pass and the optimizer step."""

import dataclasses
import json
import math
import shutil
import statistics
import threading
from collections import deque
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from torch import Tensor

from rollscope.records import Event, Group, Update
from store import replays
from store.read.decoding import encode_batch
from store.replays import ReplayableUpdate
from trainer.checkpoints import serialization
from trainer.config import RunConfig
from trainer.models.packing import PromptRollout
from trainer.optimization.forward_backward import compute_term_norms
from trainer.optimization.learner import Learner
from trainer.runtime.processes import DistributedContext
from trainer.runtime.state import TrainerState

_HISTORY, _MIN_HISTORY = 32, 4
_REPLACEMENT_FACTOR = 2.0
"""Once the budget is used, a spike must be this much larger than a kept one to replace it."""


def record_norm(recent: list[float], grad_norm: float, groups: list[Group]) -> None:
    """Append `grad_norm` to `recent`, unless all `groups` have zero reward variance."""
    if 0 < grad_norm < math.inf and any(group.kept and group.reward_std != 0 for group in groups):
        recent[:] = [*recent[1 - _HISTORY :], grad_norm]


class GradientMonitor:
    def __init__(
        self, config: RunConfig, processes: DistributedContext, run: Path, spike_bytes: int
    ) -> None:
        """`spike_bytes` is the size of the weights that are saved for one spike."""
        self._config = config
        self._processes = processes
        self._run = run
        self._spike_bytes = spike_bytes
        self._max_spikes = config.gradients.compute_max_spikes(spike_bytes)
        self._has_warned_no_storage = config.gradients.spike_budget_gb == 0
        self._events: deque[Event] = deque()
        self._writer_thread: threading.Thread | None = None

    def take_events(self) -> list[Event]:
        return [self._events.popleft() for _ in range(len(self._events))]

    def finish_writing(self) -> None:
        if self._writer_thread:
            self._writer_thread.join()

    def inspect_gradient(
        self,
        learner: Learner,
        minibatch: list[PromptRollout],
        update: Update,
        groups: list[Group],
        state: TrainerState,
    ) -> bool:
        """Return whether to apply `update`. The gradient and the weights are left unchanged."""
        settings, step = self._config.gradients, state.step + 1
        recent = state.recent_norms.setdefault(update.model, [])
        is_spike = self._is_spike(update, recent)
        record_norm(recent, update.grad_norm, groups)
        is_scheduled = settings.terms_every_steps and step % settings.terms_every_steps == 0
        skip = is_spike and self._config.guards.skip_spikes and math.isfinite(update.grad_norm)
        if skip:
            text = f"Skipped {update.model} update {update.update_index}, whose gradient spiked."
            details = {"action": "skip", "grad_norm": update.grad_norm}
            self._events.append(Event("guard", text, step, phase="update", details=details))
        if is_spike:
            details = (update.update_index, update.grad_norm, update.rollout_ids, state.kl_coef)
            is_spike = self._save_spike(
                ReplayableUpdate(step, update.model, *details), learner, groups
            )
        if is_spike or (is_scheduled and update.update_index == 0):
            arguments = (self._config, state.kl_coef, self._processes)
            update.term_norms = compute_term_norms(learner, minibatch, update, *arguments)
        return not skip

    def _is_spike(self, update: Update, recent: list[float]) -> bool:
        if not math.isfinite(update.grad_norm):
            return True
        baseline = statistics.median(recent) if len(recent) >= _MIN_HISTORY else math.inf
        return self._processes.broadcast_from_main(
            update.grad_norm > self._config.gradients.spike_factor * baseline
        )

    def _save_spike(self, spike: ReplayableUpdate, learner: Learner, groups: list[Group]) -> bool:
        """Save `spike` in the background. Training blocks only while the weights are copied."""
        self.finish_writing()
        if not self._processes.broadcast_from_main(
            self._processes.is_main and self._reserve_storage(spike)
        ):
            return False
        weights = self._processes.gather_tensors_to_main(learner.weights, copy=True)
        if self._processes.is_main:
            batch = encode_batch(spike.step, [group for group in groups if group.kept])
            self._writer_thread = threading.Thread(
                target=self._write_spike, args=(spike, weights, batch)
            )
            self._writer_thread.start()
            text = (
                f"The {spike.model}'s gradient norm spiked to {spike.grad_norm:.3g}. Its weights "
                f"and batch are kept for rollscope replay --step {spike.step}."
            )
            self._events.append(Event("spike", text, spike.step, phase="update"))
        return True

    def _write_spike(
        self, spike: ReplayableUpdate, weights: dict[str, Tensor], batch: dict[str, Any]
    ) -> None:
        def add_batch(staging_directory: Path) -> None:
            for name, rows in batch.items():
                pq.write_table(rows, staging_directory / f"{name}.parquet")
            (staging_directory / replays.SPIKE_METADATA_FILE).write_text(
                json.dumps(dataclasses.asdict(spike))
            )

        try:
            serialization.write_checkpoint_files(
                spike.get_directory(self._run), {spike.model: weights}, {}, add_batch
            )
        except OSError as error:  # A failed write must not stop training.
            self._warn_not_saved(spike, error.strerror or str(error))

    def _reserve_storage(self, spike: ReplayableUpdate) -> bool:
        """Free storage for `spike`.

        The first spike is never evicted: later ones often follow from it.
        """
        path = spike.get_directory(self._run)
        others = [s for s in replays.list_spikes(self._run) if s.get_directory(self._run) != path]
        if len(others) >= self._max_spikes > 0:
            smallest = min(others[1:], key=lambda other: other.sortable_norm, default=None)
            if (
                smallest is None
                or spike.sortable_norm <= _REPLACEMENT_FACTOR * smallest.sortable_norm
            ):
                return False
            shutil.rmtree(smallest.get_directory(self._run), ignore_errors=True)
        elif not self._max_spikes or shutil.disk_usage(self._run).free < 3 * self._spike_bytes:
            size_text = f"one takes {self._spike_bytes / 1e9:.2g} GB"
            self._warn_not_saved(
                spike, f"{size_text}; raise gradients.spike_budget_gb, or free some disk"
            )
            return False
        return True

    def _warn_not_saved(self, spike: ReplayableUpdate, reason: str) -> None:
        if not self._has_warned_no_storage:
            self._has_warned_no_storage = True
            text = f"A gradient spike was not kept ({reason}). Replay will start from a checkpoint."
            self._events.append(Event("warning", text, spike.step, phase="update"))
