"""The writer of a run. Each commit is a spool file, which is later ingested into run.duckdb."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from rollscope import run_directory
from rollscope.dataset_rows import MAX_SLICES, describe_slice_overflow
from rollscope.errors import InputError, print_warning
from rollscope.records import Attempt, Event, RunHeader, SavedCheckpoint, StepRecord, get_utc_now
from rollscope.schema import FORMAT_VERSION
from rollscope.spool import commit_files, heartbeat
from rollscope.spool.dataset_rows import encode_new_rows
from rollscope.spool.encoding import Rows, encode_events, encode_in_chunks, encode_rows
from rollscope.spool.lock import RunLock

Ingest = Callable[[Path], bool]
"""Ingests a run's spool into its store. Returns False if the store is locked."""
_Writer = TypeVar("_Writer", bound="SpoolWriter")

_HEARTBEAT_SECONDS = 1.0
_INGEST_TIME_FRACTION = 0.003
"""The maximum fraction of wall time spent on ingestion."""
_MAX_INGEST_PAUSE_SECONDS = 30.0
_CLOSE_TIMEOUT_SECONDS = 2.0


def check_unused(run: Path, *, resumable: bool = True) -> None:
    """Raise `InputError` if creating a run in the directory `run` would overwrite anything."""
    if run_directory.is_run(run):
        others = f", continue it with --resume {run}, or fork it with --fork {run}"
        advice = f"Choose another --out{others}" if resumable else "Choose another directory"
        raise InputError(f"{run} already holds a run. {advice}.")
    if run.exists() and not run.is_dir():
        raise InputError(f"{run} is a file, but a run is a directory. Choose another name.")
    for name in (run_directory.SPOOL, run_directory.CHECKPOINTS, run_directory.SPIKES):
        if (run / name).exists():
            raise InputError(f"{run} already has a '{name}' directory. Choose another directory.")


def report_event(run: Path, attempt: int, event: Event) -> None:
    """Record an event from a process that does not hold the writer, such as another rank."""
    name = f"{attempt:04d}-x{uuid.uuid4().hex}"
    commit_files.write_commit(run, name, {"events": encode_events([event], attempt)})


class SpoolWriter:
    """Call `create_run` or `begin_attempt` first, and `close` last."""

    def __init__(self, run: Path, ingest: Ingest | None, locked_hint: str) -> None:
        self.path, self.attempt = run.absolute(), 0
        self._ingest = ingest
        self._commit_count, self._commit_lock = 0, threading.Lock()
        self._activity = heartbeat.Activity(
            step=0, phase="start", phase_started=heartbeat.get_monotonic_time()
        )
        self._written_row_ids: set[str] = set()
        self._slices: set[str] = set()
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = RunLock(self.path)
        except BlockingIOError as error:
            last_heartbeat = heartbeat.read_last_heartbeat(self.path)
            holder = (
                f" (PID {last_heartbeat.pid} on {last_heartbeat.host})" if last_heartbeat else ""
            )
            raise InputError(
                f"Another trainer{holder} is writing to {run}. {locked_hint}"
            ) from error
        except OSError as error:
            advice = "Use a writable directory."
            if run_directory.is_run(self.path):
                advice = "Fork it, or copy it to a writable directory."
            raise InputError(f"Cannot write to {run}: {error.strerror}. {advice}") from error

    def create_run(self, header: RunHeader, attempt: Attempt) -> str:
        """Start a new run, and return its id."""
        if run_directory.is_run(self.path):
            check_unused(self.path)
        self.attempt, run_id = 1, uuid.uuid4().hex[:12]
        generated_fields = {
            "run_id": run_id,
            "format_version": FORMAT_VERSION,
            "created_at": get_utc_now(),
        }
        message = "Started."
        if header.parent_run_id:
            message = f"Forked from {header.parent_name} after step {header.fork_step}."
        checkpoint_rows = [vars(header.checkpoint)] if header.checkpoint else []
        inherited_rows = {
            "signals": [row for row in header.inherited_signals if not row.get("slice")],
            "slice_signals": [row for row in header.inherited_signals if row.get("slice")],
        }
        rows = self._build_attempt_rows(attempt, "start", message) | {
            "run": encode_rows("run", [vars(header) | generated_fields], attempt=1),
            **{
                table: encode_rows(table, table_rows, attempt=1, inherited=True)
                for table, table_rows in inherited_rows.items()
            },
            "checkpoints": encode_rows(
                "checkpoints", checkpoint_rows, attempt=1, step=header.fork_step
            ),
        }
        self._start_threads(attempt)
        commit_files.write_commit(self.path, run_directory.HEADER, rows)
        self._try_ingest()
        return run_id

    def begin_attempt(self, number: int, attempt: Attempt, message: str | None = None) -> None:
        """Start attempt `number`, which supersedes the steps after `attempt.start_step`."""
        self.attempt = number
        if not self._threads:
            self._start_threads(attempt)
        message = message or f"Resumed after step {attempt.start_step}."
        self.commit_rows(self._build_attempt_rows(attempt, "resume", message))

    def commit_steps(self, *records: StepRecord) -> None:
        """Commit `records`. They are durable on return, and no reader can block the call."""
        for record in records:
            self._limit_slices(record)
        row_ids, new_rows = encode_new_rows(records, self.attempt, self._written_row_ids)
        rows, chunks = encode_in_chunks(records, self.attempt, row_ids)
        if new_rows.num_rows:
            rows["dataset_rows"] = new_rows
        if rows:
            self.commit_rows(rows, chunks)
        self._written_row_ids.update(row_ids.values())

    def _limit_slices(self, record: StepRecord) -> None:
        """Remove the slice signals of `record`, and warn once, if there are too many slices."""
        if len(self._slices) <= MAX_SLICES:
            self._slices.update(record.slice_signals)
            if len(self._slices) <= MAX_SLICES:
                return
            print_warning(message := describe_slice_overflow(None))
            record.events.append(Event("warning", message, record.step, details={"code": "slices"}))
        record.slice_signals = {}

    def commit_event(self, event: Event) -> None:
        self.commit_rows({"events": encode_events([event], self.attempt)})

    def add_checkpoint(self, step: int, checkpoint: SavedCheckpoint) -> None:
        """Record the `checkpoint` of a `step` that is already committed."""
        self.commit_steps(StepRecord(step, checkpoint=checkpoint, taken=False))

    def commit_rows(self, rows: Rows, chunks: Iterable[Rows] = ()) -> None:
        if not run_directory.is_run(self.path):
            raise InputError(
                f"{self.path} was moved or deleted during training. Resume it at its new path."
            )
        # Only a successful commit uses a number, so a break means data loss.
        with self._commit_lock:
            commit_files.write_commit(
                self.path, f"{self.attempt:04d}-{self._commit_count:09d}", rows, chunks
            )
            self._commit_count += 1

    def set_phase(self, step: int, phase: str) -> None:
        now = heartbeat.get_monotonic_time()
        if step == self._activity.step:
            self._activity = replace(self._activity, phase=phase, phase_started=now)
        else:
            self._activity = heartbeat.Activity(
                step=step, phase=phase, phase_started=now, step_started=now
            )

    def set_counts(self, step: int, accepted: int, rejected: int, running: int) -> None:
        if step != self._activity.step:
            self.set_phase(step, "other")
        counts = {"accepted": accepted, "rejected": rejected, "running": running}
        self._activity = replace(self._activity, **counts)

    @property
    def stop_requested(self) -> bool:
        return (self.path / run_directory.STOP_REQUEST).exists()

    def close(self) -> None:
        """Stop writing. If the store is locked, the next reader ingests the spooled commits."""
        self._closing.set()
        for thread in self._threads:
            thread.join()
        if self._threads:
            self.set_phase(self._activity.step, heartbeat.CLOSING)
            with contextlib.suppress(OSError):
                self._write_heartbeat()
            deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
            while self._try_ingest() is False and time.monotonic() < deadline:
                time.sleep(0.1)
            for name in (run_directory.HEARTBEAT, run_directory.STOP_REQUEST):
                with contextlib.suppress(OSError):
                    (self.path / name).unlink()
            self._threads.clear()
        self._lock.release_lock()

    def __enter__(self: _Writer) -> _Writer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _build_attempt_rows(self, attempt: Attempt, kind: str, message: str) -> Rows:
        return {
            "attempts": encode_rows("attempts", [vars(attempt)], attempt=self.attempt),
            "events": encode_events([Event(kind, message, attempt.start_step)], self.attempt),
        }

    def _start_threads(self, attempt: Attempt) -> None:
        (self.path / run_directory.STOP_REQUEST).unlink(missing_ok=True)
        self.set_phase(attempt.start_step, "start")
        self._write_heartbeat()
        for target in (self._run_heartbeat_loop, self._run_ingest_loop):
            self._threads.append(threading.Thread(target=target, daemon=True))
            self._threads[-1].start()

    def _write_heartbeat(self) -> None:
        heartbeat.write_heartbeat(self.path, self._activity, ingests=self._ingest is not None)

    def _run_heartbeat_loop(self) -> None:
        while not self._closing.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):  # The next commit reports a full disk.
                self._write_heartbeat()

    def _run_ingest_loop(self) -> None:
        pause = _HEARTBEAT_SECONDS
        while not self._closing.wait(pause):
            started = time.monotonic()
            has_failed = self._try_ingest() is None
            pause = max((time.monotonic() - started) / _INGEST_TIME_FRACTION, _HEARTBEAT_SECONDS)
            pause = (
                _MAX_INGEST_PAUSE_SECONDS if has_failed else min(pause, _MAX_INGEST_PAUSE_SECONDS)
            )

    def _try_ingest(self) -> bool | None:
        """Ingest the spool. Return False if the store is locked, and None after an error."""
        try:
            return (
                self._ingest(self.path)
                if self._ingest and commit_files.list_pending(self.path)
                else True
            )
        except (OSError, InputError) as error:
            print_warning(f"{error} The steps remain in the spool.")
            return None
