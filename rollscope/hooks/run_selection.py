"""Choosing the run that a trainer records into, as a command may train several models."""

import contextlib
import hashlib
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from rollscope import run_directory
from rollscope.hooks.hook_config import HookConfig
from rollscope.spool.counters import RunCounters

_TRAINER_ID_FILE = "trainer-id"


def select_run(hook_config: HookConfig, start_step: int, output_directory: str) -> Path:
    """Return `plan.run`, or its sibling `RUN-2`, `RUN-3`, ... for a further model.

    A trainer that resumes continues the last of those that had its `output_directory`.
    """
    run = Path(hook_config.run)
    if hook_config.relaunched or not run_directory.is_run(run):
        return run
    if start_step:
        trainer_id = _compute_trainer_id(run, output_directory)
        numbered_runs = itertools.takewhile(Path.exists, _iterate_numbered_runs(run))
        return [run, *(path for path in numbered_runs if _read_trainer_id(path) == trainer_id)][-1]
    counters = RunCounters.load_from(run)
    if counters and counters.attempt == hook_config.unfinished_attempt:
        return run  # It was interrupted before its first checkpoint, and starts again.
    return next(path for path in _iterate_numbered_runs(run) if not path.exists())


def link_sibling(run: Path, sibling: Path, output_directory: str) -> None:
    """Mark `sibling` for `select_run`, and give it the code snapshots of `run`."""
    with contextlib.suppress(OSError):
        (sibling / _TRAINER_ID_FILE).write_text(_compute_trainer_id(run, output_directory))
        shutil.copytree(run / run_directory.CODE, sibling / run_directory.CODE, dirs_exist_ok=True)


def _iterate_numbered_runs(run: Path) -> Iterator[Path]:
    return (run.with_name(f"{run.name}-{number}") for number in itertools.count(2))


def _compute_trainer_id(run: Path, output_directory: str) -> str:
    return hashlib.sha256(ascii((run.name, output_directory)).encode()).hexdigest()


def _read_trainer_id(run: Path) -> str | None:
    with contextlib.suppress(OSError):
        return (run / _TRAINER_ID_FILE).read_text()
    return None
