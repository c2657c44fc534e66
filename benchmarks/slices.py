"""The cost of slices: page time with many slices and prompts, and of recording dataset columns.

Usage: python -m benchmarks.slices [pages|recording]
"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from benchmarks import tables
from benchmarks.page_driver import isolate_app
from benchmarks.recorder_overhead import make_batch
from benchmarks.scale.timers import compute_medians, measure_seconds, open_page
from rollscope import Recorder, run_directory
from store.read.slice_views import SliceSelection

_STEPS, _GROUPS, _GROUP_SIZE, _ROUNDS = 500, 2000, 4, 3
_PAGES: tuple[tuple[str, dict[str, str]], ...] = (
    *(("overview", {}), ("slices", {}), ("trajectories", {}), ("prompts", {})),
    *((page, {"slice": "task 0"}) for page in ("overview", "trajectories", "prompts")),
)
_SYNTHETIC_ROWS = f"""
    CREATE TEMP TABLE prompts AS
    SELECT range // {_GROUPS} + 1 AS step, range AS group_id, range % {{prompts}} AS row_index,
           md5(row_index::VARCHAR)[:16] AS row_id, row_id AS prompt_id,
           'task ' || hash(row_index) % {{slices}} AS slice, 'Solve problem ' || row_id AS prompt,
           (row_index % 100)::VARCHAR AS answer, true AS kept, 1 AS attempt
    FROM range({_STEPS * _GROUPS});
    INSERT INTO raw.dataset_rows BY NAME
    SELECT DISTINCT row_id, {{{{prompt: prompt}}}}::JSON AS prompt,
           {{{{task: slice, answer: answer}}}}::JSON AS metadata, attempt FROM prompts;
    INSERT INTO raw.rollouts BY NAME
    SELECT step, group_id * {_GROUP_SIZE} + range AS rollout_id, group_id, prompt, prompt_id, slice,
           (hash(rollout_id) % 1000 < 300 + step)::DOUBLE AS reward, 'stop' AS finish_reason,
           'The answer is ' || if(reward = 1, answer, (hash(rollout_id, 1) % 97)::VARCHAR)
               AS response,
           100 + hash(rollout_id, 2) % 400 AS response_tokens, response_tokens AS generated_tokens,
           kept, attempt
    FROM prompts, range({_GROUP_SIZE}) ORDER BY rollout_id;
    INSERT INTO raw.groups BY NAME
    FROM prompts JOIN (
        SELECT group_id, count(*) AS size, avg(reward) AS reward_mean, stddev(reward) AS reward_std
        FROM raw.rollouts GROUP BY ALL) USING (group_id) ORDER BY group_id;
    INSERT INTO raw.steps BY NAME SELECT DISTINCT step, attempt FROM prompts;
    INSERT INTO raw.slice_signals BY NAME FROM ({{slice_signals}}) ORDER BY step, slice;
    INSERT INTO raw.signals BY NAME
    SELECT step, name, avg(value) AS value, 1 AS attempt FROM raw.slice_signals
    GROUP BY ALL ORDER BY step"""


def _create_run(path: Path, slice_count: int, prompt_count: int) -> Path:
    Recorder(path).close()
    slice_signals = SliceSelection(column="task").build_views("")["slice_signals"]
    with duckdb.connect(path / run_directory.STORE) as db:
        db.execute("UPDATE raw.run SET synthetic = true")
        sql = _SYNTHETIC_ROWS.format(
            slices=slice_count, prompts=prompt_count, slice_signals=slice_signals
        )
        db.execute(sql)
    return path


def _time_page(run: Path, page: str, params: dict[str, str]) -> float:
    """Time the first visit of `page`, after the list of runs, as a user arrives there."""
    with isolate_app(run):
        if page != "runs":
            open_page("runs")
        return open_page(page, run=run.name, **params)


def measure_pages(directory: Path) -> None:
    runs = (
        _create_run(directory / "one", 1, 5000),
        _create_run(directory / "many", 200, _STEPS * _GROUPS),
    )
    tables.print_header("Page", "1 slice, s", "200 slices and 1,000,000 prompts, s", "Ratio")
    for page, params in (("runs", {}), *_PAGES):
        rounds = [[_time_page(run, page, params) for run in runs] for _ in range(_ROUNDS)]
        one, many = compute_medians(rounds)
        title = f"{page}, one slice" if params else page
        tables.print_row(title, f"{one:.2f}", f"{many:.2f}", f"{many / one:.2f}")


def _add_metadata(batch: list[dict[str, Any]], step: int, size: int) -> list[dict[str, Any]]:
    """Give each group a row with `size` bytes of text, which no earlier step has sampled."""
    rng, rows = np.random.default_rng(step), {}
    for prompt in dict.fromkeys(rollout["prompt"] for rollout in batch):
        rows[prompt] = {"task": f"task {len(rows) % 4}", "context": rng.bytes(size // 2).hex()}
    return [rollout | {"metadata": rows[rollout["prompt"]]} for rollout in batch]


def measure_recording(directory: Path) -> None:
    tables.print_header("Step", "No columns, s", "A slice, s", "And 10 KB a row, s", "Ratio")
    for rollout_count, token_count in ((512, 1000), (256, 4000)):
        batch = make_batch("arrays and token texts", rollout_count, token_count)
        recorders = [Recorder(directory / f"{rollout_count}-{index}") for index in range(3)]
        rounds = []
        for step in range(1, 16):
            variants = batch, _add_metadata(batch, step, 0), _add_metadata(batch, step, 10_000)
            rounds.append(
                [
                    measure_seconds(
                        lambda r=recorder, v=rollouts, s=step: r.log_step(s, rollouts=v)
                    )
                    for recorder, rollouts in zip(recorders, variants, strict=True)
                ]
            )
        for recorder in recorders:
            recorder.close()
        ratio = statistics.median(large / plain for plain, _, large in rounds)
        cells = (f"{seconds:.3f}" for seconds in compute_medians(rounds))
        tables.print_row(f"{rollout_count} x {token_count:,} tokens", *cells, f"{ratio:.3f}")


def main(names: list[str]) -> None:
    for name in names or ["pages", "recording"]:
        with tempfile.TemporaryDirectory() as directory:
            {"pages": measure_pages, "recording": measure_recording}[name](Path(directory))


if __name__ == "__main__":
    main(sys.argv[1:])
