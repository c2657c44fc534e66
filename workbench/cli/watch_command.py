"""The `watch` command: alerts and early stopping from outside the trainer."""

import contextlib
import os
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

import psutil
import typer

from diagnosis import Thresholds
from diagnosis.monitor import RunMonitor, create_webhook_sinks
from rollscope import run_directory
from rollscope.errors import StoreBusyError
from rollscope.records import Event
from rollscope.spool.writer import report_event
from rollscope_core.command_line import RunPath
from rollscope_core.formatting import printable
from store import Run
from store.read import liveness
from workbench.analysis.fault_fixes import diagnose_with_fault_fixes
from workbench.cli.diagnosis_options import ThresholdOverrides, get_exit_code
from workbench.server.workspace import is_sample


def main(
    path: RunPath,
    every: Annotated[float, typer.Option(min=0.1, max=86_400, help="Seconds between checks.")] = 30,
    stop_on: Annotated[
        Literal["never", "warning", "critical"],
        typer.Option(help="Stop training at a checkpoint on a finding of at least this severity."),
    ] = "never",
    threshold: ThresholdOverrides = None,
    wait: Annotated[
        float,
        typer.Option(
            min=0, help="Seconds to wait for the run to appear, if no local process is starting it."
        ),
    ] = 30,
) -> None:
    """Print alerts on a run's findings until it ends, and post them to ROLLSCOPE_WEBHOOK if set.

    Exits with 1 if there is a warning or critical finding, and with 3 if no rule had enough data.
    """
    thresholds = Thresholds.parse(threshold or [])
    _await_start(path.expanduser(), wait)
    run = Run(path)

    def record_alert(event: Event) -> None:
        print(printable(event.message), flush=True)
        with contextlib.suppress(OSError):  # Another user's run may be read-only.
            if not is_sample(run.path):
                report_event(run.path, run.get_latest_attempt(), event)

    guard = RunMonitor(
        run, {"warning": "alert"}, thresholds, record_alert, create_webhook_sinks(), "watch"
    )
    while True:
        alive = run.get_heartbeat() is not None
        guard.actions = {"warning": "alert", stop_on: "stop" if alive else "alert"}
        with contextlib.suppress(StoreBusyError):
            if guard.check_run():
                run.request_stop()
        if not alive:
            break
        time.sleep(every)
    info, result = run.info(), diagnose_with_fault_fixes(run, thresholds)
    print(printable(f"The run is {info.status} at step {info.last_step}. {result.headline}"))
    raise typer.Exit(get_exit_code(result))


def _await_start(path: Path, timeout_seconds: float) -> None:
    """Wait for a live run at `path`.

    A trainer may load models for minutes before it opens its store.
    """
    deadline, has_announced = time.monotonic() + timeout_seconds, False
    while not (
        path.is_file() or (run_directory.is_run(path) and liveness.read_live_heartbeat(path))
    ):
        if not _is_being_started(path) and (
            run_directory.is_run(path) or time.monotonic() > deadline
        ):
            return
        if not has_announced:
            print(printable(f"Waiting for the run in {path} to start."), file=sys.stderr)
            has_announced = True
        time.sleep(0.5)


def _is_being_started(path: Path) -> bool:
    """Return whether a local process has `path` as its `--out` or `--resume`."""
    for process in psutil.process_iter(["cmdline", "cwd"]):
        argv = [
            argument
            for raw_argument in process.info["cmdline"] or ()
            for argument in raw_argument.split("=", 1)
        ]
        run_arguments = [value for flag, value in pairwise(argv) if flag in ("--out", "--resume")]
        run_directories = {
            os.path.realpath(Path(process.info["cwd"] or "/", name)) for name in run_arguments
        }
        if os.path.realpath(path) in run_directories:
            return True
    return False
