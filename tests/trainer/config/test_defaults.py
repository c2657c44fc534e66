"""Derived defaults, and the configs to which they do not apply."""

import pytest

from rollscope import InputError
from trainer.config import (
    flatten_config,
    list_recipe_names,
    parse_overrides,
    resolve_config,
    resolve_fork,
)

CORRECTED = {"loss.behaviour_weight": "truncate", "loss.behaviour_cap": 2}
BOUNDED_K3 = {"kl.estimator": "k3", "kl.clamp": 10}
STORED = """
config_version: 1
asynchronous: {enabled: true}
advantage: {baseline: group}
kl: {coef: 0.1, placement: loss}
"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("steps=100000", {"checkpoint.every_seconds": 900, "checkpoint.thin_to": 20}),
        ("asynchronous.enabled=true", CORRECTED),
        ("asynchronous.enabled=true loss.behaviour_weight=none", {"loss.behaviour_weight": "none"}),
        ("asynchronous.enabled=true loss.old_logp=sampler", {"loss.behaviour_weight": "none"}),
        ("loss.behaviour_weight=mask", {"loss.behaviour_cap": 2}),
        ("loss.behaviour_cap=5", {"loss.behaviour_weight": "truncate", "loss.behaviour_cap": 5}),
        ("kl.coef=0.1 kl.placement=loss", BOUNDED_K3),
        ("kl.estimator=k3", BOUNDED_K3),
        ("kl.estimator=k3 kl.clamp=null", {"kl.clamp": None}),
        ("", {"advantage.baseline": "batch", "kl.estimator": "k1"}),
        ("batch.group_size=4", {"advantage.baseline": "group"}),
        ("critic.kind=head", {"advantage.baseline": "none"}),
        ("vllm.urls=http://127.0.0.1:8100", {"sampling.backend": "vllm"}),
    ],
)
def test_defaults_of_file_without_recipe(config_file, arguments, expected):
    config_file("seed: 1").assert_settings(arguments, expected)


def test_recipe_override_triggers_derived_defaults(config_file):
    config_file("recipe: math-grpo").assert_settings("asynchronous.enabled=true", CORRECTED)
    config_file("recipe: sentiment-ppo\nkl.placement: loss").assert_settings("", BOUNDED_K3)
    config_file("recipe: sentiment-ppo").assert_settings("critic.kind=none", {"advantage.lam": 1})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("advantage.baseline=group", "makes every advantage 0"),
        ("advantage.baseline=leave_one_out", "makes every advantage 0"),
        ("advantage.baseline=batch batch.groups=1", "makes every advantage 0"),
        ("advantage.whiten=group", "removes the score"),
        ("kl.coef=0.1 kl.placement=loss kl.estimator=k1", "expected gradient of zero"),
        ("filter.strategy=top_k filter.value=0.5", "no reward variance"),
        ("kl.target=6", "stays 0"),
    ],
)
def test_untrainable_settings_are_rejected(config_file, arguments, cause):
    config_file("seed: 1").assert_rejected(arguments, cause)


def test_data_path_without_reward_is_reported_missing(config_file):
    file = config_file("data.path: sums.csv")
    assert "reward.function" in file.get_notes("missing")
    assert not file.get_notes("missing", "task.name=math")


def test_stored_config_and_forks_get_no_new_defaults(config_file):
    preserved_settings = {
        "loss.behaviour_weight": "none",
        "kl.estimator": "k1",
        "checkpoint.thin_to": None,
    }
    file = config_file(STORED)
    file.assert_settings("", preserved_settings)
    assert "trained without importance-sampling correction" in file.get_notes("warning")
    stored_config = file.resolve_with().config.to_dict()
    assert (
        flatten_config(resolve_fork(stored_config, {"seed": 3}, 1).config.to_dict()).items()
        >= preserved_settings.items()
    )
    config_file("config_version: 1\nrecipe: pocket-grpo").assert_settings("", {"kl.clamp": None})


def test_fork_overrides_get_defaults_and_validation():
    stored_config = resolve_config("pocket-ppo").config.to_dict()
    changes = parse_overrides(["asynchronous.enabled=true", "kl.placement=loss"])
    fork_config = flatten_config(resolve_fork(stored_config, changes, 1).config.to_dict())
    assert fork_config.items() >= (CORRECTED | BOUNDED_K3).items()
    with pytest.raises(InputError, match="makes every advantage 0"):
        resolve_fork(stored_config, {"advantage.baseline": "group"}, 1)


def test_derived_defaults_do_not_change_fault_recipes():
    for name in list_recipe_names():
        if name.startswith("incident-"):
            assert [note.text for note in resolve_config(name).notes if note.kind == "note"] == []
