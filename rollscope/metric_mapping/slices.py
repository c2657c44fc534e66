"""Signals by slice, from metrics that have a task or a validation set in their names."""

import re
from collections.abc import Iterable, Mapping

from rollscope.metric_mapping.definitions import MetricMapping, SignalSource, compile_slice_pattern


class SliceMapper:
    """Each signal of a slice keeps its first source, so that its meaning is constant."""

    def __init__(self, mapping: MetricMapping) -> None:
        self._mapping = mapping
        self._seen_names: set[str] = set()
        self._sources: dict[tuple[str, str], SignalSource] = {}
        self._targets: dict[str, list[tuple[str, str]]] = {}
        """The slices and signals that each metric contributes to."""

    def has_source(self, slice_name: str, signal: str) -> bool:
        return (slice_name, signal) in self._sources

    def list_metric_names(self, signal: str) -> list[str]:
        return [name for name, keys in self._targets.items() if any(s == signal for _, s in keys)]

    def bind_names(self, names: Iterable[str]) -> None:
        mapping = self._mapping
        new_names = [name for name in names if name not in self._seen_names]
        self._seen_names.update(new_names)
        for signal, sources in mapping.slices.items() if new_names else ():
            if mapping.signals.get(signal, []) is None:
                continue
            for source in sources or []:
                for name in new_names:
                    if (slice_name := self._match_slice(source, name)) is None:
                        continue
                    if self._sources.setdefault((slice_name, signal), source) is source:
                        self._targets.setdefault(name, []).append((slice_name, signal))

    def map_metrics(self, metrics: Mapping[str, float]) -> dict[str, dict[str, float]]:
        """Return {slice: {signal: value}} for one step's `metrics`, whose names must be bound."""
        values: dict[tuple[str, str], list[float]] = {}
        for name, value in metrics.items():
            for key in self._targets.get(name, ()):
                values.setdefault(key, []).append(value)
        signals: dict[str, dict[str, float]] = {}
        for (slice_name, signal), matches in values.items():
            source = self._sources[slice_name, signal]
            terms = (metrics.get(name.replace("{slice}", slice_name), 0.0) for name in source.plus)
            value = (sum(matches) / len(matches) + sum(terms)) * source.scale
            signals.setdefault(slice_name, {})[signal] = value
        return signals

    def _match_slice(self, source: SignalSource, name: str) -> str | None:
        mapping = self._mapping
        if name in source.never or name in mapping.ignore:
            return None
        pattern = compile_slice_pattern(source.name, tuple(mapping.prefixes), "/" in name)
        match = pattern.fullmatch(name)
        is_slice = match and re.fullmatch(mapping.slice_pattern or "[^/]+", match["slice"])
        return match["slice"] if match and is_slice else None


class ValidationMean:
    """The run-wide validation reward: the mean over the sets of the first evaluation.

    A set that a step did not evaluate counts with its latest value, so that the mean does not
    depend on which sets were due.
    """

    def __init__(self) -> None:
        self._first_step: int | None = None
        self._latest: dict[str, float] = {}
        self._weights: dict[str, float] = {}

    def update_mean(
        self, step: int, rewards: Mapping[str, float], weights: Mapping[str, float] | None = None
    ) -> float | None:
        """Add the `rewards` of `step` by set. Return None if they do not affect the mean."""
        if rewards and self._first_step in (None, step):
            self._first_step = step
            self._latest.update(rewards)
        if not (names := rewards.keys() & self._latest.keys()):
            return None
        for name in names:
            self._latest[name], self._weights[name] = rewards[name], weights[name] if weights else 1
        total = sum(value * self._weights[name] for name, value in self._latest.items())
        return total / sum(self._weights.values())
