"""The latency and peak memory of `Recorder.log_step`.

Usage: python -m benchmarks.recorder_overhead [ROLLOUTS] [TOKENS]
"""

import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.tables import print_header, print_row
from rollscope import Recorder

_TOKEN_COLUMNS = ("logp_sampler", "logp_old", "logp_ref", "entropy")
_KINDS = ("arrays", "arrays and token texts", "Python lists")
_STEPS = 3


def make_batch(kind: str, rollouts: int, tokens: int) -> list[dict[str, Any]]:
    rng, vocabulary = np.random.default_rng(0), [f" w{number}" for number in range(50_000)]
    batch = []
    for index in range(rollouts):
        ids = rng.integers(len(vocabulary), size=tokens)
        lists = {name: -rng.random(tokens, np.float32) for name in _TOKEN_COLUMNS} | {
            "token_ids": ids
        }
        texts = [vocabulary[token] for token in ids.tolist()]
        rollout = {
            "prompt": f"prompt {index // 8}",
            "response": "".join(texts),
            "reward": index % 2,
        }
        rollout |= {n: v.tolist() if kind == "Python lists" else v for n, v in lists.items()}
        batch.append(rollout | {"advantage": 0.5} | ({} if kind == "arrays" else {"tokens": texts}))
    return batch


def _measure_batch(kind: str, rollouts: int, tokens: int) -> tuple[float, float, int, int]:
    """Measure one batch. Run it in a new process, so that the peak memory is its own."""
    with tempfile.TemporaryDirectory() as directory, Recorder(Path(directory, "run")) as recorder:
        recorder.log_step(1, rollouts=make_batch(kind, 8, 10))
        empty = psutil.Process().memory_info().rss
        batch = make_batch(kind, rollouts, tokens)
        with_batch, seconds = psutil.Process().memory_info().rss, []
        for step in range(2, 2 + _STEPS):
            started = time.perf_counter()
            recorder.log_step(step, {"loss": 0.1}, rollouts=batch)
            seconds.append(time.perf_counter() - started)
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    started = time.perf_counter()
    json.dumps(batch, default=np.ndarray.tolist)
    return (
        statistics.median(seconds),
        time.perf_counter() - started,
        with_batch - empty,
        peak - empty,
    )


def main(rollouts: int = 1024, tokens: int = 5000) -> None:
    print_header("Batch", "log_step, s", "json.dumps, s", "Ratio", "Batch, MB", "Peak, MB", "Ratio")
    for kind in _KINDS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            log_seconds, dumps, batch, peak = pool.apply(_measure_batch, (kind, rollouts, tokens))
        times = (f"{log_seconds:.2f}", f"{dumps:.1f}", f"{log_seconds / dumps:.3f}")
        print_row(kind, *times, f"{batch / 1e6:.0f}", f"{peak / 1e6:.0f}", f"{peak / batch:.2f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
