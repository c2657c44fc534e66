"""Runs of external trainers, which lack most of what the native trainer records."""

import math

from rollscope.records import Attempt, Event, RunHeader
from rollscope.spool.encoding import encode_rows
from store import Recorder
from store.write.writer import RunWriter
from tests.workbench.stores import MARKUP

FORMULA = "=HYPERLINK(1)"
CONFIG = {"trainer": {"total_epochs": 1}, "model": "theirs/model", "steps": "auto", "filter": 3}


def write_imported_run(path):
    """Write steps from 0 with gaps, a negative KL, and rollouts with and without tokens."""
    with Recorder(path, CONFIG, source="verl") as recorder:
        for index in range(24):
            token_fields = {"tokens": ["a", MARKUP], "logp_sampler": [-1.0, -2.0]}
            rollouts = [
                {"prompt": "2+2?", "response": FORMULA, "reward": 1},
                {"prompt": "2+2?", "response": MARKUP},
                {"prompt": "3+3?", "reward": 0, **token_fields},
            ]
            recorder.log_step(
                5 * index,
                {"actor/pg_loss": math.sin(index), MARKUP: math.nan},
                signals={"kl": min(0.5, 36 - 3 * index), "step_seconds": 2.0},
                rollouts=rollouts * (index in (0, 23)),
            )
    return path


def write_metrics_only_run(path):
    """Write metrics and import records, with no steps or signals."""
    with RunWriter(path) as writer:
        writer.create_run(RunHeader(path.name, {}, "generic"), Attempt(0, {}))
        metrics = [{"step": step, "name": "their/loss", "value": 1 / step} for step in (700, 800)]
        source_info = {
            "path": "their.log",
            "format": "text",
            "details": {"skipped": {"torn lines": 3}},
        }
        rows = {"metrics": metrics, "imports": [source_info]}
        writer.commit_rows(
            {name: encode_rows(name, table_rows, attempt=1) for name, table_rows in rows.items()}
        )
        writer.commit_event(Event("finish", "Imported."))
    return path


def write_long_rollout(path, length=32_000):
    tokens = [f" w{index}" + "\n" * (index % 90 == 89) for index in range(length)]
    logp = [-(index % 7) / 3 for index in range(length)]
    rollout = {"prompt": "Think.", "tokens": tokens, "logp_old": logp, "logp_ref": [-1.0] * length}
    with Recorder(path) as recorder:
        recorder.log_step(1, rollouts=[rollout | {"finish_reason": "stop"}])
    return path
