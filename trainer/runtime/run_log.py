"""Output of a run's records to the store, checkpoints, the console and W&B."""

import contextlib
import shutil
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from diagnosis import diagnose
from diagnosis.evidence import Evidence
from rollscope import run_directory
from rollscope.records import Event, RunHeader, SavedCheckpoint, StepRecord, get_utc_now
from rollscope.signals.formulas import Scalars
from rollscope.spool.writer import check_unused, report_event
from store import Run
from store.schema.views import CHECKPOINT_REMOVED
from store.write.writer import RunWriter
from trainer.checkpoints import manifest, retention, serialization
from trainer.config import RunConfig, build_config, diff_configs
from trainer.config.operation_settings import CheckpointSettings
from trainer.launch_spec import LaunchSpec
from trainer.reporting.progress import ProgressConsole
from trainer.reporting.scalars import add_scalars, measure_peak_memory
from trainer.reporting.wandb_mirror import WandbMirror
from trainer.runtime.components import TrainerComponents
from trainer.runtime.live_monitor import LiveMonitor
from trainer.runtime.processes import DistributedContext
from trainer.runtime.stop_signals import StopRequest
from trainer.runtime.timers import StepTimer


def find_surplus_checkpoints(run: Run, settings: CheckpointSettings) -> dict[int, Path]:
    """Return the checkpoints of `run` that the retention `settings` delete, by step.

    Step 0, the fork step, pinned checkpoints and each finding's clean checkpoint are protected.
    """
    if len(list((run.path / run_directory.CHECKPOINTS).iterdir())) <= (settings.keep or 2):
        return {}
    with run.snapshot():
        if not (paths := run.checkpoints()):
            return {}
        capacity = retention.compute_disk_capacity(run.path, paths)
        select_steps = partial(
            retention.select_checkpoints_to_delete, list(paths), settings, capacity
        )
        protected_steps = {0, run.info().fork_step}
        if select_steps(protected_steps):  # Skip the slow diagnosis if there is no surplus.
            protected_steps |= {finding.clean_checkpoint for finding in diagnose(run).findings}
    protected_steps |= {step for step, path in paths.items() if (path / manifest.PIN_FILE).exists()}
    return {step: paths[step] for step in select_steps(protected_steps)}


class RunLog:
    """Called identically on every process. Only the main process has a `writer`."""

    def __init__(
        self,
        components: TrainerComponents,
        plan: LaunchSpec,
        run: Path,
        processes: DistributedContext,
        writer: RunWriter | None,
    ) -> None:
        self._components, self._processes, self._writer = components, processes, writer
        self.run, self.timer = run, StepTimer(self.show_phase)
        self._saved_step = self.step = components.state.step
        """The current step."""
        self.monitor: LiveMonitor | None = None
        if writer:
            self._open_store(writer, plan)
        self._attempt = processes.broadcast_from_main(writer.attempt if writer else 0)

    def _open_store(self, writer: RunWriter, plan: LaunchSpec) -> None:
        """Create the store, or start another attempt in it."""
        components, config = self._components, self._components.config
        for snapshot in plan.code_snapshots.values():
            snapshot.save_to_run(self.run)
        if plan.resumed_run:
            run_id = plan.resumed_run.info().run_id
            writer.resume_run(components.attempt)
        else:
            check_unused(self.run)
            run_id = writer.create_run(
                _build_run_header(self.run, plan, config), components.attempt
            )
        self._pruner = ThreadPoolExecutor(max_workers=1)
        self._console = ProgressConsole(plan.start_step, config.total_steps)
        self.print_status(f"Recording to {plan.out}. Watch it with: rollscope ui {plan.out}")
        steps = range(plan.start_step + 1, config.total_steps + 1)
        epoch = components.collector.order.steps_per_epoch
        sizes = (components.checkpoint_bytes, components.spike_bytes)
        disk = retention.format_disk_note(
            retention.estimate_disk_usage(config, steps, epoch, *sizes), self.run
        )
        for note in (*components.notes, disk):
            self.print_status(str(note))
        for note in (*plan.notes, *components.notes, disk):
            if note.kind == "warning":
                writer.commit_event(Event("warning", note.text, plan.start_step, phase="start"))
        self._wandb = WandbMirror(config, self.run, run_id, writer.attempt, self._record_warning)
        self.monitor = LiveMonitor(
            config.guards, self.run, self.record_event, self._wandb.get_alert_sinks()
        )

    def __enter__(self) -> "RunLog":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error:
            self._record_failure(error)
        if self.monitor:
            self.monitor.close()
            self._pruner.shutdown()
            self._console.close()
            self._wandb.close(failed=error is not None)

    @property
    def stop_requested(self) -> bool:
        return self._writer is not None and self._writer.stop_requested

    def commit_step(self, record: StepRecord, base_signals: Scalars) -> None:
        """Commit `record`. The commit's duration counts as the next step's `record` phase."""
        peaks = self._processes.gather_items([measure_peak_memory()]) if record.taken else [{}]
        base_signals = base_signals | {
            name: max(peak.get(name) or 0 for peak in peaks) for name in peaks[0]
        }
        timings, record.finished_at = self.timer.pop_timings(), get_utc_now()
        record.timings = timings if record.taken or not record.step else {}
        if not self._writer:
            return
        with self.timer.time_phase("record"):
            add_scalars(record, base_signals, self._components.config.kl.placement != "loss")
            self._writer.commit_steps(record)
            self._wandb.log_step(record)
            self._console.show_step(record)
            for event in record.events:
                self._print_event(event)
            if record.checkpoint:  # Pruning reads the store, so it runs in the background.
                self._pruner.submit(self._prune_checkpoints, self._writer)

    def save_checkpoint(self, reason: str) -> SavedCheckpoint | None:
        """Save a checkpoint. Call before its commit, so the store never lists a missing one."""
        components, self._saved_step = self._components, self._components.state.step
        path = manifest.get_checkpoint_path(self.run, self._saved_step)
        with self.timer.time_phase("checkpoint"):
            serialization.save_checkpoint(
                path, components.algorithm, components.state, components.config, self._processes
            )
            return manifest.describe_checkpoint(path, reason) if self._writer else None

    def checkpoint_between_steps(self, reason: str) -> None:
        if (checkpoint := self.save_checkpoint(reason)) and self._writer:
            self._writer.add_checkpoint(self._saved_step, checkpoint)

    def stop_between_steps(self, stop: StopRequest) -> None:
        """Stop at the last completed step. The discarded step has changed no weight or counter."""
        step, phase = self._components.state.step, self.timer.current_phase
        if step != self._saved_step:
            self.checkpoint_between_steps("stop")
        self.record_event(stop.to_event(step, phase))

    def stop_without_saving(self, stop: StopRequest) -> None:
        text = f"Stopped in step {self.step}, without a new checkpoint. {stop.text}"
        self.record_event(replace(stop.to_event(self.step, self.timer.current_phase), message=text))

    def record_event(self, event: Event) -> None:
        if self._writer:
            self._writer.commit_event(event)
            self._print_event(event)

    def print_status(self, text: str) -> None:
        if self._writer:
            self._console.print_status(text)

    def show_counts(self, accepted: int, rejected: int, running: int) -> None:
        if self._writer:
            self._writer.set_counts(self.step, accepted, rejected, running)

    def show_phase(self, phase: str) -> None:
        if self._writer:
            self._writer.set_phase(self.step, phase)
            self._console.show_phase(phase)

    def _record_failure(self, error: BaseException) -> None:
        """Record `error` from this rank, since the others may be blocked in a collective."""
        location = (self.step, self._processes.rank, self.timer.current_phase)
        event = Event("stop", "Interrupted during a step.", *location, details={"reason": "signal"})
        if not isinstance(error, KeyboardInterrupt):
            name, trace = type(error).__name__, "".join(traceback.format_exception(error))
            reason = {"reason": "diverged"} if isinstance(error, FloatingPointError) else {}
            details = {"type": name, "traceback": trace, **reason, **measure_peak_memory()}
            event = Event("exception", f"{name}: {error}", *location, details=details)
        with contextlib.suppress(OSError):  # The disk may be full.
            report_event(self.run, self._attempt, event)

    def _prune_checkpoints(self, writer: RunWriter) -> None:
        try:
            surplus = find_surplus_checkpoints(Run(self.run), self._components.config.checkpoint)
            for step, path in surplus.items():
                writer.commit_event(Event(CHECKPOINT_REMOVED, f"Removed checkpoint {step}.", step))
                shutil.rmtree(path)
        except Exception as error:  # The executor would swallow it.
            self._record_warning(f"Cannot delete old checkpoints: {error}")

    def _record_warning(self, text: str) -> None:
        self.record_event(Event("warning", text, self._components.state.step))

    def _print_event(self, event: Event) -> None:
        self.print_status(f"warning: {event.message}" if event.kind == "warning" else event.message)


def _build_run_header(run: Path, plan: LaunchSpec, config: RunConfig) -> RunHeader:
    header = RunHeader(run.resolve().name, config.to_dict())
    if plan.parent:
        parent = plan.parent.info()
        header.parent_run_id, header.parent_name = parent.run_id, parent.name
        header.fork_step = plan.start_step
        header.changes = diff_configs(build_config(parent.config), config) | plan.code_changes
    if plan.parent and plan.start_step:
        rows = Evidence(plan.parent).select_inherited_signals(plan.start_step)
        repeated_step = plan.start_step if config.eval.at_start else None
        header.inherited_signals = [
            row
            for row in rows
            if not (row["step"] == repeated_step and row["name"].startswith("eval_"))
        ]
    if plan.parent and plan.checkpoint:
        header.checkpoint = manifest.copy_checkpoint(plan.checkpoint, run, plan.start_step)
    return header
