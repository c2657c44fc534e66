"""Generated stores. Each is written once by the real writer, and marked synthetic."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.scale import synthetic
from rollscope.records import Attempt, Event, RunHeader, StepRecord
from rollscope.spool import commit_files
from rollscope.spool.encoding import get_arrow_schema
from store.write.writer import RunWriter

_LONG_ROLLOUT_TOKENS = 32_000
_STEPS_PER_FILE = 10_000


@dataclass(frozen=True)
class SyntheticStores:
    """The defaults are the full sizes."""

    root: Path
    large_steps: int = 1000
    groups: int = 32
    step_tokens: int = 150_000
    metric_steps: int = 100_000
    runs: int = 500

    def get_small(self) -> Path:
        return self._get_or_write(
            "small", lambda path: self.write_run(path, self.large_steps // 10)
        )

    def get_large(self) -> Path:
        return self._get_or_write("large", lambda path: self.write_run(path, self.large_steps))

    def get_metrics_only(self) -> Path:
        return self._get_or_write("metrics", lambda path: _log_metrics(path, self.metric_steps))

    def get_long_rollout(self) -> Path:
        return self._get_or_write("long-rollout", _write_long_rollout)

    def get_run_collection(self) -> Path:
        """Return a directory of short runs, every fifth of which has a finding."""

        def write(path: Path) -> None:
            steps = {
                faulty: [synthetic.make_step(n, 1, 400, faulty and n > 20) for n in range(1, 31)]
                for faulty in (False, True)
            }
            for index in range(self.runs):
                with _open_writer(path / f"run-{index:03d}", 30) as writer:
                    for record in steps[index % 5 == 0]:
                        writer.commit_steps(record)

        return self._get_or_write("team", write)

    def make_step(self, step: int, faulty: bool = False) -> StepRecord:
        return synthetic.make_step(step, self.groups, self.step_tokens, faulty)

    def write_run(self, path: Path, steps: int) -> None:
        """Write a run whose last fifth scores padding tokens."""
        with _open_writer(path, steps) as writer:
            for step in range(1, steps + 1):
                writer.commit_steps(self.make_step(step, faulty=step > 0.8 * steps))

    @contextmanager
    def create_scratch(self) -> Iterator[Path]:
        path = self.root / "scratch"
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(parents=True)
        try:
            yield path
        finally:
            shutil.rmtree(path)

    def _get_or_write(self, name: str, write: Callable[[Path], None]) -> Path:
        path, draft = self.root / name, self.root / ".partial" / name
        if not path.exists():
            shutil.rmtree(draft, ignore_errors=True)
            write(draft)
            draft.rename(path)
        return path


@contextmanager
def _open_writer(path: Path, steps: int) -> Iterator[RunWriter]:
    config = {"steps": steps, "model": {"name": "synthetic"}}
    with RunWriter(path) as writer:
        writer.create_run(
            RunHeader(path.name, config, "synthetic", synthetic=True), Attempt(0, config)
        )
        yield writer
        writer.commit_event(Event("finish", "Generated.", steps))


def _log_metrics(path: Path, steps: int) -> None:
    """Write scalars only, like an import of an external log."""
    curves = synthetic.make_curves(steps, seed=0)
    curves["grad_norm"][steps // 2] *= 1000
    names, values = pa.array(list(curves)), np.stack(list(curves.values()), axis=1)
    with _open_writer(path, steps):
        for start in range(0, steps, _STEPS_PER_FILE):
            chunk = values[start : start + _STEPS_PER_FILE]
            numbers = np.arange(start, start + len(chunk)) + 1
            scalars = {
                "step": numbers.repeat(len(names)),
                "name": names.take(np.tile(np.arange(len(names)), len(chunk))),
                "value": chunk.ravel(),
                "inherited": np.zeros(chunk.size, bool),
                "attempt": np.ones(chunk.size, np.int32),
            }
            step_columns = {
                "step": numbers,
                "finished_at": pa.nulls(len(chunk)),
                "attempt": [1] * len(chunk),
            }
            columns = {"steps": step_columns, "metrics": scalars, "signals": scalars}
            rows = {
                name: pa.table(chunk, schema=get_arrow_schema(name))
                for name, chunk in columns.items()
            }
            commit_files.write_commit(path, f"0001-m{start:09d}", rows)


def _write_long_rollout(path: Path) -> None:
    record = synthetic.make_step(1, 1, 4000)
    short = record.groups[0].rollouts[0]
    long = synthetic.make_rollout(
        np.random.default_rng(0), short.rollout_id, 1, _LONG_ROLLOUT_TOKENS
    )
    long.reward = short.reward
    record.groups[0].rollouts[0] = long
    with _open_writer(path, 1) as writer:
        writer.commit_steps(record)
