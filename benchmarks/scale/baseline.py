"""The store compared with a JSONL dump of each step, read with pandas."""

import heapq
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import tables
from benchmarks.scale.stores import SyntheticStores
from benchmarks.scale.timers import ROUNDS, compute_medians, measure_seconds
from rollscope import run_directory
from store import Run
from store.read import queries
from store.read.top_kl_tokens import worst_tokens

_LIMIT = 20
_SCAN = f"""
    SELECT step, rollout_id, position, text, role, kl, logp_sampler, logp_old, logp_ref
    FROM tokens WHERE trained ORDER BY kl LIMIT {_LIMIT}"""
_FLOATS = ("logp_sampler", "logp_old", "logp_ref", "entropy", "advantage", "kl_penalty")
_LISTS = ", ".join(
    [f"list({name}) AS {name}" for name in ("token_id", "text", "role", "trained")]
    + [f"list({name}::DOUBLE) AS {name}" for name in _FLOATS]
)
# The output of `json.dumps(tensor.tolist())` without spaces, generated much faster.
_LINES = f"""
    SELECT to_json(line)::VARCHAR AS line FROM (
        FROM (SELECT step, rollout_id, prompt, response, reward FROM rollouts
              WHERE step = $1)
        JOIN (SELECT rollout_id, {_LISTS}
              FROM (FROM tokens WHERE step = $1 ORDER BY rollout_id, position) GROUP BY rollout_id)
        USING (rollout_id)) line"""

Token = tuple[float, int, int]


def measure_top_tokens(stores: SyntheticStores) -> None:
    results = []
    for path in (stores.get_small(), stores.get_large()):
        with stores.create_scratch() as scratch:
            results.append(_compare_methods(path, scratch / "step.jsonl"))
    tables.print_header("", "Small", "Large")
    for title in results[0]:
        tables.print_row(title, *(result[title] for result in results))


def _compare_methods(path: Path, dump: Path) -> dict[str, str]:
    """Time both methods. Each dump is read from the page cache, and then deleted."""
    run, size, dump_seconds, dump_tokens = Run(path), 0, 0.0, []
    steps, store_timings = run.info().last_step, []
    for step in range(1, steps + 1):
        size += dump.write_text("\n".join(row["line"] for row in run.rows(_LINES, [step])))
        started = time.perf_counter()
        dump_tokens = heapq.nsmallest(_LIMIT, dump_tokens + _find_top_tokens(dump))
        dump_seconds += time.perf_counter() - started
        if step % max(1, steps // ROUNDS) == 0:
            store_timings.append(_time_store_queries(path, step))
    store_tokens = worst_tokens(run, limit=_LIMIT)
    if [(t["rollout_id"], t["position"]) for t in store_tokens] != [
        token[1:] for token in dump_tokens
    ]:
        raise RuntimeError("The store and the dumps disagree about the worst tokens.")
    store_bytes = (path / run_directory.STORE).stat().st_size
    lowest, highest, scan, rollout = compute_medians(store_timings)

    def format_ratio(value: float, baseline: float) -> str:
        return f"{value:.2f} ({baseline / value:.1f}x)"

    return {
        "Dumps, GB": f"{size / 1e9:.2f}",
        "Store, GB": format_ratio(store_bytes / 1e9, size / 1e9),
        "Worst tokens from the dumps, s": f"{dump_seconds:.1f}",
        "Lowest KL by `worst_tokens`, s": format_ratio(lowest, dump_seconds),
        "Highest KL by `worst_tokens`, s": format_ratio(highest, dump_seconds),
        "Lowest KL by a plain SQL scan, s": format_ratio(scan, dump_seconds),
        "One rollout from its step's dump, s": f"{dump_seconds / steps:.2f}",
        "One rollout from the store, s": format_ratio(rollout, dump_seconds / steps),
    }


def _find_top_tokens(dump: Path) -> list[Token]:
    frame = pd.read_json(dump, lines=True)
    old, ref, trained = (np.concatenate(frame[n].tolist()) for n in (*_FLOATS[1:3], "trained"))
    kl, lengths = np.where(trained, old - ref, np.inf), frame["trained"].map(len).to_numpy()
    owners = np.repeat(np.arange(len(frame)), lengths)
    starts, ids = lengths.cumsum() - lengths, frame["rollout_id"].to_numpy()
    lowest = np.argpartition(kl, _LIMIT)[:_LIMIT]
    return [(float(kl[i]), int(ids[owners[i]]), int(i - starts[owners[i]])) for i in lowest]


def _time_store_queries(path: Path, step: int) -> list[float]:
    (row,) = Run(path).rows("SELECT max(rollout_id) AS id FROM rollouts WHERE step = ?", [step])
    return [
        measure_seconds(lambda: worst_tokens(Run(path), "kl-low", _LIMIT)),
        measure_seconds(lambda: worst_tokens(Run(path), "kl-high", _LIMIT)),
        measure_seconds(lambda: Run(path).rows(_SCAN)),
        measure_seconds(lambda: queries.read_rollout_detail(Run(path), False, step, row["id"])),
    ]
