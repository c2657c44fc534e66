"""Metrics that count optimizer steps in a log whose other metrics count batches, as slime's do."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from rollscope.metric_mapping.mapper import Steps
from rollscope.slime.metrics import combine_updates

_MIN_BATCHES = 8
"""With fewer batches, the ratio of the two counters is ambiguous while the log grows."""


class UpdateAxis:
    """`metrics` keeps the trainer's step numbers. Signals are computed by batch."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.updates_per_batch: int | None = None
        self.last_batch = -1
        self._last_update = -1
        self._updates: dict[int, dict[str, float]] = defaultdict(dict)
        self._pending: set[int] = set()

    def is_update(self, values: Mapping[str, float]) -> bool:
        return all(name.startswith(self.prefix) for name in values)

    def observe_record(
        self, step: int, values: Mapping[str, float], is_chronological: bool
    ) -> None:
        """In a console log, batch N's reward is printed after the updates of N batches."""
        if (
            is_chronological
            and "rollout/raw_reward" in values
            and 0 < step <= self._last_update + 1
        ):
            count, remainder = divmod(self._last_update + 1, step)
            self.updates_per_batch = self.updates_per_batch or (None if remainder else count)
        if any(name.startswith(self.prefix) for name in values):
            self._last_update = step
        if not self.is_update(values):
            self.last_batch = step

    def align_steps(self, steps: Steps, settings: Mapping[str, Any], is_final: bool) -> Steps:
        """Return `steps` by batch. Unless `is_final`, a batch's updates wait for its last one."""
        aligned_steps: dict[int, dict[str, float]] = defaultdict(dict)
        for step, values in steps.items():
            for name, value in values.items():
                if name.startswith(self.prefix):
                    self._updates[step][name] = value
                    self._pending.add(step)
                else:
                    aligned_steps[step][name] = value
        count = self.updates_per_batch or _read_count(settings)
        if not count and self._updates and (is_final or self.last_batch >= _MIN_BATCHES):
            count = _estimate_count(max(self._updates) + 1, self.last_batch + 1)
        if not count:
            return aligned_steps
        self.updates_per_batch, end = count, max(self._updates, default=-1) + 1
        ready = sorted(s for s in self._pending if is_final or s < end - end % count)
        series: dict[tuple[int, str], list[float]] = defaultdict(list)
        for step in ready:
            for name, value in self._updates[step].items():
                series[step // count, name].append(value)
        for (batch, name), values in series.items():
            aligned_steps[batch][name] = combine_updates(name, values)
        self._pending.difference_update(ready)
        return aligned_steps

    def rewind_to(self, last_batch: int) -> Steps:
        """Return the updates that survive a resume although their numbers exceed `last_batch`."""
        end = (last_batch + 1) * (self.updates_per_batch or 1)
        self._updates = defaultdict(dict, {s: v for s, v in self._updates.items() if s < end})
        self._last_update, self.last_batch = end - 1, last_batch
        return {step: values for step, values in self._updates.items() if step > last_batch}


def _read_count(settings: Mapping[str, Any]) -> int | None:
    names = ("rollout_batch_size", "n_samples_per_prompt", "global_batch_size")
    config = {key.lstrip("-").replace("-", "_"): value for key, value in settings.items()}
    sizes = [size for name in names if isinstance(size := config.get(name), int) and size > 0]
    return sizes[0] * sizes[1] // sizes[2] if len(sizes) == len(names) else None


def _estimate_count(update_count: int, batch_count: int) -> int:
    """The last batch may be trained wholly, not at all, or in part."""
    for trained in (batch_count, batch_count - 1):
        if trained > 0 and update_count % trained == 0:
            return update_count // trained
    return math.ceil(update_count / max(batch_count, 1))
