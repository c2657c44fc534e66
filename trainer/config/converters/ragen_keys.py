"""RAGEN's and verl's defaults, and the keys that have no counterpart here."""

from typing import Any

ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
FILTER = f"{ROLLOUT}.rollout_filter"

ALGORITHM_SECTIONS = ("algorithm.", f"{ACTOR}.", "critic.", "agent_proxy.", "es_manager.", FILTER)

_OPTIM = {
    "optimizer": "AdamW",
    "betas": [0.9, 0.999],
    "weight_decay": 0.01,
    "lr_warmup_steps": -1,
    "lr_warmup_steps_ratio": 0.0,
    "lr_scheduler_type": "constant",
    "min_lr_ratio": 0.0,
}
DEFAULTS: dict[str, Any] = {
    **{
        f"{section}.optim.{name}": value
        for section in (ACTOR, "critic")
        for name, value in _OPTIM.items()
    },
    f"{ACTOR}.optim.lr": 1e-6,
    f"{ACTOR}.grad_clip": 1.0,
    f"{ACTOR}.ppo_mini_batch_size": 256,
    f"{ACTOR}.ppo_epochs": 1,
    f"{ACTOR}.shuffle": False,
    f"{ACTOR}.clip_ratio": 0.2,
    f"{ACTOR}.clip_ratio_c": 3.0,
    f"{ACTOR}.loss_agg_mode": "token-mean",
    f"{ACTOR}.entropy_coeff": 0.0,
    f"{ACTOR}.strategy": "fsdp",
    f"{ACTOR}.use_ref": True,
    f"{ACTOR}.use_kl_loss": False,
    f"{ACTOR}.kl_loss_coef": 0.001,
    f"{ACTOR}.kl_loss_type": "low_var_kl",
    f"{ACTOR}.filter_loss_scaling": "none",
    f"{MODEL}.enable_gradient_checkpointing": True,
    f"{MODEL}.lora_rank": 0,
    f"{MODEL}.lora_alpha": 16,
    f"{MODEL}.target_modules": "all-linear",
    f"{ROLLOUT}.temperature": 1.0,
    f"{ROLLOUT}.top_k": -1,
    f"{ROLLOUT}.top_p": 1.0,
    f"{ROLLOUT}.response_length": 512,
    f"{ROLLOUT}.val_kwargs.temperature": 0.0,
    f"{ROLLOUT}.val_kwargs.do_sample": False,
    f"{FILTER}_strategy": "top_p",
    f"{FILTER}_value": 1.0,
    f"{FILTER}_include_zero": True,
    f"{FILTER}_top_p_prob_mode": "linear",
    f"{FILTER}_selection_eps": 0.01,
    f"{FILTER}_empty_stop_steps": 5,
    "critic.optim.lr": 1e-5,
    "critic.grad_clip": 1.0,
    "critic.cliprange_value": 0.5,
    "algorithm.adv_estimator": "gae",
    "algorithm.gamma": 1.0,
    "algorithm.lam": 1.0,
    "algorithm.norm_adv_by_std_in_grpo": True,
    "algorithm.use_kl_in_reward": False,
    "algorithm.kl_penalty": "kl",
    "algorithm.kl_ctrl.kl_coef": 0.001,
    "agent_proxy.reward_normalization.method": "identity",
    "agent_proxy.reward_normalization.grouping": "state",
    "es_manager.val.group_size": 1,
    "trainer.save_freq": -1,
    "trainer.test_freq": -1,
    "trainer.val_before_train": True,
    "trainer.validation_steps": 1,
}

NEUTRAL: dict[str, tuple[Any, str]] = {
    "algorithm.bi_level_gae": (False, "bi-level GAE"),
    "algorithm.zero_task_advantage": (False, "zeroing the advantages"),
    "algorithm.soft_advantage_reweight": (False, "weighing groups by their std"),
    "algorithm.use_pf_ppo": (False, "PF-PPO's resampling"),
    "algorithm.rollout_correction.rollout_is": (None, "verl's rollout correction"),
    "algorithm.rollout_correction.rollout_rs": (None, "verl's rejection sampling"),
    "algorithm.rollout_correction.rollout_token_veto_threshold": (None, "verl's token veto"),
    "algorithm.rollout_correction.bypass_mode": (False, "verl's bypass mode"),
    "agent_proxy.use_turn_scores": (False, "a score on each turn"),
    "agent_proxy.context_window_mode": ("full", "training each turn as its own sample"),
    "agent_proxy.without_history": (False, "training each turn as its own sample"),
    "enable_response_mask": (True, "training on observations"),
    "reward_model.enable": (False, "verl's reward model"),
    "custom_reward_function.path": (None, "verl's reward file (see reward.function)"),
    "trainer.critic_warmup": (0, "warming up the critic alone"),
    "trainer.val_only": (False, "evaluating without training"),
    "trainer.resume_from_path": (None, "resuming from a verl checkpoint"),
    "trainer.gradient_analysis_only": (False, "analyzing gradients without training"),
    f"{ACTOR}.policy_loss.loss_mode": ("vanilla", "this policy loss"),
    f"{MODEL}.lora_adapter_path": (None, "starting from a saved adapter"),
    f"{MODEL}.exclude_modules": (None, "excluding modules from LoRA"),
    f"{MODEL}.custom_chat_template": (None, "a custom chat template"),
    f"{MODEL}.override_config": (None, "changing the model's config"),
    f"{ROLLOUT}.n": (1, "repeating rollouts outside es_manager's groups"),
    f"{ROLLOUT}.do_sample": (True, "greedy decoding of training rollouts"),
    f"{ROLLOUT}.ignore_eos": (False, "generating past the end token"),
}


def _prefix_with_models(names: str) -> str:
    return " ".join(f"{section}.{name}" for section in (ACTOR, "critic") for name in names.split())


NOT_APPLIED = {
    "these name verl's classes, which are never loaded": (
        "algorithm._target_ " + _prefix_with_models("_target_ optim._target_ optim.optimizer_impl")
    ),
    "micro-batches are set by batch.micro_tokens, and do not change the gradient": (
        "*micro_batch_size* trainer.balance_batch "
        + _prefix_with_models("*micro_batch_size* use_dynamic_bsz *max_token_len_per_gpu")
    ),
    "devices and processes come from `accelerate launch` and parallel.strategy": (
        "system ray_* transfer_queue trainer.n_gpus_per_node trainer.nnodes trainer.device "
        "trainer.ray_* trainer.use_legacy_worker_impl actor_rollout_ref.hybrid_engine "
        "actor_rollout_ref.nccl_timeout "
        + _prefix_with_models("strategy fsdp_config ulysses_* megatron")
    ),
    "these choose kernels and loaders, not the update": (
        f"{MODEL} critic.model "
        + _prefix_with_models(
            "use_torch_compile use_fused_kernels use_remove_padding entropy_checkpointing "
            "entropy_from_logits_with_chunking freeze_vision_tower rollout_n"
        )
    ),
    "the feature that reads these is off": (
        "algorithm.pf_ppo algorithm.rollout_correction algorithm.high_level_gamma "
        f"algorithm.kl_ctrl algorithm.kl_penalty {ACTOR}.policy_loss {ACTOR}.kl_loss_* lora "
        "reward_model custom_reward_function"
    ),
    "verl takes these from grad_clip and trainer.total_training_steps": (
        "trainer.total_epochs " + _prefix_with_models("optim.clip_grad optim.total_training_steps")
    ),
    "the reference is a frozen copy of the starting policy": "actor_rollout_ref.ref",
    "RAGEN's environments supply the prompts, so nothing reads these": "data ctx_manager",
    "RAGEN's analyses are not run, and change no update": (
        "collapse_detection global_profiler trainer.*gradient_analysis* trainer.log_group_rv_table "
        + _prefix_with_models("profiler")
    ),
    "validation prompts are the same for every seed": "seed.val",
    "logs and checkpoints go to the run directory": (
        "hydra trainer.*_dir trainer.*log* trainer.resume_mode trainer.esi_redundant_time "
        "trainer.*ckpt* trainer.*_name " + _prefix_with_models("checkpoint")
    ),
}
