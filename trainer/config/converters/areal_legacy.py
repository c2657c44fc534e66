"""The layout of AReaL's `realhf` trainer, up to v0.3.0, whose algorithm is under `ppo`."""

from typing import Any

from trainer.config.converters.areal import read_top_k, require_custom_task, use_math_task
from trainer.config.converters.areal_algorithm import read_optimizer
from trainer.config.converters.areal_keys import get_defaults
from trainer.config.converters.reader import (
    ExternalConfigReader,
    note_if_absent,
    read_critic_model,
    read_labels,
    read_model,
)

ALGORITHM_SECTIONS = ("ppo.", "actor.optimizer.", "critic.optimizer.")

# Source key: Rollscope key and source default.
_SAME_MEANING: dict[str, tuple[str, Any]] = {
    "seed": ("seed", 1),
    "actor.gradient_checkpointing": ("model.gradient_checkpointing", True),
    "dataset.path": ("data.path", None),
    "dataset.max_prompt_len": ("data.max_prompt_tokens", 256),
    "dataset.train_bs_n_seqs": ("batch.groups", 256),
    "shuffle_dataset": ("data.shuffle", True),
    "group_size": ("batch.group_size", 1),
    "exp_ctrl.total_train_epochs": ("data.epochs", 1),
    "exp_ctrl.benchmark_steps": ("steps", None),
    "exp_ctrl.save_freq_epochs": ("checkpoint.every_epochs", None),
    "exp_ctrl.save_freq_steps": ("checkpoint.every_steps", None),
    "exp_ctrl.save_freq_secs": ("checkpoint.every_seconds", None),
    "ppo.gen.max_new_tokens": ("sampling.max_new_tokens", 16384),
    "ppo.gen.min_new_tokens": ("sampling.min_new_tokens", 0),
    "ppo.gen.temperature": ("sampling.temperature", 1.0),
    "ppo.gen.top_p": ("sampling.top_p", 1.0),
    "ppo.ppo_n_minibatches": ("batch.minibatches", 4),
    "ppo.actor_sample_reuse": ("batch.epochs", 1),
    "ppo.eps_clip": ("loss.clip", 0.2),
    "ppo.c_clip": ("loss.dual_clip", None),
    "ppo.value_eps_clip": ("loss.value_clip", 0.2),
    "ppo.max_reward_clip": ("reward.clip", 20.0),
    "ppo.discount": ("advantage.gamma", 1.0),
    "ppo.gae_lambda": ("advantage.lam", 1.0),
    "ppo.kl_ctl": ("kl.coef", 0.1),
}
_DEFAULTS: dict[str, Any] = {
    "ppo.gen.top_k": 100_000_000,
    "ppo.reward_output_scaling": 1.0,
    "ppo.reward_output_bias": 0.0,
    "ppo.adv_norm": True,
    "ppo.value_norm": True,
    "success_rate_lb": 0.0,
    "success_rate_ub": 1.0,
}
_NEUTRAL: dict[str, tuple[Any, str]] = {
    "actor.init_from_scratch": (False, "training from random weights"),
    "ppo.gen.greedy": (False, "greedy decoding of training rollouts"),
    "ppo.gen.n": (1, "repeating rollouts outside group_size"),
    "ppo.use_adaptive_kl_ctl": (False, "this KL controller"),
    "generation_size": (None, "keeping the best of more rollouts"),
    "mask_no_eos_with_zero": (False, "masking truncated responses"),
    "mask_too_long": (False, "masking long responses"),
    "ref_ema_eta": (None, "a reference that follows the policy"),
    "rw_type": ("sparse", "a dense reward"),
    "check_xml_format": (False, "this format reward"),
    "dataset_max_filter_percentage": (0, "retiring solved prompts"),
}
_NOT_APPLIED = {
    "training is synchronous, and transformers generates the rollouts": (
        "max_head_offpolicyness *rollout* flush_request_timeout ppo.gen.*cuda* "
        "ppo.gen.force_no_logits_mask ppo.fuse_rew_ref actor.sglang actor.vllm"
    ),
    "devices and processes come from `accelerate launch` and parallel.strategy": (
        "mode allocation_mode cluster n_nodes n_gpus_per_node cpus_per_* mem_per_* ray_* *cache* "
        "external_configs metric_discovery_port actor.type actor.backend actor.megatron"
    ),
    "micro-batches are set by batch.micro_tokens, and float16 is never used": (
        "*_train *_inf *_gen *.optimizer.*loss_scale* *.optimizer.hysteresis *.optimizer.offload"
    ),
    "the reference is a frozen copy of the starting policy": "ref",
    "the feature that reads these is off": "ppo.value_norm* ppo.behav_imp_weight_cap",
    "set checkpoint and eval yourself; any checkpoint can be resumed": "exp_ctrl recover_*",
    "logs go to the run directory, and to W&B if wandb.mode enables it": (
        "wandb swanlab tensorboard experiment_name trial_name"
    ),
}


def convert_config(reader: ExternalConfigReader) -> None:
    reader.defaults |= get_defaults((0, 3, 0)) | _DEFAULTS
    reader.set_values({"data.long_prompts": "drop"})
    reader.require_disabled(_NEUTRAL)
    read_model(reader, "actor.path")
    reader.set_values({"model.dtype": "bfloat16"}, "actor.bf16")
    for source_key, (rollscope_key, default) in _SAME_MEANING.items():
        reader.defaults[source_key] = default
        reader.copy_setting(source_key, rollscope_key)
    read_top_k(reader, "ppo.gen.top_k")
    _read_task(reader)
    _read_filter(reader)
    _read_loss(reader)
    read_optimizer(reader, "actor.optimizer", "optimizer")
    _read_critic(reader)
    read_labels(reader, {"experiment_name": "wandb.project", "trial_name": "wandb.name"})
    reader.skip_key_table(_NOT_APPLIED)


def _read_task(reader: ExternalConfigReader) -> None:
    note_if_absent(reader, "data.path", "dataset")
    if "code" in str(reader.get_value_or_none("dataset.path")).lower():
        require_custom_task(reader, "a verifier that runs code")
    else:
        use_math_task(reader)
    # Upstream's rewards are -1 or 1, minus the bias; Rollscope's are 0 or 1, plus the bias.
    source_keys = ("ppo.reward_output_bias", "ppo.reward_output_scaling")
    bias, scale = map(reader.get_float, source_keys)
    reader.set_values({"reward.bias": -(1 + bias) / 2, "reward.scale": 2 * scale}, *source_keys)


def _read_filter(reader: ExternalConfigReader) -> None:
    source_keys = ("success_rate_lb", "success_rate_ub")
    low, high = map(reader.get_float, source_keys)
    rate_resolution = 1 / reader.get_int("group_size")
    if 0 < low <= rate_resolution and 1 - rate_resolution <= high < 1:
        reader.set_values({"filter.strategy": "zero_variance"}, *source_keys)
    elif low > 0 or high < 1:
        reason = (
            "dropping groups other than zero-variance ones is not implemented. Set filter.strategy"
        )
        reader.reject_key(source_keys[0] if low > 0 else source_keys[1], reason, "filter.strategy")
    reader.skip_keys("no group is dropped for its success rate", *source_keys)


def _read_loss(reader: ExternalConfigReader) -> None:
    level = "group" if reader.get_bool("group_adv_norm") else "batch"
    level = level if reader.get_bool("ppo.adv_norm") else "none"
    values = {"advantage.whiten": level, "advantage.whiten_std": "population"}
    reader.set_values(values, "ppo.adv_norm", "group_adv_norm")
    source_keys = ("ppo.use_decoupled_loss", "ppo.recompute_logprob")
    reader.set_values(
        {"loss.old_logp": "recomputed" if any(map(reader.get_bool, source_keys)) else "sampler"},
        *source_keys,
    )
    if reader.get_bool(source_keys[0]):
        cap = "ppo.behav_imp_weight_cap"
        reader.set_values(
            {"loss.behaviour_weight": "mask", "loss.behaviour_cap": reader.get_value(cap)}, cap
        )
    reader.defaults["ppo.early_stop_imp_ratio"] = 5.0
    reader.note_difference(
        "no minibatch is abandoned for its mean ratio.", "ppo.early_stop_imp_ratio"
    )


def _read_critic(reader: ExternalConfigReader) -> None:
    if reader.get_bool("ppo.disable_value"):
        reader.set_values({"critic.kind": "none"}, "ppo.disable_value")
        reader.skip_keys("there is no critic", "critic", "ppo.critic_sample_reuse")
        return
    reader.set_values({"critic.kind": "separate"}, "ppo.disable_value")
    read_critic_model(reader, "critic.path", "actor.path")
    read_optimizer(reader, "critic.optimizer", "critic.optimizer")
    passes = (reader.get_value("ppo.actor_sample_reuse"), "a critic with its own number of passes")
    value_normalization = (False, "normalizing the critic's targets")
    reader.require_disabled(
        {"ppo.value_norm": value_normalization, "ppo.critic_sample_reuse": passes}
    )
