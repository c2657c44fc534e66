"""Writes the readers' items into a run, in chunks of bounded size."""

import contextlib
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any, Self

from rollscope import InputError
from rollscope.dataset_rows import SLICE_COLUMNS
from rollscope.metric_mapping.definitions import GENERIC
from rollscope.metric_mapping.mapper import MetricMapper, Steps
from rollscope.records import Attempt, Event, Group, RunHeader, StepRecord
from rollscope.secrets import redact_text, redact_tree
from store.write import ingest
from store.write.writer import RunWriter
from workbench.importers import file_discovery, reward_columns
from workbench.importers.dump_restarts import DumpSequence
from workbench.importers.dump_rows import DumpDataset
from workbench.importers.dump_signals import DumpSignals
from workbench.importers.items import (
    ConfigItem,
    DumpRestart,
    ImportedFile,
    ImportedRollout,
    ImportOptions,
    Item,
    LogMessage,
    ScalarRecord,
)
from workbench.importers.run_identity import RunIdentity
from workbench.importers.sample_buffer import SampleBuffer, SplitKey
from workbench.importers.step_history import AppendedRuns, StepHistory
from workbench.importers.update_axis import UpdateAxis
from workbench.render.formats import format_count

MAX_NAMES, MAX_RESTARTS = 20_000, 200
_CHUNK_VALUES, _CHUNK_EVENTS = 250_000, 5_000
_TRAINING_STACK = re.compile(
    r"torch|vllm|sglang|transformers|deepspeed|megatron|\bray\b|cuda", re.I
)
_MAX_SAMPLED_NAMES = 25
_CAUGHT_ERROR_COUNT = 2
"""An error that the run has survived this many times is one that it catches."""


def apply_aliases(text: str, aliases: dict[str, str]) -> str:
    for temporary_path, name in aliases.items():
        text = text.replace(temporary_path, name)
    return text


class RunBuilder:
    """The run is created at the first flush that has data to write."""

    def __init__(self, path: Path, name: str, options: ImportOptions) -> None:
        self.path, self._name, self.options = path, name, options
        self.history = StepHistory(options.mappings.is_known)
        self.samples = SampleBuffer(DumpDataset(options.slice_by, options.has_slices))
        self.runs = AppendedRuns(options.appended)
        self.mapper = MetricMapper(options.mappings.get_mapping(options.framework or GENERIC))
        self.writer: RunWriter | None = None
        self.steps: set[int] = set()
        self._printed: set[int] = set()
        """The steps whose only rollouts are those that the log printed."""
        self.input_files: list[ImportedFile] = []
        self.recorded: dict[Path, set[str]] = {}
        """Each file's skip reasons, and the first one's signals, at its last row in `imports`."""
        self.aliases: dict[str, str] = {}
        self.notes: list[str] = []
        self.restarts: list[str] = []
        self.longest_step = 0.0
        self.error: Event | None = None
        """The last traceback, unless training continued after it."""
        self.finished = False
        self._settings: dict[str, Any] = {}
        self._reconfigured = self._has_trainer_events = self._is_mapping_final = False
        self._events: list[Event] = []
        self._event_signals: dict[int, dict[str, float]] = {}
        self._last_event_steps: dict[Any, int] = {}
        self._first_file: ImportedFile | None = None
        self._survived: Counter[str] = Counter()
        self._repeated_evaluations: set[int] = set()
        self.saved_mappings: list[Path] = []
        """The user's saved mappings that apply to this log."""
        self.dump_restarts: list[DumpRestart] = []
        self.update_axis: UpdateAxis | None = None
        self._checked_name_count = 0
        self._dumps = {False: DumpSequence(), True: DumpSequence()}
        self._identity = RunIdentity()
        self._superseded_steps: set[int] = set()
        """The steps that a restart superseded, and that the log has not reached again."""
        self._dump_signals = DumpSignals()
        self.logged_slices: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not self.writer:
            return
        with contextlib.closing(self.writer) as writer:
            if error:  # The error is the importer's, not the trainer's.
                with contextlib.suppress(OSError, InputError):
                    writer.commit_event(Event("stop", f"The import ended early: {error}"))
        ingest.ingest_pending(self.path)

    def add_input_file(self, path: Path, growing: bool = False) -> ImportedFile:
        self.input_files.append(ImportedFile(path, growing, options=self.options))
        return self.input_files[-1]

    def add_event(self, kind: str, text: str, step: int | None = None) -> None:
        """Add an event of the importer at `step`, by default the next step."""
        self._events.append(Event(kind, text, step or self.history.latest + 1))

    def restore_names(self, text: str) -> str:
        """Replace the temporary path of each extracted archive in `text` by the archive's path."""
        return apply_aliases(text, self.aliases)

    def downgrade_error(self) -> None:
        """Downgrade the last error to a warning, since training continued."""
        if self.error:
            self.error.kind = "warning"
            self._events.append(self.error)
            self._survived[self.error.message] += 1
        self.error = None

    def add_item(self, item: Item, input_file: ImportedFile) -> None:
        match item:
            case ScalarRecord():
                self._add_scalars(item, input_file)
            case ImportedRollout():
                self._add_rollout(item, input_file)
            case LogMessage():
                self._add_message(item, input_file)
            case ConfigItem(settings) if self._settings | settings != self._settings:
                if self.options.appended is None:
                    self._identity.check_config(settings, input_file)
                if self.history.begun and self._settings:
                    self.flush()
                self._reconfigured = self.writer is not None
                self._settings |= settings
        full = self.history.size > _CHUNK_VALUES or len(self._events) > _CHUNK_EVENTS
        if full or self.samples.is_full:
            self.flush(hold_latest=True)
            if self.writer:
                ingest.ingest_pending(self.path)

    def flush(self, *, hold_latest: bool = False, now: float | None = None) -> None:
        """Commit the buffered items.

        With `now`, a dump that is still being written is held back.
        """
        names = self.history.names
        if len(names) > MAX_NAMES:
            raise InputError(f"The log has over {MAX_NAMES:,} metrics. Keep those that you need.")
        if not self._is_mapping_final:
            reported_events = [*self._events, *filter(None, [self.error])]
            text = " ".join(f"{event.message} {event.details}" for event in reported_events[-20:])
            mappings = self.options.mappings
            trainer = (
                self.options.framework or mappings.detect_mapping(names, self._settings, text).name
            )
            mapping, self.saved_mappings = mappings.resolve_mapping(trainer or GENERIC, names)
            self.mapper = MetricMapper(mapping, self._settings)
        steps, trained = self.history.pop_steps(hold_latest=hold_latest)
        batch_steps = steps
        if self.update_axis:
            is_final = now is None and not hold_latest
            batch_steps = self.update_axis.align_steps(steps, self._settings, is_final)
        signals = self.mapper.map_signals(batch_steps)
        # Metric names hold tasks, which must not be mixed with the values of another column.
        is_by_task = self.options.slice_by in (None, *SLICE_COLUMNS)
        slice_signals = self.mapper.map_slice_signals(batch_steps) if is_by_task else {}
        self.logged_slices.update(name for slices in slice_signals.values() for name in slices)
        for step in trained:
            dropped_count = signals.get(step, {}).get("dropped_groups", 0.0)
            self._dump_signals.dropped_groups[step] = dropped_count
        self._is_mapping_final |= bool(trained)
        times = (step_signals.get("step_seconds", 0.0) for step_signals in signals.values())
        self.longest_step = max(self.longest_step, *filter(math.isfinite, times), 0.0)
        is_known_trainer = self.mapper.mapping.name != GENERIC
        has_crashed = self.error and (
            is_known_trainer or _TRAINING_STACK.search(f"{self.error.details}")
        )
        has_logged_steps = bool(trained) and not self.history.counted
        has_data = (
            has_logged_steps
            or has_crashed
            or self.mapper.sources
            or self.samples
            or self._has_trainer_events
        )
        if not (self.writer or has_data):
            return
        writer = self.writer or self._create_run()
        for step, event_signals in self._event_signals.items():
            signals[step] = signals.get(step, {}) | event_signals
        held_keys = self.samples.get_latest_keys() if hold_latest else set()
        held_keys |= set() if now is None else self.samples.get_incomplete_keys(now)
        trained = self._select_batch_steps(steps, trained)
        records = {
            step: StepRecord(
                step,
                metrics={**steps.get(step, {})},
                signals={**signals.get(step, {})},
                slice_signals=slice_signals.get(step, {}),
                finished_at=None,
            )
            for step in steps.keys() | signals.keys()
        }
        for record in records.values():
            self._dump_signals.remove_duplicates(record)
        batches = list(self.samples.pop_groups(held_keys))
        self._assign_total_rewards(batches)
        for (step, evaluation), groups, first in batches:
            record = records.setdefault(step, StepRecord(step, finished_at=None))
            setattr(record, "eval_groups" if evaluation else "groups", groups)
            if step in self._printed:
                continue
            trained |= set() if evaluation else {step}
            self._dump_signals.add_computed(record, evaluation, first, self.mapper)
        for step, record in records.items():
            record.taken = step in trained and step not in self.steps
        self.steps |= trained
        events = StepRecord(0, events=self._events, taken=False)
        self._events, self._event_signals = [], {}
        writer.commit_steps(*(records[step] for step in sorted(records)), events)

    def _assign_total_rewards(self, batches: list[tuple[SplitKey, list[Group], bool]]) -> None:
        keys = self.samples.lacking_totals
        if groups := [group for key, groups, _ in batches if key in keys for group in groups]:
            names = [n.removeprefix("reward/") for n in self.mapper.sources if "/" in n]
            weights = self._settings.get("reward_weights")
            note = reward_columns.assign_total_rewards(
                groups, self.samples.reward_columns, names, weights
            )
            self.notes += [note] if note not in self.notes else []

    def _create_run(self) -> RunWriter:
        config = self._build_config()
        source = self.mapper.mapping.name or GENERIC
        self.writer = RunWriter(self.path)
        self.writer.create_run(RunHeader(self._name, config, source), Attempt(0, config))
        return self.writer

    def _build_config(self) -> dict[str, Any]:
        counted, first = self.history.counted, self._first_file
        start, stride = (first.first_step, first.stride) if first else (None, None)
        metadata: dict[str, Any] = {
            "steps_are_exact": not counted or start == 1,
            "counted": counted,
        }
        if counted and start and stride and stride > 0:
            metadata["bar"] = {"first": start, "stride": stride}
        event_kinds = ["refill"] if any(event.kind == "refill" for event in self._events) else []
        return self.mapper.map_config(self._settings, event_kinds, **metadata)

    def _add_scalars(self, record: ScalarRecord, input_file: ImportedFile) -> None:
        history = self.history
        if len(input_file.names) < _MAX_SAMPLED_NAMES:
            input_file.names.update(record.values)
        if history.is_training(record) and self.options.appended is None:
            self._identity.check_record(record, input_file)
        if not self.runs.accepts_record(record, history.is_training(record)):
            return
        placement, step = history.classify_record(record), history.get_step(record)
        if placement == "repeat":
            input_file.report_skipped("duplicate records of a step", f"step {step}")
            return
        if history.is_training(record):
            self._first_file = self._first_file or input_file
            self.downgrade_error()
            self.finished = False
            if placement == "restart" or self._reconfigured:
                if self.update_axis and self.update_axis.is_update(record.values):
                    self.flush()
                    step //= self.update_axis.updates_per_batch or 1
                self._begin_restart(step - 1, input_file)
            elif restart := history.detect_epoch_restart(record):
                self._events.append(Event(restart, "The epoch counter decreased.", step - 1))
        history.add_record(record)
        if record.step is not None and history.is_training(record):
            self._track_update_axis(record.step, record, input_file)
            self._superseded_steps.discard(history.latest)

    def _track_update_axis(self, step: int, record: ScalarRecord, input_file: ImportedFile) -> None:
        """Keep the latest step on the batch axis, where the trainer also counts updates."""
        mappings = self.options.mappings
        if not self.update_axis and any(n.startswith(mappings.update_axes) for n in record.values):
            names, framework = self.history.names, self.options.framework
            if len(names) == self._checked_name_count:
                return
            self._checked_name_count = len(names)
            prefix = (
                mappings.get_mapping(framework) if framework else mappings.detect_mapping(names)
            ).update_axis
            if prefix and (batch_names := [n for n in names if not n.startswith(prefix)]):
                self.update_axis = UpdateAxis(prefix)
                self.update_axis.last_batch = self.history.get_last_step(batch_names)
        if self.update_axis:
            self.update_axis.observe_record(step, record.values, input_file.format == "console")
            self.history.latest = self.update_axis.last_batch

    def _is_superseded(self, sample: ImportedRollout, input_file: ImportedFile) -> bool:
        """Also records the resumes that the dumps show. An import then makes a second pass."""
        sequence, step, evaluation = self._dumps[sample.evaluation], sample.step, sample.evaluation
        index = sequence.rollout_count
        if sequence.observe_rollout(sample, input_file.path):
            self.dump_restarts.append(DumpRestart(evaluation, index, step))
            if input_file.growing:
                self.samples.discard_waiting(step, evaluation)
                self._supersede_written(sample, input_file)
        if not input_file.growing and step > self.history.latest and step in self._superseded_steps:
            return True
        return any(
            restart.evaluation == evaluation and index < restart.position and step >= restart.step
            for restart in self.options.dump_restarts
        )

    def _supersede_written(self, sample: ImportedRollout, input_file: ImportedFile) -> None:
        if self.samples.has_step(sample):
            # A resumed verl validates again at its checkpoint, which it does not train again.
            if sample.evaluation:
                self._repeated_evaluations.add(sample.step)
            else:
                self._begin_restart(sample.step - 1, input_file)

    def _add_rollout(self, sample: ImportedRollout, input_file: ImportedFile) -> None:
        if not sample.printed and self._is_superseded(sample, input_file):
            input_file.report_skipped("rollouts of steps that a resume superseded", sample.location)
            return
        if sample.rewritten:
            self._supersede_written(sample, input_file)
        if sample.evaluation and sample.step in self._repeated_evaluations:
            input_file.report_skipped("duplicate rollouts of an evaluation", sample.location)
            return
        if sample.printed and not self.runs.in_chosen:
            return
        (self._printed.add if sample.printed else self._printed.discard)(sample.step)
        self.samples.add_rollout(sample, input_file)

    def _begin_restart(self, start: int, input_file: ImportedFile) -> None:
        if len(self.restarts) >= MAX_RESTARTS:
            raise InputError(
                f"The step number in {input_file.path} decreases over {MAX_RESTARTS} "
                "times, so it seems to mix several runs. Put each in a separate file."
            )
        self.flush()
        lost_steps = {step for step in self.steps if step > start}
        message = f"{input_file.path.name} restarts at step {start + 1}"
        message += (
            (
                f", which supersedes {format_count(len(lost_steps), 'step')} up to step "
                f"{max(lost_steps)}."
            )
            if lost_steps
            else "."
        )
        self.restarts.append(message)
        self.steps -= lost_steps
        self._superseded_steps |= lost_steps
        self.history.rewind_to(start)
        self.samples.rewind_to(start)
        self._dump_signals.rewind_to(start)
        self._reconfigured, self._last_event_steps, self._survived = False, {}, Counter()
        if self.writer:
            attempt = Attempt(start, self._build_config())
            self.writer.begin_attempt(self.writer.attempt + 1, attempt, message)
            # The new attempt hides every later step number, whichever axis it is on.
            updates = self.update_axis.rewind_to(start) if self.update_axis else {}
            for step, values in updates.items():
                self.writer.commit_steps(StepRecord(step, metrics={**values}, taken=False))

    def _add_message(self, message: LogMessage, input_file: ImportedFile) -> None:
        details, history = redact_tree(message.details or {}), self.history
        key = (message.kind, details.get("code"), details.get("rounds"))
        step = history.latest + 1 if message.step is None else message.step
        is_error_stream = file_discovery.is_error_stream(input_file.path)
        # Only the progress bar has the step.
        if message.signals and (is_error_stream or not history.begun):
            step = max(details.get("bar") or 0, self._last_event_steps.get(key, 0) + 1)
        event = Event(message.kind, redact_text(message.text), step, details=details)
        has_ended = self.finished or history.closed
        harmless = (is_error_stream and has_ended) or self._survived[
            event.message
        ] >= _CAUGHT_ERROR_COUNT
        if not self.runs.in_chosen:
            return
        if message.kind == "resume":
            self._survived.clear()
        if message.kind == "finish":
            self.finished = True
            # A shell script may say this after an uncaught error too.
            if self.error and not (self.error.details or {}).get("fatal"):
                self.downgrade_error()
        elif message.kind == "exception" and harmless:
            event.kind = "warning"
            self._events.append(event)
        elif message.kind == "exception":
            # The first error is the cause. Ranks that lose their peer, and launchers, follow.
            if not self.error or (self.error.details and self.error.details.get("wraps")):
                self.error = event
        elif self._last_event_steps.get(key) != step:
            self._last_event_steps[key] = step
            self._events.append(event)
            self._event_signals |= {step: dict(message.signals)} if message.signals else {}
            self._has_trainer_events |= message.kind != "resume"

    def _select_batch_steps(self, steps: Steps, trained: set[int]) -> set[int]:
        """Return the `trained` steps that are batches, if the trainer also counts updates."""
        axis = self.update_axis
        return {step for step in trained if not (axis and axis.is_update(steps[step]))}
