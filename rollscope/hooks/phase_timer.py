"""Timing of the phases of a step, which may be nested."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator


class PhaseTimer:
    """Attributes time to the innermost open phase, or to `other` if none is open."""

    def __init__(self, on_phase_change: Callable[[str], None]) -> None:
        self._on_phase_change, self._phase_stack = on_phase_change, ["other"]
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._last_time = time.perf_counter()

    @contextlib.contextmanager
    def time_phase(self, phase: str) -> Iterator[None]:
        self._accumulate_time()
        self._phase_stack.append("evaluate" if "evaluate" in self._phase_stack else phase)
        self._on_phase_change(self._phase_stack[-1])
        try:
            yield
        finally:
            self._accumulate_time()
            self._phase_stack.pop()
            self._on_phase_change(self._phase_stack[-1])

    def pop_timings(self) -> dict[str, float]:
        """Return the seconds spent in each phase since the last call."""
        self._accumulate_time()
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)

    def _accumulate_time(self) -> None:
        now = time.perf_counter()
        self._seconds[self._phase_stack[-1]] += now - self._last_time
        self._last_time = now
