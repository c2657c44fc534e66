"""Recording a run from any training loop."""

import atexit
import json
import os
import sys
import threading
import traceback
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any, SupportsFloat

from rollscope import rollout_parser, run_directory
from rollscope.dataset_rows import describe_missing_column
from rollscope.errors import InputError, print_warning
from rollscope.records import GAP, Attempt, Event, Group, RunHeader, StepRecord
from rollscope.secrets import (
    find_command_secrets,
    redact_tree,
    register_config_secrets,
    register_secrets,
)
from rollscope.signals.definitions import is_signal
from rollscope.signals.formulas import compute_signals, compute_slice_signals
from rollscope.spool import ingester
from rollscope.spool.counters import RunCounters
from rollscope.spool.disk_reserve import release_disk_space, reserve_disk_space
from rollscope.spool.encoding import encode_events
from rollscope.spool.writer import SpoolWriter, check_unused, report_event

Scalars = Mapping[str, SupportsFloat | None]
Rollouts = Sequence[Mapping[str, Any]]
_SINGLE_PROCESS_HINT = "Create the Recorder on one process only, such as rank 0."
_RESERVED_SOURCE_ERROR = (
    "source='rollscope' is reserved for Rollscope's trainer. Record into a new directory."
)


class Recorder:
    """Writes a run that the workbench and the rules read. Use it on one process only.

    With `resume_step`, it continues the run in `path`, and supersedes its later steps.
    `slice_by` names the column of each rollout's `metadata` that holds its slice.
    """

    def __init__(
        self,
        path: str | Path,
        config: object = None,
        *,
        source: str = "recorder",
        resume_step: int | None = None,
        slice_by: str | None = None,
    ) -> None:
        self._slice_by, self._is_slice_checked = slice_by, not slice_by
        self.path = Path(path).expanduser().absolute()
        if source == "rollscope":
            raise InputError(_RESERVED_SOURCE_ERROR)
        settings = json.loads(json.dumps(_convert_config(config), default=str))
        self._settings = redact_tree(settings)
        register_config_secrets(settings)
        register_secrets(find_command_secrets(sys.argv))
        self._last_step, self._closed = resume_step or -1, False
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._non_scalar_names: set[str] = set()
        self._pending_events: list[Event] = []
        self._write_failed = False
        self._ingester = ingester.create_ingester()
        self._writer = SpoolWriter(self.path, self._ingester, _SINGLE_PROCESS_HINT)
        try:
            self._counters = self._open_run(source, resume_step)
        except BaseException:
            self._writer.close()
            raise
        self._writer.set_phase((resume_step or 0) + 1, "other")
        reserve_disk_space(self.path / run_directory.DISK_RESERVE)
        atexit.register(self._close_at_exit)

    def log_step(
        self,
        step: int,
        metrics: Scalars | None = None,
        *,
        signals: Scalars | None = None,
        rollouts: Rollouts | None = None,
        eval_rollouts: Rollouts | None = None,
        timings: Scalars | None = None,
    ) -> None:
        """Commit the data of `step`, which is durable on return. Call it once for each step.

        If `signals` is None, each of `metrics` that has a signal's name is that signal. Signals
        computed from `rollouts` and `timings` are added. Invalid arguments raise `InputError` and
        record nothing. A write error, such as a full disk, is recorded as a gap and does not raise.
        """
        if os.getpid() != self._pid:
            raise InputError(
                f"Cannot record step {step} from a forked process. {_SINGLE_PROCESS_HINT}"
            )
        if unknown := [name for name in signals or () if not is_signal(name)]:
            raise InputError(f"'{unknown[0]}' is not a signal. Log it as a metric instead.")
        with self._lock:
            record = StepRecord(int(step))
            if self._closed or record.step <= self._last_step:
                problem = "is closed" if self._closed else f"already has step {self._last_step}"
                raise InputError(f"Cannot record step {step}: the recorder {problem}.")
            record.groups = self._parse_groups(rollouts, step)
            record.eval_groups = self._parse_groups(eval_rollouts, step)
            record.taken = record.step > 0 or bool(record.groups)
            record.metrics = self._extract_scalars(metrics, record)
            seconds = self._extract_scalars(timings, record)
            record.timings = {name: value for name, value in seconds.items() if value is not None}
            signal_metrics = {
                name: value for name, value in record.metrics.items() if is_signal(name)
            }
            provided = signal_metrics if signals is None else self._extract_scalars(signals, record)
            record.signals = {**compute_signals(record), **provided}
            record.slice_signals = compute_slice_signals(record)
            try:
                self._commit_record(record)
            except (OSError, InputError) as error:
                self._warn_of_write_error(error)
                self._pending_events.append(Event(GAP, f"Step {step} is missing: {error}", step))
            else:
                self._write_failed = False
                self._flush_events()
            self._last_step = record.step
            self._writer.set_phase(record.step + 1, "other")

    def log_event(self, message: str, kind: str = "warning") -> None:
        """Record an event. It is safe to call from any thread or from a forked process."""
        self._report_event(Event(kind, message, max(self._last_step, 0)))

    def log_gap(self, step: int, message: str) -> None:
        """Record that `step` lacks data, so that the diagnosis treats the run as incomplete."""
        self._report_event(Event(GAP, message, step))

    def close(self, error: BaseException | None = None) -> None:
        """Mark the run as finished, or as ended by `error`. In a forked process it does nothing."""
        self._close_with(build_end_event(error, max(self._last_step, 0)))

    def _close_with(self, event: Event) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
            atexit.unregister(self._close_at_exit)
            release_disk_space(self.path / run_directory.DISK_RESERVE)
            if self._ingester:
                self._ingester.begin_close()
            with self._writer:
                self._pending_events.append(event)
                self._flush_events()

    def _report_event(self, event: Event) -> None:
        try:
            report_event(self.path, self._writer.attempt, event)
        except OSError as error:
            self._warn_of_write_error(error)
            self._pending_events.append(event)

    def _flush_events(self) -> None:
        """Commit the events that a write error has delayed."""
        if not (events := self._pending_events[:]):
            return
        try:
            self._writer.commit_rows({"events": encode_events(events, self._writer.attempt)})
            del self._pending_events[: len(events)]
        except (OSError, InputError) as error:
            self._warn_of_write_error(error)

    def _warn_of_write_error(self, error: Exception) -> None:
        if not self._write_failed:
            print_warning(f"Cannot write to {self.path}, and the training continues: {error}")
        self._write_failed = True

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close(error)

    def _close_at_exit(self) -> None:
        self.close(get_exit_error())

    def _build_attempt(self, start_step: int) -> Attempt:
        return Attempt(start_step, self._settings)

    def _build_header(self, source: str) -> RunHeader:
        return RunHeader(self.path.name, self._settings, source)

    def _open_run(self, source: str, resume_step: int | None) -> RunCounters:
        attempt = self._build_attempt(resume_step or 0)
        if not run_directory.is_run(self.path):
            check_unused(self.path, resumable=False)
            counters = RunCounters(source).save_to(self.path)
            self._writer.create_run(self._build_header(source), attempt)
            return counters
        if resume_step is None:
            raise InputError(f"{self.path} already holds a run. Name another, or pass resume_step.")
        counters = RunCounters.load_from(self.path) or ingester.read_counters(self.path)
        if counters.source == "rollscope":
            raise InputError(_RESERVED_SOURCE_ERROR)
        counters.attempt += 1
        self._writer.begin_attempt(counters.save_to(self.path).attempt, attempt)
        return counters

    def _commit_record(self, record: StepRecord) -> None:
        # Resuming at step 0 keeps that step, unless the loop counts from 0 and logs it again.
        is_repeated = record.step == 0 and self._counters.attempt > 1
        self._counters.attempt += is_repeated
        if is_repeated or record.groups or record.eval_groups:
            self._counters.save_to(self.path)
        if is_repeated:
            attempt = Attempt(-1, self._settings)
            self._writer.begin_attempt(self._counters.attempt, attempt, "Step 0 was logged again.")
        self._writer.commit_steps(record)

    def _parse_groups(self, rollouts: Rollouts | None, step: int) -> list[Group]:
        parsed = []
        for index, fields in enumerate(() if rollouts is None else rollouts):
            try:
                rollout_id = self._counters.next_rollout
                parsed.append(rollout_parser.parse_rollout(fields, rollout_id, self._slice_by))
            except InputError as error:
                location = f"rollout {index} of step {step}"
                raise InputError(f"Cannot record {location}: {error}.") from error
            self._counters.next_rollout += 1
        groups = rollout_parser.merge_groups(parsed)
        self._check_slice_column(groups, step)
        return groups

    def _check_slice_column(self, groups: list[Group], step: int) -> None:
        """Warn if no row of the first batch has the column `slice_by`."""
        if self._is_slice_checked or not groups:
            return
        self._is_slice_checked = True
        if all(group.slice is None for group in groups):
            columns = {name for group in groups if group.row for name in group.row.metadata}
            print_warning(message := describe_missing_column(str(self._slice_by), columns))
            self._pending_events.append(Event("warning", message, step))

    def _extract_scalars(
        self, values: Scalars | None, record: StepRecord
    ) -> dict[str, float | None]:
        """Return the scalars in `values`.

        Each other name, such as a histogram's, gets one warning in `record`.
        """
        numbers = {}
        for name, value in (values or {}).items():
            try:
                numbers[str(name)] = None if value is None else float(value)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                if name not in self._non_scalar_names:
                    self._non_scalar_names.add(name)
                    text = f"'{name}' is not a scalar, so it is not recorded."
                    record.events.append(Event("warning", text, record.step))
        return numbers


def get_exit_error() -> BaseException:
    """Return the error that ends a process with an open recorder.

    With none, the run counts as stopped.
    """
    return getattr(sys, "last_value", None) or KeyboardInterrupt()


def _convert_config(config: Any) -> dict[str, Any]:
    if isinstance(config, Namespace):
        return vars(config)
    try:
        is_instance = is_dataclass(config) and not isinstance(config, type)
        return asdict(config) if is_instance else dict(config or {})  # pyright: ignore
    except (TypeError, ValueError) as error:
        raise InputError(
            "`config` must be a mapping, a dataclass or a Namespace, not a "
            f"{type(config).__name__}."
        ) from error


def build_end_event(error: BaseException | None, step: int | None) -> Event:
    if error is None or (isinstance(error, SystemExit) and error.code in (0, None)):
        return Event("finish", "Finished.", step)
    if isinstance(error, KeyboardInterrupt):
        return Event("stop", "Interrupted.", step, details={"reason": "signal"})
    details = {"traceback": "".join(traceback.format_exception(error))}
    return Event("exception", f"{type(error).__name__}: {error}", step, details=details)
