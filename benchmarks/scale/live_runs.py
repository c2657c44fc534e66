"""Live runs: the cost of one more step for the writer and for the page."""

import shutil
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from benchmarks import tables
from benchmarks.page_driver import isolate_app
from benchmarks.scale.stores import SyntheticStores
from benchmarks.scale.timers import ROUNDS, compute_medians, measure_seconds, open_page
from rollscope.records import Attempt, StepRecord
from store import Run
from store.read import history
from store.write import ingest
from store.write.writer import RunWriter

_STEPS_TIMED = 16


@contextmanager
def _resume_run(path: Path) -> Iterator[tuple[RunWriter, int]]:
    """Yield a writer and its last step, with background ingestion off so that it can be timed."""
    info = Run(path).info()
    with mock.patch.object(RunWriter, "_run_ingest_loop"), RunWriter(path) as writer:
        writer.resume_run(Attempt(info.last_step, info.config))
        ingest.ingest_pending(path)
        yield writer, info.last_step


def measure_writing(stores: SyntheticStores) -> None:
    with stores.create_scratch() as scratch, ExitStack() as stack:
        stores.write_run(scratch / "early", 9)
        paths = scratch / "early", shutil.copytree(stores.get_large(), scratch / "late")
        writers = [stack.enter_context(_resume_run(path)) for path in paths]
        rounds = [
            [_time_write(writer, stores.make_step(last + n)) for writer, last in writers]
            for n in range(1, _STEPS_TIMED + 1)
        ]
    early, late = (
        [statistics.fmean(column) for column in zip(*side, strict=True)]
        for side in zip(*rounds, strict=True)
    )
    spans = (f"Steps {last + 1:,} to {last + _STEPS_TIMED:,}, s" for _, last in writers)
    tables.print_header("Mean for a step", *spans, "Ratio")
    titles = "The commit, for which training waits", "Moving it into DuckDB"
    for title, first, second in zip(titles, early, late, strict=True):
        tables.print_row(title, f"{first:.3f}", f"{second:.3f}", f"{second / first:.2f}")


def _time_write(writer: RunWriter, record: StepRecord) -> tuple[float, float]:
    return measure_seconds(lambda: writer.commit_steps(record)), measure_seconds(
        lambda: ingest.ingest_pending(writer.path)
    )


def measure_live_page(stores: SyntheticStores) -> None:
    tables.print_header(
        "Live overview", "First visit, s", "Rows fetched", "After a new step, s", "Rows fetched"
    )
    for source in (stores.get_small(), stores.get_large(), stores.get_metrics_only()):
        with stores.create_scratch() as scratch:
            path = shutil.copytree(source, scratch / source.name)
            with _resume_run(path) as (writer, last), isolate_app(path):
                open_page("sql")  # Loads the app's modules.
                first, refreshes = _time_refresh(path), []
                for step in range(last + 1, last + 1 + ROUNDS):
                    writer.commit_steps(
                        stores.make_step(step, faulty=source != stores.get_metrics_only())
                    )
                    refreshes.append(_time_refresh(path))
        cells = (
            (f"{elapsed:.2f}", f"{rows:,.0f}")
            for elapsed, rows in (first, compute_medians(refreshes))
        )
        tables.print_row(source.name, *(cell for pair in cells for cell in pair))


def _time_refresh(path: Path) -> tuple[float, int]:
    """Return the page's load time, and the number of series rows that it fetched."""
    with mock.patch.object(history, "_split_by_name", wraps=history._split_by_name) as split:
        elapsed = open_page("overview", run=path.name)
    return elapsed, sum(call.args[0].num_rows for call in split.call_args_list)
