"""Continuing a run that is recorded from its console, as a new attempt."""

import math
import statistics
from itertools import pairwise

from rollscope.records import GAP, Attempt, Event
from rollscope.spool.counters import RunCounters
from store import Run
from store.write.writer import RunWriter
from workbench.importers.items import ScalarRecord
from workbench.importers.run_builder import RunBuilder

_NEXT_ROLLOUT_ID = """
    SELECT coalesce(max(rollout_id) + 1, 0) AS id
    FROM (SELECT rollout_id FROM raw.rollouts UNION ALL SELECT rollout_id FROM raw.eval_rollouts)"""


def begin_console_attempt(sink: RunBuilder, run: Run, first_record: ScalarRecord) -> None:
    """Make `sink` write to `run`, and supersede the steps from that of `first_record` on."""
    steps = [row["step"] for row in run.rows("SELECT step FROM steps ORDER BY step")]
    first_step = first_record.step
    if first_step is None:
        first_step = _infer_step(run, first_record, max(steps, default=0))
    sink.samples.count = run.rows(_NEXT_ROLLOUT_ID)[0]["id"]
    sink.history.rewind_to(first_step - 1)
    writer = RunWriter(run.path)
    try:
        writer.resume_run(Attempt(first_step - 1, run.info().config))
    except BaseException:
        writer.close()
        raise
    sink.writer = writer
    if counters := RunCounters.load_from(run.path):  # A hook recorded an earlier attempt.
        counters.attempt = writer.attempt
        counters.save_to(run.path)
    stride = max((later - earlier for earlier, later in pairwise(steps)), default=math.inf)
    if steps and first_step - steps[-1] > stride:
        message = f"The steps between {steps[-1]} and {first_step} were not recorded."
        writer.commit_event(Event(GAP, message, steps[-1] + 1))


def _infer_step(run: Run, record: ScalarRecord, last_step: int) -> int:
    """Return the step of a record without a number: by its epoch, or else the next one."""
    epochs, epoch = run.read_series("metrics").get("epoch"), record.values.get("epoch", math.nan)
    if epochs is None or not math.isfinite(epoch):
        return last_step + 1
    epochs = epochs[~epochs.index.duplicated()]
    if epoch <= epochs.max():
        return int(epochs.index[epochs >= epoch][0])
    increments = epochs.diff().dropna()
    increment = statistics.median(increments) if len(increments) else 0
    return last_step + max(1, round((epoch - epochs.max()) / increment) if increment > 0 else 1)
