"""AReaL's configs, from v0.3.0-lite to v1.0: model, batch, sampling, engines and task."""

import math
import re

from rollscope import InputError
from trainer.config.converters.areal_algorithm import read_advantages, read_updates
from trainer.config.converters.areal_keys import NEUTRAL, NOT_APPLIED, get_defaults, infer_version
from trainer.config.converters.reader import (
    ExternalConfigReader,
    is_absent,
    note_engine_choice,
    note_if_absent,
    read_labels,
    read_model,
    read_tokenizer,
)
from trainer.config.notes import ConfigNote

_INTERVAL_KEYS = {
    "freq_epochs": "every_epochs",
    "freq_steps": "every_steps",
    "freq_secs": "every_seconds",
}
_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16", "float16", "fp16"), "bfloat16"),
    **dict.fromkeys(("float32", "fp32"), "float32"),
}
_TOP_K_OFF = 1_000_000
_DEGREE = re.compile(r"([dptce])(\d{1,6})")
_SIDE = re.compile(r"(?:([a-z]+)(?:\[\w*\])?[.:])?d?(\d{1,6})((?:[ptce]\d{1,6})*)")
_OPTIONS = {
    "sglang": {"mem_fraction_static": "memory_fraction", "context_length": "context_length"},
    "vllm": {
        "gpu_memory_utilization": "memory_fraction",
        "max_model_len": "context_length",
        "enforce_eager": "eager",
    },
}
_GSM8K = "openai/gsm8k"
_MATH = re.compile(r"gsm8k|math|boba|aime|deepscaler|dapo", re.IGNORECASE)
_VISION = re.compile(r"clevr|geometry3k|virl39k", re.IGNORECASE)
_SEARCH_KEYS = "search_client_type n_search_results topk valid_inst_ratio"
_AGENT_KEYS = (
    "max_turns n_trajs agent_* workflow eval_workflow export_style max_tokens_per_trajectory "
    "max_llm_calls_per_run judge_engine econfig tir reward_fn_path"
)
_VALIDATION_PROMPTS = 256


def convert_config(reader: ExternalConfigReader) -> None:
    _check_kind(reader)
    version = infer_version(reader)
    reader.defaults |= get_defaults(version)
    release = ".".join(map(str, version))
    text = (
        f"Omitted keys take the defaults of AReaL v{release}, the release inferred from "
        "the file's keys."
    )
    reader.notes.append(ConfigNote("note", text))
    reader.require_disabled(NEUTRAL)
    reader.copy_setting("seed", "seed")
    _read_policy(reader)
    group_size = _read_batch(reader)
    _read_sampling(reader)
    read_allocation(reader)
    read_asynchrony(reader)
    _read_intervals(reader)
    read_advantages(reader, group_size)
    read_updates(reader, version)
    read_task(reader)
    if reader.has_key("stats_logger.wandb.mode"):
        modes = {name: name for name in ("disabled", "offline", "online")} | {"shared": "online"}
        reader.copy_choice("stats_logger.wandb.mode", "wandb.mode", modes)
    read_labels(reader, {"experiment_name": "wandb.project", "trial_name": "wandb.name"})
    names = ("project", "entity", "name")
    read_labels(reader, {f"stats_logger.wandb.{name}": f"wandb.{name}" for name in names})
    reader.skip_key_table(NOT_APPLIED)


def _check_kind(reader: ExternalConfigReader) -> None:
    kind = reader.get_value_or_none("train_dataset.type")
    kinds = {"sft": "supervised fine-tuning", "rw": "reward-model training", "dpo": "DPO"}
    if str(kind) in kinds or ("model" in reader.tree and "actor" not in reader.tree):
        raise InputError(
            f"This is {kinds.get(str(kind), kinds['sft'])}: there is no sampling or reward to "
            "reinforce. Use a PPO or GRPO config."
        )
    if not isinstance(reader.tree.get("actor"), dict):
        raise InputError(
            "The `actor` section is absent or empty, so there is nothing to train. Use a PPO or "
            "GRPO config, and check that its indentation is intact."
        )


def _read_policy(reader: ExternalConfigReader) -> None:
    read_model(reader, "actor.path")
    read_tokenizer(reader, "tokenizer_path", "actor.path")
    reader.copy_choice("actor.dtype", "model.dtype", _DTYPES)
    if reader.get_value_or_none("actor.dtype") in ("float16", "fp16"):
        reader.note_difference("bfloat16 is used instead of float16, and needs no loss scaling.")
    reader.copy_setting("actor.gradient_checkpointing", "model.gradient_checkpointing")
    if not reader.get_bool("actor.use_lora"):
        reader.skip_keys("LoRA is off", "actor.use_lora")
        return
    reader.set_values(
        {"model.lora.rank": reader.get_value("actor.lora_rank")},
        "actor.use_lora",
        "actor.lora_rank",
    )
    reader.copy_setting("actor.lora_alpha", "model.lora.alpha")
    targets = reader.get_value("actor.target_modules") or ["all-linear"]
    if "linear_qkv" in str(targets) or "linear_fc" in str(targets):
        targets = ["all-linear"]
        reader.note_difference(
            "Megatron's layer names do not exist here, so all linear layers get adapters."
        )
    reader.set_values({"model.lora.targets": targets}, "actor.target_modules")


def _read_batch(reader: ExternalConfigReader) -> int:
    """Convert the batch settings, and return the file's group size, ignoring overrides."""
    reader.copy_setting("train_dataset.batch_size", "batch.groups")
    size = reader.get_int("gconfig.n_samples")
    # Agent scripts that draw their own trajectories leave n_samples at 1.
    if size == 1 and reader.has_key("n_trajs"):
        size = reader.get_int("n_trajs")
        reader.set_values({"batch.group_size": size}, "gconfig.n_samples", "n_trajs")
    else:
        reader.set_values({"batch.group_size": size}, "gconfig.n_samples")
    count = reader.get_int("actor.ppo_n_minibatches")
    reader.set_values({"batch.minibatches": count, "batch.epochs": 1}, "actor.ppo_n_minibatches")
    if count > 1:
        reader.note_difference(
            "Minibatches hold equal numbers of rollouts. AReaL balances their tokens."
        )
    for key in ("actor.mb_spec.max_tokens_per_mb", "actor.mb_spec.max_tokens_per_gpu"):
        if reader.get_value(key):
            reader.copy_setting(key, "batch.micro_tokens")
    reader.copy_setting("total_train_epochs", "data.epochs")
    reader.copy_setting("total_train_steps", "steps")
    if reader.settings.get("steps"):
        reader.note_difference(
            "`steps` sets the length, even where the epochs would end sooner in AReaL."
        )
    return size


def _read_sampling(reader: ExternalConfigReader) -> None:
    for name in ("max_new_tokens", "min_new_tokens", "temperature", "top_p"):
        reader.copy_setting(f"gconfig.{name}", f"sampling.{name}")
    read_top_k(reader, "gconfig.top_k")
    reader.copy_present_settings({"gconfig.max_tokens": "sampling.max_total_tokens"})
    if reader.has_key("gconfig.stop"):
        reader.copy_setting(
            "gconfig.stop", "sampling.stop_tokens", lambda key: reader.get_value(key) or []
        )
    temperature = reader.get_float("actor.temperature")
    is_same = temperature == reader.get_float("gconfig.temperature")
    reader.set_values({"loss.temperature": None if is_same else temperature}, "actor.temperature")


def read_top_k(reader: ExternalConfigReader, key: str) -> None:
    top_k = reader.get_int(key, -1)
    reader.set_values({"sampling.top_k": top_k if 0 < top_k < _TOP_K_OFF else 0}, key)


def _read_intervals(reader: ExternalConfigReader) -> None:
    recovers = reader.get_value_or_none("recover.mode") not in (None, False, "disabled", "off")
    for source_key, rollscope_key in _INTERVAL_KEYS.items():
        sources = [f"saver.{source_key}", *([f"recover.{source_key}"] if recovers else [])]
        if present_keys := [key for key in sources if reader.has_key(key)]:
            shortest = min(
                (reader.get_float(key) for key in present_keys if reader.get_value(key)),
                default=None,
            )
            reader.set_values({f"checkpoint.{rollscope_key}": shortest}, *present_keys)
        if reader.has_key(key := f"evaluator.{source_key}"):
            reader.set_values({f"eval.{rollscope_key}": reader.get_value(key) or None}, key)
    reader.copy_present_settings({"evaluator.eval_before_train": "eval.before_training"})


def read_asynchrony(reader: ExternalConfigReader) -> None:
    staleness, limit = "rollout.max_head_offpolicyness", "rollout.max_concurrent_rollouts"
    switch = [key for key in ("async_training",) if reader.has_key(key)]
    if (switch and not reader.get_bool(switch[0])) or not reader.get_value_or_none(staleness):
        reader.skip_keys("training is synchronous", "async_training", staleness, limit)
        return
    bound = reader.get_int(staleness, 0)
    reader.set_values({"asynchronous.enabled": True}, *switch)
    reader.set_values({"asynchronous.max_staleness": bound}, staleness)
    if reader.get_value_or_none(limit):
        size = reader.get_setting("batch.group_size")
        rollouts = reader.get_int(limit) * (size if isinstance(size, int) else 1)  # AReaL: groups.
        reader.set_values({"asynchronous.max_concurrent_rollouts": rollouts}, limit)
    reader.note_difference(
        "Batches train in the order drawn, and no rollout passes the staleness bound. AReaL "
        "takes whichever groups finish first, and bounds only their start."
    )


def read_allocation(reader: ExternalConfigReader) -> None:
    """Convert `allocation_mode`: `+` means separate vLLM servers, and `|` colocation."""
    key, training = "allocation_mode", ""
    text = str(reader.get_value_or_none(key) or "").replace(" ", "")
    if not text and reader.get_value_or_none("rollout.backend"):
        key = "rollout.backend"
        text = f"{reader.get_value_or_none(key)}+{reader.get_value_or_none('actor.backend')}"
    generation, *others = re.split(r"[+|]", text)
    engine = _SIDE.fullmatch(generation) if others else None
    if engine:
        degrees = dict(_DEGREE.findall(engine[3]))
        servers = int(engine[2]) if "+" in text else 0
        size = int(degrees.get("t", 1)) * int(degrees.get("p", 1))
        reader.set_values(
            {"vllm.servers": servers, "vllm.tensor_parallel": size if servers else 1}, key
        )
        if int(degrees.get("p", 1)) > 1:
            reader.note_difference("An engine's pipeline stages become tensor parallelism.")
        if trainer := _SIDE.fullmatch(others[0]):
            other_degrees = (int(n) for name, n in _DEGREE.findall(trainer[3]) if name != "e")
            count = int(trainer[2]) * math.prod(other_degrees)
            training = f" Train with accelerate launch --num_processes {count}."
    section = "vllm" if engine and engine[1] == "vllm" else "sglang"
    for source_key, rollscope_key in _OPTIONS[section].items():
        if engine and reader.get_value_or_none(f"{section}.{source_key}") is not None:
            reader.copy_setting(f"{section}.{source_key}", f"vllm.{rollscope_key}")
    note_engine_choice(reader, training)


def read_task(reader: ExternalConfigReader) -> None:
    path = str(reader.get_value_or_none("train_dataset.path") or "")
    _read_train_dataset(reader, path)
    _read_evaluation(reader, path)
    logged_keys = str(reader.get_value_or_none("actor.log_agent_stats_keys"))
    agent = any(
        re.fullmatch(_AGENT_KEYS.replace("*", ".*").replace(" ", "|"), k) for k in reader.tree
    )
    hints = (
        f"{path} {reader.get_value_or_none('experiment_name')} {reader.overrides.get('data.path')}"
    )
    if _VISION.search(path):
        reason = "this task has images, and only text is supported. Use a text task"
        reader.reject_key("train_dataset.path", reason, "data.path")
    if "search_queries" in logged_keys or "search_client_type" in reader.tree:
        _read_search_agent(reader)
    elif (
        agent
        or reader.get_value_or_none("rollout.agent")
        or reader.get_value_or_none("rollout.openai")
    ):
        require_custom_task(reader, "an agent workflow in its launch script")
    elif _MATH.search(hints) or not reader.has_key("train_dataset.path"):
        use_math_task(reader)
    elif reader.is_overridden("reward.function"):
        reader.set_values({"task.name": "math"})
    else:
        require_custom_task(
            reader, "a reward in its launch script", " For math answers, task.name=math."
        )
    reader.skip_keys(
        "these configure the script's agent", *_AGENT_KEYS.split(), *_SEARCH_KEYS.split()
    )


def use_math_task(reader: ExternalConfigReader) -> None:
    reader.set_values({"task.name": "math"})
    if not reader.is_overridden("task.name"):
        reader.note_difference(
            "The math task's verifier replaces the one in AReaL's launch script, and its "
            "prompts may be worded differently. data.template sets the wording."
        )


def require_custom_task(reader: ExternalConfigReader, dependency: str, hint: str = "") -> None:
    reader.set_values({"task.name": None})
    text = (
        f"The file relies on {dependency}, which is not available. Set task.name=module:name.{hint}"
    )
    reader.note_missing(text, "task.name")


def _read_search_agent(reader: ExternalConfigReader) -> None:
    reader.set_values({"task.name": "search"})
    if reader.get_setting("task.name") == "search":
        reader.copy_present_settings({"max_turns": "search.max_turns", "topk": "retrieval.top_k"})
        reader.note_difference(
            "The search task replaces ASearcher's agent: it has RAGEN's actions and reward, "
            "and opens no web pages."
        )
        text = (
            "The file names no retriever. Set retrieval.url, retrieval.index or retrieval.corpus."
        )
        reader.note_missing(text, "retrieval.url", "retrieval.index", "retrieval.corpus")
    if reader.get_setting("batch.group_size") == 1 or "advantage.baseline" in reader.settings:
        return
    reader.set_values({"filter.strategy": "zero_variance", "advantage.baseline": "group"})
    reader.note_difference(
        "ASearcher's workflow subtracts each group's mean and drops zero-variance groups. "
        "Here dynamic sampling stops after filter.max_rounds, and the mean is taken after "
        "reward.bias, canceling it."
    )


def _read_train_dataset(reader: ExternalConfigReader, path: str) -> None:
    if not reader.has_key("train_dataset.path"):
        # The first release names no dataset, and its launch script loads this one.
        reader.defaults["train_dataset.path"] = path = _GSM8K
    reader.set_values({"data.path": path or None}, "train_dataset.path")
    if not path:
        reader.note_missing("The file names no available dataset. Set data.path.", "data.path")
    if not reader.is_overridden("data.path"):
        note_if_absent(reader, "data.path", "dataset")
    if reader.get_setting("data.path") in (_GSM8K, "gsm8k"):
        reader.set_values({"data.subset": "main"})
    reader.set_values({"data.chat": True}, *filter(reader.has_key, ["train_dataset.type"]))
    reader.copy_setting("train_dataset.shuffle", "data.shuffle")
    reader.copy_present_settings({"train_dataset.split": "data.split"})
    if reader.get_value("train_dataset.max_length"):
        reader.copy_setting("train_dataset.max_length", "data.max_prompt_tokens")
        reader.set_values({"data.long_prompts": "drop"})
    reader.skip_keys("prompts have no length limit", "train_dataset.max_length")
    reader.skip_keys("an epoch always drops its partial batch", "train_dataset.drop_last")


def _read_evaluation(reader: ExternalConfigReader, train_path: str) -> None:
    intervals = ("every_epochs", "every_steps", "every_seconds", "before_training")
    if not any(reader.get_setting(f"eval.{interval}") for interval in intervals):
        return
    path = str(reader.get_value_or_none("valid_dataset.path") or ("" if train_path else _GSM8K))
    if path and not is_absent(path) and not reader.is_overridden("data.path"):
        reader.set_values({"data.eval_path": path}, *filter(reader.has_key, ["valid_dataset.path"]))
        if reader.has_key("valid_dataset.split"):
            reader.copy_setting("valid_dataset.split", "data.eval_split")
    elif not reader.is_overridden("data.eval_path"):
        reader.set_values({"data.holdout": _VALIDATION_PROMPTS})
        reader.note_difference(
            "Evaluation uses a validation split of data.path. Set data.eval_path for other prompts."
        )
    if reader.get_value("eval_gconfig.n_samples"):
        reader.copy_setting("eval_gconfig.n_samples", "eval.samples")
    else:
        reader.set_values({"eval.samples": reader.get_setting("batch.group_size")})
    if reader.get_bool("eval_gconfig.greedy"):
        reader.set_values({"eval.temperature": 0.0}, "eval_gconfig.greedy")
    elif reader.has_key("eval_gconfig.temperature"):
        reader.copy_setting("eval_gconfig.temperature", "eval.temperature")
