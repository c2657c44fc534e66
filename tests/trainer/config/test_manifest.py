"""Real upstream files, against the values that their manifest expects."""

import json
import shlex
import shutil

import pytest

from rollscope import InputError
from trainer.config import flatten_config, resolve_config

CAUSES = {
    "trlx/ilql.yaml": "offline Q-learning",
    "trlx/open-assistant.yaml": "(?s)CustomPPOTrainer.*model path is empty",
    "areal/gsm8k-grpo-flattened.txt": "pasted from a web page",
    "areal/gsm8k-sft.yaml": "supervised fine-tuning",
    "ragen/_2_sokoban.yaml": "CoordSokoban",
}


@pytest.fixture
def manifest(shared_configs):
    return json.loads((shared_configs / "manifest.json").read_text())


def assert_resolves_to(path, arguments, expected):
    values = flatten_config(resolve_config(str(path), arguments).config.model_dump())
    expected = {key: float(value) if value == "inf" else value for key, value in expected.items()}
    assert {key: values[key] for key in expected} == expected, path


def test_every_entry_resolves_or_is_rejected(shared_configs, manifest):
    for entry in manifest:
        path = shared_configs / entry["file"]
        if entry["expect"]:
            assert_resolves_to(path, [], entry["expect"])
        else:
            with pytest.raises(InputError, match=CAUSES.get(entry["file"])):
                resolve_config(str(path))


def test_ragen_runs_with_and_without_verl(shared_configs, manifest, tmp_path):
    entry = next(entry for entry in manifest if "overrides" in entry)
    lines = (shared_configs / entry["overrides"]["file"]).read_text().splitlines()
    for name in ("_9_search.yaml", "base.yaml", "envs.yaml"):
        shutil.copy(shared_configs / "ragen" / name, tmp_path)
    path, standalone_path = shared_configs / entry["file"], tmp_path / "_9_search.yaml"
    for line, run in zip(lines, entry["overrides"]["runs"], strict=True):
        arguments = shlex.split(line)
        assert_resolves_to(path, arguments, entry["expect"] | run)
        assert (
            resolve_config(str(standalone_path), arguments).config
            == resolve_config(str(path), arguments).config
        )


@pytest.mark.parametrize("name", ["trlx/a2c.yaml", "trlx/ppo.yaml", "areal/gsm8k-grpo.yaml"])
def test_model_data_and_size_are_enough_to_launch(shared_configs, name):
    arguments = ["model.name=tiny", "data.path=mine.jsonl", "batch.groups=2", "steps=2"]
    arguments += ["reward.function=mine:score"] if name.startswith("trlx") else []
    resolution = resolve_config(str(shared_configs / name), arguments)
    config = resolution.config
    assert not [note for note in resolution.notes if note.kind == "missing"]
    assert (config.model.tokenizer, config.data.eval_path, config.data.subset) == (None,) * 3
    assert config.data.holdout and config.wandb.mode == "disabled"


def test_case_3_stops_after_400_updates(shared_configs):
    for name in ("a2c", "ppo"):
        config = resolve_config(str(shared_configs / f"trlx/{name}.yaml")).config
        assert (config.steps * config.batch.epochs, config.optimizer.schedule.name) == (
            400,
            "constant",
        )
