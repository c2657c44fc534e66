"""The learning rate schedule that an external trainer's config specifies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_SHAPES = {
    "constant": lambda done: 1.0,
    "constant_with_warmup": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
_RESHAPING = ("deepspeed", "min_lr_ratio", "lr_scheduler_kwargs")
_STEP_TOLERANCE = 2
"""verl logs the next step's rate, and trainers count a schedule from 0 or from 1."""


@dataclass(frozen=True)
class LrSchedule:
    key: str
    """The trainer's name for the learning rate setting."""
    peak: float
    shape: str | None = None
    """None if it is unknown, in which case any learning rate up to `peak` is allowed."""
    warmup: float = 0
    total: float = math.inf

    def get_bounds(self, steps_done: int | None) -> tuple[float, float]:
        """Return the allowed learning rate range after `steps_done`, or over all steps if None."""
        if self.shape is None or (steps_done is None and (self.warmup or self.total < math.inf)):
            return 0.0, self.peak
        step_offsets = range(-_STEP_TOLERANCE, _STEP_TOLERANCE + 1)
        rates = [
            self.peak * self._compute_factor(self.shape, (steps_done or 0) + n)
            for n in step_offsets
        ]
        return min(rates), max(rates)

    def _compute_factor(self, shape: str, step: int) -> float:
        if max(step, 0) < self.warmup:
            return max(step, 0) / self.warmup
        return _SHAPES[shape](min(1, max(0, step - self.warmup) / max(1, self.total - self.warmup)))


def parse_schedule(settings: Mapping[str, Any]) -> LrSchedule | None:
    """Return the schedule in an attempt's flat `settings`, or None without a learning rate."""
    key = settings.get("imported.settings.optimizer.lr") or ""
    source_settings = {
        name.removeprefix("source_config.").lstrip("-+").replace("-", "_"): value
        for name, value in settings.items()
        if name.startswith("source_config.")
    }
    if (
        not 0
        < (peak := _parse_number(source_settings.get(key.lstrip("-").replace("-", "_"))))
        < math.inf
    ):
        return None
    prefix = key[: key.rfind(".") + 1]
    section = {
        name.removeprefix(prefix): v
        for name, v in source_settings.items()
        if name.startswith(prefix)
    }
    scheduler_name = section.get("warmup_style") or section.get("lr_scheduler_type")
    shape = str(scheduler_name).lower().rpartition(".")[2]
    total = _parse_number(settings.get("steps"))
    warmup_values = [_parse_number(section.get(f"{start}warmup_steps")) for start in ("", "lr_")]
    warmup_values += [
        _parse_number(section.get(name)) for name in ("warmup_ratio", "lr_warmup_steps_ratio")
    ]
    warmup, decays = next((n for n in warmup_values if n > 0), 0), not shape.startswith("constant")
    has_custom_shape = any(section.get(name) not in (None, 0, "", "{}", {}) for name in _RESHAPING)
    has_custom_shape |= section.get("num_cycles") not in (None, 0.5)
    has_custom_shape |= any(name.startswith(tuple(f"{n}." for n in _RESHAPING)) for name in section)
    if shape not in _SHAPES or has_custom_shape or ((decays or 0 < warmup < 1) and not total > 0):
        return LrSchedule(key, peak)
    warmup = math.ceil(warmup * total) if 0 < warmup < 1 else warmup
    return LrSchedule(key, peak, shape, warmup, total if decays else math.inf)


def _parse_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
