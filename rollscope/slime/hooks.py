"""Records slime through its own hooks for rollouts, which run in its RolloutManager.

The hooks are named only around the calls that read them, so that no process is ever told to
import a module which it may lack. Steps are slime's rollout ids.
"""

import atexit
import contextlib
import importlib
import threading
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.hooks.hook_config import HookConfig
from rollscope.hooks.session import ObservedStep, RecordingSession
from rollscope.slime.metrics import UPDATE_STEP, MetricFileQueue
from rollscope.slime.samples import SampleConverter
from rollscope.slime.source_rows import RowIndex

_ROLLOUT_HOOK = "custom_rollout_log_function_path"
_EVALUATION_HOOK = "custom_eval_rollout_log_function_path"
_ALL_SAMPLES_HOOK = "rollout_all_samples_process_path"
_ROLLSCOPE_HOOKS = {
    _ROLLOUT_HOOK: f"{__name__}.log_rollout",
    _EVALUATION_HOOK: f"{__name__}.log_evaluation",
    _ALL_SAMPLES_HOOK: f"{__name__}.capture_all_samples",
}
_POLL_SECONDS = 2.0

_listener: "_SlimeListener | None" = None
_user_hooks: dict[str, str | None] = {}


def attach_logging(module: ModuleType, hook_config: HookConfig) -> None:
    listener = _get_listener(hook_config)
    wrap_attribute(module, "log", listener.wrap_log)
    wrap_attribute(module, "finish_tracking", listener.wrap_finish)


def attach_metrics(module: ModuleType, hook_config: HookConfig) -> None:
    """Up to v0.3.1 the two functions are private, in the module that later only imports them."""
    prefix = "_" if module.__name__ == "slime.ray.rollout" else ""
    if hasattr(module, f"{prefix}log_rollout_data"):
        wrap_attribute(module, f"{prefix}log_rollout_data", partial(_log_with_hook, _ROLLOUT_HOOK))
        wrap_attribute(
            module, f"{prefix}log_eval_rollout_data", partial(_log_with_hook, _EVALUATION_HOOK)
        )
        _get_listener(hook_config).sees_rollouts = True


def attach_rollout(module: ModuleType, hook_config: HookConfig) -> None:
    wrap_attribute(module, "generate_rollout_async", _generate_with_hook)
    wrap_attribute(module, "call_dynamic_filter", _get_listener(hook_config).wrap_filter)


def attach_datasets(module: ModuleType, hook_config: HookConfig) -> None:
    _get_listener(hook_config).rows.attach_to_module(module)


def log_rollout(rollout_id: int, args: Any, samples: Any, *extra_args: Any) -> Any:
    """Return the result of the user's hook, or False so that slime also logs the rollouts."""
    try:
        return _call_user_hook(_ROLLOUT_HOOK, rollout_id, args, samples, *extra_args)
    finally:
        if _listener:
            _listener.on_rollouts(rollout_id, args, samples)


def log_evaluation(rollout_id: int, args: Any, data: Any, *extra_args: Any) -> Any:
    try:
        return _call_user_hook(_EVALUATION_HOOK, rollout_id, args, data, *extra_args)
    finally:
        if _listener:
            _listener.on_evaluation(rollout_id, args, data)


def capture_all_samples(args: Any, groups: Any, *extra_args: Any) -> None:
    if _listener and _listener.sees_rollouts:
        _listener.generated_groups += groups
    _call_user_hook(_ALL_SAMPLES_HOOK, args, groups, *extra_args)


def _get_listener(hook_config: HookConfig) -> "_SlimeListener":
    global _listener
    _listener = _listener or _SlimeListener(hook_config)
    return _listener


def _call_user_hook(hook: str, *args: Any) -> Any:
    if not (path := _user_hooks.get(hook)) or path == _ROLLSCOPE_HOOKS[hook]:
        return False
    return importlib.import_module("slime.utils.misc").load_function(path)(*args)


@contextlib.contextmanager
def _override_hook(hook: str, args: Any) -> Iterator[None]:
    user_hook = getattr(args, hook, None)
    if user_hook != _ROLLSCOPE_HOOKS[hook]:
        _user_hooks[hook] = user_hook
    setattr(args, hook, _ROLLSCOPE_HOOKS[hook])
    try:
        yield
    finally:
        setattr(args, hook, user_hook)


def _log_with_hook(
    hook: str, original: Any, rollout_id: int, args: Any, *extra_args: Any, **kwargs: Any
) -> Any:
    with _override_hook(hook, args):
        return original(rollout_id, args, *extra_args, **kwargs)


async def _generate_with_hook(original: Any, args: Any, *extra_args: Any, **kwargs: Any) -> Any:
    with _override_hook(_ALL_SAMPLES_HOOK, args):
        return await original(args, *extra_args, **kwargs)


class _SlimeListener:
    """Every process writes its metrics to a queue.

    The process that has the rollouts records them.
    """

    def __init__(self, hook_config: HookConfig) -> None:
        self._recording = RecordingSession(hook_config, "slime")
        self._metric_queue = MetricFileQueue(hook_config.directory / "metrics")
        self._samples: SampleConverter | None = None
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._step_number, self._has_updates = 0, False
        self._logged_names: set[tuple[int, str]] = set()
        self._pending_metrics: dict[int, dict[str, float]] = {}
        self._rejected: dict[int, str | None] = {}
        self.rows = RowIndex()
        self.generated_groups: list[Any] = []
        self.sees_rollouts = False
        """Whether `on_rollouts` will be called, which releases the groups of each step."""

    def wrap_filter(
        self, original: Any, function: Any, args: Any, group: Any, **kwargs: Any
    ) -> Any:
        verdict = original(function, args, group, **kwargs)
        with self._recording.report_errors_as_gap(
            self._step_number, "its reasons for dropping groups"
        ):
            if self.sees_rollouts and not verdict.keep:
                self._rejected[id(group)] = verdict.reason
        return verdict

    def on_rollouts(self, rollout_id: int, args: Any, kept: Any) -> None:
        generated_groups = self.generated_groups
        rejected = self._rejected
        self.generated_groups = []
        self._rejected = {}
        step = ObservedStep(rollout_id)
        if self._samples:  # Commit the previous step's metrics, in case this process is killed.
            self._flush_metrics()
        with self._record_step(step, args):
            assert self._samples
            step.rollouts = self._samples.convert_step(kept, generated_groups, rejected)
        self._step_number = rollout_id + 1

    def on_evaluation(self, rollout_id: int, args: Any, data: Any) -> None:
        step = ObservedStep(rollout_id, taken=False)
        with self._record_step(step, args):
            assert self._samples
            if not self._is_new(rollout_id, "evaluation"):
                raise ValueError("slime gave two evaluations this number, and the first is kept")
            step.eval_rollouts = self._samples.convert_evaluation(data)

    def wrap_log(self, original: Any, args: Any, metrics: Any, step_key: str) -> Any:
        with self._recording.report_errors_as_gap(self._step_number, "some of its metrics"):
            self._metric_queue.put_metrics(args, metrics, step_key)
        return original(args, metrics, step_key)

    def wrap_finish(self, original: Any, args: Any) -> Any:
        if self._samples and not self._ended.is_set():
            self._flush_last_metrics()
            if not self._has_updates:
                self._recording.warn_once(
                    "No metrics came from slime's training processes. If it trained, they "
                    "cannot access the run directory, or lack its hooks on their PYTHONPATH."
                )
            self._recording.close(None)
        return original(args)

    @contextlib.contextmanager
    def _record_step(self, step: ObservedStep, args: Any) -> Iterator[None]:
        with self._lock:
            with self._recording.report_errors_as_gap(step.number, "its rollouts"):
                if not self._samples:
                    self._begin_recording(step.number, args)
            with self._recording.report_errors_as_gap(step.number, "its rollouts"):
                yield
            self._recording.commit_step(step)
            if self._samples and self._samples.warning:
                self._recording.warn_once(self._samples.warning)
            if self._recording.stop_requested:
                self._recording.warn_once("A stop was requested, but slime has no hook for that.")

    def _begin_recording(self, first_step: int, args: Any) -> None:
        recording = self._recording
        self._samples = SampleConverter(args, self.rows, recording.hook_config.slice_by)
        extra_config = {"model": {"name": args.hf_checkpoint}}
        recording.begin_attempt(vars(args) | _user_hooks, max(first_step - 1, 0), extra_config)
        recording.hook_config.mark_attached()
        recording.leave_open_at_exit()  # An error is raised in the driver, which ends this actor.
        atexit.register(self._flush_last_metrics)
        threading.Thread(target=self._poll_metrics, daemon=True).start()
        with recording.report_errors_as_gap(
            first_step, "the text of its tokens, as do the later ones"
        ):
            processing_utils = importlib.import_module("slime.utils.processing_utils")
            self._samples.set_tokenizer(
                processing_utils.load_tokenizer(args.hf_checkpoint, trust_remote_code=True)
            )

    def _poll_metrics(self) -> None:
        while not self._ended.wait(_POLL_SECONDS):
            self._flush_metrics()

    def _flush_last_metrics(self) -> None:
        if not self._ended.is_set():
            self._ended.set()
            self._flush_metrics()

    def _flush_metrics(self) -> None:
        """Commit queued metrics.

        A signal keeps its first source, so none is bound before the first update.
        """
        with (
            self._lock,
            self._recording.report_errors_as_gap(self._step_number, "some of its metrics"),
        ):
            for number, metrics in self._metric_queue.pop_metrics(
                include_partial=self._ended.is_set()
            ).items():
                self._pending_metrics[number] = metrics | self._pending_metrics.get(number, {})
                self._has_updates |= UPDATE_STEP in metrics
            if not (self._has_updates or self._ended.is_set()):
                return
            steps, self._pending_metrics = self._pending_metrics, {}
            self._recording.mapper.map_signals(steps)
            for number, metrics in sorted(steps.items()):
                new = {name: value for name, value in metrics.items() if self._is_new(number, name)}
                self._recording.commit_step(ObservedStep(number, new, taken=False))

    def _is_new(self, step: int, name: str) -> bool:
        is_duplicate = (step, name) in self._logged_names
        self._logged_names.add((step, name))
        return not is_duplicate
