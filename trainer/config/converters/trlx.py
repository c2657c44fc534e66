"""trlX's PPO configs, from v0.2 to the final commit."""

import math
from typing import Any

from rollscope import InputError
from trainer.config.converters.reader import (
    ExternalConfigReader,
    enable_offline_wandb,
    format_value,
    read_labels,
    read_model,
    read_tokenizer,
)

ALGORITHM_SECTIONS = ("method.", "model.", "optimizer.", "scheduler.", "train.trainer_kwargs.")

DEFAULTS: dict[str, Any] = {
    "train.seed": 1000,
    "model.num_layers_unfrozen": -1,
    "tokenizer.truncation_side": "right",
    "method.name": "ppoconfig",
}

NEUTRAL: dict[str, tuple[Any, str]] = {
    "model.model_arch_type": ("causal", "an encoder-decoder model"),
    "method.num_value_layers_unfrozen": (0, "a value branch with its own layers"),
    "train.resume_from_checkpoint": (None, "resuming from a trlX checkpoint"),
}

NOT_APPLIED = {
    "these name trlX's classes for loading prompts": "train.pipeline train.orchestrator",
    "micro-batches are set by batch.micro_tokens, and do not change the gradient": (
        "train.minibatch_size"
    ),
    "logs and checkpoints go to the run directory": (
        "train.checkpoint_dir train.rollout_logging_dir train.logging_dir train.save_* "
        "train.log_interval train.tracker train.trackers train.tags train.group_name "
        "train.*_name"
    ),
    "devices and processes come from `accelerate launch`": "train.accelerate* model.device",
    "padding is masked, so its side changes nothing": "tokenizer.padding_side",
    "trlX never reads these": (
        "train.lr_ramp_steps train.lr_decay_steps train.grad_clip train.n_ctx train.input_size "
        "train.gen_size"
    ),
    "models and tokenizers load with their defaults, and never with remote code": (
        "model.model_extra_configs tokenizer.tokenizer_extra_configs"
    ),
}
_PPO_TRAINERS = (None, "accelerateppotrainer", "accelerateppomodel")
_OTHER_METHODS = {
    "ilqlconfig": "ILQL, which is offline Q-learning",
    "sftconfig": "supervised fine-tuning",
    "rftconfig": "rejection fine-tuning",
}
_VALIDATION_PROMPTS = 64
# An absent top_k is transformers' 50, not "off".
_GENERATION_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
_GENERATION_NEUTRAL: dict[str, tuple[Any, str]] = {
    "do_sample": (True, "greedy decoding of training rollouts"),
    "num_beams": (1, "beam search"),
    "num_return_sequences": (1, "returning several sequences"),
    "repetition_penalty": (1, "a repetition penalty"),
    "typical_p": (1, "typical sampling"),
    "suppress_tokens": (None, "suppressing tokens"),
    "bad_words_ids": (None, "banning words"),
}
_NAMES = {"adamw": "adamw", "adam": "adam", "rmsprop": "rmsprop"}
_EIGHT_BIT = {"adamw_8bit_bnb": "adamw", "adam_8bit_bnb": "adam"}
_ADAM = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8}
_TORCH_DEFAULTS: dict[str, dict[str, Any]] = {
    "adamw": _ADAM | {"weight_decay": 0.01},
    "adam": _ADAM | {"weight_decay": 0.0},
    "rmsprop": {"lr": 1e-2, "alpha": 0.99, "eps": 1e-8, "weight_decay": 0.0},
}
_OPTIMIZER_NEUTRAL: dict[str, tuple[Any, str]] = {
    "optimizer.kwargs.amsgrad": (False, "AMSGrad"),
    "optimizer.kwargs.momentum": (0, "momentum"),
    "optimizer.kwargs.centered": (False, "centered RMSprop"),
    "optimizer.kwargs.maximize": (False, "maximizing the loss"),
    "scheduler.kwargs.last_epoch": (-1, "starting a schedule midway"),
}


def convert_config(reader: ExternalConfigReader) -> None:
    reader.defaults |= DEFAULTS
    _check_method(reader)
    reader.require_disabled(NEUTRAL)
    reader.copy_setting("train.seed", "seed")
    read_policy(reader)
    updates = _read_length(reader, _read_batch(reader))
    read_generation(reader)
    read_optimizer(reader, updates)
    _read_reward(reader)
    _read_loss(reader)
    if reader.get_value_or_none("train.tracker") == "wandb":
        enable_offline_wandb(reader, "train.tracker")
    labels = {"project_name": "project", "entity_name": "entity", "run_name": "name"}
    read_labels(
        reader,
        {
            f"train.{source_key}": f"wandb.{rollscope_key}"
            for source_key, rollscope_key in labels.items()
        },
    )
    reader.skip_key_table(NOT_APPLIED)


def _check_method(reader: ExternalConfigReader) -> None:
    if not isinstance(reader.tree.get("method"), dict):
        raise InputError("The `method` section is absent or empty. Add it, or restore its indent.")
    name = format_value(reader.get_value("method.name"))
    if name.lower() != "ppoconfig":
        method = _OTHER_METHODS.get(name.lower(), "a custom method")
        raise InputError(f"method.name={name} is {method}, not PPO or GRPO. Use a PPO config.")
    for key in ("train.trainer", "model.model_type"):
        trainer = reader.get_value(key)
        if (trainer and str(trainer).lower()) not in _PPO_TRAINERS:
            reader.reject_key(
                key,
                "this is not trlX's standard PPO trainer, and its code may change the algorithm. "
                f"To run standard PPO, pass {key}=AcceleratePPOTrainer",
            )
    present_keys = [key for key in ("train.trainer", "model.model_type") if reader.has_key(key)]
    values = {"critic.kind": "head", "advantage.whiten": "minibatch", "kl.placement": "reward"}
    reader.set_values(
        values | {"kl.estimator": "k1", "loss.temperature": 1.0}, "method.name", *present_keys
    )


def _read_batch(reader: ExternalConfigReader) -> int:
    """Convert the batch settings, and return the optimizer steps per rollout collection."""
    chunk = reader.get_int("method.chunk_size")
    rollouts = math.ceil(reader.get_int("method.num_rollouts") / chunk) * chunk
    size = reader.get_int("train.batch_size")
    batch = {"batch.groups": rollouts, "batch.group_size": 1}
    batch |= {"sampling.batch_size": chunk} if chunk < rollouts else {}
    reader.set_values(batch, "method.num_rollouts", "method.chunk_size")
    reader.set_values(
        {"batch.minibatch_size": size if size < rollouts else None}, "train.batch_size"
    )
    reader.copy_setting("method.ppo_epochs", "batch.epochs")
    reader.note_difference(
        "trlX's sizes are per process and Rollscope's are global. To match a run on N "
        "processes, multiply batch.groups and batch.minibatch_size by N."
    )
    return reader.get_int("method.ppo_epochs") * math.ceil(rollouts / size)


def _read_length(reader: ExternalConfigReader, updates_per_step: int) -> int:
    """Convert the run length, and return the total number of optimizer steps."""

    def convert_to_steps(key: str) -> int | None:
        return (
            math.ceil(reader.get_int(key, 0) / updates_per_step) or None
            if reader.get_value(key)
            else None
        )

    steps = reader.get_int("train.epochs")
    steps = min(steps, convert_to_steps("train.total_steps") or steps)
    reader.set_values({"steps": steps}, "train.epochs", "train.total_steps")
    reader.copy_setting("train.checkpoint_interval", "checkpoint.every_steps", convert_to_steps)
    evaluation = {
        "eval.every_steps": convert_to_steps("train.eval_interval"),
        "eval.before_training": True,
    }
    reader.set_values(evaluation | {"data.holdout": _VALIDATION_PROMPTS}, "train.eval_interval")
    return steps * updates_per_step


def _read_reward(reader: ExternalConfigReader) -> None:
    reader.set_values({"task.name": None, "reward.output": "probability"})
    reader.note_missing(
        "trlX takes its reward from the launch script, which is not available. Set "
        "reward.function=module:name or task.name. For its sentiment examples, "
        "task.name=sentiment.",
        "reward.function",
        "task.name",
    )
    reader.note_missing(
        "trlX takes its prompts from the launch script. Set data.path, or a task.name.",
        "data.path",
        "task.name",
    )
    clip = (
        "method.clip_reward" if reader.has_key("method.clip_reward") else "method.cliprange_reward"
    )
    reader.copy_setting(clip, "reward.clip", lambda key: reader.get_value(key) or None)
    mode = {"running": "running", "ref": "reference"}.get(
        format_value(reader.get_value("method.scale_reward"))
    )
    reader.set_values({"reward.normalize": mode or "none"}, "method.scale_reward")
    if mode == "reference" and reader.get_value("method.ref_mean") is not None:
        reader.copy_setting("method.ref_std", "reward.reference_std")
    reader.skip_keys(
        "trlX subtracts no mean, and reads ref_std only with scale_reward=ref and a ref_mean",
        "method.ref_mean",
        "method.ref_std",
    )
    if mode and reader.get_setting("reward.clip"):
        reader.note_difference(
            "Scores are clipped, then scaled, as in trlX's last version; early ones swap."
        )


def _read_loss(reader: ExternalConfigReader) -> None:
    for source_key, rollscope_key in (
        ("gamma", "advantage.gamma"),
        ("lam", "advantage.lam"),
        ("cliprange", "loss.clip"),
        ("cliprange_value", "loss.value_clip"),
        ("vf_coef", "loss.value_coef"),
        ("init_kl_coef", "kl.coef"),
    ):
        reader.copy_setting(f"method.{source_key}", rollscope_key, reader.get_required)
    reader.note_difference("Whitening excludes padding. trlX counts it as zeros.")
    if reader.get_value("method.target") in (None, "None"):
        reader.set_values({"kl.target": None}, "method.target")
        reader.skip_keys("the KL coefficient is fixed", "method.horizon")
        return
    reader.set_values(
        {"kl.target": reader.get_value("method.target"), "kl.adapt_every": "epoch"}, "method.target"
    )
    reader.copy_setting("method.horizon", "kl.horizon")
    reader.note_difference(
        "The KL controller reads each response's summed k1 to the reference. trlX feeds it "
        "another estimate that includes the prompt or, in early versions, the KL to the old policy."
    )


def read_policy(reader: ExternalConfigReader) -> None:
    read_model(reader, "model.model_path")
    section = "model" if reader.has_key("model.tokenizer_path") else "tokenizer"
    read_tokenizer(reader, f"{section}.tokenizer_path", "model.model_path")
    reader.copy_setting("tokenizer.truncation_side", "data.truncation_side")
    if reader.get_value("model.peft_config"):
        _read_lora(reader, "model.peft_config", "peft_type", "r", "target_modules", alpha=8)
        reader.skip_keys("trlX ignores it beside peft_config", "model.num_layers_unfrozen")
    else:
        _read_layers(reader)
    if reader.get_value("model.delta_kwargs"):
        _read_lora(reader, "model.delta_kwargs", "delta_type", "lora_r", "", alpha=16)
    for key in ("model.peft_config", "model.delta_kwargs"):
        if not reader.get_value(key):
            reader.skip_keys("empty", key)


def _read_layers(reader: ExternalConfigReader) -> None:
    key = "model.num_layers_unfrozen"
    layers = reader.get_int(key, -1)
    if layers < 0:
        reader.set_values({"model.train_layers": None}, key)
        return
    also = ["positions", "final_norm", "head"]
    reader.set_values({"model.train_layers": layers, "model.train_also": also}, key)
    reader.note_difference(
        "Token embeddings stay frozen, as in trlX's last version, and the reference is fixed. "
        "trlX's shares the lower weights, so it drifts as embeddings train."
    )


def _read_lora(
    reader: ExternalConfigReader, section: str, kind: str, rank: str, targets: str, *, alpha: int
) -> None:
    reader.defaults |= {
        f"{section}.{kind}": "lora",
        f"{section}.{rank}": 8,
        f"{section}.lora_alpha": alpha,
    }
    reader.map_choice(f"{section}.{kind}", {"lora": True}, "model.lora.rank")
    reader.set_values(
        {"model.lora.rank": reader.get_value(f"{section}.{rank}")},
        f"{section}.{kind}",
        f"{section}.{rank}",
    )
    reader.copy_setting(f"{section}.lora_alpha", "model.lora.alpha")
    if targets and (names := reader.get_value(f"{section}.{targets}")):
        values = {"model.lora.targets": [names] if isinstance(names, str) else names}
        reader.set_values(values, f"{section}.{targets}")
    else:
        reader.note_difference(
            "Every linear layer gets an adapter, where trlX picks by architecture. "
            "Set model.lora.targets to narrow it.",
            f"{section}.{targets or 'modified_modules'}",
        )
    reader.require_disabled(
        {
            f"{section}.bias": ("none", "training biases beside LoRA"),
            f"{section}.modules_to_save": (None, "training whole modules beside LoRA"),
        }
    )
    reader.skip_keys("dropout is always off", f"{section}.lora_dropout")
    automatic = ("task_type", "inference_mode", "fan_in_fan_out", "base_model_name_or_path")
    reader.skip_keys("these follow from the model", *(f"{section}.{name}" for name in automatic))


def read_generation(reader: ExternalConfigReader) -> None:
    separate = bool(reader.get_value("method.gen_experience_kwargs"))
    section = "method.gen_experience_kwargs" if separate else "method.gen_kwargs"
    reader.defaults |= {f"{section}.{name}": value for name, value in _GENERATION_DEFAULTS.items()}
    reader.copy_setting(f"{section}.temperature", "sampling.temperature")
    reader.copy_setting(f"{section}.top_p", "sampling.top_p")
    reader.copy_setting(
        f"{section}.top_k",
        "sampling.top_k",
        lambda k: reader.get_int(k, 0) if reader.get_value(k) else 0,
    )
    if reader.has_key(ban := f"{section}.no_repeat_ngram_size"):
        reader.copy_setting(
            ban, "sampling.no_repeat_ngram_size", lambda key: reader.get_value(key) or 0
        )
    _read_max_length(reader, section)
    _read_min_length(reader, section)
    reader.require_disabled(
        {f"{section}.{name}": rule for name, rule in _GENERATION_NEUTRAL.items()}
    )
    if reader.has_key(f"{section}.eos_token_id"):
        text = "responses end at the model's own end tokens. Add others to sampling.stop_tokens."
        reader.note_difference(text, f"{section}.eos_token_id")
    unused_keys = ("pad_token_id", "use_cache", "synced_gpus", "early_stopping", "length_penalty")
    reader.skip_keys(
        "these do not change what is sampled", *(f"{section}.{name}" for name in unused_keys)
    )
    if separate:
        reader.skip_keys(
            "evaluation samples as training does; see eval.temperature", "method.gen_kwargs"
        )
    else:
        reader.skip_keys("empty", "method.gen_experience_kwargs")


def _read_max_length(reader: ExternalConfigReader, section: str) -> None:
    if not reader.get_value(f"{section}.max_new_tokens"):
        key = (
            f"{section}.max_length"
            if reader.get_value(f"{section}.max_length")
            else "train.seq_length"
        )
        total = reader.get_int(key, 2)
        reader.set_values(
            {"sampling.max_total_tokens": total, "sampling.max_new_tokens": total - 1}, key
        )
        reader.skip_keys("max_length bounds the prompt and the response", "train.seq_length")
        return
    reader.copy_setting(f"{section}.max_new_tokens", "sampling.max_new_tokens")
    reader.skip_keys("max_new_tokens takes precedence", f"{section}.max_length")
    total = reader.get_int("train.seq_length")
    if (max_prompt_tokens := total - reader.get_int(f"{section}.max_new_tokens")) > 0:
        reader.set_values({"data.max_prompt_tokens": max_prompt_tokens}, "train.seq_length")
    else:
        text = "max_new_tokens leaves no tokens for a prompt, so prompts are not truncated."
        reader.note_difference(text, "train.seq_length")


def _read_min_length(reader: ExternalConfigReader, section: str) -> None:
    if reader.get_value(f"{section}.min_new_tokens") or not reader.get_value(
        f"{section}.min_length"
    ):
        reader.copy_setting(
            f"{section}.min_new_tokens",
            "sampling.min_new_tokens",
            lambda k: reader.get_value(k) or 0,
        )
        reader.skip_keys("it is 0, or min_new_tokens takes precedence", f"{section}.min_length")
        return
    total = reader.get_int(f"{section}.min_length")
    prompt = reader.overrides.get("data.max_prompt_tokens")
    max_new_tokens = reader.get_setting("sampling.max_new_tokens")
    prompt = prompt if isinstance(prompt, int) else max(1, total // 4)
    min_new_tokens = max(
        0, min(total - prompt, max_new_tokens if isinstance(max_new_tokens, int) else total)
    )
    reader.set_values({"sampling.min_new_tokens": min_new_tokens}, f"{section}.min_length")
    if not reader.is_overridden("sampling.min_new_tokens"):
        reader.note_difference(
            "min_length counts the prompt, and sampling.min_new_tokens does not, so "
            f"{prompt} tokens are allowed for it. Set data.max_prompt_tokens to your "
            "prompts' length."
        )


def read_optimizer(reader: ExternalConfigReader, updates: int) -> None:
    reader.set_values({"optimizer.max_grad_norm": None, "optimizer.schedule.unit": "update"})
    if not reader.has_key("optimizer"):
        _read_early_layout(reader, updates)
        return
    name = reader.map_choice("optimizer.name", _NAMES | _EIGHT_BIT, "optimizer.name")
    reader.set_values({"optimizer.name": name}, "optimizer.name")
    if str(reader.get_value("optimizer.name")) in _EIGHT_BIT:
        reader.note_difference("The optimizer's state is kept in 32 bits, not 8.")
    for argument, default in _TORCH_DEFAULTS[name].items():
        reader.defaults[f"optimizer.kwargs.{argument}"] = default
        reader.copy_setting(f"optimizer.kwargs.{argument}", f"optimizer.{argument}")
    reader.require_disabled(_OPTIMIZER_NEUTRAL)
    speed = ("optimizer.kwargs.fused", "optimizer.kwargs.foreach", "scheduler.kwargs.verbose")
    reader.skip_keys("these do not change the update", *speed)
    schedules = {None: None, "cosine_annealing": "cosine", "linear": "linear"}
    schedule = reader.map_choice("scheduler.name", schedules, "optimizer.schedule.name")
    if schedule == "cosine":
        section = "scheduler.kwargs"
        _read_cosine(
            reader, "optimizer.kwargs.lr", f"{section}.eta_min", f"{section}.T_max", updates
        )
    elif schedule == "linear":
        _read_linear(reader)
    else:
        reader.skip_keys(
            "the learning rate is constant, or set by your optimizer.schedule", "scheduler"
        )


def _read_early_layout(reader: ExternalConfigReader, updates: int) -> None:
    """Convert the optimizer up to v0.3: always AdamW with a cosine schedule, under `train`."""
    rate = "train.learning_rate" if reader.has_key("train.learning_rate_init") else "train.lr"
    reader.defaults |= {"train.opt_betas": [0.9, 0.999], "train.opt_eps": 1e-8}
    reader.defaults |= {"train.weight_decay": 0.01}
    reader.set_values({"optimizer.name": "adamw"})
    reader.copy_setting(f"{rate}_init", "optimizer.lr", reader.get_float)
    reader.copy_setting("train.opt_betas", "optimizer.betas")
    reader.copy_setting("train.opt_eps", "optimizer.eps")
    reader.copy_setting("train.weight_decay", "optimizer.weight_decay")
    if rate == "train.learning_rate":
        reader.note_difference(
            "weight_decay applies. trlX v0.2 drops it, and decays by torch's 0.01."
        )
    _read_cosine(reader, f"{rate}_init", f"{rate}_target", "train.total_steps", updates)


def _read_cosine(
    reader: ExternalConfigReader, peak: str, floor: str, length: str, updates: int
) -> None:
    reader.defaults[floor] = 0.0
    source_keys = [key for key in ("scheduler.name", floor, length) if reader.has_key(key)]
    ratio = reader.get_float(floor) / reader.get_float(peak) if reader.get_float(peak) else 1.0
    if ratio == 1:
        reader.set_values({"optimizer.schedule.name": "constant"}, *source_keys)
        return
    values = {"name": "cosine", "length": reader.get_int(length), "final_ratio": ratio}
    reader.set_values(_prefix_schedule_keys(values), *source_keys)
    if reader.get_int(length) < updates:
        reader.note_difference(
            "The learning rate stays at its minimum after T_max. torch's cosine rises again."
        )


def _read_linear(reader: ExternalConfigReader) -> None:
    source_keys = [
        f"scheduler.kwargs.{name}" for name in ("start_factor", "end_factor", "total_iters")
    ]
    reader.defaults |= dict(zip(source_keys, (1 / 3, 1.0, 5), strict=True))
    start, end = reader.get_float(source_keys[0]), reader.get_float(source_keys[1])
    length = reader.get_int(source_keys[2], 0)
    if start <= 0:
        reader.reject_key(source_keys[0], "torch requires a factor above 0. Correct it")
        return
    if length == 0 or start == end:
        peak, values = start, {"name": "constant"}
    elif start < end:
        peak, values = end, {"name": "constant", "warmup": length, "warmup_from": start / end}
    else:
        peak, values = start, {"name": "linear", "length": length, "final_ratio": end / start}
    rate = {"optimizer.lr": peak * reader.get_float("optimizer.kwargs.lr")} if peak != 1 else {}
    reader.set_values(_prefix_schedule_keys(values) | rate, "scheduler.name", *source_keys)


def _prefix_schedule_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {f"optimizer.schedule.{name}": value for name, value in values.items()}
