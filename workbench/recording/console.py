"""Recording from a command's console: its steps if no hook attaches, and how it ended."""

import contextlib
import itertools
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from time import monotonic

from rollscope import run_directory
from rollscope.hooks.hook_config import HookConfig
from rollscope.records import GAP, Event
from rollscope.spool.disk_reserve import has_disk_space
from rollscope.spool.heartbeat import FOLLOWING
from rollscope.spool.writer import report_event
from rollscope_core.readers.lines import Line, LineReader
from rollscope_core.readers.text import UNICODE_ENCODINGS
from store import Run
from workbench.importers import import_report
from workbench.importers.console import ConsoleParser
from workbench.importers.items import ConfigItem, ImportOptions, Item, LogMessage, ScalarRecord
from workbench.importers.run_builder import RunBuilder
from workbench.jobs.console_log import DROPPED_OUTPUT_NOTICE
from workbench.recording.console_attempt import begin_console_attempt

_CONSOLE_ONLY_WARNING = (
    "No hook supports this trainer or its version, so only its console is recorded. If the "
    "command sets PYTHONPATH, it must keep the existing entries."
)
_PROGRESS_FILE = "recorded_lines"
"""Holds the number of lines of the log whose steps are all in the store."""
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class ConsoleRecorder:
    def __init__(self, hook_config: HookConfig) -> None:
        self._hook_config, self._run = hook_config, Path(hook_config.run)
        self._progress_file = self._run / _PROGRESS_FILE
        line_count = _count_lines(hook_config.log_path)
        if not hook_config.relaunched:
            # A failed recovery must not keep the command from starting.
            with contextlib.suppress(Exception):
                self._recover_steps(int(self._progress_file.read_text()), line_count)
        self._save_progress(line_count)
        self._start_reading(line_count)

    def _recover_steps(self, recorded_line_count: int, line_count: int) -> None:
        """Record the steps that a killed `record` left in the log, as an attempt of their own."""
        is_hooked = run_directory.is_run(self._run) and Run(self._run).info().recorded
        if recorded_line_count >= line_count or is_hooked:
            return
        self._start_reading(recorded_line_count)
        with self._sink as sink:
            # Without a step or an epoch, a record cannot supersede its stored copy.
            self._read_lines(
                self._lines, into_sink=True, skip_unnumbered=bool(self._previous_attempt)
            )
            if self.trains_unhooked:
                sink.flush()
                import_report.record_imports(sink)
                self._record_command()

    def _start_reading(self, skipped_line_count: int) -> None:
        self._previous_attempt = (
            Run(self._run).get_latest_attempt() if run_directory.is_run(self._run) else 0
        )
        self._skipped_line_count = skipped_line_count
        self._sink = RunBuilder(self._run, self._run.name, ImportOptions())
        self._reading = self._sink.add_input_file(self._hook_config.log_path, growing=True)
        self._lines = LineReader(self._reading, UNICODE_ENCODINGS)
        self._console = ConsoleParser(self._reading)
        self._errors: list[LogMessage] = []
        self._buffered_items: list[Item] = []
        """Items that a resumed run printed before its first step, which sets the resume point."""
        self._command_recorded = False
        self.trains_unhooked = False

    def poll_log(self) -> None:
        """Read new lines. Write nothing before the first step, since a hook may still attach."""
        if self._hook_config.attached and not self._sink.writer:
            return
        if not has_disk_space(self._run):  # The lines wait in the log, or in the relay's memory.
            return
        self._read_lines(self._lines, into_sink=True)
        if self.trains_unhooked and not self._hook_config.relaunched:
            with self._record_gap_on_error():
                self._sink.flush(now=monotonic())
            if writer := self._sink.writer:
                self._record_command()
                writer.set_phase(max(self._sink.steps, default=0) + 1, FOLLOWING)

    def record_exit(self, exit_code: int, unlogged: bytes) -> None:
        """Record the exit. `unlogged` holds the last console lines, which the log did not get."""
        self._record_end(exit_code, unlogged)
        self._save_progress(_count_lines(self._hook_config.log_path))

    def _save_progress(self, line_count: int) -> None:
        with contextlib.suppress(OSError):
            self._progress_file.write_text(str(line_count))

    def _record_end(self, exit_code: int, unlogged: bytes) -> None:
        attempt = Run(self._run).get_latest_attempt() if run_directory.is_run(self._run) else 0
        has_hook_attached = attempt != self._previous_attempt and not self._sink.writer
        if (
            self._hook_config.attached
            and self._previous_attempt
            and not (has_hook_attached or self._sink.writer)
        ):
            return  # The hook recorded a sibling run, or the trainer ended before it began.
        self._reading.growing = bool(unlogged)  # The log's last line is then incomplete.
        if exit_code or not has_hook_attached:
            texts = os.fsdecode(unlogged).splitlines()
            remaining = (Line(sys.maxsize, text) for text in texts)
            self._read_lines(
                itertools.chain(self._lines, remaining), into_sink=not has_hook_attached
            )
        if has_hook_attached:
            self._end_hooked(exit_code)
        elif not self._hook_config.relaunched:
            self._end_unhooked(exit_code)

    def _read_lines(
        self, lines: Iterable[Line], into_sink: bool, skip_unnumbered: bool = False
    ) -> None:
        for line in lines:
            if line.number <= self._skipped_line_count:
                continue
            if line.text == DROPPED_OUTPUT_NOTICE and into_sink:
                self._sink.add_event(GAP, "Some console output is missing, and any steps in it.")
            for item in self._console.feed_line(line):
                if not (skip_unnumbered and _is_unnumbered(item)):
                    self._handle_item(item, into_sink)
        for item in self._console.flush_records():
            self._handle_item(item, into_sink)

    def _handle_item(self, item: Item, into_sink: bool) -> None:
        if isinstance(item, ScalarRecord):  # Training continued, so earlier errors were caught.
            self._errors.clear()
        elif isinstance(item, LogMessage) and item.kind == "exception":
            self._errors.append(item)
        if not into_sink:
            return
        sink = self._sink
        is_step = isinstance(item, ScalarRecord) and sink.history.is_training(item)
        self.trains_unhooked |= is_step
        if self._hook_config.relaunched:
            return
        if self._previous_attempt and not sink.writer:
            if not (is_step and isinstance(item, ScalarRecord)):
                self._buffered_items += [item] if isinstance(item, ConfigItem | LogMessage) else []
                return
            begin_console_attempt(sink, Run(self._run), item)
            for buffered_item in self._buffered_items:
                sink.add_item(buffered_item, self._reading)
        sink.add_item(item, self._reading)

    @contextlib.contextmanager
    def _record_gap_on_error(self) -> Iterator[None]:
        """Record a gap per pending step if the block fails, since a failed flush discards them."""
        steps = sorted(self._sink.history.trained)
        try:
            yield
        except OSError as error:
            for step in steps:
                self._sink.add_event(GAP, f"Step {step} is missing: {error}", step)
            raise

    def _record_command(self) -> None:
        """Record the command immediately, since it identifies a requeued job after any exit."""
        if self._sink.writer and not self._command_recorded:
            message = f"Ran {' '.join(self._hook_config.launch['command'])}"
            self._sink.writer.commit_event(
                Event("command", message, 0, details=self._hook_config.launch)
            )
            self._command_recorded = True

    def _end_hooked(self, exit_code: int) -> None:
        run = Run(self._run)
        attempt, info = run.get_latest_attempt(), run.info()
        if not exit_code:
            return
        end_event = self._build_end_event(exit_code, info.last_step)
        if info.status == "finished":
            end_event.kind = "warning"
            end_event.message = f"After the training: {end_event.message}"
        if info.status in ("finished", "running", "killed"):
            report_event(self._run, attempt, end_event)

    def _end_unhooked(self, exit_code: int) -> None:
        sink = self._sink
        if self._previous_attempt and not sink.writer:
            return
        if not exit_code:
            sink.downgrade_error()
        with sink:
            sink.flush()
            if sink.writer:
                last_step = max(sink.steps, default=0)
                import_report.record_imports(sink)
                self._record_command()
                if sink.steps and not self._previous_attempt:
                    sink.writer.commit_event(Event("warning", _CONSOLE_ONLY_WARNING, 0))
                sink.writer.commit_event(self._build_end_event(exit_code, last_step))

    def _build_end_event(self, exit_code: int, step: int) -> Event:
        if not exit_code:
            return Event("finish", "Finished.", step)
        # A shell reports a signal as 128 more than its number.
        signal_number = -exit_code if exit_code < 0 else exit_code - 128
        if signal_number in _INTERRUPTS:
            name = signal.Signals(signal_number).name
            return Event("stop", f"Ended by {name}.", step, details={"reason": "signal"})
        if error := next((e for e in self._errors if not (e.details or {}).get("wraps")), None):
            return Event("exception", error.text, step + 1, details=error.details)
        message = f"The command exited with {exit_code}."
        if signal_number in tuple(signal.Signals):
            message = f"Killed by {signal.Signals(signal_number).name}."
        return Event("exception", message, step + 1, details={"traceback": "", "fatal": True})


def _is_unnumbered(item: Item) -> bool:
    return isinstance(item, ScalarRecord) and item.step is None and "epoch" not in item.values


def _count_lines(log: Path) -> int:
    """Count the lines of `log`, and terminate an incomplete last line before new output follows."""
    count, block = 0, b"\n"
    with log.open("a+b") as file:
        file.seek(0)
        while next_block := file.read(2**20):
            count, block = count + next_block.count(b"\n"), next_block
        return count if block.endswith(b"\n") else count + file.write(b"\n")
