"""Relaunching a TRL script from a checkpoint, with changed settings and a new output directory."""

import json
from functools import partial
from types import ModuleType
from typing import Any

import transformers

from rollscope.errors import InputError
from rollscope.hooks import optimizers
from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.hooks.hook_config import HookConfig
from rollscope.trl.outputs import redirect_outputs

_CONFIG_NAMES = ("GRPOConfig", "RLOOConfig", "AsyncGRPOConfig")
_OPTIMIZER_KEYS = {"learning_rate": "lr", "adam_epsilon": "eps", "weight_decay": "weight_decay"}
_NORMALIZED_KEYS = ("report_to", "eval_steps", "save_steps")
"""Transformers rewrites these settings, so they are not compared with the overrides."""


def attach_config(module: ModuleType, hook_config: HookConfig) -> None:
    """Apply the overrides before TRL validates the config and derives its batch sizes."""
    if hook_config.relaunched:
        config_class = next(getattr(module, n) for n in _CONFIG_NAMES if hasattr(module, n))
        wrap_attribute(config_class, "__post_init__", partial(_change_config, hook_config))


def _change_config(hook_config: HookConfig, original: Any, config: Any) -> None:
    if hook_config.output:
        redirect_outputs(config.output_dir, hook_config.output)
        config.output_dir, config.push_to_hub = hook_config.output, False
        if getattr(config, "logging_dir", None):
            config.logging_dir = f"{hook_config.output}/runs"
    for key, value in hook_config.overrides.items():
        setattr(config, key, value)
    original(config)


def prepare_trainer(trainer: Any, hook_config: HookConfig) -> None:
    """Verify the overrides, as a script may modify its config, and add the relaunch callback."""
    args, settings = trainer.args, trainer.args.to_dict()
    requested = hook_config.overrides | (
        {"output_dir": hook_config.output} if hook_config.output else {}
    )
    for key, value in requested.items():
        if key not in _NORMALIZED_KEYS and _is_different(settings.get(key), value):
            raise InputError(
                f"The script set {key} to {settings.get(key)!r} after the fork had set it to "
                f"{value!r}, so nothing was trained. Have it pass {key} to its config instead."
            )
    # The restored RNG state would override a new seed.
    if "seed" in hook_config.overrides and hook_config.checkpoint:
        seed = (
            args.seed
            + trainer.accelerator.process_index
            + 1000 * _parse_checkpoint_step(hook_config.checkpoint)
        )
        trainer._load_rng_state = lambda _: transformers.set_seed(seed % 2**32)
    trainer.add_callback(_RelaunchCallback(trainer, hook_config))


def _is_different(actual: Any, requested: Any) -> bool:
    """TRL spells `scale_rewards=False` as "none"."""
    spellings = {"false": '"none"', "true": '"group"'}
    actual_text, requested_text = (json.dumps(value, default=str) for value in (actual, requested))
    return actual != requested and actual_text not in (
        requested_text,
        spellings.get(requested_text),
    )


def _parse_checkpoint_step(checkpoint: str) -> int:
    return int(checkpoint.rpartition("-")[2])


class _RelaunchCallback(transformers.TrainerCallback):
    def __init__(self, trainer: Any, hook_config: HookConfig) -> None:
        self._trainer, self._hook_config = trainer, hook_config

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Reapply the overrides, since the checkpoint restored its learning rate and intervals."""
        changed_settings = self._hook_config.overrides
        settings = {
            name: changed_settings[key]
            for key, name in _OPTIMIZER_KEYS.items()
            if key in changed_settings
        }
        if changed_settings.keys() & {"adam_beta1", "adam_beta2"}:
            settings["betas"] = (args.adam_beta1, args.adam_beta2)
        optimizers.override_settings(self._trainer.optimizer, self._trainer.lr_scheduler, settings)
        state.compute_steps(args, state.max_steps)
        if self._hook_config.output:
            state.best_metric = state.best_model_checkpoint = state.best_global_step = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step >= (self._hook_config.until or state.max_steps):
            control.should_training_stop = True
            control.should_evaluate |= args.eval_strategy != "no"
            control.should_save |= args.save_strategy != "no"
