"""The files of a run directory."""

import os
from collections.abc import Sequence
from pathlib import Path

STORE = "run.duckdb"
SPOOL = "spool"
CHECKPOINTS = "checkpoints"
MANIFEST = "checkpoint.json"
SPIKES = "spikes"
HEARTBEAT = "heartbeat.json"
STOP_REQUEST = "stop-requested"
TRAINER_LOCK = "trainer.lock"
INGEST_LOCK = "ingest.lock"
OVERFLOW = "ingest.tmp"
REPLACED = "replaced"
"""On a network file system, the files that the last ingest superseded."""
HEADER = "0000-header"
"""The first commit, which holds the run's metadata."""
COUNTERS = "recorder.json"
LOG = "train.log"
RECORD_LOCK = "record.lock"
DISK_RESERVE = "disk-reserve"
HOOK = "hook"
"""The directory that `rollscope record` adds to an external trainer's PYTHONPATH."""
LOSS_GRADIENTS = "loss_gradients"
CODE = "code"
STAMPS = "checkpoint_stamps"
OUTPUT = "output"
"""The trainer's output directory in a fork of a recorded run."""


def is_run(directory: Path) -> bool:
    """Return whether `directory` has a store, or a header commit awaiting the first ingest."""
    files = (directory / SPOOL / f"{HEADER}.arrow", directory / STORE)
    return any(map(os.path.isfile, files))  # Path.is_file raises without permission.


def get_unique_suffix(run: Path, all_runs: Sequence[Path]) -> str:
    """Return the shortest suffix of the path `run` that is unique in `all_runs`."""
    others, length = [other for other in all_runs if other != run], 1
    while any(other.parts[-length:] == run.parts[-length:] for other in others):
        length += 1
    return Path(*run.parts[-length:]).as_posix()
