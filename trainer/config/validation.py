"""Validation of combinations of settings: derived defaults, errors and warnings.

Defaults and errors apply to what the user sets now. A stored run, a file with `config_version` and
another framework's file keep their behavior, until an override changes the setting in question.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rollscope import InputError
from trainer.config.notes import ConfigNote
from trainer.config.overrides import build_config, diff_configs, format_override
from trainer.config.schema import RunConfig

IDLE_CONTROLLER = "The KL controller multiplies kl.coef, so it stays 0. Set kl.coef above 0."
SMALL_BATCH = 16
_SEQUENCE_CLIP = 0.01


@dataclass(frozen=True)
class _DerivedDefault:
    key: str
    value: Any
    applies: Callable[[RunConfig], object]
    triggers: tuple[str, ...]
    """Key prefixes whose change triggers this default."""
    reason: str
    for_unset: bool = True
    """Whether it also applies to an unset key without a trigger."""


def is_uncorrected(config: RunConfig) -> bool:
    """Return whether off-policy rollouts get no importance-sampling correction."""
    loss = config.loss
    lacks_correction = loss.old_logp == "recomputed" and loss.behaviour_weight == "none"
    return lacks_correction and config.asynchronous.staleness_bound > 0


def is_uncentered(config: RunConfig) -> bool:
    return config.critic.kind == config.advantage.baseline == config.advantage.whiten == "none"


_DEFAULTS = (
    _DerivedDefault(
        "loss.behaviour_weight",
        "truncate",
        is_uncorrected,
        ("asynchronous.enabled", "asynchronous.max_staleness", "loss.old_logp"),
        "asynchronous rollouts are off-policy",
    ),
    _DerivedDefault(
        "loss.behaviour_weight",
        "truncate",
        lambda c: (
            c.loss.behaviour_cap
            and (c.loss.behaviour_weight, c.loss.old_logp) == ("none", "recomputed")
        ),
        ("loss.behaviour_cap",),
        "loss.behaviour_cap applies to the importance-sampling weight",
    ),
    _DerivedDefault(
        "loss.behaviour_cap",
        2.0,
        lambda c: c.loss.behaviour_weight != "none" and c.loss.behaviour_cap is None,
        ("loss.behaviour_weight",),
        "the importance-sampling weight is otherwise unbounded",
    ),
    *(
        _DerivedDefault(
            f"loss.{key}",
            value,
            lambda c: c.loss.kind == "gspo" and c.loss.clip > _SEQUENCE_CLIP,
            ("loss.kind",),
            "the sequence-level ratio stays much closer to 1 than a token's",
        )
        for key, value in (("clip_high", 4e-4), ("clip", 3e-4))
    ),
    _DerivedDefault(
        "loss.aggregation",
        "sequence_mean",
        lambda c: c.loss.kind in ("gspo", "sapo") and c.loss.aggregation == "token_mean",
        ("loss.kind",),
        "GSPO and SAPO weight every response equally",
    ),
    *(
        _DerivedDefault(
            f"loss.{key}",
            value,
            lambda c: c.loss.kind == "ppo" and c.loss.clip <= _SEQUENCE_CLIP,
            ("loss.kind",),
            "GSPO's range would clip nearly every token",
            for_unset=False,
        )
        for key, value in (("clip_high", None), ("clip", 0.2))
    ),
    _DerivedDefault(
        "kl.estimator",
        "k3",
        lambda c: (c.kl.placement, c.kl.estimator) == ("loss", "k1"),
        ("kl.placement",),
        "as a loss term, k1 has an expected gradient of zero",
    ),
    _DerivedDefault(
        "kl.clamp",
        10.0,
        lambda c: c.kl.estimator == "k3" and c.kl.clamp is None,
        ("kl.estimator",),
        "k3 is otherwise unbounded",
    ),
    _DerivedDefault(
        "advantage.baseline",
        "group",
        lambda c: is_uncentered(c) and c.batch.group_size > 1,
        ("critic.kind",),
        "nothing else centers the advantages",
    ),
    _DerivedDefault(
        "advantage.baseline",
        "batch",
        lambda c: is_uncentered(c) and c.batch.groups > 1,
        ("critic.kind",),
        "nothing else centers the advantages",
    ),
    _DerivedDefault(
        "advantage.lam",
        1.0,
        lambda c: c.critic.kind == "none" and c.advantage.lam < 1,
        ("critic.kind",),
        "without a critic, a lower lambda only discounts the score on early tokens",
    ),
    _DerivedDefault(
        "sampling.backend",
        "vllm",
        lambda c: c.sampling.backend != "vllm" and (c.vllm.urls or c.vllm.servers),
        ("vllm.urls", "vllm.servers"),
        "only vLLM uses those servers",
    ),
)


def build_new_config(
    values: Mapping[str, Any], overrides: Mapping[str, Any], explicit_keys: Collection[str]
) -> tuple[RunConfig, list[ConfigNote]]:
    """Build a new config. Keys of `values` that are not in `explicit_keys` come from a recipe."""
    user_keys = {*explicit_keys, *overrides}
    return _apply_derived_defaults(
        build_config(values, overrides), user_keys, user_keys, values, existing_errors=set()
    )


def build_modified_config(
    stored: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[RunConfig, list[ConfigNote]]:
    """Build a stored or converted config with `overrides`. Only new problems are errors."""
    config = build_config(stored, overrides)
    try:
        before = build_config(stored)
    except InputError:  # A file may be valid only with its arguments.
        changed_keys, existing_errors = set(overrides), set()
    else:
        changed_keys = set(diff_configs(before, config))
        existing_errors = set(find_untrainable_settings(before))
    return _apply_derived_defaults(config, set(overrides), changed_keys, None, existing_errors)


def _apply_derived_defaults(
    config: RunConfig,
    user_keys: set[str],
    changed_keys: set[str],
    provided_keys: Collection[str] | None,
    existing_errors: set[str],
) -> tuple[RunConfig, list[ConfigNote]]:
    """Apply derived defaults, and raise on errors not in `existing_errors`.

    `provided_keys` are the settings that have a value; None means all.
    """
    notes = []
    for default in _DEFAULTS:
        unset = default.for_unset and provided_keys is not None and default.key not in provided_keys
        is_triggered = any(key.startswith(default.triggers) for key in changed_keys)
        is_user_set = default.key in user_keys or (
            default.key == "loss.clip_high" and "loss.clip" in user_keys
        )
        if not is_user_set and (unset or is_triggered) and default.applies(config):
            config = build_config(config.to_dict(), {default.key: default.value})
            changed_keys = changed_keys | {default.key}
            setting = format_override(default.key, default.value)
            notes.append(ConfigNote("note", f"Using {setting}, since {default.reason}."))
    problems = [text for text in find_untrainable_settings(config) if text not in existing_errors]
    idle = config.kl.target and not config.kl.coef
    if idle and "kl.target" in changed_keys and "kl.coef" not in user_keys:
        problems.append(IDLE_CONTROLLER)
    if problems:
        raise InputError("\n".join(problems))
    return config, notes


def find_untrainable_settings(config: RunConfig) -> Iterator[str]:
    """Yield a message for each combination of settings that cannot train as intended."""
    advantage, kl, filter_settings = config.advantage, config.kl, config.filter
    if kl.coef and (kl.placement, kl.estimator) == ("loss", "k1") and not kl.ratio_weighted:
        yield (
            "As a loss term, k1 has an expected gradient of zero and does not constrain the "
            "policy. Set kl.estimator=k3, or kl.placement=reward."
        )
    if config.batch.group_size > 1:
        return
    if advantage.baseline in ("group", "leave_one_out"):
        yield (
            "A group baseline on groups of one makes every advantage 0. "
            "Set batch.group_size to 2 or more, or advantage.baseline=batch."
        )
    if advantage.baseline == "batch" and config.batch.groups == 1:
        yield "A batch baseline on a batch of one makes every advantage 0. Raise batch.groups."
    if advantage.whiten == "group" and config.critic.kind == "none":
        yield (
            "Whitening within groups of one removes the score from every advantage. "
            "Set batch.group_size to 2 or more, or advantage.whiten=batch."
        )
    if filter_settings.strategy != "none" and (filter_settings.strategy, filter_settings.value) != (
        "top_p",
        1,
    ):
        yield (
            "Groups of one have no reward variance to rank. "
            "Set batch.group_size to 2 or more, or filter.strategy=none."
        )


def collect_config_warnings(config: RunConfig) -> list[ConfigNote]:
    """Return warnings for valid settings that are known to cause problems.

    Untrainable settings reach this function only from a stored or converted config.
    """
    checks = (
        find_untrainable_settings,
        _check_sampling_settings,
        _check_engine_settings,
        _check_update_settings,
        _check_advantage_settings,
    )
    notes = [ConfigNote("warning", text) for check in checks for text in check(config)]
    return notes + collect_checkpoint_warnings(config)


def collect_checkpoint_warnings(config: RunConfig) -> list[ConfigNote]:
    intervals = config.checkpoint
    if intervals.every_steps or intervals.every_epochs or intervals.every_seconds:
        return []
    text = "Nothing is saved until the run ends. Set checkpoint.every_seconds=900."
    return [ConfigNote("warning", text)]


def _check_sampling_settings(config: RunConfig) -> Iterator[str]:
    """Warn of mismatches that k1, the mean of KL(sampler||ref) - KL(sampler||policy), rewards."""
    sampling, kl = config.sampling, config.kl
    if config.faults.score_padding_after_eos:
        yield "faults.score_padding_after_eos injects a fault: padding after EOS is trained on."
    if not (kl.coef and kl.estimator == "k1" and kl.placement != "loss"):
        return
    effect = "with a k1 penalty lets KL go negative, which the policy can exploit for reward."
    if sampling.top_k or sampling.top_p < 1:
        yield (
            f"Truncated sampling (top_k={sampling.top_k}, top_p={sampling.top_p:g}) {effect} "
            "Set sampling.top_k=0 sampling.top_p=1, or kl.estimator=k3."
        )
    if sampling.min_new_tokens:
        yield (
            f"A minimum length (min_new_tokens={sampling.min_new_tokens}) {effect} "
            "Set sampling.min_new_tokens=0, or kl.estimator=k3."
        )
    if sampling.no_repeat_ngram_size:
        yield (
            f"A ban on repeated n-grams (no_repeat_ngram_size={sampling.no_repeat_ngram_size}) "
            f"{effect} Set sampling.no_repeat_ngram_size=0, or kl.estimator=k3."
        )
    if config.trainer_temperature != sampling.temperature:
        yield (
            f"Sampling at temperature {sampling.temperature:g} but training at "
            f"{config.trainer_temperature:g} {effect} Set loss.temperature=null."
        )


def _check_engine_settings(config: RunConfig) -> Iterator[str]:
    if config.sampling.backend != "vllm" and config.vllm.urls:
        yield "vllm.urls is set, but transformers generates. Set sampling.backend=vllm."
    sources = [key for key in ("url", "index", "corpus") if getattr(config.retrieval, key)]
    if sources and not config.uses_search:
        yield f"retrieval.{sources[0]} is not used: only task.name=search reads it."
    if is_uncorrected(config):
        yield (
            f"Rollouts with a staleness of up to {config.asynchronous.staleness_bound} are "
            "trained without importance-sampling correction. Set "
            "loss.behaviour_weight=truncate loss.behaviour_cap=2."
        )


def _check_update_settings(config: RunConfig) -> Iterator[str]:
    batch, kl = config.batch, config.kl
    size = batch.minibatch_size or max(1, batch.groups * batch.group_size // batch.minibatches)
    if size < SMALL_BATCH and config.optimizer.max_grad_norm in (None, float("inf")):
        yield (
            f"No gradient clipping on a batch of {size}: one outlier rollout can "
            "destabilize training. Set optimizer.max_grad_norm=1, or raise "
            "batch.groups."
        )
    if not batch.minibatch_size and batch.minibatches > batch.groups * batch.group_size:
        yield (
            f"batch.minibatches ({batch.minibatches}) exceeds the batch, so each rollout gets an "
            "update of its own. Lower it, or enlarge the batch."
        )
    if kl.target and not kl.coef:
        yield IDLE_CONTROLLER
    if config.loss.kind == "gspo" and config.loss.clip > _SEQUENCE_CLIP:
        yield (
            f"Under GSPO, loss.clip={config.loss.clip:g} will almost never clip. Set "
            "loss.clip=3e-4 loss.clip_high=4e-4."
        )
    if config.loss.behaviour_cap and config.loss.behaviour_weight == "none":
        yield "loss.behaviour_cap has no effect. Set loss.behaviour_weight to mask or truncate."


def _check_advantage_settings(config: RunConfig) -> Iterator[str]:
    if config.critic.kind == "none":
        if is_uncentered(config):
            yield (
                "Nothing centers the advantages: there is no critic, baseline or whitening. "
                "Set advantage.baseline=group or advantage.whiten=batch."
            )
        if config.advantage.lam < 1:
            yield (
                "Without a critic, lambda below 1 only discounts the score on early tokens. "
                "Set advantage.lam=1."
            )
