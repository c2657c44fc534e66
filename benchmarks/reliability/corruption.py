"""Corrupt, newer, moved and read-only runs, in one workbench with an intact run."""

import os
import random
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import duckdb

from benchmarks.page_driver import get_markup, isolate_app, visit_page
from benchmarks.reliability.harness import TrainerProcess, TrialEnvironment, check_invariant
from rollscope import InputError, run_directory
from store import Run

PAGES = ("overview", "trajectories", "timing", "diagnosis", "replay", "launch", "compare", "sql")
_NOBODY = 65534
_HEADER_BYTES = 3 * 4096


def _rewrite_store(change: Callable[[bytes], bytes]) -> Callable[[Path], object]:
    return lambda run: (run / run_directory.STORE).write_bytes(
        change((run / run_directory.STORE).read_bytes())
    )


def _execute_sql(sql: str) -> Callable[[Path], object]:
    def apply_sql(run: Path) -> None:
        with duckdb.connect(run / run_directory.STORE) as db:
            db.execute(sql)

    return apply_sql


def _overwrite_bytes(seed: int) -> Callable[[Path], object]:
    def corrupt_bytes(data: bytes) -> bytes:
        start = random.Random(seed).randrange(_HEADER_BYTES, len(data) - 64)
        return data[:start] + b"\xa5" * 64 + data[start + 64 :]

    return _rewrite_store(corrupt_bytes)


REFUSED = {
    "empty": (_rewrite_store(lambda _: b""), "Restore it"),
    "truncated": (_rewrite_store(lambda data: data[: len(data) // 3]), "Restore it"),
    "not-a-store": (_rewrite_store(lambda _: b"step,reward\n" * 2000), "Restore it"),
    "newer": (_execute_sql("UPDATE raw.run SET format_version = 99"), "Upgrade Rollscope"),
    "no-signals": (_execute_sql("DROP TABLE raw.signals"), "Restore it"),
    "bad-config": (_execute_sql("UPDATE raw.attempts SET config = '[1]'"), "Restore it"),
    "bad-spool": (
        lambda run: (run / run_directory.SPOOL / "0001-9.arrow").write_text("?"),
        "Restore it",
    ),
}
"""Each corruption, and the advice that the run's overview must show."""


def open_corrupt_runs(
    bench: TrialEnvironment, overwrites: int, pages: Sequence[str] = PAGES
) -> str:
    """Open each corrupt run.

    A random overwrite may hit an unread block, so it only must not raise.
    """
    root = bench.root / "workbench"
    corruptions = REFUSED | {
        f"overwritten-{n}": (_overwrite_bytes(n), "") for n in range(overwrites)
    }
    shutil.copytree(bench.reference, root / "sound")
    for name, (corrupt, _) in corruptions.items():
        corrupt(shutil.copytree(bench.reference, root / name))
    with isolate_app(root):
        runs_page = get_markup(visit_page("runs"))
        check_invariant(
            all(name in runs_page for name in corruptions), "A run is missing from the list."
        )
        for name, (_, advice) in [*corruptions.items(), ("sound", (None, "Reward"))]:
            for page in pages:
                markup = get_markup(visit_page(page, run=name, runs=name))
                check_invariant(
                    page != "overview" or advice in markup, f"{name} does not say '{advice}'."
                )
    return (
        f"{len(REFUSED)} kinds of harm, each named with a next step, and {overwrites} random "
        f"overwrites. The list and {len(pages)} pages of every run showed no exception"
    )


def move_and_protect_run(bench: TrialEnvironment) -> str:
    first, moved_path = bench.root / "before the move", bench.root / "it's moved"
    TrainerProcess([*bench.build_arguments(first), "steps=2"]).check_success()
    handle = Run(first)
    first.rename(moved_path)
    try:
        message = str(handle.info())
    except InputError as error:
        message = str(error)
    check_invariant("moved" in message, f"Unexpected result for the old path: {message}")

    child = bench.root / "open" / "child"
    child.parent.mkdir()
    child.parent.chmod(0o777)
    _set_modes(moved_path, 0o555)
    try:
        read_only_process = TrainerProcess(
            ["--resume", moved_path, f"steps={bench.steps}"], _drop_privileges
        )
        check_invariant(
            read_only_process.wait() == 2 and "--fork" in read_only_process.read_output(),
            read_only_process.read_output(),
        )
        TrainerProcess(
            ["--fork", moved_path, "--out", child, "steps=3"], _drop_privileges
        ).check_success()
    finally:
        _set_modes(moved_path, 0o755)
    TrainerProcess(["--resume", moved_path, f"steps={bench.steps}"]).check_success()
    bench.check_finished(moved_path)
    return "A moved run resumed bit for bit. A read-only one forked, and its resume advised a fork"


def _set_modes(run: Path, mode: int) -> None:
    for path in (run, *run.rglob("*")):
        path.chmod(mode)


def _drop_privileges() -> None:
    """Drop root privileges, which bypass file permissions."""
    if os.geteuid() == 0:
        os.setuid(_NOBODY)
