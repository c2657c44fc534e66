"""RAGEN's configs, which extend verl's: environment, model, batch, sampling and engine."""

from rollscope import InputError
from trainer.config.converters.ragen_algorithm import read_advantages, read_filter, read_updates
from trainer.config.converters.ragen_keys import (
    ACTOR,
    DEFAULTS,
    FILTER,
    MODEL,
    NEUTRAL,
    NOT_APPLIED,
    ROLLOUT,
)
from trainer.config.converters.reader import (
    ExternalConfigReader,
    enable_offline_wandb,
    note_engine_choice,
    read_labels,
    read_model,
    read_tokenizer,
)

_TAGS = "es_manager.train.env_configs.tags"
_AGENT = {
    "agent_proxy.max_turn": "search.max_turns",
    "agent_proxy.max_actions_per_turn": "search.max_actions_per_turn",
    "agent_proxy.action_sep": "search.action_separator",
    "agent_proxy.enable_think": "search.think",
}
_ENGINE = {
    f"{ROLLOUT}.gpu_memory_utilization": "vllm.memory_fraction",
    f"{ROLLOUT}.tensor_model_parallel_size": "vllm.tensor_parallel",
    f"{ROLLOUT}.enforce_eager": "vllm.eager",
}
_PENALTY, _WINDOW = "es_manager.format_penalty", "agent_proxy.max_context_window"

_STRATEGIES = dict.fromkeys(("fsdp", "fsdp2", "megatron"), "fsdp")
"""Each shards the model, as FSDP does here."""


def convert_config(reader: ExternalConfigReader) -> None:
    reader.defaults |= DEFAULTS
    _read_environment(reader)
    reader.require_disabled(NEUTRAL)
    if reader.has_key("seed.train"):
        reader.set_values({"seed": reader.get_value("seed.train") or 0}, "seed.train")
    _read_policy(reader)
    _read_batch(reader)
    _read_sampling(reader)
    read_engine(reader)
    read_filter(reader)
    read_advantages(reader)
    read_updates(reader)
    _read_intervals(reader)
    if "wandb" in str(reader.get_value_or_none("trainer.logger")):
        enable_offline_wandb(reader, "trainer.logger")
    labels = {"trainer.project_name": "wandb.project", "trainer.experiment_name": "wandb.name"}
    read_labels(reader, labels)
    reader.skip_key_table(NOT_APPLIED)
    # A filter key that is still open is unknown, and must not pass as one of vLLM's.
    unknown = {key: None for key in reader.unhandled_keys if key.startswith(FILTER)}
    reader.mark_handled(*unknown)
    reader.skip_keys("these tune verl's own engine workers", ROLLOUT)
    reader.unhandled_keys |= unknown


def _read_environment(reader: ExternalConfigReader) -> None:
    tags = reader.get_value(_TAGS)
    if not tags or not isinstance(tags, list):
        raise InputError(f"{_TAGS} lists no environment. Pass a RAGEN training config.")
    kinds = {str(tag): reader.get_value_or_none(f"custom_envs.{tag}.env_type") for tag in tags}
    others = [
        f"{tag} ({kind})" if kind else tag
        for tag, kind in kinds.items()
        if kind != "search" and (kind or not tag.startswith("SearchQA"))
    ]
    if others:
        reason = f"the environment {', '.join(others)} is not provided; only SearchQA is read"
        reader.reject_key(
            _TAGS, f"{reason}. To use a task of your own, pass task.name", "task.name"
        )
    reader.set_values({"task.name": "search", "data.chat": True}, _TAGS)
    read_search(reader, str(tags[0]))


def _read_policy(reader: ExternalConfigReader) -> None:
    key = f"{MODEL}.path" if reader.has_key(f"{MODEL}.path") else "model_path"
    read_model(reader, key)
    read_tokenizer(reader, f"{MODEL}.tokenizer_path", key)
    reader.set_values({"model.dtype": "bfloat16"})
    reader.copy_setting(f"{MODEL}.enable_gradient_checkpointing", "model.gradient_checkpointing")
    reader.copy_choice(f"{ACTOR}.strategy", "parallel.strategy", _STRATEGIES)
    reader.copy_setting(f"{MODEL}.lora_rank", "model.lora.rank")
    if reader.get_setting("model.lora.rank"):
        reader.copy_setting(f"{MODEL}.lora_alpha", "model.lora.alpha")
        targets = reader.get_value(f"{MODEL}.target_modules")
        targets = [targets] if isinstance(targets, str) else targets
        reader.set_values({"model.lora.targets": targets}, f"{MODEL}.target_modules")


def _read_batch(reader: ExternalConfigReader) -> None:
    reader.copy_setting("es_manager.train.env_groups", "batch.groups", reader.get_int)
    reader.copy_setting("es_manager.train.group_size", "batch.group_size", reader.get_int)
    reader.copy_setting(f"{ACTOR}.ppo_mini_batch_size", "batch.minibatch_size")
    reader.copy_setting(f"{ACTOR}.ppo_epochs", "batch.epochs")
    reader.copy_setting(f"{ACTOR}.shuffle", "batch.shuffle")
    reader.copy_setting("trainer.total_training_steps", "steps", reader.get_int)
    reader.note_difference(
        "a filtered batch is trained as it is. RAGEN copies or deletes rollouts at random to "
        "fill its minibatches.",
        "agent_proxy.batch_adjust_mode",
    )


def _read_sampling(reader: ExternalConfigReader) -> None:
    reader.copy_setting(f"{ROLLOUT}.temperature", "sampling.temperature")
    reader.copy_setting(f"{ROLLOUT}.top_p", "sampling.top_p")
    reader.copy_setting(
        f"{ROLLOUT}.top_k", "sampling.top_k", lambda key: max(0, reader.get_int(key, -1))
    )
    reader.copy_setting(f"{ROLLOUT}.response_length", "sampling.max_new_tokens")
    reader.copy_setting(f"{ROLLOUT}.max_model_len", "sampling.max_total_tokens")
    reader.note_difference(
        "Only sampled tokens are trained, as they were sampled. RAGEN tokenizes the text "
        "again, and trains the chat template's tokens too."
    )


def _read_intervals(reader: ExternalConfigReader) -> None:
    def get_positive_or_none(key: str) -> int | None:
        return None if reader.get_value(key) is None else max(0, reader.get_int(key, -1)) or None

    reader.copy_setting("trainer.save_freq", "checkpoint.every_steps", get_positive_or_none)
    reader.copy_setting("trainer.max_actor_ckpt_to_keep", "checkpoint.keep", get_positive_or_none)
    reader.copy_setting("trainer.test_freq", "eval.every_steps", get_positive_or_none)
    reader.copy_setting("trainer.val_before_train", "eval.before_training")
    if reader.has_key("es_manager.val.env_groups"):
        source_keys = ("es_manager.val.env_groups", "trainer.validation_steps")
        prompts = reader.get_int(source_keys[0], 0) * reader.get_int(source_keys[1], 0)
        reader.set_values({"eval.prompts": prompts or None, "data.holdout": prompts}, *source_keys)
    reader.copy_setting("es_manager.val.group_size", "eval.samples")
    source_keys = (f"{ROLLOUT}.val_kwargs.temperature", f"{ROLLOUT}.val_kwargs.do_sample")
    reader.set_values(
        {
            "eval.temperature": reader.get_value(source_keys[0])
            if reader.get_bool(source_keys[1])
            else 0.0
        },
        *source_keys,
    )
    reader.note_difference(
        "RAGEN's early stops, on collapsed reward variance or validation, do not apply."
    )


def read_search(reader: ExternalConfigReader, tag: str) -> None:
    if reader.get_setting("task.name") == "search":
        _read_agent(reader)
        _read_sources(reader, f"custom_envs.{tag}.env_config")
    unused_keys = ("custom_envs", "es_manager.*.env_configs", _PENALTY, _WINDOW, *_AGENT)
    reader.skip_keys("these configure RAGEN's own environments", *unused_keys)


def read_engine(reader: ExternalConfigReader) -> None:
    reader.copy_present_settings(_ENGINE)
    note_engine_choice(reader)


def _read_agent(reader: ExternalConfigReader) -> None:
    reader.copy_present_settings(_AGENT)
    if reader.has_key(_PENALTY):
        reader.copy_setting(
            _PENALTY, "search.format_penalty", lambda key: 0.0 - reader.get_float(key)
        )
    if reader.get_value_or_none(_WINDOW) not in (None, -1):
        reader.note_difference("Every turn sees the whole episode so far.", _WINDOW)
    reader.note_difference(
        "An episode that exceeds the context ends, where RAGEN drops its oldest turns. One "
        "whose search fails is dropped, where RAGEN shows the model the error. The "
        "instructions are worded differently; data.template sets them."
    )


def _read_sources(reader: ExternalConfigReader, section: str) -> None:
    questions, url, top_k = (
        f"{section}.{name}" for name in ("train_path", "retrieval_server_url", "max_search_results")
    )
    reader.defaults |= {url: "http://127.0.0.1:8000", top_k: 5}
    reader.copy_setting(top_k, "retrieval.top_k")
    if reader.is_overridden("retrieval.index", "retrieval.corpus"):
        reader.skip_keys("replaced by your own index or corpus", url)
    else:
        reader.copy_setting(url, "retrieval.url")
    if reader.has_key(questions):
        reader.copy_setting(questions, "data.path")
    else:
        reader.note_missing(
            "The file names no questions, such as HotpotQA's. Set data.path.", "data.path"
        )
