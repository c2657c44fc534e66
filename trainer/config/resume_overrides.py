"""Which settings a resume or a fork may change."""

from collections.abc import Mapping
from typing import Any

from rollscope import InputError
from rollscope.secrets import REDACTED
from rollscope.trees import flatten_tree
from rollscope_core.mixture_keys import get_base_key
from trainer.config.notes import ConfigNote, ResolvedConfig
from trainer.config.overrides import build_config, diff_configs, flatten_config
from trainer.config.schema import RunConfig
from trainer.config.validation import (
    build_modified_config,
    collect_checkpoint_warnings,
    collect_config_warnings,
)

# These do not change the result of any past or future step.
RESUME_KEYS = (
    "steps",
    "data.path",  # Only to where the same rows have moved: the trainer compares their hash.
    "data.eval_path",
    "retrieval.url",  # The trainer warns if these three lead to other passages.
    "retrieval.index",
    "retrieval.corpus",
    "retrieval.protocol",
    "retrieval.device",
    "retrieval.timeout_seconds",
    "retrieval.retries",
    "task.concurrency",
    "task.timeout_seconds",
    "checkpoint.",
    "eval.",
    "gradients.",
    "guards.",
    "wandb.",
    "parallel.",
    "batch.micro_tokens",
    "sampling.batch_size",
    "vllm.",
    "asynchronous.max_concurrent_rollouts",
    "model.gradient_checkpointing",
)
# A checkpoint holds only the weights that train, so these must match it.
WEIGHT_KEYS = (
    "model.name",
    "model.revision",
    "model.tokenizer",
    "model.train_layers",
    "model.train_also",
    "model.lora.",
    "critic.kind",
    "critic.head_init",
    "critic.model",
    "warmup.",
)
# Settings that determine the warmup's training data.
_FORMAT_KEYS = (
    *("task.name", "data.template", "data.chat", "data.system_prompt", "data.response_prefix"),
    *("search.think", "search.hasty_demonstrations", "task.tools"),
)


def resolve_resume(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> ResolvedConfig:
    config = build_config(stored, overrides)
    changed_settings = diff_configs(build_config(stored), config)
    if rejected_keys := [
        key for key in changed_settings if not get_base_key(key).startswith(RESUME_KEYS)
    ]:
        raise InputError(
            "A resume continues the same experiment, so it cannot change "
            f"{', '.join(rejected_keys)}. Fork the run to continue with other settings."
        )
    notes = (
        _format_change_notes(changed_settings)
        + _find_missing_secrets(config)
        + collect_checkpoint_warnings(config)
    )
    return ResolvedConfig(config, notes)


def resolve_fork(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], step: int
) -> ResolvedConfig:
    """Return the config of a fork that starts after `step`. At step 0 the model may change too."""
    parent = build_config(stored)
    config, notes = build_modified_config(stored, overrides)
    changed_settings = diff_configs(parent, config)
    if step > 0 and (
        rejected_keys := [key for key in changed_settings if key.startswith(WEIGHT_KEYS)]
    ):
        raise InputError(
            "The checkpoint's weights are incompatible with a change of "
            f"{', '.join(rejected_keys)}. Fork from step 0, or start a new run."
        )
    if config.steps is not None and config.steps <= step:
        raise InputError(
            f"The fork starts after step {step}, but steps={config.steps} is the total, so "
            f"nothing is left to train. Set steps above {step}, or fork from an earlier step."
        )
    notes += (
        _format_change_notes(changed_settings)
        + _find_missing_secrets(config)
        + collect_config_warnings(config)
    )
    if step > 0 and _get_optimizer_family(parent) != _get_optimizer_family(config):
        notes.append(ConfigNote("note", "The new optimizer starts with no running averages."))
    return ResolvedConfig(config, notes)


def has_compatible_weights(stored: Mapping[str, Any], config: RunConfig) -> bool:
    """Return whether the warmup checkpoint of `stored` is valid for `config`."""
    changed_settings = diff_configs(build_config(stored), config)
    return not any(
        get_base_key(key).startswith(WEIGHT_KEYS + _FORMAT_KEYS) for key in changed_settings
    )


def _get_optimizer_family(config: RunConfig) -> tuple[int, int]:
    return config.optimizer.moment_count, config.critic.optimizer.moment_count


def _find_missing_secrets(config: RunConfig) -> list[ConfigNote]:
    """Return notes for redacted secrets. A server rejects a wrong one, but a task might not."""
    flat = flatten_config(config.to_dict())
    flat = flatten_tree(flat)  # Each of `task.options` is given again separately.
    return [
        ConfigNote(
            "warning" if key.startswith(RESUME_KEYS) else "missing",
            f"{key} held a secret, which was not stored. Give it again, as {key}=VALUE.",
        )
        for key, value in flat.items()
        if REDACTED in str(value)
    ]


def _format_change_notes(changed: Mapping[str, tuple[Any, Any]]) -> list[ConfigNote]:
    return [ConfigNote("note", f"{key}: {old} -> {new}") for key, (old, new) in changed.items()]
