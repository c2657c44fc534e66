"""SIGKILL during a commit, an ingest or a checkpoint."""

import functools
import itertools
import multiprocessing
import random
import shutil
import signal
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.reliability.harness import TrainerProcess, TrialEnvironment, check_invariant
from rollscope import run_directory
from rollscope.spool import commit_files, writer
from store.read import connection
from store.write import ingest
from trainer.checkpoints import serialization

_TARGETS = {
    "a commit": (commit_files, "write_commit"),
    "an ingest": (ingest, "_ingest_spool"),
    "a checkpoint": (serialization, "save_checkpoint"),
}
_LATEST_CALL = 4
_INGEST_PAUSE_SECONDS = 0.05


def kill_trainers(bench: TrialEnvironment, count: int, seed: int = 0) -> str:
    """Kill and resume runs until they finish. Every other run's store is written in place."""
    rng, inside, missed_count = random.Random(seed), Counter[str](), 0
    durations = dict.fromkeys(_TARGETS, 0.002)
    for runs in itertools.count(1):
        path, committed_steps, code = bench.root / f"killed-{runs}", set(), None
        while code != 0:
            target = min(_TARGETS, key=inside.__getitem__) if inside.total() < count else None
            trainer, hit = _run_attempt(bench, path, runs % 2 == 1, target, rng, durations)
            code, committed_steps = trainer.wait(), committed_steps | trainer.read_commits()
            check_invariant(
                code in (0, -signal.SIGKILL), f"The resume failed: {trainer.read_output()}"
            )
            if target and hit:
                inside[target] += 1
            missed_count += code != 0 and not hit
            if committed_steps or run_directory.is_run(path):
                bench.check_intact(path, committed_steps)
        bench.check_finished(path)
        shutil.rmtree(path)
        if inside.total() >= count:
            locations = ", ".join(f"{kills} in {target}" for target, kills in inside.items())
            return (
                f"{locations}, and {missed_count} just after one. No committed step was lost. "
                f"All {runs} runs ended bit for bit as an undisturbed one"
            )
    raise AssertionError


def _run_attempt(
    bench: TrialEnvironment,
    path: Path,
    write_directly: bool,
    target: str | None,
    rng: random.Random,
    durations: dict[str, float],
) -> tuple[TrainerProcess, bool]:
    """Start a trainer, kill it, and return it with whether `target` was still running."""
    arguments = ["--resume", path] if run_directory.is_run(path) else bench.build_arguments(path)
    receiver, sender = multiprocessing.Pipe(duplex=False)
    trainer = TrainerProcess(
        arguments, functools.partial(_prepare_trainer, write_directly, target, sender)
    )
    sender.close()
    if target is None:
        return trainer, False
    kill_at_call, calls, unfinished_count = rng.randint(1, _LATEST_CALL), 0, 0
    with receiver:
        while True:
            try:
                seconds = receiver.recv()
            except EOFError:
                return trainer, unfinished_count > 0
            if seconds is not None:
                durations[target], unfinished_count = seconds, unfinished_count - 1
                continue
            calls, unfinished_count = calls + 1, unfinished_count + 1
            if calls == kill_at_call:
                time.sleep(rng.uniform(0, durations[target]))
                trainer.process.kill()


def _prepare_trainer(write_directly: bool, target: str | None, sender: Connection) -> None:
    writer._HEARTBEAT_SECONDS = writer._MAX_INGEST_PAUSE_SECONDS = _INGEST_PAUSE_SECONDS
    if write_directly:
        connection.COPY_LIMIT_BYTES = 0
    if target:
        module, name = _TARGETS[target]
        setattr(module, name, _report_calls(getattr(module, name), sender))


def _report_calls(work: Callable[..., Any], sender: Connection) -> Callable[..., Any]:
    """Wrap `work` to send None when it starts, and its duration when it ends."""

    def call_and_report(*arguments: Any) -> Any:
        sender.send(None)
        started = time.perf_counter()
        try:
            return work(*arguments)
        finally:
            sender.send(time.perf_counter() - started)

    return call_and_report
