"""Overrides, validation, warnings, and the settings that a resume or a fork may change."""

import re

import pytest

from rollscope import InputError
from trainer.config import (
    RunConfig,
    build_config,
    diff_configs,
    flatten_config,
    format_override,
    parse_overrides,
    resolve_fork,
    resolve_resume,
)
from trainer.config.validation import collect_config_warnings

HEALTHY = {"critic.kind": "head", "kl.coef": 0.1, "steps": 10}


def build_from_arguments(arguments):
    return build_config(HEALTHY, parse_overrides(arguments.split()))


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("optimizer.lr=1e-5", 1e-5),
        ("optimizer.lr=0", 0),
        ("loss.value_clip=.inf", "Infinity"),
        ("optimizer.max_grad_norm=null", None),
        ("model.name=123", "123"),
        ("filter.strategy=none", "none"),
        ("data.template={prompt}=", "{prompt}="),
        ("model.lora.targets=q_proj", ["q_proj"]),
        ("optimizer.betas=[0.5,0.6]", [0.5, 0.6]),
    ],
)
def test_values(argument, value):
    assert (
        flatten_config(build_from_arguments(argument).to_dict())[argument.partition("=")[0]]
        == value
    )


def test_every_setting_round_trips_as_override():
    config = build_from_arguments(
        "loss.value_clip=inf task.options.depth=2 sampling.stop_tokens=[a,b]"
    )
    arguments = [format_override(*item) for item in flatten_config(config.to_dict()).items()]
    assert build_config({}, parse_overrides(arguments)) == config


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("steps", "Write key=value"),
        ("steps=", "has no value"),
        ("lr=1", "optimizer.lr"),
        ("batch=1", "is a section"),
        ("steps=0", "steps=0"),
        ("steps=true", "not true or false"),
        ("optimizer.lr=nan", "finite"),
        ("loss.clip=nan", "loss.clip"),
        ("steps=null", "no length"),
        ("config_version=99", "upgrade"),
        ("data.template=x", "must contain {prompt}"),
        ("sampling.min_new_tokens=99", "exceeds sampling.max_new_tokens"),
        ("filter.strategy=zero_variance", "every group of one"),
        ("filter.strategy=top_k filter.value=4", "top_k_abs"),
        ("kl.reference=false", "needs kl.reference"),
        ("loss.old_logp=sampler loss.behaviour_weight=mask", "needs loss.old_logp"),
        (
            "batch.groups=16 batch.group_size=8 batch.minibatch_size=64 "
            "filter.strategy=top_k filter.value=0.25",
            "16 groups x 8 rollouts x filter.value 0.25 = 32",
        ),
    ],
)
def test_invalid_overrides_are_rejected(arguments, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        build_from_arguments(arguments)


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ("sampling.top_p=0.9", "Truncated sampling"),
        ("sampling.min_new_tokens=2", "minimum length"),
        ("loss.temperature=2", "training at 2"),
        ("batch.groups=5 optimizer.max_grad_norm=null", "batch of 5"),
        ("kl.placement=loss", "expected gradient of zero"),
        ("kl.coef=0 kl.target=6", "stays 0"),
        ("advantage.baseline=group", "groups of one"),
        ("critic.kind=none", "Nothing centers"),
        ("task.name=pocket-search retrieval.index=wiki", "retrieval.index is not used"),
    ],
)
def test_each_risky_setting_gives_one_warning(arguments, warning):
    [note] = collect_config_warnings(build_from_arguments(arguments))
    assert warning in note.text


@pytest.mark.parametrize("arguments", ["", "sampling.top_k=5 kl.estimator=k3", "batch.groups=5"])
def test_safe_settings_do_not_warn(arguments):
    assert collect_config_warnings(build_from_arguments(arguments)) == []


def test_resume_can_extend_but_not_alter_run():
    stored_config = build_from_arguments("").to_dict()
    longer = resolve_resume(stored_config, {"steps": 20}).config
    assert diff_configs(RunConfig.model_validate(stored_config), longer) == {"steps": (10, 20)}
    with pytest.raises(InputError, match=r"cannot change optimizer\.lr"):
        resolve_resume(stored_config, {"optimizer.lr": 1})


def test_fork_requires_compatible_checkpoint_and_remaining_steps():
    stored_config = build_from_arguments("").to_dict()
    assert resolve_fork(stored_config, {"model.name": "other"}, 0).config.model.name == "other"
    with pytest.raises(InputError, match="are incompatible"):
        resolve_fork(stored_config, {"model.name": "other"}, 5)
    with pytest.raises(InputError, match="nothing is left"):
        resolve_fork(stored_config, {}, 10)
    notes = resolve_fork(stored_config, {"optimizer.name": "rmsprop"}, 5).notes
    assert any("no running averages" in note.text for note in notes)
