"""Records each step of verl's default trainer, from its TaskRunner process."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from omegaconf import OmegaConf

from rollscope.errors import InputError
from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.hooks.hook_config import HookConfig
from rollscope.hooks.phase_timer import PhaseTimer
from rollscope.hooks.session import ObservedStep, RecordingSession
from rollscope.hooks.updates import ObservedUpdate
from rollscope.trees import flatten_tree
from rollscope.verl import agent_loop, worker
from rollscope.verl.batches import TrajectoryReader
from rollscope.verl.prompts import FAILURE_REASON, DispatchedPrompts

_PHASES = {
    "prepare_step": "generate",
    "_compute_reward_colocate": "reward",
    "_compute_old_log_prob": "old_policy",
    "_compute_values": "old_policy",
    "_compute_ref_log_prob": "reference",
    "_compute_advantage": "advantages",
    "_update_critic": "update",
    "_update_actor": "update",
    "_save_checkpoint": "checkpoint",
    "_validate": "evaluate",
    "on_step_end": "sync",
}
_DROP_REASONS = ("stale", "zero_variance", FAILURE_REASON)
"""In the order of the replay buffer's `eviction_reasons`."""


def patch_module(module: ModuleType, hook_config: HookConfig) -> None:
    """Patch the trainer, and the agent loops, whose workers import its package too."""
    hook_config.mark_attached()
    wrap_attribute(module.PPOTrainer, "fit", partial(_fit_with_recording, module, hook_config))
    agent_loop.patch_classes(hook_config)


def _fit_with_recording(
    module: ModuleType,
    hook_config: HookConfig,
    original: Any,
    trainer: Any,
    agent_loop_manager: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    config: Any = OmegaConf.to_container(trainer.config, resolve=True)
    settings = flatten_tree(config)
    # It names a dataset column, which would be redacted from the log as an API key.
    settings.pop("distillation.teacher_key", None)
    for key, value in hook_config.overrides.items():
        if settings.get(key, value) != value:
            raise InputError(f"verl has {key}={settings[key]!r}, but the fork requested {value!r}.")
    if hook_config.until:  # The learning rate schedule is already built.
        trainer.total_training_steps = min(hook_config.until, trainer.total_training_steps)
    recording, error = RecordingSession(hook_config, "verl"), None
    listener = _VerlListener(trainer, recording)
    with recording.report_errors_as_gap(trainer.global_steps + 1, "its rollouts"):
        listener.begin_recording(module, settings, agent_loop_manager)
    try:
        return original(trainer, agent_loop_manager, *args, **kwargs)
    except BaseException as raised:
        error = raised
        raise
    finally:
        listener.end_recording(error)


class _VerlListener:
    def __init__(self, trainer: Any, recording: RecordingSession) -> None:
        self._trainer, self._recording = trainer, recording
        self._step = ObservedStep(trainer.global_steps, taken=False)
        self._timer = PhaseTimer(lambda phase: recording.set_phase(self._step.number, phase))
        self._updates_directory = worker.get_updates_directory(recording.hook_config)
        self._drop_reasons: dict[str, str] = {}
        self._validation_tags: dict[str, Any] = {}
        self._failed_rollouts: dict[str, list[dict[str, Any]]] = {"train": [], "val": []}
        self._sampled_at: float | None = None
        self._is_asynchronous = self._ended = self._stopped = False

    def begin_recording(
        self, module: ModuleType, settings: dict[str, Any], agent_loop_manager: Any
    ) -> None:
        trainer, buffer = self._trainer, self._trainer.replay_buffer
        placement = "reward" if settings.get("algorithm.use_kl_in_reward") else "loss"
        extra_config = {"steps": trainer.total_training_steps, "kl": {"placement": placement}}
        if placement == "reward":
            extra_config["kl"]["estimator"] = {"kl": "k1"}.get(
                settings["algorithm.kl_penalty"], "k3"
            )
        self._recording.begin_attempt(settings, trainer.global_steps, extra_config)
        self._is_asynchronous = trainer.trainer_mode != "sync"
        self._batches = TrajectoryReader(trainer)
        self._prompts = DispatchedPrompts(trainer.config, self._recording.hook_config)
        on_dispatch = partial(self._notify_before, self._prompts.add_batch)
        wrap_attribute(agent_loop_manager, "generate_sequences", on_dispatch)
        wrap_attribute(module.Tracking, "log", partial(self._notify_after, self._on_log))
        wrap_attribute(module.tq, "kv_clear", partial(self._notify_before, self._on_clear))
        wrap_attribute(
            buffer, "_evict_terminal_groups", partial(self._notify_before, self._on_evict)
        )
        wrap_attribute(buffer, "_clear_groups", partial(self._notify_before, self._on_drop))
        wrap_attribute(buffer, "sample", partial(self._notify_after, self._on_sample))
        wrap_attribute(buffer, "_materialize_batch", partial(self._notify_before, self._on_select))
        phase = "wait" if self._is_asynchronous else "generate"
        for name in ("sample", "wait_for_sampleable"):
            if hasattr(buffer, name):
                wrap_attribute(buffer, name, partial(self._call_timed, phase))
        for name, listener in (
            ("on_step_begin", self._on_step_begin),
            ("_compute_advantage", self._on_advantages),
            ("_update_critic", self._on_update),
            ("_update_actor", self._on_update),
            ("_save_checkpoint", self._on_save),
        ):
            if name in _PHASES:
                wrap_attribute(trainer, name, partial(self._call_timed, _PHASES[name]))
            wrap_attribute(trainer, name, partial(self._notify_after, listener))
        for name in _PHASES.keys() - vars(trainer).keys():
            wrap_attribute(trainer, name, partial(self._call_timed, _PHASES[name]))

    def end_recording(self, error: BaseException | None) -> None:
        """End the recording. After an `error`, the open step keeps its rollouts as evidence."""
        self._ended = True
        if self._step.rollouts or self._step.updates or self._failed_rollouts["train"]:
            self._commit_step(self._step)
        self._recording.close(error, on_request=self._stopped)

    def _on_step_begin(self, _: None) -> None:
        self._step = ObservedStep(self._trainer.global_steps, taken=False)
        self._timer.pop_timings()

    def _on_evict(self, global_steps: int, partition_id: str, eviction_reasons: Any) -> None:
        pairs = zip(_DROP_REASONS, eviction_reasons, strict=False)
        self._drop_reasons = {uid: reason for reason, uids in pairs for uid in uids}

    def _on_drop(self, partition_id: str, uids: set[str]) -> None:
        tags = self._trainer.replay_buffer.partitions[partition_id]
        if partition_id == "train":
            for reason in (*_DROP_REASONS, "surplus"):
                matching_uids = {
                    uid for uid in uids if self._drop_reasons.get(uid, "surplus") == reason
                }
                dropped_tags = {
                    key: tag for key, tag in tags.items() if key.split("_")[0] in matching_uids
                }
                self._step.rollouts += self._batches.read_rollouts(
                    dropped_tags, partition_id, reason, self._get_dequeue_time()
                )
            self._on_select(partition_id, uids, tags)

    def _on_select(self, partition_id: str, uids: Any, tags: dict[str, Any]) -> None:
        """Keep the episodes of the groups `uids` that raised, and so have no key in `tags`."""
        failed_uids = self._trainer.replay_buffer.failure_keys[partition_id].intersection(uids)
        episode_keys = {key.rpartition("_")[0] for key in tags} if failed_uids else set()
        for uid in sorted(failed_uids):
            self._failed_rollouts[partition_id] += self._prompts.list_failed_rollouts(
                uid, partition_id, episode_keys
            )

    def _on_sample(self, result: Any, **_: Any) -> None:
        self._sampled_at = self._get_dequeue_time()
        if result[0].partition_id == "val":
            self._validation_tags |= _get_tags(result[0])

    def _get_dequeue_time(self) -> float | None:
        """Return None in synchronous mode, where a rollout waits only for the rest of its batch."""
        return time.time() if self._is_asynchronous else None

    def _on_clear(self, keys: list[str], partition_id: str) -> None:
        """Read validation rollouts, whose rewards are set only just before they are deleted."""
        tags = {key: self._validation_tags.pop(key) for key in keys if key in self._validation_tags}
        self._step.eval_rollouts += self._batches.read_rollouts(tags, partition_id)

    def _on_advantages(self, result: Any, batch: Any, **_: Any) -> None:
        self._step.rollouts += self._batches.read_rollouts(
            _get_tags(batch), batch.partition_id, dequeued_at=self._sampled_at
        )

    def _on_update(self, *_: Any, **__: Any) -> None:
        """Merge the rows that each data-parallel rank wrote for each update."""
        by_number: dict[str, ObservedUpdate] = {}
        for file in sorted(self._updates_directory.glob("*.parquet")):
            shard = ObservedUpdate.load_parquet(file)
            file.unlink()
            if (merged_shard := by_number.setdefault(file.name.split("-")[0], shard)) is not shard:
                merged_shard.rows += shard.rows
        self._step.updates += by_number.values()

    def _on_save(self, _: None) -> None:
        directory = self._trainer.config.trainer.default_local_dir
        self._step.checkpoint = Path(directory, f"global_step_{self._trainer.global_steps}")

    def _on_log(self, _: None, tracking: Any, data: Any, step: int, backend: Any = None) -> None:
        trainer, current_step = self._trainer, self._step
        current_step.metrics, current_step.taken = dict(data), "training/global_step" in data
        if current_step.taken and self._recording.stop_requested:
            self._stopped, trainer.total_training_steps = True, step
            if not current_step.checkpoint:
                trainer._save_checkpoint()
        current_step.timings = self._timer.pop_timings() if current_step.taken else {}
        self._step = ObservedStep(step, taken=False)
        self._commit_step(current_step)

    def _commit_step(self, step: ObservedStep) -> None:
        """Failed episodes go last, since a group takes its prompt from its first rollout."""
        failed, self._failed_rollouts = self._failed_rollouts, {"train": [], "val": []}
        with self._recording.report_errors_as_gap(step.number, "its dataset rows"):
            step.rollouts = self._prompts.attach_rows(step.rollouts + failed["train"])
            step.eval_rollouts = self._prompts.attach_rows(step.eval_rollouts + failed["val"])
        self._recording.commit_step(step)

    def _notify_before(
        self, listener: Callable[..., None], original: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._notify_listener(listener, *args, **kwargs)
        return original(*args, **kwargs)

    def _notify_after(
        self, listener: Callable[..., None], original: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(*args, **kwargs)
        self._notify_listener(listener, result, *args, **kwargs)
        return result

    def _notify_listener(self, listener: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._ended:
            with self._recording.report_errors_as_gap(self._step.number, "some of its records"):
                listener(*args, **kwargs)

    def _call_timed(self, phase: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self._timer.time_phase(phase):
            return original(*args, **kwargs)


def _get_tags(batch: Any) -> dict[str, Any]:
    return dict(zip(batch.keys, batch.tags, strict=True))
