"""Trainer subprocesses, and the invariants that must hold after any exit."""

import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import torch

from rollscope.records import StepRecord
from store import Run
from store.write.writer import RunWriter
from trainer import run as command
from trainer.checkpoints import manifest

_SETTINGS = "pocket-ppo warmup.steps=5 batch.groups=16 eval.samples=2 checkpoint.every_steps=2"
_TIMEOUT_SECONDS = 300
_CONTENTS = {
    "tokens": "rollout_id, position, token_id, logp_old, logp_ref, value, advantage",
    "rollouts": "rollout_id, response, reward",
    "updates": "update_index, loss, grad_norm",
    "groups": "group_id, prompt",
}


class InvariantError(Exception):
    """A documented guarantee was violated."""


def check_invariant(condition: object, message: str) -> None:
    if not condition:
        raise InvariantError(message)


class TrainerProcess:
    """`python -m trainer.run`, forked from this process to avoid importing torch again."""

    def __init__(
        self, arguments: Sequence[object], prepare: Callable[[], None] = lambda: None
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the trainer
        self._receipts = tempfile.TemporaryFile()  # noqa: SIM115
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=self._run_trainer, args=(arguments, prepare))
        self.process.start()

    def wait(self) -> int:
        self.process.join(_TIMEOUT_SECONDS)
        if (code := self.process.exitcode) is None:
            self.process.kill()
            raise InvariantError(f"The trainer timed out. Output: {self.read_output()}")
        return code

    def check_success(self) -> None:
        check_invariant(self.wait() == 0, f"The trainer failed: {self.read_output()}")

    def read_output(self) -> str:
        return os.pread(self._log.fileno(), 2**20, 0).decode()

    def read_commits(self) -> set[tuple[int, ...]]:
        """Return each (attempt, step) whose commit returned."""
        lines = os.pread(self._receipts.fileno(), 2**20, 0).splitlines()
        return {tuple(map(int, line.split())) for line in lines}

    def _run_trainer(self, arguments: Sequence[object], prepare: Callable[[], None]) -> None:
        commit = RunWriter.commit_steps

        def commit_and_log(self: RunWriter, *records: StepRecord) -> None:
            (record,) = records
            commit(self, record)
            if record.taken:
                os.write(receipts, f"{self.attempt} {record.step}\n".encode())

        receipts, RunWriter.commit_steps = self._receipts.fileno(), commit_and_log
        sys.stdout = sys.stderr = os.fdopen(self._log.fileno(), "w", buffering=1)
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        prepare()
        sys.exit(command.main(list(map(str, arguments))))


class TrialEnvironment:
    """A directory for trials of one short recipe, with an uninterrupted reference run."""

    def __init__(self, root: Path, steps: int) -> None:
        self.root, self.steps = root, steps
        # Train once in this process, so that forks inherit torch's lazy imports.
        command.main([*self.build_arguments(root / "warm"), "steps=1"])

    def build_arguments(self, out: Path) -> list[str]:
        return [*_SETTINGS.split(), f"steps={self.steps}", "--out", str(out)]

    @cached_property
    def reference(self) -> Path:
        TrainerProcess(self.build_arguments(self.root / "reference")).check_success()
        return self.root / "reference"

    @cached_property
    def _expected(self) -> set[tuple[object, ...]]:
        return _read_digests(Run(self.reference))

    def check_intact(self, path: Path, committed: set[tuple[int, ...]]) -> None:
        """Check a copy of `path`: opening a run repairs it, and the resume must see the damage."""
        with tempfile.TemporaryDirectory() as scratch:
            run = Run(shutil.copytree(path, Path(scratch, "copy")))
            with run.snapshot():
                last, rows = run.info().last_step, run.rows("SELECT attempt, step FROM raw.steps")
                contents, checkpoints = _read_digests(run), run.checkpoints()
            lost_steps = committed - {(row["attempt"], row["step"]) for row in rows}
            check_invariant(not lost_steps, f"Committed steps are lost: {lost_steps}")
            expected = {row for row in self._expected if row[0] in range(1, last + 1)}
            check_invariant(contents == expected, "A step is partial, doubled or changed.")
            damaged_checkpoints = [
                fault
                for item in checkpoints.values()
                if (fault := manifest.find_integrity_error(item))
            ]
            check_invariant(
                not damaged_checkpoints, f"A listed checkpoint is damaged: {damaged_checkpoints}"
            )

    def check_finished(self, path: Path) -> None:
        run, reference = Run(path), Run(self.reference)
        check_invariant(run.info().status == "finished", "The run did not finish.")
        check_invariant(
            _read_digests(run) == self._expected, "The run differs from an undisturbed one."
        )
        actual_files, expected_files = (
            manifest.read_manifest(item.checkpoints()[self.steps])["files"]
            for item in (run, reference)
        )
        check_invariant(
            actual_files == expected_files, "The last checkpoint differs from an undisturbed run's."
        )


def _read_digests(run: Run) -> set[tuple[object, ...]]:
    queries = (
        f"SELECT step, '{table}' AS part, count(*) AS size, bit_xor(hash({columns})) AS digest "
        f"FROM {table} WHERE step > 0 GROUP BY step"
        for table, columns in _CONTENTS.items()
    )
    return {tuple(row.values()) for row in run.rows(" UNION ALL ".join(queries))}
