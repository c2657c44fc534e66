"""A fork, a resume and a replay use the code and base weights that the run was launched with."""

import shutil
import sys

import pytest

from diagnosis import diagnose
from tests import tiny_models
from tests.trainer_harness import GRPO, read_column
from trainer.replay.runner import run_replay

REWARDS = """
from scoring import SCORE

def reward(response):
    with open("calls.log", "a") as log:
        log.write("x")
    return SCORE
"""
LOSS = "def loss(logp, advantage):\n    return {} * logp * advantage\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    directory = tmp_path / "project"
    directory.mkdir()
    (directory / "rewards.py").write_text(REWARDS)
    (directory / "scoring.py").write_text("SCORE = 1")
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield directory
    unload_project_modules()


def unload_project_modules():
    """In real use, each command is a new process."""
    for name in ("rewards", "scoring"):
        sys.modules.pop(name, None)


def set_score(project, score):
    (project / "scoring.py").write_text(f"SCORE = {score}")
    unload_project_modules()


def get_rewards(run, table="rollouts"):
    return read_column(run, f"SELECT DISTINCT reward FROM {table} ORDER BY 1")


def test_unchanged_fork_ignores_later_edits_and_writes_its_own_files(train, project):
    parent = train("steps=1 reward.function=rewards:reward")
    set_score(project, 2)
    child = train.fork_run(parent, 1, "steps=2")
    assert (get_rewards(child), child.info().changes) == ([1], {"steps": [1, 2]})
    assert (project / "calls.log").read_text() == "x" * 16
    assert (child.path / "workdir/calls.log").read_text() == "x" * 16

    shutil.rmtree(parent.path)
    set_score(project, 3)
    assert get_rewards(train.resume_run(child, "steps=3")) == [1]


def test_fork_redirects_an_absolute_path_into_the_project(train, project):
    (project / "rewards.py").write_text(REWARDS.replace("calls.log", f"{project}/calls.log"))
    parent = train("steps=1 reward.function=rewards:reward")
    unload_project_modules()
    train.fork_run(parent, 1, "steps=2")
    assert (project / "calls.log").read_text() == "x" * 16


def test_overridden_setting_runs_current_code_beside_recorded_code(train, project):
    settings = "reward.function=rewards:reward eval.reward=rewards:reward"
    parent = train(f"steps=1 data.holdout=2 eval.every_steps=1 {settings}")
    set_score(project, 2)
    child = train.fork_run(parent, 1, "steps=2 reward.function=rewards:reward")
    assert (get_rewards(child), get_rewards(child, "eval_rollouts")) == ([2], [1])
    assert "reward.function" in child.info().changes


def test_resume_with_edited_reward_evaluates_with_the_new_reward(train, project):
    set_score(project, 5)
    run = train("steps=8 reward.function=rewards:reward")
    set_score(project, 1)
    run = train.resume_run(run, "steps=16")
    assert get_rewards(run) == [1, 5]
    assert "changed after step 8" in diagnose(run).progress


def test_fork_of_a_fork_does_not_evaluate_with_an_ancestors_reward(train, project):
    set_score(project, 5)
    parent = train("steps=8 reward.function=rewards:reward")
    child = train.fork_run(parent, 8, "steps=10 reward.function=tests.tiny_models:constant")
    grandchild = train.fork_run(child, 10, "steps=18", "grandchild")
    assert grandchild.signals()["reward"].max() == pytest.approx(0.1)
    assert "reward-collapse" not in {finding.rule for finding in diagnose(grandchild).findings}


def test_replay_uses_the_recorded_loss(train, project):
    (project / "objective.py").write_text(LOSS.format(-1))
    run = train(f"{GRPO} steps=1 loss.function=objective.py:loss")
    (project / "objective.py").write_text(LOSS.format(-10))
    assert run_replay(run, 1).mismatch < 1e-4


def test_replaced_local_weights_are_refused(train, tmp_path, capsys):
    model = tiny_models.save_model(tmp_path / "base")
    run = train(f"{GRPO} steps=1 model.name={model} model.train_layers=1")
    tiny_models.save_model(model, initializer_range=0.3)
    train.resume_run(run, "steps=2", exit_code=2)
    assert "have changed since the run was launched" in capsys.readouterr().err


def test_uncached_hub_commit_is_refused(train, tmp_path, monkeypatch, capsys):
    repository = tmp_path / "hub" / "models--me--tiny"
    (repository / "refs").mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    old, new = (tiny_models.save_model(repository / "snapshots" / (c * 40)) for c in "ab")
    (repository / "refs" / "main").write_text(old.name)
    run = train(f"{GRPO} steps=1 model.name=me/tiny")
    (repository / "refs" / "main").write_text(new.name)
    shutil.rmtree(old)
    train.resume_run(run, "steps=2", exit_code=2)
    assert f"commit {old.name} of 'me/tiny', which is not cached" in capsys.readouterr().err
