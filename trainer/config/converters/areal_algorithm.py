"""AReaL's advantages, loss, KL penalty, optimizers and critic."""

from trainer.config.converters.areal_keys import Version
from trainer.config.converters.reader import ExternalConfigReader, read_critic_model

_LEVELS = {None: "none", "none": "none", "batch": "batch", "group": "group"}
_SHAPING = {
    "reward_bias": "reward.bias",
    "reward_scaling": "reward.scale",
    "reward_clip": "reward.clip",
}
_REWARD, _ADVANTAGE = "actor.reward_norm", "actor.adv_norm"
_REJECTION = "actor.rejection_sampling"
_CAPS = ("actor.behav_imp_weight_cap", "actor.behave_imp_weight_cap")
_MODE = "actor.behave_imp_weight_mode"


def read_advantages(reader: ExternalConfigReader, group_size: int) -> None:
    reader.copy_settings(_SHAPING, under="actor.")
    reader.copy_settings({"actor.discount": "advantage.gamma", "actor.gae_lambda": "advantage.lam"})
    if reader.get_bool("actor.mask_no_eos_with_zero"):
        reader.set_values({"reward.truncated_score": 0.0}, "actor.mask_no_eos_with_zero")
        reader.note_difference(
            "Every truncated response scores 0. AReaL zeroes only a batch's longest rows."
        )
    _read_overlong_penalty(reader)
    if isinstance(reader.get_value(_REWARD), dict):
        _read_reward_norm(reader, group_size)
    elif reader.get_bool("actor.group_reward_norm"):
        values = {"advantage.baseline": "group", "advantage.std": "group"}
        reader.set_values(values | {"advantage.std_eps": 1e-9}, "actor.group_reward_norm")
        _check_group(reader, "actor.group_size", group_size)
    elif reader.get_bool(_REWARD):
        reader.reject_key(_REWARD, "this is a section. Give its mean_level and std_level")
    if isinstance(reader.get_value(_ADVANTAGE), dict):
        _read_advantage_norm(reader, group_size)
    else:
        _read_whitening_switches(reader, group_size)
    _read_filter(reader)
    switches = ("group_reward_norm", "group_adv_norm", "mask_no_eos_with_zero", "dynamic_sampling")
    off = [key for name in switches if not reader.get_value(key := f"actor.{name}")]
    off += [] if reader.get_value(_REWARD) else [_REWARD]
    reader.skip_keys("off", *off, "actor.overlong_reward_penalty", "dynamic_bs")
    reader.skip_keys("groups are always batch.group_size rollouts", "actor.group_size")


def _read_overlong_penalty(reader: ExternalConfigReader) -> None:
    key = "actor.overlong_reward_penalty"
    if not reader.get_bool(key):
        return
    span = reader.get_int("actor.overlong_tokens")
    if reader.has_key("actor.max_new_tokens"):
        # Rollscope's penalty ends at the sampler's limit; another end would shift its start.
        if reader.get_value("actor.max_new_tokens") != reader.get_value("gconfig.max_new_tokens"):
            reason = "the overlong penalty must end at gconfig.max_new_tokens. Make them equal"
            reader.reject_key("actor.max_new_tokens", reason, "sampling.max_new_tokens")
        reader.mark_handled("actor.max_new_tokens")
    reader.set_values({"reward.overlong_tokens": span}, key, "actor.overlong_tokens")
    reader.copy_setting(
        "actor.overlong_penalty_factor", "reward.overlong_penalty", reader.get_float
    )


def _read_norm_levels(
    reader: ExternalConfigReader, section: str, group_size: int
) -> tuple[str, str]:
    mean, std = (reader.map_choice(f"{section}.{name}_level", _LEVELS) for name in ("mean", "std"))
    if "group" in (mean, std):
        _check_group(reader, f"{section}.group_size", group_size)
    reader.skip_keys("groups are always batch.group_size rollouts", f"{section}.group_size")
    return mean, std


def _check_group(reader: ExternalConfigReader, key: str, group_size: int) -> None:
    if (reader.get_value(key) or 1) != group_size:
        reason = f"normalizing over other groups than a prompt's {group_size} rollouts is not"
        reader.reject_key(key, f"{reason} implemented. Pass {key}={group_size}")


def _read_reward_norm(reader: ExternalConfigReader, group_size: int) -> None:
    mean, std = _read_norm_levels(reader, _REWARD, group_size)
    if (mean, std) in (("batch", "group"), ("none", "group"), ("none", "batch")):
        reason = f"a std around mean_level={mean} is not implemented. Use the same level for both"
        reader.reject_key(f"{_REWARD}.std_level", reason, "advantage.std")
    leaves_one_out = reader.get_bool(f"{_REWARD}.mean_leave1out")
    if leaves_one_out and mean == "batch":
        reason = "leaving one out of the batch is not implemented. Use mean_level=group"
        reader.reject_key(f"{_REWARD}.mean_leave1out", reason, "advantage.baseline")
    baseline = "leave_one_out" if leaves_one_out and mean == "group" else mean
    present_keys = [key for key in (f"{_REWARD}.mean_leave1out",) if reader.has_key(key)]
    reader.set_values({"advantage.baseline": baseline}, f"{_REWARD}.mean_level", *present_keys)
    reader.set_values({"advantage.std": std}, f"{_REWARD}.std_level")
    if std == "none":
        reader.skip_keys("no std divides the scores", f"{_REWARD}.eps", f"{_REWARD}.std_unbiased")
        return
    reader.copy_setting(f"{_REWARD}.eps", "advantage.std_eps")
    if mean != std or leaves_one_out or not reader.get_bool(f"{_REWARD}.std_unbiased"):
        reader.note_difference(
            f"The divisor is the sample std of the {std}'s scores. AReaL takes its std around "
            "the chosen baseline. Advantages differ by one factor a step, which whitening cancels."
        )
    reader.skip_keys("the std is always the sample std", f"{_REWARD}.std_unbiased")


def _read_advantage_norm(reader: ExternalConfigReader, group_size: int) -> None:
    mean, std = _read_norm_levels(reader, _ADVANTAGE, group_size)
    source_keys = (f"{_ADVANTAGE}.mean_level", f"{_ADVANTAGE}.std_level")
    # With these, every token of a rollout carries its score, so a mean over scores is close.
    has_uniform_advantages = (
        reader.get_value("actor.discount") == reader.get_value("actor.gae_lambda") == 1
    )
    has_uniform_advantages = (
        has_uniform_advantages
        and not reader.tree.get("critic")
        and "advantage.baseline" not in reader.settings
    )
    if mean == std:
        reader.set_values({"advantage.whiten": std}, *source_keys)
    elif has_uniform_advantages and (mean, std) in (
        ("group", "none"),
        ("batch", "none"),
        ("group", "batch"),
    ):
        reader.set_values({"advantage.baseline": mean, "advantage.whiten": std}, *source_keys)
        reader.note_difference(
            "The baseline weighs each rollout equally. AReaL's adv_norm takes its mean over "
            "tokens, so long responses weigh more."
        )
    else:
        reason = f"mixing it with mean_level={mean} is not implemented. Use the same level for both"
        reader.reject_key(source_keys[1], reason, "advantage.whiten")
        reader.skip_keys("see std_level", source_keys[0])
    kind = "sample" if reader.get_bool(f"{_ADVANTAGE}.std_unbiased") else "population"
    reader.set_values({"advantage.whiten_std": kind}, f"{_ADVANTAGE}.std_unbiased")
    reader.require_disabled({f"{_ADVANTAGE}.mean_leave1out": (False, "leaving one token out")})
    reader.skip_keys("whitening's epsilon is fixed by advantage.whiten_std", f"{_ADVANTAGE}.eps")


def _read_whitening_switches(reader: ExternalConfigReader, group_size: int) -> None:
    """Convert `adv_norm` before v0.3.3, where it is a boolean that defaults to true."""
    if reader.get_bool("actor.group_adv_norm"):
        level, source_keys = "group", (_ADVANTAGE, "actor.group_adv_norm")
        _check_group(reader, "actor.group_size", group_size)
        reader.note_difference("Every group is whitened. AReaL's indexing skips some.")
    else:
        level, source_keys = "batch" if reader.get_bool(_ADVANTAGE) else "none", (_ADVANTAGE,)
    reader.set_values(
        {"advantage.whiten": level, "advantage.whiten_std": "population"}, *source_keys
    )


def _read_filter(reader: ExternalConfigReader) -> None:
    if reader.get_bool("actor.dynamic_sampling"):
        values = {"filter.strategy": "zero_variance", "filter.max_rounds": 1}
        reader.set_values(values, "actor.dynamic_sampling")
        reader.note_difference(
            "Zero-variance groups are dropped before whitening; AReaL drops them after it, "
            "and keeps a batch in which all are. Neither samples again; raise "
            "filter.max_rounds for dynamic sampling."
        )
    if reader.get_bool("dynamic_bs"):
        reader.set_values({"filter.max_rounds": 1}, "dynamic_bs")
        reader.note_difference(
            "dynamic_bs only disables resampling; the filter itself is in AReaL's launch "
            "script. For DAPO's, set filter.strategy=zero_variance."
        )


def read_updates(reader: ExternalConfigReader, version: Version) -> None:
    reader.set_values({"loss.aggregation": "token_mean"})
    reader.copy_setting("actor.eps_clip", "loss.clip")
    reader.copy_present_settings(
        {"actor.eps_clip_higher": "loss.clip_high", "actor.c_clip": "loss.dual_clip"}
    )
    _read_ratio(reader)
    _read_kl(reader, version)
    read_optimizer(reader, "actor.optimizer", "optimizer")
    if reader.tree.get("critic"):
        _read_critic(reader)
    else:
        reader.set_values({"critic.kind": "none"}, "critic")


def _read_ratio(reader: ExternalConfigReader) -> None:
    is_decoupled = reader.get_bool("actor.use_decoupled_loss")
    old = "recomputed" if is_decoupled or reader.get_bool("actor.recompute_logprob") else "sampler"
    reader.set_values({"loss.old_logp": old}, "actor.recompute_logprob", "actor.use_decoupled_loss")
    if not is_decoupled:
        unused_keys = (*_CAPS, _MODE, _REJECTION, "actor.prox_logp_method")
        reader.skip_keys("only the decoupled loss reads these", *unused_keys)
        return
    if reader.get_value("actor.prox_logp_method") == "loglinear":
        text = "the proximal log-probabilities are computed, not approximated."
        reader.note_difference(text, "actor.prox_logp_method")
    reader.skip_keys("the proximal log-probabilities are always computed", "actor.prox_logp_method")
    if isinstance(reader.get_value(_REJECTION), dict):
        _read_rejection(reader)
        return
    modes = {"token_mask": "mask", "token_truncate": "truncate"}
    modes |= {"disabled": "none", "disable": "none"}
    mode = reader.map_choice(_MODE, modes, "loss.behaviour_weight")
    cap = _CAPS[0] if reader.has_key(_CAPS[0]) else _CAPS[1]
    source_keys = [cap, *(key for key in (_MODE, _REJECTION) if reader.has_key(key))]
    limit = None if mode == "none" else reader.get_value(cap)
    reader.set_values({"loss.behaviour_weight": mode, "loss.behaviour_cap": limit}, *source_keys)


def _read_rejection(reader: ExternalConfigReader) -> None:
    actions = {"mask": "mask", "clamp": "truncate"}
    action = f"{_REJECTION}.action"
    reader.copy_choice(action, "loss.behaviour_weight", actions)
    reader.copy_setting(f"{_REJECTION}.upper", "loss.behaviour_cap")
    reader.require_disabled(
        {
            f"{_REJECTION}.level": ("token", "rejecting whole sequences"),
            f"{_REJECTION}.metric": ("ratio", "rejecting by a KL estimate"),
            f"{_REJECTION}.lower": (None, "a lower bound on the importance-sampling weight"),
        }
    )
    reader.skip_keys("only sequence-level rejection reads it", f"{_REJECTION}.agg")


def _read_kl(reader: ExternalConfigReader, version: Version) -> None:
    reader.set_values(
        {"kl.coef": reader.get_value("actor.kl_ctl"), "kl.placement": "reward"}, "actor.kl_ctl"
    )
    reader.copy_setting("actor.kl_estimator", "kl.estimator")
    if not reader.get_setting("kl.coef"):
        return
    if version >= (0, 3, 4) and reader.get_setting("kl.estimator") == "k3":
        reader.set_values({"kl.clamp": 10.0})
    elif version >= (0, 3, 4):
        reader.note_difference("A token's k1 or k2 is not clamped. AReaL clamps it to [-10, 10].")
    if reader.get_value_or_none("ref.path") not in (
        None,
        "",
        reader.get_value_or_none("actor.path"),
    ):
        reason = "a reference other than the starting policy is not implemented"
        reader.reject_key("ref.path", f"{reason}. Pass 'ref.path=${{actor.path}}'", "model.name")


def read_optimizer(reader: ExternalConfigReader, section: str, rollscope_section: str) -> None:
    if (
        not reader.has_key(f"{section}.lr")
        and not reader.get_value_or_none(section)
        and not reader.has_key("ppo")
    ):
        reader.reject_key(
            section, "training requires an optimizer. Add one", f"{rollscope_section}.lr"
        )
    names = {"adam": "adamw", "adam_bf16": "adamw"}
    reader.copy_choice(f"{section}.type", f"{rollscope_section}.name", names)
    for name in ("lr", "eps", "weight_decay"):
        reader.copy_setting(f"{section}.{name}", f"{rollscope_section}.{name}")
    betas = (f"{section}.beta1", f"{section}.beta2")
    reader.set_values(
        {f"{rollscope_section}.betas": [reader.get_float(key) for key in betas]}, *betas
    )
    reader.copy_setting(
        f"{section}.gradient_clipping",
        f"{rollscope_section}.max_grad_norm",
        lambda k: reader.get_value(k) or None,
    )
    reader.copy_setting(f"{section}.lr_scheduler_type", f"{rollscope_section}.schedule.name")
    reader.copy_setting(
        f"{section}.warmup_steps_proportion", f"{rollscope_section}.schedule.warmup_fraction"
    )
    reader.copy_setting(f"{section}.min_lr_ratio", f"{rollscope_section}.schedule.final_ratio")


def _read_critic(reader: ExternalConfigReader) -> None:
    reader.set_values(
        {"critic.kind": "separate", "loss.value_clip": reader.get_value("critic.eps_clip")},
        "critic.eps_clip",
    )
    read_critic_model(reader, "critic.path", "actor.path")
    read_optimizer(reader, "critic.optimizer", "critic.optimizer")
    count = reader.get_value("actor.ppo_n_minibatches")
    reader.require_disabled(
        {
            "critic.ppo_n_minibatches": (count, "a separate minibatch count for the critic"),
            "critic.init_from_scratch": (False, "a critic with random weights"),
            "critic.use_lora": (False, "LoRA on the critic"),
        }
    )
    reader.skip_keys("the critic starts from critic.model", "critic.init_critic_from_actor")
