"""Assignment of records to steps, with counting of unnumbered records and detection of restarts."""

import math
import re
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Literal

from rollscope.records import NEW_RUN
from workbench.importers.items import ScalarRecord

_EVALUATION = re.compile(r"(?:val|eval|test|validation)(?:[-_/]|$)|reward/mean$|metrics/", re.I)
_CLOSING = re.compile(r"(?:train/)?(?:train_(?:runtime|\w+_per_second)|total_flos)$", re.I)
_NEUTRAL = re.compile(r"(?:train/|training/)?(?:epoch|global_step|train_loss)$|profiling/", re.I)

Placement = Literal["added", "restart", "repeat"]


class StepHistory:
    """The unwritten records, and the last step of each metric."""

    def __init__(self, is_known: Callable[[str], bool]) -> None:
        self.pending: dict[int, dict[str, float]] = {}
        self.trained: set[int] = set()
        """The pending steps that have more than an evaluation or a summary."""
        self.size = self.latest = 0
        self.counted = self.closed = self.begun = False
        self._last: dict[str, int] = {}
        self._recent: deque[int] = deque(maxlen=64)
        self._epoch, self._first_epoch = 0.0, math.inf
        self._is_known = is_known
        self._kind = lru_cache(maxsize=4096)(self._classify_names)

    @property
    def names(self) -> list[str]:
        return list(self._last)

    def get_last_step(self, names: list[str]) -> int:
        return max(self._last[name] for name in names)

    def is_training(self, record: ScalarRecord) -> bool:
        return not record.loose and self._kind(tuple(record.values)) == "training"

    def get_step(self, record: ScalarRecord) -> int:
        if record.step is not None:
            return record.step
        return self.latest + self.is_training(record)

    def classify_record(self, record: ScalarRecord) -> Placement:
        """Classify `record`. A metric's step decreases only on a restart, or if a slower rank
        repeats it.
        """
        step = self.get_step(record)
        if max(filter(None, map(self._last.get, record.values)), default=0) <= step:
            return "added"
        is_duplicate = _compute_fingerprint(step, record) in self._recent
        return "restart" if self.is_training(record) and not is_duplicate else "repeat"

    def detect_epoch_restart(self, record: ScalarRecord) -> str | None:
        """The kind of event, if a log with no step numbers shows a restart by its epoch."""
        before, self._epoch = self._epoch, record.values.get("epoch", self._epoch)
        first = self._first_epoch = min(self._first_epoch, self._epoch)
        if record.step is not None or self._epoch >= before:
            return None
        return NEW_RUN if self.closed or self._epoch <= first else "resume"

    def rewind_to(self, step: int) -> None:
        self._last = {name: min(last, step) for name, last in self._last.items()}
        self._recent.clear()
        self.latest = max(step, 0)

    def add_record(self, record: ScalarRecord) -> None:
        """Buffer `record`. It overrides earlier records of its step, unless the step is written."""
        step, values, training = self.get_step(record), record.values, self.is_training(record)
        if step not in self.pending and step in map(self._last.get, values):
            values = {name: value for name, value in values.items() if self._last.get(name) != step}
        pending_values = self.pending.get(step, {})
        self.pending[step] = pending_values | values if training else values | pending_values
        self._last.update(dict.fromkeys(values, step))
        self.size += len(values)
        self.closed = self._kind(tuple(record.values)) == "closing" or (
            self.closed and not training
        )
        if training:
            self.trained.add(step)
            self._recent.append(_compute_fingerprint(step, record))
            self.latest, self.begun = step, True
            self.counted |= record.step is None

    def pop_steps(self, *, hold_latest: bool) -> tuple[dict[int, dict[str, float]], set[int]]:
        """Remove and return the pending steps.

        With `hold_latest`, the latest stays, as it may be incomplete.
        """
        held_steps = {self.latest} & self.pending.keys() if hold_latest else set()
        steps = {step: values for step, values in self.pending.items() if step not in held_steps}
        trained = self.trained - held_steps
        self.pending = {step: self.pending[step] for step in held_steps}
        self.trained, self.size = self.trained & held_steps, 0
        return steps, trained

    def _classify_names(self, names: tuple[str, ...]) -> str:
        if any(_CLOSING.match(name) for name in names):
            return "closing"
        others = [
            name for name in names if not _EVALUATION.match(name) and not _NEUTRAL.match(name)
        ]
        evaluates = any(_EVALUATION.match(name) for name in names)
        training = any(map(self._is_known, others)) or (others and not evaluates)
        return "training" if training else "aside"


class AppendedRuns:
    """Splits runs that share a file. Each begins where the step number returns to the first."""

    def __init__(self, chosen: int | None) -> None:
        self.chosen, self.lengths = chosen, [0]
        self._first: int | None = None
        self._last, self._names = 0, set[str]()

    @property
    def in_chosen(self) -> bool:
        return self.chosen in (None, len(self.lengths))

    @property
    def preferred(self) -> int:
        """The number of the last run, or of the longest if the last is under half its length."""
        longest = max(self.lengths)
        return (
            len(self.lengths)
            if 2 * self.lengths[-1] >= longest
            else self.lengths.index(longest) + 1
        )

    def accepts_record(self, record: ScalarRecord, training: bool) -> bool:
        if training and record.step is not None:
            if self._first is None:
                self._first, self._names = record.step, set(record.values)
            elif record.step <= self._first < self._last and self._names & record.values.keys():
                self.lengths.append(0)
            if self._names & record.values.keys():
                self.lengths[-1] += record.step != self._last or not self.lengths[-1]
                self._last = record.step
        return self.in_chosen


def _compute_fingerprint(step: int, record: ScalarRecord) -> int:
    return hash((step, *(value for value in record.values.values() if value == value)))
