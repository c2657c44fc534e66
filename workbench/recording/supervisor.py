"""Supervising a recorded command: console capture, ingestion, alerts and exit status."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from diagnosis import Thresholds
from diagnosis.monitor import RunMonitor, create_webhook_sinks
from rollscope import InputError, run_directory
from rollscope.hooks.hook_config import HookConfig
from rollscope.hooks.sitecustomize import LINE_BUFFERED
from rollscope.records import Event
from rollscope.secrets import export_secrets
from rollscope.spool.disk_reserve import release_disk_space, reserve_disk_space
from rollscope.spool.writer import report_event
from rollscope_core.formatting import printable
from store import Run
from store.write import ingest
from workbench.recording.console import ConsoleRecorder
from workbench.recording.console_capture import ConsoleCapture
from workbench.recording.signal_forwarding import spawn_with_signals
from workbench.recording.user_code import Invocation

StopOn = Literal["never", "warning", "critical"]
_POLL_SECONDS, _POLLS_PER_CHECK, _NICENESS = 2.0, 15, 10


def supervise_command(
    invocation: Invocation,
    hook_config: HookConfig,
    stop_on: StopOn | None = "never",
    notes: Sequence[str] = (),
    lock_fds: Sequence[int] = (),
) -> int:
    """Run `invocation` and return its shell-style exit code. `stop_on=None` disables alerts.

    Raises OSError, before the command has started, if the run cannot be written.
    """
    run, is_primary = Path(hook_config.run), not hook_config.launch_rank
    run.mkdir(parents=True, exist_ok=True)
    hook_config.install_hooks()
    console = ConsoleRecorder(hook_config) if is_primary else None
    environment = {**invocation.environment, **export_secrets()}
    capture = ConsoleCapture(hook_config.log_path, environment, lock_fds)
    path = hook_config.prepend_hook(environment.get("PYTHONPATH"))
    reserve = hook_config.directory / run_directory.DISK_RESERVE
    reserve_disk_space(reserve)
    with contextlib.ExitStack() as stack:
        try:
            child = stack.enter_context(
                spawn_with_signals(
                    invocation.argv,
                    cwd=invocation.directory,
                    env={"PYTHONUNBUFFERED": LINE_BUFFERED, **environment, "PYTHONPATH": path},
                    stdout=capture.stdout,
                    stderr=capture.stderr,
                )
            )
        except OSError as error:
            capture.close()
            program = invocation.argv[0]
            raise InputError(f"Cannot run {program}: {error.strerror}. Check the file.") from error
        finally:
            capture.close_write_ends()
        monitor = _RunMonitor(run, stop_on, notes)
        while not _has_ended(child):
            with monitor.suppress_and_log_errors():
                capture.restart_relay_if_dead()
                if console:
                    console.poll_log()
                    if hook_config.relaunched and console.trains_unhooked:
                        print_status(
                            "The hooks did not attach, so the command is not a fork. Terminating "
                            "it."
                        )
                        child.terminate()
                    monitor.poll_run()
        with monitor.suppress_and_log_errors():
            unlogged_lines = capture.close()
            release_disk_space(reserve)
            if console:
                console.record_exit(child.returncode, unlogged_lines)
                monitor.finish_monitoring()
    if (
        run_directory.is_run(run) or child.returncode
    ):  # Otherwise its job may not have started yet, as with Ray.
        shutil.rmtree(hook_config.directory, ignore_errors=True)
    return 128 - child.returncode if child.returncode < 0 else child.returncode


def print_status(text: str) -> None:
    with contextlib.suppress(OSError):
        print(printable(f"rollscope: {text}"), file=sys.stderr, flush=True)


def _has_ended(child: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_POLL_SECONDS)
    return child.returncode is not None


class _RunMonitor:
    def __init__(self, run: Path, stop_on: StopOn | None, notes: Sequence[str]) -> None:
        self._run, self._stop_on, self._notes = run, stop_on, list(notes)
        self._guard: RunMonitor | None = None
        self._poll_count, self._logged_errors = 0, set[str]()
        # Only after the command has started, so that it keeps its priority.
        with contextlib.suppress(OSError):
            os.nice(_NICENESS)

    @contextlib.contextmanager
    def suppress_and_log_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # No supervision error may end the command.
            if (text := f"{type(error).__name__}: {error}") not in self._logged_errors:
                self._logged_errors.add(text)
                print_status(f"{text} Training continues.")

    def poll_run(self) -> None:
        self._poll_count += 1
        if (
            run_directory.is_run(self._run)
            and self._poll_count % _POLLS_PER_CHECK == 0
            and self._ingest_and_check()
        ):
            Run(self._run).request_stop()

    def finish_monitoring(self) -> None:
        if run_directory.is_run(self._run):
            self._stop_on = self._stop_on and "never"
            self._ingest_and_check()
            ingest.ingest_pending(self._run)

    def _ingest_and_check(self) -> bool:
        while self._notes:
            self._record_event(Event("warning", self._notes.pop()))
        ingest.ingest_pending(self._run)
        if not self._stop_on:
            return False
        self._guard = self._guard or RunMonitor(
            Run(self._run), {}, Thresholds(), self._send_alert, create_webhook_sinks(), "record"
        )
        self._guard.actions = {"warning": "alert", self._stop_on: "stop"}
        return bool(self._guard.check_run())

    def _send_alert(self, event: Event) -> None:
        print_status(event.message)
        self._record_event(event)

    def _record_event(self, event: Event) -> None:
        report_event(self._run, Run(self._run).get_latest_attempt(), event)
