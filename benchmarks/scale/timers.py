"""Timing helpers. Callers interleave alternatives, so that machine drift affects all."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.page_driver import visit_page

ROUNDS = 5


def measure_seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compute_medians(rounds: Sequence[Sequence[float]]) -> list[float]:
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def open_page(page: str, **link: Any) -> float:
    return measure_seconds(lambda: visit_page(page, **link))
