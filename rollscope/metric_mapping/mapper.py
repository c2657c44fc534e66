"""Applies a `MetricMapping` to one run: metrics to signals, and config to Rollscope settings."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from rollscope.metric_mapping import name_inference
from rollscope.metric_mapping.definitions import (
    GENERIC,
    Condition,
    MetricMapping,
    SignalSource,
    SourceSetting,
)
from rollscope.metric_mapping.slices import SliceMapper, ValidationMean
from rollscope.secrets import redact_tree
from rollscope.trees import unflatten_tree

Steps = Mapping[int, Mapping[str, float]]
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_MAX_INTERPOLATION_DEPTH = 5
_MIN_CUMULATIVE_STEPS = 30
_MAX_TOKEN_KL = 2.0
"""A KL of unknown unit with a larger median is treated as a sum over the response."""
_ROUNDING = 0.995
_NEGATIVE_TOLERANCE = 0.01
"""An estimator that is never negative can fall this far below 0 through rounding."""
_FULL_CONFIG_KEYS = 100
"""A config with at least this many keys is complete, rather than a command's overrides."""


@dataclass
class _BoundSource:
    source: SignalSource
    names: list[str]
    """Several are averaged, such as the scores of several validation sets."""
    terms: dict[str, int]
    times: str | None
    baseline: float | None = None
    """The metric's last value in a step that had none of the `may_include` metrics."""

    def compute_value(self, metrics: Mapping[str, float]) -> float | None:
        values = [metrics[name] for name in self.names if name in metrics]
        if not values or (self.times and self.times not in metrics):
            return None
        value = sum(values) / (1 if self.source.summed else len(values))
        for name, sign in self.terms.items():
            value += sign * metrics.get(name, 0.0)
        if self.source.may_include:
            value = self._subtract_included(value, metrics)
        if self.source.power != 1:
            try:
                value = math.pow(value, self.source.power)
            except (OverflowError, ValueError) as error:
                value = math.inf if isinstance(error, OverflowError) else math.nan
        return value * self.source.scale * (metrics[self.times] if self.times else 1)

    def _subtract_included(self, total: float, metrics: Mapping[str, float]) -> float:
        """Subtract from `total` the `may_include` timings that it contains.

        They must fit beside `parts`, and the remainder nearest to `baseline` is chosen.
        """
        extras = [metrics[name] for name in self.source.may_include if name in metrics]
        if not extras:
            self.baseline = total
            return total
        floor = _ROUNDING * sum(metrics.get(name, 0.0) for name in self.source.parts)
        subsets = (c for size in range(len(extras)) for c in combinations(extras, size + 1))
        remainders = [total, *(remainder for c in subsets if (remainder := total - sum(c)) > floor)]
        if floor or self.baseline is None:
            return min(remainders)
        return min(remainders, key=lambda remainder: abs(remainder - (self.baseline or 0)))


class MetricMapper:
    """Each signal keeps its first source, so that its meaning is constant over the run."""

    def __init__(
        self, mapping: MetricMapping, source_config: Mapping[str, Any] | None = None
    ) -> None:
        self.mapping = mapping
        self._source_config = {} if source_config is None else source_config
        self._met_conditions: list[str] = []
        self._bound_sources: dict[str, _BoundSource] = {}
        self._names: dict[str, None] = {}
        self._peak_lr = 0.0
        self.slices = SliceMapper(mapping)
        self._validation_mean = ValidationMean()
        self._averages_slices = False
        """Whether `eval_reward` is the mean of the slices' values."""
        self.inferred: dict[str, str] = {}
        """The metric of each signal that was inferred from a name alone."""

    @property
    def sources(self) -> dict[str, str]:
        return {signal: ", ".join(bound.names) for signal, bound in self._bound_sources.items()}

    def map_signals(self, steps: Steps) -> dict[int, dict[str, float]]:
        name_count = len(self._names)
        for metrics in steps.values():
            self._names |= dict.fromkeys(metrics)
        if len(self._names) > name_count:
            self._bind_sources(steps)
            self._bind_validation_sets()
            self._infer_sources(steps)
        signals_by_step = {}
        for step, metrics in sorted(steps.items()):
            values = (
                (signal, self._compute_signal(signal, bound, step, metrics))
                for signal, bound in self._bound_sources.items()
            )
            signals_by_step[step] = {signal: value for signal, value in values if value is not None}
            if self._peak_lr < signals_by_step[step].get("lr", 0) < math.inf:
                self._peak_lr = signals_by_step[step]["lr"]
        return signals_by_step

    def map_slice_signals(self, steps: Steps) -> dict[int, dict[str, dict[str, float]]]:
        """Return {step: {slice: {signal: value}}}, with an entry for each of `steps`."""
        self.slices.bind_names(dict.fromkeys(n for metrics in steps.values() for n in metrics))
        return {step: self.slices.map_metrics(metrics) for step, metrics in steps.items()}

    def get_implied_settings(self, signal: str) -> dict[str, Any]:
        """Return the nested Rollscope settings implied by the way this trainer logs `signal`."""
        return unflatten_tree(next(iter(self.mapping.signals.get(signal) or [])).implies)

    def map_config(
        self, source_config: Mapping[str, Any], event_kinds: Sequence[str] = (), **metadata: Any
    ) -> dict[str, Any]:
        """Return `source_config` as Rollscope settings, with the original and the name mapping.

        `event_kinds` are the kinds of event in the log, which distinguish a trainer's variants.
        """
        settings: dict[str, Any] = {"optimizer.lr": self._peak_lr} if self._peak_lr else {}
        setting_options = dict(self.mapping.settings)
        for bound in self._bound_sources.values():
            settings |= bound.source.implies
            setting_options |= bound.source.settings
        normalized = {_normalize_key(key): value for key, value in source_config.items()}
        present = {key for key, value in normalized.items() if value} | {*self._names, *event_kinds}
        names, companions = {}, {}
        for key, options in setting_options.items():
            if not (setting := _select_setting(options, normalized, present)):
                continue
            names[key] = setting.name
            also = [name for name in setting.also if _may_have(normalized, name)]
            needs = {
                n: v for n, v in setting.needs.items() if normalized.get(_normalize_key(n)) != v
            }
            if also or needs:
                companions[key] = {"also": also, "needs": needs}
            candidates = (
                _resolve_interpolation(normalized.get(_normalize_key(name)), normalized)
                for name in (setting.name, *also)
            )
            value = next((value for value in candidates if value is not None), None)
            if any(
                _normalize_key(name) in normalized for name in needs
            ):  # It is set, but has no effect.
                value = 0 if isinstance(value, int | float) else None
            if value is not None:
                pairs = self.mapping.values.get(key, {}).items()
                settings[key] = next(
                    (
                        rollscope_value
                        for rollscope_value, source_value in pairs
                        if source_value == value
                    ),
                    value,
                )
        if not isinstance(settings.get("steps"), int) or settings["steps"] < 1:
            settings.pop("steps", None)
        values = {key: list(pairs.items()) for key, pairs in self.mapping.values.items()}
        import_metadata = {
            "settings": names,
            "companions": companions,
            "values": values,
            **metadata,
        }
        return redact_tree(unflatten_tree(settings) | {"source_config": dict(source_config)}) | {
            "imported": import_metadata
        }

    def _compute_signal(
        self, signal: str, bound: _BoundSource, step: int, metrics: Mapping[str, float]
    ) -> float | None:
        if signal != "eval_reward" or "*" not in bound.source.name:
            return bound.compute_value(metrics)
        if self._averages_slices:
            slices = self.slices.map_metrics(metrics).items()
            rewards = {name: values[signal] for name, values in slices if signal in values}
        else:
            rewards = {
                name: value
                for name in bound.names
                if (value := replace(bound, names=[name]).compute_value(metrics)) is not None
            }
        return self._validation_mean.update_mean(step, rewards)

    def _bind_validation_sets(self) -> None:
        """Average the slices' `eval_reward`, unless the run-wide signal has another source."""
        self.slices.bind_names(self._names)
        names = self.slices.list_metric_names("eval_reward")
        bound = self._bound_sources.get("eval_reward")
        if names and (bound is None or self._averages_slices):
            self._averages_slices = True
            self._bound_sources["eval_reward"] = _BoundSource(SignalSource("**"), names, {}, None)

    def _bind_sources(self, steps: Steps) -> None:
        if not any(signal in self._bound_sources for signal in self._get_conditional_signals()):
            conditions = self.mapping.conditions.items()
            self._met_conditions = [
                name for name, condition in conditions if self._is_met(condition, steps)
            ]
        for signal, sources in self.mapping.signals.items():
            if signal not in self._bound_sources:
                usable = filter(None, (self._bind_source(source) for source in sources or []))
                # An all-zero source is the last choice.
                if bound := min(usable, key=lambda c: _is_all_zero(c, steps), default=None):
                    self._bound_sources[signal] = bound
            elif signal == "eval_reward" and self._averages_slices:
                continue
            elif rebound := self._bind_source(self._bound_sources[signal].source):
                self._bound_sources[signal] = replace(
                    rebound, baseline=self._bound_sources[signal].baseline
                )
        prefix = f"(?:{'|'.join(map(re.escape, self.mapping.prefixes))})?"
        for pattern in self.mapping.components:
            for name in self._names:
                if match := re.fullmatch(f"{prefix}(?:{pattern})", name, re.I):
                    component = _BoundSource(SignalSource(name=name), [name], {}, None)
                    self._bound_sources.setdefault(
                        f"reward/{match[match.lastindex or 0]}", component
                    )

    def _get_conditional_signals(self) -> list[str]:
        return [
            signal
            for signal, sources in self.mapping.signals.items()
            if any({s.when, s.unless} & self.mapping.conditions.keys() for s in sources or [])
        ]

    def _is_met(self, condition: Condition, steps: Steps) -> bool:
        config = {_normalize_key(key): value for key, value in self._source_config.items()}
        if any(all(config.get(k) == v for k, v in entry.items()) for entry in condition.config):
            return True
        names = (
            self.mapping.match_names(condition.negative, self._names) if condition.negative else []
        )
        return any(
            step.get(name, 0) < -_NEGATIVE_TOLERANCE for step in steps.values() for name in names
        )

    def _infer_sources(self, steps: Steps) -> None:
        """Infer signals from metric names. For a known trainer, only the reward is inferred."""
        used_names = {name for bound in self._bound_sources.values() for name in bound.names}
        for signal, name in name_inference.infer_signals(
            self._names.keys() - {*used_names, *self.mapping.ignore}
        ).items():
            if signal == "kl_token" and _compute_median_magnitude(name, steps) > _MAX_TOKEN_KL:
                signal = "kl"
            is_accepted = self.mapping.name == GENERIC or signal in ("reward", "eval_reward")
            is_accepted &= not (
                signal in ("reward", "response_length") and _is_cumulative(name, steps)
            )
            another_kl = signal.startswith("kl") and self._bound_sources.keys() & {"kl", "kl_token"}
            # A null in the mapping means that the trainer has no such metric.
            if is_accepted and not (
                another_kl or signal in self._bound_sources or self._is_null(signal)
            ):
                self._bind_inferred(signal, name)
        if self.mapping.name == GENERIC and "reward" in self._bound_sources:
            others = self._names.keys() - {
                *used_names,
                *self.inferred.values(),
                *self.mapping.ignore,
            }
            for signal, name in name_inference.infer_reward_components(sorted(others)).items():
                self._bind_inferred(signal, name)

    def _bind_inferred(self, signal: str, name: str) -> None:
        source = SignalSource(name, scale=name_inference.parse_memory_unit(name) or 1)
        self._bound_sources[signal], self.inferred[signal] = (
            _BoundSource(source, [name], {}, None),
            name,
        )

    def _is_null(self, signal: str) -> bool:
        return self.mapping.signals.get(signal, []) is None

    def _bind_source(self, source: SignalSource) -> _BoundSource | None:
        def find_names(pattern: str | None) -> list[str]:
            if pattern in self.mapping.conditions:
                return [name for name in self._met_conditions if name == pattern]
            return self.mapping.match_names(pattern, self._names) if pattern else []

        used_names = {bound.source.name for bound in self._bound_sources.values()}
        absent = any(
            name and not find_names(name) for name in (source.name, source.when, source.times)
        )
        if (
            absent
            or find_names(source.unless)
            or (source.beside and source.beside not in used_names)
        ):
            return None
        terms = {name: 1 for pattern in source.plus for name in find_names(pattern)}
        terms |= {name: -1 for pattern in source.minus for name in find_names(pattern)}
        names = [name for name in find_names(source.name) if name not in source.never]
        names = names[: None if "*" in source.name else 1]
        return (
            _BoundSource(source, names, terms, next(iter(find_names(source.times)), None))
            if names
            else None
        )


def _compute_median_magnitude(name: str, steps: Steps) -> float:
    """Return the median magnitude of `name` in the first steps, before it can have diverged."""
    sizes = [abs(metrics[name]) for metrics in steps.values() if name in metrics]
    return statistics.median(sizes[: max(5, len(sizes) // 10)] or [0.0])


def _is_cumulative(name: str, steps: Steps) -> bool:
    """Return whether `name` never decreases, and grows about in proportion to the step count."""
    values = [metrics[name] for metrics in steps.values() if name in metrics]
    is_nondecreasing = len(values) >= _MIN_CUMULATIVE_STEPS and values == sorted(values)
    return is_nondecreasing and values[-1] > len(values) / 4 * values[1] > 0


def _is_all_zero(bound: _BoundSource, steps: Steps) -> bool:
    values = (bound.compute_value(metrics) or 0 for metrics in steps.values())
    return bound.source.unless_zero and all(abs(value) < 1e-6 for value in values)


def _select_setting(
    options: list[SourceSetting], config: Mapping[str, Any], present: set[str]
) -> SourceSetting | None:
    """Return the first of `options` whose condition holds, else one in `config`, else the first."""
    for option in options:
        if any(_normalize_key(name) in present or name in present for name in option.when_any):
            return option
    unconditional = [option for option in options if not option.when_any]
    is_full_config = len(config) >= _FULL_CONFIG_KEYS
    configured = (
        option
        for option in unconditional
        if _normalize_key(option.name) in config and (is_full_config or not option.whole)
    )
    return next(configured, unconditional[0] if unconditional else None)


def _may_have(config: Mapping[str, Any], name: str) -> bool:
    return len(config) < _FULL_CONFIG_KEYS or _normalize_key(name) in config


def _normalize_key(key: str) -> str:
    return key.lstrip("-+").replace("-", "_")


def _resolve_interpolation(value: Any, config: Mapping[str, Any]) -> Any:
    """Resolve a Hydra interpolation `${a.b}` in `value`.

    Return None if `config` lacks its target.
    """
    for _ in range(_MAX_INTERPOLATION_DEPTH):
        if not isinstance(value, str) or "${" not in value:
            return value
        match = _REFERENCE.fullmatch(value)
        value = config.get(match[1]) if match else None
    return None
