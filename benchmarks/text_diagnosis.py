"""Diagnosis time on a large generated text corpus, compared with one scan of it.

python -m benchmarks.text_diagnosis [ROLLOUTS]
"""

import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import tables
from diagnosis import diagnose
from rollscope import Recorder
from store import Run

_PER_STEP, _GROUP, _CHARACTERS, _ROUNDS = 1000, 8, 4000, 3
_SCAN = "SELECT count(*) FILTER (contains(lower(response), 'absent')) FROM rollouts"


def _write_run(path: Path, rollouts: int) -> None:
    random = np.random.default_rng(0)
    vocabulary = ["".join(map(chr, random.integers(97, 123, 2 + n % 7))) for n in range(20_000)]
    corpus = " ".join(vocabulary[rank % len(vocabulary)] for rank in random.zipf(1.2, 2_000_000))
    with Recorder(path) as recorder:
        for step in range(1, rollouts // _PER_STEP + 1):
            starts = random.integers(len(corpus) - _CHARACTERS, size=_PER_STEP).tolist()
            batch = [
                {"prompt": f"Problem {step} {n // _GROUP}", "answer": "1", "reward": start % 2}
                | {"response": f"{corpus[start : start + _CHARACTERS]} \\boxed{{{start % 2}}}"}
                for n, start in enumerate(starts)
            ]
            recorder.log_step(step, rollouts=batch)


def _measure_median_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _measure_diagnosis(path: Path) -> tuple[float, float, int]:
    """Time the diagnosis. Run it in a new process, so that the peak memory is its own."""
    seconds = _measure_median_seconds(lambda: diagnose(Run(path)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, _measure_median_seconds(lambda: Run(path).rows(_SCAN)), peak // 1024


def main(rollouts: int = 100_000) -> None:
    tables.print_header("Rollouts", "Diagnosis, s", "One scan, s", "Ratio", "Peak, MB")
    for count in (rollouts // 10, rollouts):
        with (
            tempfile.TemporaryDirectory() as directory,
            multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
        ):
            pool.apply(_write_run, (Path(directory, "run"), count))
            seconds, scan, peak = pool.apply(_measure_diagnosis, (Path(directory, "run"),))
        tables.print_row(
            f"{count:,}", f"{seconds:.2f}", f"{scan:.2f}", f"{seconds / scan:.1f}", peak
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
