import json
import subprocess
import sys
from pathlib import Path

import pytest

from rollscope import InputError
from trainer.config import diff_configs, list_recipe_names, resolve_config


@pytest.mark.parametrize("name", list_recipe_names())
def test_printed_json_round_trips(config_file, name):
    changes = ["loss.value_clip=inf", "data.template=😀 costs ${prompt}", "task.options.a.b=1"]
    config = resolve_config(name, changes).config
    json_file = config_file(json.dumps(config.to_dict(), indent="\t"), "printed.json")
    assert json_file.resolve_with().config == config


def test_nested_and_dotted_keys_mix(config_file):
    file = config_file("batch: {groups: 3}\nbatch.epochs: 2\ntask.options: {rate: 1e-5}\nkl:\n")
    file.assert_settings("", {"batch.groups": 3, "batch.epochs": 2, "task.options": {"rate": 1e-5}})


def test_file_extends_recipe(config_file):
    built = config_file("recipe: sentiment-grpo\nbatch.groups: 3\nkl:\n").resolve_with().config
    assert list(diff_configs(resolve_config("sentiment-grpo").config, built)) == ["batch.groups"]


def test_references_see_arguments_and_defaults(config_file):
    file = config_file(
        "steps: 5\ncheckpoint.every_steps: ${steps}\nwandb.name: s${seed}-${.project}\n"
        "optimizer.lr: 0.5\ncritic.optimizer: ${optimizer}\n"
    )
    expected = {"checkpoint.every_steps": 9, "wandb.name": "s0-rollscope"}
    file.assert_settings("steps=9", expected | {"critic.optimizer.lr": 0.5})


def test_environment_is_never_read(config_file, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    file = config_file("model.name: ${oc.env:TOKEN}\n")
    file.assert_rejected("", "resolver oc.env")
    file.assert_settings("model.name=m", {"model.name": "m"})


def _build_exponential_config(item):
    rows = [f"a{n + 1}: &a{n + 1} {item.replace('N', str(n))}" for n in range(30)]
    return "task:\n options:\n  " + "\n  ".join(["a0: &a0 {x: lol}", *rows])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no settings"),
        ("- a\n", "not a config"),
        ("steps: 1\nseed: 1\nsteps: 2\n", "'steps' appears twice, on lines 1 and 3"),
        ('{"steps": 1, "steps": 2}', "'steps' appears twice"),
        ("batch: {groups: 1}\nbatch.groups: 2\n", "batch.groups is set twice"),
        ("batch:\n\tgroups: 1\n", "line 2"),
        ("stesp: 1\n", "Did you mean steps?"),
        ("a: 1\nb: 2\nc: 3\n", "not a training config"),
        ("recipe: sentiment-pop\n", "Did you mean sentiment-ppo?"),
        ("seed: !!python/object/apply:os.getpid []\n", "no tags"),
        ("seed: ${steps}\nsteps: ${seed}\n", "circular"),
        ("seed: ${nowhere}\n", "refers to nowhere"),
        ("seed: &a [*a]\n", "alias refers to the section"),
        ("seed: " + "[" * 50_000, "levels deep"),
        ('{"seed": ' + "[" * 50_000, "nested"),
        ("a" + ".a" * 400 + ": 1", "too many parts"),
        ("#" * 300_000, "limit"),
        (_build_exponential_config("[*aN, *aN]"), "aliases expanded"),
        (_build_exponential_config("{<<: [*aN, *aN]}"), "aliases expanded"),
        (_build_exponential_config("'${.aN}${.aN}'"), "exceeds 500,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_name_the_cause(config_file, text, cause):
    config_file(text).assert_rejected("", cause)


def test_unknown_source_suggests_recipe():
    with pytest.raises(InputError, match="Did you mean sentiment-grpo"):
        resolve_config("sentiment_grpo")


def test_resolving_imports_neither_torch_nor_hydra():
    code = (
        "import sys; from trainer.config import resolve_config; resolve_config(None, ['steps=1']); "
        "sys.exit(' '.join({'torch', 'hydra'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[3])
