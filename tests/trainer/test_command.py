"""The command-line interface of `python -m trainer.run`."""

import json
import subprocess
import sys

import pytest

from store import Run
from tests.trainer_harness import GRPO, ROOT, read_column
from trainer.config import list_recipe_names, resolve_config
from trainer.run import main


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("optimzer.lr=1", "Did you mean optimizer.lr?"),
        ("sampling.top_p=1.5", "sampling.top_p=1.5"),
        ("batch.minibatch_size=9 filter.strategy=top_k filter.value=0.5", "4 rollouts x filter"),
        ("model.name={tmp}/no-such-model", "Set model.name"),
        ("model.name={tmp}", "Set model.name"),
        ("data.path={tmp}/empty.txt", "empty.txt"),
        ("data.path={tmp}/absent.csv", "absent.csv"),
        ("task.name=maths", "Unknown task"),
        ("task.name=math data.path={tmp}/prompts.txt", "needs reference answers"),
        ("task.options.leter=b", "task.options"),
        ("reward.function=no_such_module:f", "No module named"),
        ("reward.function=math:pow", "Name its arguments"),
        ("sampling.stop_tokens=ab", "single tokens"),
        ("model.lora.rank=2 model.lora.targets=nothing", "q_proj"),
        ("--step 3", "--fork"),
    ],
)
def test_invalid_input_is_reported_and_creates_no_files(train, tmp_path, capsys, settings, cause):
    (tmp_path / "empty.txt").write_text("\n\n")
    (tmp_path / "prompts.txt").write_text("a\n")
    assert main(train.build_arguments(settings.format(tmp=tmp_path), "run")) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_existing_run_is_never_overwritten(train, capsys):
    run = train(f"{GRPO} steps=1")
    files = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    assert main(train.build_arguments(GRPO, "run")) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()} == files


def test_check_prints_json_without_importing_torch():
    script = (
        "import sys; from trainer.run import main; main(['sentiment-a2c', '--check']);"
        "sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0
    assert json.loads(done.stdout)["loss"]["value_clip"] == "Infinity"
    assert "No gradient clipping on a batch of 5" in done.stderr


def test_check_rejects_a_missing_data_file(capsys):
    assert main(["--check", "data.path=absent.csv"]) == 2
    assert "absent.csv does not exist" in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize(
    "recipe",
    [name for name in list_recipe_names() if resolve_config(name).config.model.name != "pocket"],
)
def test_every_recipe_trains_its_real_model(recipe, tmp_path, capsys):
    small = ["steps=2", "batch.groups=2", "eval.prompts=2", "sampling.max_new_tokens=6"]
    if resolve_config(recipe).config.task.name == "search":
        small += ["warmup.steps=1", "task.options.people=20", "task.options.firms=5"]
    assert main([recipe, *small, "--out", str(tmp_path / "run")]) == 0
    assert "ETA" in capsys.readouterr().out
    run = Run(tmp_path / "run")
    assert all(read_column(run, "SELECT isfinite(reward) FROM rollouts"))
    gaps = "SELECT abs(logp_sampler - logp_old) FROM tokens WHERE trained AND role = 'generated'"
    assert max(read_column(run, gaps)) < 0.02
    shortcuts = json.loads(read_column(run, "SELECT launch FROM attempts")[0])["shortcuts"]
    assert all(shortcuts.values())


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "data"),
    [
        ("trlx/ppo.yaml", "imdb-openings.jsonl"),
        ("trlx/a2c.yaml", "imdb-openings.jsonl"),
        ("areal/gsm8k-grpo.yaml", "gsm8k-test.jsonl"),
    ],
)
def test_external_configs_train_with_minimal_overrides(shared, tmp_path, file, data):
    changes = [
        *("model.name=EleutherAI/pythia-14m", f"data.path={shared / 'data' / data}"),
        *("steps=1", "batch.groups=2", "sampling.max_new_tokens=4", "eval.prompts=2"),
    ]
    changes += ["task.name=sentiment"] if file.startswith("trlx") else []
    assert main([str(shared / "configs" / file), *changes, "--out", str(tmp_path / "run")]) == 0
    assert set(read_column(Run(tmp_path / "run"), "SELECT applied FROM updates")) == {True}
