"""Adds `RollscopeCallback` to every GRPO or RLOO trainer of an unmodified script."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

from transformers import Trainer

from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.hooks.hook_config import HookConfig
from rollscope.trl import fork
from rollscope.trl.callback import RollscopeCallback

_TRAINER_NAMES = ("GRPOTrainer", "RLOOTrainer")
_SCORING_CLASSES = (*_TRAINER_NAMES, "AsyncRolloutLoop")


def patch_module(module: ModuleType, hook_config: HookConfig) -> None:
    """Patch the base `Trainer`, since Unsloth and ms-swift replace TRL's classes by subclasses."""
    is_supported = any(
        hasattr(getattr(module, name, None), "_calculate_rewards") for name in _SCORING_CLASSES
    )
    if is_supported and not hasattr(Trainer, "_rollscope"):
        hook_config.mark_attached()
        Trainer._rollscope = True  # pyright: ignore[reportAttributeAccessIssue]
        wrap_attribute(Trainer, "train", partial(_train_with_callback, hook_config))


def _train_with_callback(
    hook_config: HookConfig, original: Any, trainer: Any, *args: Any, **kwargs: Any
) -> Any:
    if not any(
        trainer_class.__name__.endswith(_TRAINER_NAMES) for trainer_class in type(trainer).__mro__
    ):
        return original(trainer, *args, **kwargs)
    if hook_config.relaunched:
        fork.prepare_trainer(trainer, hook_config)
        args, kwargs = (), kwargs | {"resume_from_checkpoint": hook_config.checkpoint}
    callback = getattr(trainer, "_rollscope_callback", None) or _add_callback(trainer, hook_config)
    try:
        return original(trainer, *args, **kwargs)
    except BaseException as error:
        if callback:
            callback.end_recording(error)
        raise


def _add_callback(trainer: Any, hook_config: HookConfig) -> RollscopeCallback | None:
    try:
        trainer._rollscope_callback = RollscopeCallback(trainer, hook_config)
        trainer.add_callback(trainer._rollscope_callback)
        return trainer._rollscope_callback
    except Exception as error:
        print(f"rollscope: only the console is recorded: {error!r}", file=sys.stderr)
        return None
