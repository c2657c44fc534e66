"""Recording from inside an external trainer. No error here may interrupt training."""

import atexit
import contextlib
import platform
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from rollscope import run_directory
from rollscope.errors import print_warning
from rollscope.hooks import checkpoint_fingerprints, updates
from rollscope.hooks.hook_config import HookConfig
from rollscope.hooks.run_selection import link_sibling, select_run
from rollscope.hooks.updates import ObservedUpdate
from rollscope.metric_mapping.definitions import load_built_in_mappings
from rollscope.metric_mapping.mapper import MetricMapper
from rollscope.recorder import Recorder, build_end_event, get_exit_error
from rollscope.records import Attempt, Event, RunHeader, SavedCheckpoint, StepRecord, Update
from rollscope.secrets import register_config_secrets
from rollscope.signals.formulas import (
    compute_signals,
    compute_slice_signals,
    compute_staleness,
    list_rollouts,
)
from rollscope.spool.counters import RunCounters
from rollscope.spool.writer import report_event

EFFECTIVE_LR_METRIC = "rollscope/lr_from_weights"
"""The effective learning rate of a launch's first nonzero update."""
_SliceSignals = dict[str, dict[str, float]]
_OUTPUT_KEYS = ("output_dir", "trainer.default_local_dir", "save")
_MAX_OPEN_STEPS = 64
"""The number of recent steps for which metrics may still arrive."""
_LIBRARIES = (
    *("torch", "transformers", "accelerate", "peft", "deepspeed", "vllm", "sglang", "ray"),
    *("trl", "verl", "slime", "ms-swift", "unsloth"),
)


@dataclass
class ObservedStep:
    number: int
    metrics: dict[str, Any] = field(default_factory=dict)
    """Under the trainer's names."""
    rollouts: list[dict[str, Any]] = field(default_factory=list)
    eval_rollouts: list[dict[str, Any]] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)
    updates: list[ObservedUpdate] = field(default_factory=list)
    policy_version: int | None = None
    """The policy version of the step's oldest rollouts, which an earlier step may have recorded."""
    checkpoint: Path | None = None
    taken: bool = True
    """False for the evaluation that a run starts with, and for a step that crashed."""


class RecordingSession:
    """Any process may report gaps. Only the process that calls `begin_attempt` writes steps."""

    def __init__(self, hook_config: HookConfig, mapping_name: str) -> None:
        self.hook_config = hook_config
        self.mapper = MetricMapper(load_built_in_mappings()[mapping_name])
        self.gaps: list[tuple[int, str]] = []
        self._source = mapping_name.removesuffix("-rloo")
        self._attempt: Attempt | None = None
        self._recorder: _TrainerRecorder | None = None
        self._warnings: set[str] = set()
        self._output_directory = ""

    def begin_attempt(
        self,
        settings: Mapping[str, Any],
        start_step: int,
        extra_config: Mapping[str, Any],
        **launch_details: Any,
    ) -> None:
        """Start recording after `start_step`.

        `settings` are flat, under the trainer's keys, and `extra_config` is merged over the
        Rollscope config mapped from them.
        """
        with self.report_errors_as_gap(start_step + 1, "its settings"):
            register_config_secrets(dict(settings))
            self.mapper = MetricMapper(
                self.mapper.mapping, settings
            )  # They decide what `kl` means.
            config = self.mapper.map_config(settings)
            for name, value in extra_config.items():
                config[name] = config.get(name, {}) | value if isinstance(value, dict) else value
            config = self.hook_config.restore_paths(config)
            launch = (
                self.hook_config.launch
                | launch_details
                | {"python": self.hook_config.restore_paths(sys.executable)}
            )
            self._output_directory = str([settings.get(key) for key in _OUTPUT_KEYS])
            self._attempt = Attempt(start_step, config, _collect_versions(), launch=launch)
            self._get_recorder()
            if (
                self.hook_config.checkpoint and self.hook_config.parent
            ):  # The checkpoint is the parent's.
                checkpoint_fingerprints.save_fingerprint(
                    Path(self.hook_config.run), start_step, Path(self.hook_config.checkpoint)
                )

    def commit_step(self, step: ObservedStep) -> None:
        """Commit `step`. If that fails, retry without rollouts and updates, and report a gap."""
        if self._attempt is None:
            return
        metrics_only = replace(step, rollouts=[], eval_rollouts=[], updates=[])
        for missing, remainder in (("its rollouts", step), ("its records", metrics_only)):
            with self.report_errors_as_gap(step.number, missing):
                numbers = {k: float(v) for k, v in step.metrics.items() if _is_number(v)}
                mapped_signals = self.mapper.map_signals({step.number: numbers})[step.number]
                mapped_slices = self.mapper.map_slice_signals({step.number: numbers})[step.number]
                self._get_recorder().write_step(remainder, numbers, mapped_signals, mapped_slices)
                break
        while self.gaps and self._recorder:
            self._recorder.log_gap(*self.gaps.pop(0))

    def warn_once(self, message: str) -> None:
        """Print and record `message`, once for each run."""
        if message not in self._warnings and self._recorder:
            self._warnings.add(message)
            print_warning(message)
            self._recorder.log_event(message)

    def set_phase(self, step: int, phase: str) -> None:
        if self._recorder:
            self._recorder.set_phase(step, phase)

    @property
    def stop_requested(self) -> bool:
        return (
            bool(self._recorder) and Path(self.hook_config.run, run_directory.STOP_REQUEST).exists()
        )

    def close(self, error: BaseException | None, *, on_request: bool = False) -> None:
        """Record the end of the run.

        An `error` on another rank is recorded too, as it may be the cause.
        """
        recorder, self._recorder, self._attempt = self._recorder, None, None
        with self.report_errors_as_gap(0, "the run's end"):
            if recorder:
                recorder.end_run(error, on_request)
            elif isinstance(error, Exception) and (
                counters := RunCounters.load_from(Path(self.hook_config.run))
            ):
                report_event(
                    Path(self.hook_config.run), counters.attempt, build_end_event(error, None)
                )

    def leave_open_at_exit(self) -> None:
        """Skip the exit handler in a process that cannot know why it exits.

        The console log has the cause.
        """
        if self._recorder:
            atexit.unregister(self._recorder._end_at_exit)

    @contextlib.contextmanager
    def report_errors_as_gap(self, step: int, missing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Training must continue after any error.
            if (gap := (step, f"Step {step} lacks {missing}: {error!r}")) not in self.gaps:
                self.gaps.append(gap)
                print_warning(gap[1])

    def _get_recorder(self) -> "_TrainerRecorder":
        assert self._attempt
        if self._recorder is None:
            run = Path(self.hook_config.run)
            selected = select_run(
                self.hook_config, self._attempt.start_step, self._output_directory
            )
            if selected != run:
                self.hook_config = replace(self.hook_config, run=str(selected))
                print_warning(f"{run} holds another model's run, so this is {selected}.")
            self._recorder = _TrainerRecorder(self.hook_config, self._source, self._attempt)
            if selected != run:
                link_sibling(run, selected, self._output_directory)
        return self._recorder


class _TrainerRecorder(Recorder):
    def __init__(self, hook_config: HookConfig, source: str, attempt: Attempt) -> None:
        self._hook_config, self._attempt = hook_config, attempt
        self._rollout_ids_by_key: dict[str, list[int]] = {}
        self._written_signals: dict[int, set[str]] = defaultdict(set)
        """The signals already written for each step, since metrics may arrive after rollouts."""
        self._written_slice_signals: dict[int, set[tuple[str, str]]] = {}
        self._computed_slice_names: dict[int, set[str]] = defaultdict(set)
        """The signals that each step's rollouts gave by slice."""
        is_new, start_step = not run_directory.is_run(Path(hook_config.run)), attempt.start_step
        resume_step = None if is_new and not start_step else start_step
        super().__init__(
            hook_config.run,
            attempt.config,
            source=source,
            resume_step=resume_step,
            slice_by=hook_config.slice_by,
        )
        self._may_evaluate_start = is_new
        if is_new and start_step and not hook_config.parent:
            self._writer.commit_event(
                Event("resume", f"Resumed after step {start_step}.", start_step)
            )
        atexit.unregister(self._close_at_exit)
        atexit.register(self._end_at_exit)

    def write_step(
        self,
        step: ObservedStep,
        metrics: dict[str, float],
        mapped_signals: dict[str, float],
        mapped_slices: _SliceSignals,
    ) -> None:
        """Write `step`. Signals computed from rollouts replace the trainer's multi-step means."""
        if step.number <= self._attempt.start_step and not self._may_evaluate_start:
            return
        with self._lock:
            record = StepRecord(step.number, metrics=dict(metrics), timings=step.timings)
            record.groups = self._parse_groups(step.rollouts, step.number)
            record.eval_groups = self._parse_groups(step.eval_rollouts, step.number)
            record.taken = step.taken
            gradients = self._add_updates(step, record)
            if step.checkpoint:
                record.checkpoint = self._describe_checkpoint(step.checkpoint.absolute())
                checkpoint_fingerprints.save_fingerprint(self.path, step.number, step.checkpoint)
            written_names = self._written_signals[step.number]
            signals = mapped_signals | compute_signals(record)
            if step.policy_version is not None:
                signals["staleness"] = compute_staleness(step.number, step.policy_version)
            record.signals = {
                name: value for name, value in signals.items() if name not in written_names
            }
            record.slice_signals = self._merge_slice_signals(record, mapped_slices)
            if not step.taken:
                for row in self._hook_config.parent.get("inherited_signals", ()):
                    if row["step"] == step.number:
                        name = row.get("slice")
                        values = record.slice_signals.get(name, {}) if name else record.signals
                        values.pop(row["name"], None)
            if gradients:
                updates.save_gradients(self.path, step.number, gradients)
            self._counters.save_to(self.path)
            self._writer.commit_steps(record)
            self._flush_events()
            written_names.update(record.signals)
            self._remember_slice_signals(record)
            if step.taken:
                self._last_step = step.number
                self.set_phase(step.number + 1, "other")

    def set_phase(self, step: int, phase: str) -> None:
        self._writer.set_phase(step, phase)

    def end_run(self, error: BaseException | None, on_request: bool = False) -> None:
        atexit.unregister(self._end_at_exit)
        step = max(self._last_step, 0)
        stop = Event("stop", "Stopped on request.", step, details={"reason": "request"})
        self._close_with(stop if on_request and not error else build_end_event(error, step))

    def _merge_slice_signals(self, record: StepRecord, mapped: _SliceSignals) -> _SliceSignals:
        """Return the slice signals of `record` and of `mapped` that are not written yet.

        A signal that rollouts give by slice is not taken from `mapped` for any slice, since the
        trainer may name its slices by another column.
        """
        computed = compute_slice_signals(record)
        computed_names = self._computed_slice_names[record.step]
        computed_names.update(*computed.values())
        written = self._written_slice_signals.get(record.step, ())
        merged: _SliceSignals = {}
        for source, excluded_names in ((mapped, computed_names), (computed, ())):
            for slice_name, signals in source.items():
                for name, value in signals.items():
                    if name not in excluded_names and (slice_name, name) not in written:
                        merged.setdefault(slice_name, {})[name] = value
        return merged

    def _remember_slice_signals(self, record: StepRecord) -> None:
        """Mark the slice signals of `record` as written. Only recent steps are kept in memory."""
        written = self._written_slice_signals
        written.setdefault(record.step, set()).update(
            (slice_name, name) for slice_name, row in record.slice_signals.items() for name in row
        )
        if len(written) > _MAX_OPEN_STEPS:
            oldest_step = min(written)
            del written[oldest_step]
            self._computed_slice_names.pop(oldest_step, None)

    def _end_at_exit(self) -> None:
        with contextlib.suppress(Exception):
            self.end_run(get_exit_error())

    def _build_attempt(self, start_step: int) -> Attempt:
        return replace(self._attempt, config=self._settings)

    def _build_header(self, source: str) -> RunHeader:
        return replace(super()._build_header(source), **self._hook_config.parent)

    def _add_updates(self, step: ObservedStep, record: StepRecord) -> list[dict[str, Any]]:
        """Add the updates of `step` to `record`, and return their loss gradients.

        A batch may serve several steps, so its rollout keys are kept until the next batch.
        """
        if record.groups:
            self._rollout_ids_by_key = defaultdict(list)
            prompts = {r.rollout_id: g.prompt_token_ids for g in record.groups for r in g.rollouts}
            for r in list_rollouts(record.groups, kept_only=True):
                advantage = r.means.get("advantage", 0.0) if r.advantage is None else r.advantage
                key = updates.compute_rollout_key(prompts[r.rollout_id], r.token_ids, advantage)
                self._rollout_ids_by_key[key].append(r.rollout_id)
        gradients = []
        for observed_update in step.updates:
            index = sum(update.model == observed_update.model for update in record.updates)
            index_fields: dict[str, Any] = {"update_index": index}
            rows = [
                row | index_fields
                for row in observed_update.rows
                if row["key"] in self._rollout_ids_by_key
            ]
            for row in rows:  # Rollouts with equal keys are identical for the loss.
                rollout_ids = self._rollout_ids_by_key[row["key"]]
                row["rollout_id"] = rollout_ids[0]
                rollout_ids.append(rollout_ids.pop(0))
            rows = rows if len(rows) == len(observed_update.rows) else []
            ids = list(dict.fromkeys(row["rollout_id"] for row in rows)) or None
            fields: Any = {
                "loss": None,
                "grad_norm": observed_update.grad_norm,
                "lr": observed_update.lr,
            }
            record.updates.append(
                Update(index, observed_update.model, **fields | {"rollout_ids": ids})
            )
            if observed_update.lr_from_weights is not None and observed_update.model == "policy":
                record.metrics[EFFECTIVE_LR_METRIC] = observed_update.lr_from_weights
            gradients += rows
        return gradients

    def _describe_checkpoint(self, path: Path) -> SavedCheckpoint:
        size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
        stored_path = path.relative_to(self.path) if path.is_relative_to(self.path) else path
        return SavedCheckpoint(str(stored_path), size, "schedule")


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and tuple(getattr(value, "shape", ())) in ((), (1,))


def _collect_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
