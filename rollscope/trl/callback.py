"""Records a TRL GRPO or RLOO run: metrics, rollouts, log-probabilities, updates and timings."""

import atexit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback

from rollscope import run_directory
from rollscope.errors import InputError
from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.hooks.hook_config import HookConfig
from rollscope.hooks.optimizers import EffectiveLrProbe
from rollscope.hooks.phase_timer import PhaseTimer
from rollscope.hooks.session import ObservedStep, RecordingSession
from rollscope.hooks.updates import ObservedUpdate
from rollscope.hooks.validation_sets import assign_set_slices
from rollscope.recorder import get_exit_error
from rollscope.spool.writer import check_unused
from rollscope.trl.async_batches import AsyncBatchCollector
from rollscope.trl.batches import TrlBatchCollector
from rollscope.trl.collector import BatchCollector
from rollscope.trl.swift import SwiftBatchCollector

_PHASES = {"training_step": "update", "evaluate": "evaluate", "_save_checkpoint": "checkpoint"}
_SCORING_METHOD = "_get_per_token_logps_and_entropies"


class RollscopeCallback(TrainerCallback):
    """Add it with `trainer.add_callback(RollscopeCallback(trainer, "runs/mine"))`.

    TRL passes no batches to callbacks, so this one also wraps some of the trainer's methods. It
    runs no forward pass, and a recording error never stops training. `slice_by` names the dataset
    column that holds each row's slice.
    """

    def __init__(
        self, trainer: Any, out: str | Path | HookConfig, *, slice_by: str | None = None
    ) -> None:
        collector_class, mapping_name = _select_adapter(trainer)
        self._trainer = trainer
        self._batches = collector_class(trainer, self._report_errors_as_gap)
        if absent := [name for name in self._batches.get_listeners() if not hasattr(trainer, name)]:
            raise InputError(
                f"{type(trainer).__name__} has no {absent[0]}, so it is not a supported "
                "GRPOTrainer. Record its console output with rollscope record instead."
            )
        self._is_under_record = isinstance(out, HookConfig)
        self._hook_config = (
            out
            if isinstance(out, HookConfig)
            else HookConfig(str(Path(out).expanduser().absolute()), {"slice_by": slice_by})
        )
        self._recording = RecordingSession(self._hook_config, mapping_name)
        self._timer = PhaseTimer(lambda phase: self._recording.set_phase(self._step.number, phase))
        self._step, self._update = ObservedStep(0, taken=False), ObservedUpdate()
        self._eval_sets: dict[str, list[dict[str, Any]]] = {}
        self._eval_set_name = ""
        self._lr_probe: EffectiveLrProbe | None = None
        self._training = self._stopped = self._is_lr_measured = False
        self._batches.attach_to_trainer()
        for name, listener in self._batches.get_listeners().items():
            wrap_attribute(trainer, name, partial(self._call_with_listener, listener))
        for name, phase in (_PHASES | self._batches.PHASES).items():
            if hasattr(trainer, name):
                wrap_attribute(trainer, name, partial(self._call_timed, phase))
        if hasattr(trainer, _SCORING_METHOD):
            wrap_attribute(trainer, _SCORING_METHOD, self._call_scoring_timed)
        wrap_attribute(trainer, "evaluate", self._name_eval_set)
        wrap_attribute(trainer, "_maybe_log_save_evaluate", self._after_update)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._training, self._step = True, ObservedStep(state.global_step, taken=False)
        atexit.register(self._end_at_exit)
        if not state.is_world_process_zero:
            return
        if not (self._is_under_record or run_directory.is_run(Path(self._hook_config.run))):
            check_unused(Path(self._hook_config.run), resumable=False)
        with self._recording.report_errors_as_gap(state.global_step + 1, "its settings"):
            model = self._trainer.model
            implied_settings = self._recording.mapper.get_implied_settings("kl_token")
            extra_config = {
                "steps": state.max_steps,
                "model": {"name": model.name_or_path},
                **implied_settings,
            }
            frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
            launch_details = {"lora": True} if hasattr(model, "peft_config") else {"frozen": frozen}
            self._recording.begin_attempt(
                args.to_dict(), state.global_step, extra_config, **launch_details
            )

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._open_step()
        self._update = ObservedUpdate()
        with self._report_errors_as_gap("its learning rate"):
            self._update.lr = float(self._trainer.optimizer.param_groups[0]["lr"])
            if self._update.lr and not self._is_lr_measured:
                self._lr_probe = EffectiveLrProbe(self._trainer.optimizer)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The step's metrics, evaluation and checkpoint come after this."""
        recording, rows = self._recording, []
        self._batches.finish_step()
        with self._report_errors_as_gap("its learning rate"):
            probe, self._lr_probe = self._lr_probe, None
            self._update.lr_from_weights = probe.finish_measurement() if probe else None
            self._is_lr_measured |= self._update.lr_from_weights is not None
        with self._report_errors_as_gap("its entropies"):
            rows = self._batches.pop_gradients()
        self._step.policy_version = self._batches.pop_policy_version()
        local_result = (
            self._batches.pop_rollouts(True),
            rows,
            recording.gaps,
            recording.stop_requested,
        )
        rollouts, rows, gaps, stops = zip(*gather_object([local_result]), strict=True)
        recording.gaps = (
            list(dict.fromkeys(_concatenate_lists(gaps))) if state.is_world_process_zero else []
        )
        self._update.rows = _concatenate_lists(rows)
        self._step.rollouts, self._step.updates = _concatenate_lists(rollouts), [self._update]
        self._step.taken, self._stopped = True, any(stops)
        if self._stopped:
            control.should_save = control.should_training_stop = True
        if self._batches.warning:
            recording.warn_once(self._batches.warning)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training:
            with self._report_errors_as_gap("the entropies of its evaluation"):
                self._batches.pop_gradients()
            rollouts = gather_object(self._batches.pop_rollouts(False))
            self._eval_sets.setdefault(self._eval_set_name, []).extend(rollouts)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._step.metrics |= kwargs.get("logs") or {}

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._step.checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.end_recording(None)

    def end_recording(self, error: BaseException | None) -> None:
        """End the recording. After an `error`, the open step keeps this process's rollouts."""
        if self._training:
            atexit.unregister(self._end_at_exit)
            if error:
                self._step.rollouts += self._batches.pop_rollouts(True)
            self._commit_step()
            self._training = False
            self._recording.close(error, on_request=self._stopped)

    def _end_at_exit(self) -> None:
        self.end_recording(get_exit_error())

    def _name_eval_set(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """For a dictionary of datasets, `evaluate` calls itself with the prefix `eval_NAME`."""
        prefix = kwargs.get("metric_key_prefix", args[2] if len(args) > 2 else "eval")
        self._eval_set_name = "" if prefix == "eval" else str(prefix).removeprefix("eval_")
        return original(*args, **kwargs)

    def _after_update(self, original: Any, loss: Any, norm: Any, *args: Any, **kwargs: Any) -> Any:
        """Capture the gradient `norm` of every step, including steps that TRL does not log."""
        with self._report_errors_as_gap("its gradient norm"):
            self._update.grad_norm = None if norm is None else float(norm)
        result = original(loss, norm, *args, **kwargs)
        self._commit_step()
        return result

    def _open_step(self) -> None:
        """Open the next step, unless it is open since the trainer waited for its rollouts."""
        number = self._trainer.state.global_step + 1
        if self._step.number != number:
            self._commit_step()
            self._timer.pop_timings()
            self._step = ObservedStep(number, taken=False)

    def _commit_step(self) -> None:
        """Commit the open step. Later data, such as the run's summary, is added to that step."""
        step, self._step = self._step, ObservedStep(self._step.number, taken=False)
        step.timings = self._timer.pop_timings() if step.taken else {}
        eval_sets, self._eval_sets = self._eval_sets, {}
        with self._report_errors_as_gap("its evaluation"):
            step.eval_rollouts = assign_set_slices(eval_sets, self._hook_config.slice_by)
        if step.taken or step.metrics or step.rollouts or step.checkpoint:
            self._recording.commit_step(step)

    def _call_with_listener(
        self, listener: Callable[..., None], original: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(*args, **kwargs)
        if self._training:
            with self._report_errors_as_gap("some of its rollouts"):
                listener(result, *args, **kwargs)
        return result

    def _call_timed(self, phase: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        if phase == "wait" and self._training:  # It precedes `on_step_begin`.
            self._open_step()
        with self._timer.time_phase(phase):
            return original(*args, **kwargs)

    def _call_scoring_timed(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        phase = "reference" if model is getattr(self._trainer, "ref_model", None) else "old_policy"
        with self._timer.time_phase("update" if torch.is_grad_enabled() else phase):
            return original(model, *args, **kwargs)

    def _report_errors_as_gap(self, missing: str) -> Any:
        return self._recording.report_errors_as_gap(self._step.number, missing)


def _select_adapter(trainer: Any) -> tuple[type[BatchCollector], str]:
    """Return the collector class and the name of the metric mapping for `trainer`."""
    bases = type(trainer).__mro__
    if any(base.__module__.startswith("swift.") for base in bases):
        return SwiftBatchCollector, "ms-swift"
    if any(base.__module__ == "trl.trainer.async_grpo_trainer" for base in bases):
        return AsyncBatchCollector, "trl"
    is_rloo = any("RLOO" in base.__name__ for base in bases)
    return TrlBatchCollector, "trl-rloo" if is_rloo else "trl"


def _concatenate_lists(lists: Any) -> list[Any]:
    return [item for part in lists for item in part]
