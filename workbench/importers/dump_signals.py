"""The signals that are computed from imported rollouts, where the trainer logged none."""

import math

from rollscope.metric_mapping.mapper import MetricMapper
from rollscope.metric_mapping.slices import ValidationMean
from rollscope.records import Group, StepRecord
from rollscope.signals.formulas import compute_mean, compute_signals, compute_slice_signals

_TRACKED_STEPS = 256
"""The number of steps after a dump within which its metrics may still arrive."""


class DumpSignals:
    def __init__(self) -> None:
        self.dropped_groups: dict[int, float] = {}
        """The logged number of groups that dynamic sampling dropped, by step."""
        self._computed: dict[int, set[tuple[str | None, str]]] = {}
        """The slices and names of the computed signals of recent steps."""
        self._validation_mean = ValidationMean()

    def add_computed(
        self, record: StepRecord, is_evaluation: bool, is_first: bool, mapper: MetricMapper
    ) -> None:
        """Add the signals of one split's groups in `record`, except those that `mapper` maps.

        Unless they are the step's first, only a validation set that is new in the step has any.
        """
        step = record.step
        if not (is_first or (is_evaluation and step in self._computed)):
            return
        if is_evaluation:
            slices = compute_slice_signals(StepRecord(step, eval_groups=record.eval_groups))
            signals = self._compute_validation_mean(step, record.eval_groups) if is_first else {}
        else:
            training_record = StepRecord(step, record.groups)
            signals = compute_signals(training_record)
            slices = compute_slice_signals(training_record)
            self._account_for_dropped_groups(record, signals, slices, mapper)
        computed = self._computed.setdefault(step, set())
        for name, value in signals.items():
            if name not in mapper.sources and name not in record.signals:
                record.signals[name] = value
                computed.add((None, name))
        for slice_name, values in slices.items():
            for name, value in values.items():
                if not (
                    (slice_name, name) in computed or mapper.slices.has_source(slice_name, name)
                ):
                    record.slice_signals.setdefault(slice_name, {})[name] = value
                    computed.add((slice_name, name))
        if len(self._computed) > _TRACKED_STEPS:
            del self._computed[next(iter(self._computed))]

    def remove_duplicates(self, record: StepRecord) -> None:
        """Remove the logged signals of `record` that its dump gave before the log had them."""
        for slice_name, name in self._computed.get(record.step, ()):
            values = record.signals if slice_name is None else record.slice_signals.get(slice_name)
            if values:
                values.pop(name, None)

    def rewind_to(self, last_step: int) -> None:
        self._computed = {step: keys for step, keys in self._computed.items() if step <= last_step}

    def _compute_validation_mean(self, step: int, groups: list[Group]) -> dict[str, float]:
        rewards: dict[str, list[float]] = {}
        for group in groups:
            rewards.setdefault(group.slice or "", []).extend(group.rewards)
        means = {n: mean for n, r in rewards.items() if (mean := compute_mean(r)) is not None}
        counts = {name: len(values) for name, values in rewards.items()}
        mean = self._validation_mean.update_mean(step, means, counts)
        return {} if mean is None else {"eval_reward": mean}

    def _account_for_dropped_groups(
        self,
        record: StepRecord,
        signals: dict[str, float],
        slices: dict[str, dict[str, float]],
        mapper: MetricMapper,
    ) -> None:
        """A dump lacks the zero-variance groups that dynamic sampling dropped."""
        sources = mapper.sources
        if sources.keys().isdisjoint(("dropped_groups", "refill_rounds")):
            return
        if any(group.drops_recorded for group in record.groups):
            return
        for values in slices.values():  # The log does not count them by slice.
            values.pop("zero_advantage_fraction", None)
        fraction = signals.pop("zero_advantage_fraction", None)
        dropped_count = self.dropped_groups.get(record.step, math.nan)
        kept_count = len(record.groups)
        if fraction is not None and "dropped_groups" in sources and dropped_count >= 0:
            total_count = kept_count + dropped_count
            signals["zero_advantage_fraction"] = (
                fraction * kept_count + dropped_count
            ) / total_count
            signals["kept_fraction"] = kept_count / total_count
