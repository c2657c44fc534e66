"""AReaL's defaults by release, and its keys that have no counterpart here."""

from typing import Any

from trainer.config.converters.reader import ExternalConfigReader

ALGORITHM_SECTIONS = ("actor.", "critic.", "gconfig.")

NEUTRAL: dict[str, tuple[Any, str]] = {
    "actor.init_from_scratch": (False, "training from random weights"),
    "actor.is_critic": (False, "an actor with a value head"),
    "actor.peft_type": ("lora", "an adapter other than LoRA"),
    "actor.importance_sampling_level": ("token", "GSPO's sequence-level ratio"),
    "actor.use_sapo_loss": (False, "the SAPO loss"),
    "actor.m2_threshold": (None, "M2PO's masking"),
    "actor.aent": (None, "AEnt's clamped entropy bonus"),
    "gconfig.greedy": (False, "greedy decoding of training rollouts"),
    "gconfig.use_beam_search": (False, "beam search"),
    "gconfig.frequency_penalty": (0, "a frequency penalty"),
    "gconfig.ignore_eos": (False, "generating past the end token"),
    "gconfig.stop_token_ids": ([], "stopping by token id (sampling.stop_tokens takes text)"),
    "teacher": (None, "distillation from a teacher"),
    "total_train_n_seqs": (None, "a length counted in sequences"),
}
Version = tuple[int, int, int]
NEWEST: Version = (1, 0, 4)

_LAST_SEEN: dict[Version, str] = {
    (0, 3, 0): "checkpointer server_only",
    (0, 3, 1): "actor.mb_spec.max_tokens_per_gpu",
    (0, 3, 2): "actor.group_adv_norm",
    # async_training lasted until v0.4.0, but most files with it are older.
    (0, 3, 3): "actor.group_reward_norm async_training",
    (0, 5, 1): "actor.group_size actor.dynamic_sampling launcher",
    (1, 0, 0): "actor.behav_imp_weight_cap",
    (1, 0, 3): "actor.behave_imp_weight_cap actor.behave_imp_weight_mode",
}
_FIRST_SEEN: dict[Version, str] = {
    (0, 3, 3): "actor.adv_norm.mean_level actor.dynamic_sampling actor.eps_clip_higher",
    (0, 3, 4): "actor.reward_norm actor.use_lora actor.kl_estimator critic vllm",
    (0, 4, 0): "perf_tracer actor.weight_update_mode actor.importance_sampling_level",
    (1, 0, 1): "actor.behave_imp_weight_cap actor.behave_imp_weight_mode",
    (1, 0, 4): "actor.rejection_sampling",
}
_COMMON: dict[str, Any] = {
    "seed": 1,
    "total_train_epochs": 1,
    "train_dataset.batch_size": 1,
    "train_dataset.shuffle": True,
    "gconfig.n_samples": 1,
    "gconfig.max_new_tokens": 16384,
    "gconfig.min_new_tokens": 0,
    "gconfig.temperature": 1.0,
    "gconfig.top_p": 1.0,
    "gconfig.top_k": 100_000_000,
    "actor.dtype": "bfloat16",
    "actor.temperature": 1.0,
    "actor.ppo_n_minibatches": 4,
    "actor.eps_clip": 0.2,
    "actor.reward_scaling": 1.0,
    "actor.reward_bias": 0.0,
    "actor.reward_clip": 20.0,
    "actor.mask_no_eos_with_zero": False,
    "actor.discount": 1.0,
    "actor.gae_lambda": 1.0,
    "actor.kl_ctl": 0.1,
    "actor.kl_estimator": "k1",
    "actor.recompute_logprob": False,
    "actor.use_decoupled_loss": False,
    "actor.use_lora": False,
    "actor.lora_rank": 32,
    "actor.lora_alpha": 16,
    "actor.behave_imp_weight_mode": "token_mask",
    "actor.rejection_sampling.action": "mask",
    "actor.rejection_sampling.upper": 5.0,
    "critic.ppo_n_minibatches": 4,
    "critic.eps_clip": 0.5,
}
_OPTIMIZER: dict[str, Any] = {
    "type": "adam",
    "beta1": 0.9,
    "min_lr_ratio": 0.0,
    "lr_scheduler_type": "constant",
    "warmup_steps_proportion": 0.001,
    "gradient_clipping": 1.0,
}
_OPTIMIZER_BEFORE_0_4 = {"lr": 2e-5, "weight_decay": 0.05, "beta2": 0.95, "eps": 1e-5}
_OPTIMIZER_SINCE_0_4 = {"lr": 1e-3, "weight_decay": 0.01, "beta2": 0.999, "eps": 1e-8}


def _prefix_with_engines(names: str) -> str:
    return " ".join(f"{engine}.{name}" for engine in ("actor", "critic") for name in names.split())


NOT_APPLIED = {
    "these tune AReaL's queues and engines": ("rollout sglang vllm server_only gconfig.lora_name"),
    "devices and processes come from `accelerate launch` and parallel.strategy": (
        "allocation_mode cluster launcher scheduler enable_offload weight_update_mode "
        + _prefix_with_engines(
            "backend fsdp megatron archon ds_auto_tp scheduling_* weight_update_mode offload "
            "_version admin_api_key log_level *_timeout"
        )
    ),
    "these choose kernels, packing or number formats, not the update": _prefix_with_engines(
        "attn_impl use_kernels pad_to_maximum enable_tree_training grad_reduce_dtype mb_spec "
        "optimizer.offload optimizer.*loss_scale* optimizer.hysteresis"
    ),
    "dropout is always off": _prefix_with_engines("disable_dropout"),
    "the critic follows the policy's settings": (
        "critic.is_critic critic.dtype critic.gradient_checkpointing critic.mask_no_eos_with_zero"
    ),
    "the reference is a frozen copy of the starting policy": "ref",
    "the feature that reads these is off": (
        "actor.sapo_tau_* actor.overlong_* actor.lora_* actor.target_modules actor.max_new_tokens"
    ),
    "AReaL never reads it; for timed checkpoints set checkpoint.every_seconds": "checkpointer",
    "any checkpoint can be resumed": "recover",
    "logs and checkpoints go to the run directory": (
        "saver evaluator stats_logger perf_tracer memory_profiler log_agent_stats* "
        "experiment_name trial_name "
        + _prefix_with_engines("experiment_name trial_name log_agent_stats*")
    ),
    "data is loaded once, in the training process": (
        "*_dataset.pin_memory *_dataset.num_*workers *_dataset.scheduling_spec "
        "*_dataset.setup_timeout"
    ),
    "rewards always see responses without special tokens": "gconfig.skip_special_tokens",
    "evaluation uses the eval settings": "valid_dataset eval_gconfig",
}


def infer_version(reader: ExternalConfigReader) -> Version:
    """Return the newest AReaL release that supports every key of the file."""

    def find_matching_versions(table: dict[Version, str]) -> list[Version]:
        return [
            version for version, keys in table.items() if any(map(reader.has_key, keys.split()))
        ]

    last = find_matching_versions(_LAST_SEEN)
    if isinstance(reader.get_value_or_none("actor.adv_norm"), bool):
        last.append((0, 3, 2))
    return max([min(last, default=NEWEST), *find_matching_versions(_FIRST_SEEN)])


def get_defaults(version: Version) -> dict[str, Any]:
    old = version < (0, 4, 0)
    optimizer = _OPTIMIZER | (_OPTIMIZER_BEFORE_0_4 if old else _OPTIMIZER_SINCE_0_4)
    values = _COMMON | {"actor.gradient_checkpointing": old}
    for engine in ("actor", "critic"):
        values |= {f"{engine}.optimizer.{name}": value for name, value in optimizer.items()}
    norm = {"mean_level": "batch", "std_level": "batch", "eps": 1e-5, "group_size": 1}
    norm |= {"std_unbiased": version >= (0, 3, 4)}
    for section in ("reward_norm", "adv_norm"):
        values |= {f"actor.{section}.{name}": value for name, value in norm.items()}
    if version < (0, 3, 3):
        values["actor.adv_norm"] = True
    if (1, 0, 1) <= version < NEWEST:
        values["actor.behave_imp_weight_cap"] = 5.0
    return values
