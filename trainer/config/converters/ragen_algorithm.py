"""RAGEN's rollout filter, and verl's advantages, KL terms, loss, optimizers and critic."""

from typing import Any

from trainer.config.converters.ragen_keys import ACTOR, FILTER, MODEL
from trainer.config.converters.reader import ExternalConfigReader, read_critic_model

_FILTER_KEYS = {
    "include_zero": "filter.include_zero",
    "top_p_prob_mode": "filter.top_p_mode",
    "selection_eps": "filter.top_p_slack",
    "empty_stop_steps": "filter.max_empty_steps",
}
_ESTIMATOR = "algorithm.adv_estimator"
_ESTIMATORS: dict[str, dict[str, Any]] = {
    "gae": {"critic.kind": "separate", "advantage.whiten": "batch"},
    "grpo": {"advantage.baseline": "group"},
    "rloo": {"advantage.baseline": "leave_one_out"},
    "reinforce_plus_plus": {"advantage.whiten": "batch"},
    "reinforce_plus_plus_baseline": {"advantage.baseline": "group", "advantage.whiten": "batch"},
}
_KL_NAMES = {"kl": "k1", "k1": "k1", "abs": "abs", "mse": "k2", "k2": "k2", "k3": "k3"}
_KL_NAMES |= {"low_var_kl": "k3", "low-var-kl": "k3"}
_NORMALIZATION = "agent_proxy.reward_normalization"
_STD_EPS = 1e-6
_AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "fixed_length",
}


def read_filter(reader: ExternalConfigReader) -> None:
    if reader.has_key(f"{FILTER}_ratio") and not reader.has_key(f"{FILTER}_value"):
        # Before strategies existed, the filter kept this fraction of the groups.
        values = {"filter.strategy": "top_k", "filter.value": reader.get_value(f"{FILTER}_ratio")}
        reader.set_values(values, f"{FILTER}_ratio")
    else:
        strategies = {name: name for name in ("top_p", "top_k", "top_k_abs", "min_p")}
        reader.copy_choice(f"{FILTER}_strategy", "filter.strategy", strategies)
        reader.copy_setting(f"{FILTER}_value", "filter.value")
        reader.skip_keys("rollout_filter_value has replaced it", f"{FILTER}_ratio")
    reader.copy_settings(_FILTER_KEYS, under=f"{FILTER}_")
    reader.copy_setting(f"{ACTOR}.filter_loss_scaling", "filter.loss_scaling")
    keeps_all = reader.get_setting("filter.strategy") == "none" or (
        reader.get_setting("filter.strategy") in ("top_p", "top_k")
        and reader.get_setting("filter.value") == 1
        and reader.get_setting("filter.include_zero")
    )
    if keeps_all:
        reader.skip_keys("the filter keeps every group", f"{FILTER}_metric", f"{FILTER}_type")
        return
    largest = "std" if reader.get_value(f"{FILTER}_type") == "std" else "largest"
    reader.require_disabled(
        {
            f"{FILTER}_metric": ("reward_variance", "ranking groups by this metric"),
            f"{FILTER}_type": (largest, "keeping other groups than those of most variance"),
        }
    )


def read_advantages(reader: ExternalConfigReader) -> None:
    name = reader.map_choice(_ESTIMATOR, {name: name for name in _ESTIMATORS})
    reader.set_values({"critic.kind": "none"} | _ESTIMATORS[name], _ESTIMATOR)
    if name in ("gae", "reinforce_plus_plus"):
        reader.copy_setting("algorithm.gamma", "advantage.gamma")
    if name == "gae":
        reader.copy_setting("algorithm.lam", "advantage.lam")
    if name == "grpo":
        key = "algorithm.norm_adv_by_std_in_grpo"
        std = "group" if reader.get_bool(key) else "none"
        reader.set_values({"advantage.std": std, "advantage.std_eps": _STD_EPS}, key)
        feature = "dividing advantages by the response's length"
        reader.require_disabled({"grpo_advantage_length_weight": (False, feature)})
    unused_keys = ("algorithm.gamma", "algorithm.lam", "algorithm.norm_adv_by_std_in_grpo")
    weights = ("grpo_advantage_length_weight", f"{ACTOR}.grpo_advantage_length_weight")
    reader.skip_keys(f"the {name} estimator does not read these", *unused_keys, *weights)
    per_token = "advantage.baseline" not in _ESTIMATORS[name]
    _read_normalization(reader, per_token=per_token)
    _read_kl(reader, per_token=per_token)


def _read_normalization(reader: ExternalConfigReader, *, per_token: bool) -> None:
    source_keys = (f"{_NORMALIZATION}.method", f"{_NORMALIZATION}.grouping")
    method = reader.map_choice(
        source_keys[0], {name: name for name in ("identity", "mean", "mean_std")}
    )
    if method == "identity":
        reader.skip_keys("the identity leaves rewards as they are", *source_keys)
        return
    # `inductive` groups by environment, and there is only one.
    level = reader.map_choice(
        source_keys[1], {"state": "group", "batch": "batch", "inductive": "batch"}
    )
    values: dict[str, Any] = {"advantage.baseline": level} if per_token else {}
    if method == "mean_std" and reader.settings.get("advantage.std") != "group":
        values |= {"advantage.std": level, "advantage.std_eps": _STD_EPS}
    if values:
        reader.set_values(values, *source_keys)
        reader.note_difference("Rewards are normalized after the filter. RAGEN does so before it.")
    else:
        reader.skip_keys("the estimator's normalization covers it", *source_keys)


def _read_kl(reader: ExternalConfigReader, *, per_token: bool) -> None:
    in_loss, in_reward = f"{ACTOR}.use_kl_loss", "algorithm.use_kl_in_reward"
    loss_coef, reward_coef = f"{ACTOR}.kl_loss_coef", "algorithm.kl_ctrl.kl_coef"
    reference = reader.get_bool(f"{ACTOR}.use_ref")
    reader.set_values(
        {"kl.reference": reference or reader.is_overridden("kl.coef")}, f"{ACTOR}.use_ref"
    )
    loss = reference and reader.get_bool(in_loss) and reader.get_float(loss_coef)
    reward = reference and reader.get_bool(in_reward) and reader.get_float(reward_coef)
    if loss and reward:
        reason = "KL in both the reward and the loss is not implemented. Turn one of them off"
        reader.reject_key(in_reward, reason, "kl.placement")
    if not (loss or reward):
        reader.set_values({"kl.coef": 0.0}, in_loss, in_reward)
        return
    placement = "loss" if loss else "reward" if per_token else "score"
    values = {"kl.coef": loss or reward, "kl.placement": placement}
    reader.set_values(values, in_loss, in_reward, loss_coef if loss else reward_coef)
    kind = f"{ACTOR}.kl_loss_type" if loss else "algorithm.kl_penalty"
    estimator = reader.map_choice(kind, _KL_NAMES, "kl.estimator")
    reader.set_values(
        {"kl.estimator": estimator, "kl.clamp": 10.0 if estimator == "k3" else None}, kind
    )
    if not loss:
        feature = "verl's controller, which aims at a KL per token,"
        reader.require_disabled({"algorithm.kl_ctrl.type": ("fixed", feature)})


def read_updates(reader: ExternalConfigReader) -> None:
    for side, rollscope_key in (("low", "loss.clip"), ("high", "loss.clip_high")):
        key = f"{ACTOR}.clip_ratio_{side}"
        reader.copy_setting(
            f"{ACTOR}.clip_ratio" if reader.get_value(key) is None else key, rollscope_key
        )
    reader.skip_keys("the other clip ratios take precedence", f"{ACTOR}.clip_ratio")
    reader.skip_keys(
        "clip_ratio is used instead", f"{ACTOR}.clip_ratio_low", f"{ACTOR}.clip_ratio_high"
    )
    reader.copy_setting(f"{ACTOR}.clip_ratio_c", "loss.dual_clip")
    reader.copy_setting(f"{ACTOR}.entropy_coeff", "loss.entropy_coef")
    key = f"{ACTOR}.loss_agg_mode"
    reader.copy_choice(key, "loss.aggregation", _AGGREGATIONS)
    if reader.get_setting("loss.aggregation") == "token_mean":
        reader.note_difference(
            "The token mean is exact. verl averages the means of its micro-batches."
        )
    elif reader.get_setting("loss.aggregation") == "fixed_length":
        reader.note_difference(
            "The sum is divided by rollouts x max length. verl divides by padded length."
        )
    _read_optimizer(reader, ACTOR, "optimizer")
    if reader.get_setting("critic.kind") == "separate":
        _read_critic(reader)
    else:
        reader.skip_keys("this estimator has no critic", "critic")


def _read_optimizer(reader: ExternalConfigReader, owner: str, rollscope_key: str) -> None:
    section = f"{owner}.optim"
    names = {"adamw": "adamw", "adam": "adam"}
    reader.copy_choice(f"{section}.optimizer", f"{rollscope_key}.name", names)
    for name in ("lr", "betas", "weight_decay"):
        reader.copy_setting(f"{section}.{name}", f"{rollscope_key}.{name}")
    reader.copy_setting(f"{owner}.grad_clip", f"{rollscope_key}.max_grad_norm")
    style = (
        f"{section}.warmup_style"
        if reader.get_value(f"{section}.warmup_style")
        else f"{section}.lr_scheduler_type"
    )
    reader.copy_setting(style, f"{rollscope_key}.schedule.name")
    warmup = f"{section}.lr_warmup_steps"
    if reader.get_value(warmup) is not None and reader.get_float(warmup) >= 0:
        reader.copy_setting(warmup, f"{rollscope_key}.schedule.warmup")
    else:
        reader.copy_setting(f"{warmup}_ratio", f"{rollscope_key}.schedule.warmup_fraction")
    if reader.get_setting(f"{rollscope_key}.schedule.name") == "cosine":
        reader.set_values(
            {
                f"{rollscope_key}.schedule.final_ratio": reader.get_value(f"{section}.min_lr_ratio")
                or 0.0
            },
            f"{section}.min_lr_ratio",
        )
        reader.require_disabled({f"{section}.num_cycles": (0.5, "a cosine of several cycles")})
    reader.require_disabled(
        {f"{section}.override_optimizer_config": (None, "passing it other arguments")}
    )
    unused_keys = ("warmup_style", "lr_scheduler_type", "lr_warmup_*", "min_lr_ratio", "num_cycles")
    reader.skip_keys(
        "this schedule does not read these", *(f"{section}.{name}" for name in unused_keys)
    )


def _read_critic(reader: ExternalConfigReader) -> None:
    read_critic_model(reader, "critic.model.path", f"{MODEL}.path")
    reader.copy_setting("critic.cliprange_value", "loss.value_clip")
    _read_optimizer(reader, "critic", "critic.optimizer")
    shared_keys = ("ppo_mini_batch_size", "ppo_epochs", "shuffle", "loss_agg_mode")
    for name in shared_keys:
        if reader.get_value_or_none(f"critic.{name}") not in (
            None,
            actor_value := reader.get_value_or_none(f"{ACTOR}.{name}"),
        ):
            reason = f"the critic shares the policy's {name}. Pass critic.{name}={actor_value}"
            reader.reject_key(f"critic.{name}", reason)
    reader.skip_keys("the critic shares the policy's", *(f"critic.{name}" for name in shared_keys))
    reader.require_disabled({"critic.enable": (True, "GAE with the critic turned off")})
    if reader.get_value("critic.model.lora_rank"):
        reader.note_difference(
            "the critic has no LoRA settings of its own.", "critic.model.lora_rank"
        )
