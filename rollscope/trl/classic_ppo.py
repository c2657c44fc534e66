"""Records TRL's classic `PPOTrainer`, up to 0.11, whose loop is in the user's script."""

import atexit
import sys
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.hooks.hook_config import HookConfig
from rollscope.hooks.phase_timer import PhaseTimer
from rollscope.hooks.session import ObservedStep, RecordingSession
from rollscope.trl.classic_ppo_batches import GenerationSettings, PpoBatchCollector

_ESTIMATORS = {"kl": "k1", "mse": "k2"}
_UNKNOWN_SAMPLING = (
    "The script does not generate through the trainer or its model, so the settings of sampling "
    "are unknown, and padding cannot be told from sampled tokens."
)
_CANNOT_STOP = (
    "A stop was requested, but the script controls the training loop. Terminate the command "
    "instead."
)


def patch_module(module: ModuleType, hook_config: HookConfig) -> None:
    """Patch the classes rather than instances, since scripts copy and pickle their models."""
    trainer_class = getattr(module, "PPOTrainer", None)
    if not hasattr(trainer_class, "batched_forward_pass"):  # The later trainer with the same name.
        return
    listeners: WeakKeyDictionary[Any, _PpoListener] = WeakKeyDictionary()

    def initialize_trainer(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        try:
            policy = trainer.accelerator.unwrap_model(trainer.model)
            listeners[trainer] = listeners[policy] = _PpoListener(hook_config, trainer.tokenizer)
            hook_config.mark_attached()
        except Exception as error:
            print(f"rollscope: only the console is recorded: {error!r}", file=sys.stderr)

    def dispatch_call(method: Any, original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        if listener := listeners.get(owner):
            return method(listener, partial(original, owner), owner, *args, **kwargs)
        return original(owner, *args, **kwargs)

    wrap_attribute(trainer_class, "__init__", initialize_trainer)
    for name in ("step", "batched_forward_pass", "compute_rewards", "compute_advantages", "loss"):
        if hasattr(trainer_class, name):
            wrap_attribute(trainer_class, name, partial(dispatch_call, getattr(_PpoListener, name)))
    for model in module.SUPPORTED_ARCHITECTURES:
        wrap_attribute(model, "generate", partial(dispatch_call, _PpoListener.generate))


class _PpoListener:
    """Each public method wraps the trainer's or the model's method of the same name."""

    _last_active: "_PpoListener | None" = None

    def __init__(self, hook_config: HookConfig, tokenizer: Any) -> None:
        self._recording = RecordingSession(hook_config, "trl-ppo")
        self._generation = GenerationSettings()
        self._timer = PhaseTimer(lambda phase: self._recording.set_phase(self._step_number, phase))
        self._batch, self._step_number = PpoBatchCollector(tokenizer), 1
        self._has_begun = self._in_step = False

    def generate(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        _PpoListener._last_active = self
        with self._report_errors_as_gap("its sampling settings"):
            self._generation.record_call(model.pretrained_model.generation_config, kwargs)
        with self._timer.time_phase("generate"):
            return original(*args, **kwargs)

    def step(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        _PpoListener._last_active, generation = self, self._generation.pop_settings()
        if not self._has_begun:
            self._begin_recording(trainer, generation)
        with self._report_errors_as_gap("its rollouts"):
            self._batch.begin_step(generation, *args, **kwargs)
        self._in_step = True
        try:
            with self._timer.time_phase("update"):
                stats = original(*args, **kwargs)
        finally:
            self._in_step = False
        self._commit_step(stats)
        return stats

    def batched_forward_pass(self, original: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        """A step scores its whole batch under the policy and then the reference."""
        if not self._in_step or len(self._batch.passes) >= 2:
            return original(*args, **kwargs)
        with self._timer.time_phase("reference" if self._batch.passes else "old_policy"):
            result = original(*args, **kwargs)
        return self._notify_listener(self._batch.on_logprobs, result, *args, **kwargs)

    def compute_rewards(self, original: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        return self._notify_listener(self._batch.on_rewards, original(*args, **kwargs))

    def compute_advantages(self, original: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        with self._timer.time_phase("advantages"):
            return self._notify_listener(self._batch.on_advantages, original(*args, **kwargs))

    def loss(self, original: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        return self._notify_listener(
            self._batch.on_loss, original(*args, **kwargs), *args, **kwargs
        )

    def _notify_listener(self, listener: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_step:
            with self._report_errors_as_gap("some of its token metrics"):
                listener(result, *args, **kwargs)
        return result

    def _begin_recording(self, trainer: Any, generation: dict[str, Any]) -> None:
        self._has_begun = True
        with self._report_errors_as_gap("its settings"):
            settings = vars(trainer.config) | {
                f"generation_kwargs.{name}": value for name, value in generation.items()
            }
            penalty = settings.get("kl_penalty", "kl")
            policy = trainer.accelerator.unwrap_model(trainer.model).pretrained_model
            extra_config = {
                "model": {"name": policy.name_or_path},
                "kl": {"estimator": _ESTIMATORS.get(penalty, penalty), "placement": "reward"},
                "loss": {"temperature": 1.0} if "temperature" in generation else {},
            }
            if trainer.accelerator.is_main_process:
                self._recording.begin_attempt(settings, 0, extra_config)
        # Registered after the recorder's handler, so that it runs first.
        atexit.register(self._end_recording)
        if not generation:
            self._recording.warn_once(_UNKNOWN_SAMPLING)

    def _commit_step(self, stats: Any) -> None:
        recording = self._recording
        shards: list[Any] = [(self._pop_rollouts(), recording.gaps)]
        if dist.is_available() and dist.is_initialized():
            local_shard, shards = shards[0], [None] * dist.get_world_size()
            dist.all_gather_object(shards, local_shard)
            gaps = dict.fromkeys(gap for _, shard_gaps in shards for gap in shard_gaps)
            recording.gaps = [] if dist.get_rank() else list(gaps)
        rollouts = _assign_separate_groups([rollout for shard, _ in shards for rollout in shard])
        recording.commit_step(
            ObservedStep(self._step_number, stats, rollouts, timings=self._timer.pop_timings())
        )
        self._step_number += 1
        if recording.stop_requested:
            recording.warn_once(_CANNOT_STOP)

    def _pop_rollouts(self) -> list[dict[str, Any]]:
        with self._report_errors_as_gap("its rollouts"):
            rollouts = self._batch.pop_rollouts()
            if self._batch.warning:
                self._recording.warn_once(self._batch.warning)
            return rollouts
        return []

    def _end_recording(self) -> None:
        """End the recording at interpreter exit. A step that crashed is committed as evidence."""
        error = getattr(sys, "last_value", None) if _PpoListener._last_active is self else None
        if error and (rollouts := _assign_separate_groups(self._pop_rollouts())):
            self._recording.commit_step(
                ObservedStep(self._step_number, rollouts=rollouts, taken=False)
            )
        self._recording.close(error)

    def _report_errors_as_gap(self, missing: str) -> Any:
        return self._recording.report_errors_as_gap(self._step_number, missing)


def _assign_separate_groups(rollouts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give each of `rollouts` its own group, since PPO does not compare responses to a prompt."""
    return [rollout | {"group_id": str(index)} for index, rollout in enumerate(rollouts)]
