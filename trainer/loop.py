"""The training loop."""

import math
import shutil
from contextlib import ExitStack

from rollscope.records import Event, StepRecord
from store.write.writer import RunWriter
from trainer.launch_spec import LaunchSpec
from trainer.optimization.advantage_estimation import assign_scores, mask_truncated
from trainer.optimization.warmup import run_warmup
from trainer.replay.gradient_monitor import GradientMonitor
from trainer.replay.restore import replay_updates_to_step
from trainer.rollouts.collection import CollectedBatch, format_failure_warnings
from trainer.runtime.components import TrainerComponents
from trainer.runtime.processes import DistributedContext
from trainer.runtime.run_log import RunLog
from trainer.runtime.slurm import SlurmTimeLimit
from trainer.runtime.state import RandomStream, seed_globals
from trainer.runtime.stop_signals import StepAbandoned, StepWatchdog, StopRequest, StopSignals
from trainer.runtime.timers import IntervalTrigger
from trainer.tasks.code_loader import open_recorded_loss
from trainer.web.client import ServiceError


def run_training(plan: LaunchSpec) -> bool:
    """Load and train. Return False if the run stopped because of a failure."""
    processes = DistributedContext(plan.config)
    run = processes.broadcast_from_main(plan.out.absolute())
    with ExitStack() as stack:
        writer = None
        if processes.is_main and plan.resumed_run:  # Before loading, to fail early if it is locked.
            writer = stack.enter_context(RunWriter(run))
        if plan.parent and plan.replay_after_step is not None:
            temporary_directory = run.with_name(f".{run.name}-start")
            stack.callback(shutil.rmtree, temporary_directory, ignore_errors=True)
            with open_recorded_loss(plan.parent) as code:
                plan = replay_updates_to_step(plan, processes, temporary_directory, code)
        components = TrainerComponents(plan, run, processes, stack)
        signals = stack.enter_context(StopSignals())
        processes.gather_items([None])  # No store until every process has loaded.
        if processes.is_main:
            writer = writer or stack.enter_context(RunWriter(run))
        log = stack.enter_context(RunLog(components, plan, run, processes, writer))
        is_complete = TrainingLoop(components, plan, processes, signals, log).run_to_completion()
    processes.close()
    return is_complete


class TrainingLoop:
    def __init__(
        self,
        components: TrainerComponents,
        plan: LaunchSpec,
        processes: DistributedContext,
        signals: StopSignals,
        log: RunLog,
    ) -> None:
        self._components, self._plan, self._processes = components, plan, processes
        self._signals, self._log = signals, log
        self._eval_trigger = IntervalTrigger(components.config.eval, components.epoch)
        self._save_trigger = IntervalTrigger(components.config.checkpoint, components.epoch)
        self._evaluates = components.config.eval.enabled and bool(
            components.collector.validation_rows
        )
        self._gradient_monitor = GradientMonitor(
            components.config, processes, log.run, components.spike_bytes
        )
        self._time_limit = (
            SlurmTimeLimit(components.checkpoint_bytes) if processes.is_main else None
        )
        self._watchdog = StepWatchdog(
            self._stop_from_another_thread, interrupts=processes.count == 1
        )
        self._collecting = False

    def run_step(self) -> StopRequest | None:
        """Run one step. Return the stop, if the run should end early."""
        config = self._components.config
        state = self._components.state
        algorithm = self._components.algorithm
        log, kl_coef = self._log, state.kl_coef
        log.step = state.step + 1
        seed_globals(config.seed, RandomStream.GLOBAL, log.step, self._processes.rank)

        batch = self._collect_batch()
        record = StepRecord(log.step, batch.groups)
        assign_scores(batch.groups, config, state.scores)
        if config.loss.mask_truncated:
            mask_truncated(batch.groups)
        if minibatches := algorithm.split_minibatches(batch.groups, state.step):
            with log.timer.time_phase("sync"):
                self._components.generator.engine.release_memory()
            algorithm.compute_logprobs(batch.groups, len(minibatches), log.timer)
            with log.timer.time_phase("advantages"):
                algorithm.estimate_advantages(batch.groups, state)
            with log.timer.time_phase("update"):
                record.updates = algorithm.run_updates(
                    batch.groups, minibatches, state, self._gradient_monitor.inspect_gradient
                )
        state.step += 1

        record.events = [Event("warning", text, log.step) for text in batch.warnings]
        record.events += self._gradient_monitor.take_events() + _build_skipped_update_events(record)
        stop = self._sync_and_evaluate(record) or batch.stop
        stop = stop or (None if self._is_last_step else self._poll_stop_request())
        self._checkpoint_if_due(record, stop)
        log.commit_step(record, {"kl_coef": kl_coef})
        return stop

    def run_to_completion(self) -> bool:
        with self._watchdog:
            if monitor := self._log.monitor:
                monitor.on_hang = self._abandon_if_requested
            try:
                stop = self._run_steps()
            except (ServiceError, StepAbandoned) as error:
                self._log.stop_between_steps(_convert_to_stop_request(error))
                return False
            finally:
                self._gradient_monitor.finish_writing()
                if monitor:
                    monitor.on_hang = lambda _: None
        return not (stop and stop.is_failure)

    def _run_steps(self) -> StopRequest | None:
        log, monitor = self._log, self._log.monitor
        needs_warmup = self._components.config.warmup.steps and not self._plan.checkpoint
        if needs_warmup and (stop := self._run_warmup()):
            return stop
        self._prepare_first_step()
        if self._is_last_step:  # A server failed after the last update.
            return log.record_event(_build_finish_event(log.step))
        while not (stop := self.run_step()):
            if self._is_last_step:
                return monitor.check_after_last_step() if monitor else None
            # The monitor reads the store, so it checks a step after its commit.
            if stop := self._processes.broadcast_from_main(
                monitor.check_after_step(log.step) if monitor else None
            ):
                log.stop_between_steps(stop)
                break
        return stop

    @property
    def _is_last_step(self) -> bool:
        return self._log.step >= self._components.config.total_steps

    def _sync_and_evaluate(self, record: StepRecord) -> StopRequest | None:
        """Sync weights and evaluate. A failure becomes a stop, so that the update is committed."""
        is_due = self._processes.broadcast_from_main(
            self._eval_trigger.is_due(record.step, self._components.epoch)
        )
        stop = None
        try:
            self._sync_weights(record)
            if self._evaluates and (is_due or self._is_last_step):
                self._run_evaluation(record)
        except (ServiceError, StepAbandoned) as error:
            stop = _convert_to_stop_request(error)
        self._watchdog.cancel_exit()
        return stop

    def _checkpoint_if_due(self, record: StepRecord, stop: StopRequest | None) -> None:
        step, is_last = record.step, self._is_last_step
        if (
            self._processes.broadcast_from_main(
                self._save_trigger.is_due(step, self._components.epoch)
            )
            or stop
            or is_last
        ):
            reason = "final" if is_last else "stop" if stop else "schedule"
            record.checkpoint = self._log.save_checkpoint(reason)
        if stop or is_last:
            self._gradient_monitor.finish_writing()
            record.events += self._gradient_monitor.take_events()
            record.events.append(stop.to_event(step) if stop else _build_finish_event(step))

    def _run_warmup(self) -> StopRequest | None:
        components, log, total = self._components, self._log, self._components.config.warmup.steps
        rows = components.training_rows
        build_demonstrations = components.generator.build_demonstrations
        losses = []
        with log.timer.time_phase("warmup"):
            for loss in run_warmup(
                components.config, components.algorithm, self._processes, rows, build_demonstrations
            ):
                losses.append(round(loss, 3))
                # Reset the phase timer, so a long warmup is not a stall.
                log.show_phase("warmup")
                if len(losses) % max(1, total // 10) == 0:
                    log.print_status(f"warm-up {len(losses)}/{total}  loss {loss:.3g}")
                if request := self._poll_stop_request():
                    text = f"Stopped during the warmup, which restarts on resume. {request.text}"
                    log.record_event(Event("stop", text, 0, details={"reason": request.reason}))
                    return request
        updates = "1 update" if total == 1 else f"{total} updates"
        text = f"Warmed up for {updates}, from loss {losses[0]:.3g} to {losses[-1]:.3g}."
        log.record_event(Event("warmup", text, 0, details={"losses": losses}))
        log.checkpoint_between_steps("warmup")
        return None

    def _prepare_first_step(self) -> None:
        log = self._log
        record = StepRecord(log.step, taken=False)
        self._sync_weights(record)
        if self._evaluates and self._processes.broadcast_from_main(
            self._needs_initial_evaluation(log.step)
        ):
            self._run_evaluation(record)
            log.commit_step(record, {})
        else:
            log.timer.pop_timings()
            for event in record.events:
                log.record_event(event)

    def _needs_initial_evaluation(self, step: int) -> bool:
        settings, run = self._components.config.eval, self._plan.resumed_run
        first = not run or (run.info().fork_step or 0) == step
        is_due = first and (settings.at_start or (settings.before_training and not step))
        evaluation_rows = run and run.rows("SELECT 1 FROM eval_groups WHERE step = ?", [step])
        return (is_due or step == self._components.config.total_steps) and not evaluation_rows

    def _collect_batch(self) -> CollectedBatch:
        log = self._log
        self._collecting = True
        try:
            with self._watchdog.allow_interruption():
                state = self._components.state
                return self._components.collector.collect_batch(state, log.timer, log.show_counts)
        except KeyboardInterrupt:
            if self._processes.count == 1:  # Other ranks may be blocked and unable to save.
                text = "The current step was discarded. Continue with --resume."
                log.stop_between_steps(StopRequest("signal", text))
            raise
        finally:
            self._collecting = False

    def _sync_weights(self, record: StepRecord) -> None:
        with self._log.timer.time_phase("sync"):
            warnings = self._components.generator.engine.sync_weights(record.step)
        record.events += [Event("warning", text, record.step, phase="sync") for text in warnings]

    def _run_evaluation(self, record: StepRecord) -> None:
        with self._log.timer.time_phase("evaluate"), self._watchdog.allow_interruption():
            record.eval_groups = self._components.collector.run_evaluation(record.step)
        failures = format_failure_warnings(record.eval_groups, "validation rollouts")
        record.events += [Event("warning", text, record.step) for text in failures]

    def _poll_stop_request(self) -> StopRequest | None:
        if self._time_limit and self._time_limit.is_near():
            self._signals.limit_is_near = True
        return next(
            filter(None, self._processes.gather_items([self._get_local_stop_request()])), None
        )

    def _get_local_stop_request(self) -> StopRequest | None:
        if name := self._signals.received:
            return StopRequest("signal", f"The trainer received {name}. The run can be resumed.")
        if self._log.stop_requested:
            return StopRequest("request", "A stop was requested. The run can be resumed.")
        if self._signals.limit_is_near:
            return StopRequest("time_limit", "The job is near its time limit. It can be resumed.")
        return None

    def _abandon_if_requested(self, monitor_stop: StopRequest | None) -> None:
        """Abort a hung step if a stop is requested.

        Runs on the monitor thread; never aborts a save.
        """
        stop = monitor_stop or self._get_local_stop_request()
        if stop and self._log.timer.current_phase != "checkpoint":
            self._watchdog.abandon_step(
                StopRequest(stop.reason, f"{stop.text} The hung step was discarded.")
            )

    def _stop_from_another_thread(self, stop: StopRequest) -> None:
        """Record `stop` from another thread. Sharded weights cannot be saved by one rank."""
        if self._collecting and not self._processes.sharded:
            self._log.stop_between_steps(stop)
        else:
            self._log.stop_without_saving(stop)


def _build_finish_event(step: int) -> Event:
    return Event("finish", f"Finished at step {step}.", step)


def _convert_to_stop_request(error: ServiceError | StepAbandoned) -> StopRequest:
    if isinstance(error, StepAbandoned):
        return error.stop
    return StopRequest(
        "service", f"{error} Once the server is available again, continue with --resume."
    )


def _build_skipped_update_events(record: StepRecord) -> list[Event]:
    return [
        Event(
            "warning",
            f"Skipped {u.model} update {u.update_index}: its gradient norm is {u.grad_norm}.",
            record.step,
            phase="update",
        )
        for u in record.updates
        if not math.isfinite(u.grad_norm)
    ]
