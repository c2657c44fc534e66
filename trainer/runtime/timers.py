"""Evaluation and checkpoint intervals, and the timing of a step's phases."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from rollscope.hooks.phase_timer import PhaseTimer
from trainer.config.operation_settings import IntervalSettings


class IntervalTrigger:
    def __init__(self, settings: IntervalSettings, epoch: int) -> None:
        self._settings, self._epoch = settings, epoch
        self._last_due = time.monotonic()

    def is_due(self, step: int, epoch: int) -> bool:
        """Return whether an interval has elapsed. Call once after each completed `step`."""
        steps, epochs = self._settings.every_steps, self._settings.every_epochs
        seconds, now = self._settings.every_seconds, time.monotonic()
        by_steps = steps is not None and step % steps == 0
        by_epochs = epochs is not None and epoch // epochs > self._epoch // epochs
        by_seconds = seconds is not None and now - self._last_due >= seconds
        self._epoch = epoch
        if by_seconds:
            self._last_due = now
        return by_steps or by_epochs or by_seconds


@dataclass
class PhaseDuration:
    seconds: float = 0.0


class StepTimer:
    def __init__(
        self, on_phase: Callable[[str], None] = lambda _: None, wait_for_gpu: bool = True
    ) -> None:
        self.current_phase = "start"
        """After an exception, the phase that raised it."""
        self._on_phase, self._wait_for_gpu = on_phase, wait_for_gpu
        self._phases = PhaseTimer(lambda _: None)

    @contextmanager
    def time_phase(self, name: str) -> Iterator[PhaseDuration]:
        self.current_phase = name
        self._on_phase(name)
        span, started = PhaseDuration(), time.perf_counter()
        with self._phases.time_phase(name):
            yield span
            if self._wait_for_gpu and torch.cuda.is_initialized():
                torch.cuda.synchronize()
        span.seconds = time.perf_counter() - started
        self.current_phase = "other"

    def pop_timings(self) -> dict[str, float]:
        """Return the seconds by phase since the last call. Time outside any phase is `other`."""
        return self._phases.pop_timings()
