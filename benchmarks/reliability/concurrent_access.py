"""Concurrent access to a run: a DuckDB shell, a second trainer and file truncation."""

import functools
import itertools
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.reliability.harness import TrainerProcess, TrialEnvironment, check_invariant
from rollscope import run_directory
from rollscope.spool import commit_files
from store import Run
from store.read import connection

_SHELL = """
import duckdb, sys
shell = duckdb.connect(sys.argv[1], read_only=sys.argv[2] == "True")
print(flush=True)
sys.stdin.read()
shell.execute("FROM tokens").fetchall()"""


def open_shells(bench: TrialEnvironment) -> str:
    for read_only, write_directly in itertools.product((True, False), repeat=2):
        open_shell(bench, read_only, write_directly)
    return (
        "Read-only and read-write, on a store that is copied and on one written in place. "
        "Each run finished with the shell still open, bit for bit"
    )


def open_shell(bench: TrialEnvironment, read_only: bool, write_directly: bool) -> None:
    """Open a DuckDB shell between the trainer's store creation and its first step."""
    path = bench.root / f"shell-{read_only}-{write_directly}"
    marker_path = path.with_suffix(".opened")
    trainer = TrainerProcess(
        bench.build_arguments(path), functools.partial(_wait_for_shell, marker_path, write_directly)
    )
    while not run_directory.is_run(path) and trainer.process.is_alive():
        time.sleep(0.01)
    command = [sys.executable, "-c", _SHELL, str(path / run_directory.STORE), str(read_only)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        check_invariant(
            shell.stdout and shell.stdout.readline(), "The shell could not open the store."
        )
        marker_path.touch()
        trainer.check_success()
        check_invariant(shell.poll() is None, "The shell exited before the run ended.")
    check_invariant(shell.returncode == 0, "The shell's own query failed.")
    bench.check_finished(path)
    check_invariant(
        not commit_files.list_pending(path), "The spool was not ingested after the shell closed."
    )


def _wait_for_shell(opened: Path, write_directly: bool) -> None:
    write = commit_files.write_commit

    def write_after_shell(run: Path, name: str, *parts: Any) -> None:
        while not opened.exists():
            time.sleep(0.01)
        write(run, name, *parts)

    commit_files.write_commit = write_after_shell
    if write_directly:
        connection.COPY_LIMIT_BYTES = 0


def run_concurrent_trainers(bench: TrialEnvironment, count: int) -> str:
    """Start two trainers on one directory at once, as new runs and then as resumes."""
    for index in range(count):
        path = bench.root / f"contested-{index}"
        _race_trainers([*bench.build_arguments(path), "steps=2"])
        _race_trainers(["--resume", path, f"steps={bench.steps}"])
        bench.check_finished(path)
    return f"{2 * count} races, new and resumed. One trained, bit for bit, and one was told why not"


def _race_trainers(arguments: list[object] | list[str]) -> None:
    pair = sorted([TrainerProcess(arguments), TrainerProcess(arguments)], key=TrainerProcess.wait)
    output = "\n".join(trainer.read_output() for trainer in pair)
    check_invariant(
        [trainer.wait() for trainer in pair] == [0, 2], f"Expected exit codes 0 and 2: {output}"
    )
    reasons = ("Another trainer", "already holds a run", "still training")
    check_invariant(
        any(reason in pair[1].read_output() for reason in reasons), f"No reason given: {output}"
    )


def truncate_checkpoints(bench: TrialEnvironment, count: int | None = None) -> str:
    """Truncate each file of the last checkpoint in turn, or only the first `count`."""
    stopped = bench.root / "stopped"
    last = bench.steps - 2
    TrainerProcess([*bench.build_arguments(stopped), f"steps={last}"]).check_success()
    names = sorted(file.name for file in Run(stopped).checkpoints()[last].iterdir())[:count]
    for name in names:
        path = shutil.copytree(stopped, bench.root / f"cut-{name}")
        file = Run(path).checkpoints()[last] / name
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        trainer = TrainerProcess(["--resume", path, f"steps={bench.steps}"])
        trainer.check_success()
        warning = f"Checkpoint {last} is damaged"
        warning_events = Run(path).rows("FROM events WHERE starts_with(message, ?)", [warning])
        check_invariant(
            warning in trainer.read_output() and warning_events,
            f"The warning is missing: {trainer.read_output()}",
        )
        bench.check_finished(path)
    return (
        f"Each of its {len(names)} files. The resume warned, on the console and in `events`, "
        "went on from the one before, and ended bit for bit"
    )
