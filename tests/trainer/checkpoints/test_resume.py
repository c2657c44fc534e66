"""Resuming, forking, stopping, retention and export."""

import json
import shutil
import signal

import pytest
import torch
import transformers

from rollscope_core import command_line
from store import Run
from store.write.writer import RunWriter
from tests import tiny_models
from tests.trainer_harness import (
    GRPO,
    PPO,
    assert_same_tensors,
    load_tensors,
    read_column,
    read_history,
    run_trainer_process,
)
from trainer.run import main
from workbench.cli import export_command

# Everything that carries state from step to step is switched on.
STATEFUL = (
    f"{PPO} steps=6 checkpoint.every_steps=2 reward.normalize=running batch.minibatch_size=8 "
    "optimizer.schedule.name=cosine optimizer.schedule.unit=update sampling.random_limit_from=4 "
    "data.holdout=4 eval.before_training=true eval.every_steps=3"
)


@pytest.mark.slow
def test_killed_run_resumes_bit_for_bit(train):
    settings = f"{STATEFUL} reward.function=tests.tiny_models:signalling"
    uninterrupted_run = train(settings, "whole")
    # Two evaluations and three steps come before the sixth batch.
    killed_process = run_trainer_process(
        train.build_arguments(settings, "run"), TINY_SIGNAL="SIGKILL:6"
    )
    assert killed_process.returncode == -signal.SIGKILL, killed_process.stderr
    run = Run(train.directory / "run")
    assert (run.info().status, run.info().last_step) == ("killed", 3)

    run = train.resume_run(run)
    assert read_history(run, -1) == read_history(uninterrupted_run, -1)
    assert_same_tensors(load_tensors(run), load_tensors(uninterrupted_run))
    attempts = "SELECT DISTINCT attempt FROM raw.rollouts WHERE step = 3 ORDER BY 1"
    assert read_column(run, attempts) == [1, 2]
    assert read_column(run, "SELECT kind FROM events ORDER BY time") == [
        "start",
        "resume",
        "finish",
    ]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_signal_stops_at_checkpoint(train, monkeypatch, name):
    monkeypatch.setenv("TINY_SIGNAL", f"{name}:3")
    run = train(f"{GRPO} steps=5 reward.function=tests.tiny_models:signalling")
    assert (run.info().status, list(run.checkpoints())) == ("stopped", [3])
    assert train.resume_run(run).info().status == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra", ["", "critic.kind=separate model.lora.rank=2 optimizer.name=rmsprop"]
)
def test_unchanged_fork_reproduces_its_parent(train, extra):
    parent = train(f"{STATEFUL} {extra}")
    child = train.fork_run(parent, 3)
    info = child.info()
    assert (info.fork_step, info.parent_run_id, info.changes) == (2, parent.info().run_id, {})
    assert read_history(child)[:-1] == read_history(parent, after=2)[:-1]
    assert (
        read_history(child)[-1] == read_history(parent)[-1]
    )  # The curves continue from the parent's.
    assert_same_tensors(load_tensors(child), load_tensors(parent))


def test_fork_settings_take_effect(train, trained):
    parent = trained(f"{PPO} checkpoint.every_steps=2")
    child = train.fork_run(parent, 2, "optimizer.lr=0 kl.coef=0.7 seed=1")
    assert read_column(child, "SELECT DISTINCT lr FROM updates") == [0]
    assert child.signals()["kl_coef"][3] == 0.7
    assert child.info().changes["optimizer.lr"] == [0.003, 0]
    before, after = (
        {k: v for k, v in load_tensors(child, s).items() if "/" not in k} for s in (2, 4)
    )
    assert_same_tensors(before, after)
    responses = "SELECT response FROM rollouts WHERE step = 3 ORDER BY rollout_id"
    assert read_column(child, responses) != read_column(parent, responses)


@pytest.mark.slow
def test_fork_is_independent_of_parent_and_can_change_optimizer(train):
    parent = train(f"{GRPO} checkpoint.every_steps=2")
    child = train.fork_run(parent, 2, "optimizer.name=rmsprop")
    shutil.rmtree(parent.path)
    moved_run = Run(shutil.move(child.path, train.directory / "moved"))
    assert_same_tensors(
        load_tensors(train.fork_run(moved_run, 2, name="grandchild")), load_tensors(moved_run)
    )


def test_fork_before_any_checkpoint_starts_from_initial_model(train, trained):
    parent = trained(GRPO)
    assert read_history(train.fork_run(parent, 1)) == read_history(parent)


@pytest.mark.slow
def test_truncated_checkpoint_falls_back_to_one_before(train, capsys):
    uninterrupted_run = train(f"{PPO} checkpoint.every_steps=2 steps=5", "whole")
    run = train(f"{PPO} checkpoint.every_steps=2")
    weights = run.checkpoints()[4] / "policy.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    run = train.resume_run(run, "steps=5")
    assert "Checkpoint 4 is damaged" in capsys.readouterr().err
    assert list(run.checkpoints()) == [2, 4, 5]
    assert_same_tensors(load_tensors(run), load_tensors(uninterrupted_run))


def test_invalid_resume_and_fork_are_rejected(train, tmp_path, capsys):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("a\nb\n")
    run = train(f"{GRPO} steps=2 data.path={prompts}")
    store = (run.path / "run.duckdb").read_bytes()

    def assert_rejected(cause, *arguments):
        assert main(list(map(str, arguments))) == 2
        assert cause in capsys.readouterr().err

    assert_rejected("Fork the run", "--resume", run.path, "optimizer.lr=1")
    assert_rejected("nothing is left to train", "--fork", run.path)
    assert_rejected("are incompatible", "--fork", run.path, "steps=3", "critic.kind=head")
    with RunWriter(run.path):
        assert_rejected("Another trainer", "--resume", run.path, "steps=3")
    prompts.write_text("a\nc\n")
    assert_rejected("prompts have changed", "--resume", run.path, "steps=3")
    assert_rejected(
        "would not be its continuation", "--fork", run.path, "steps=3", "--out", tmp_path / "fork"
    )
    manifest = run.checkpoints()[2] / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert_rejected("Upgrade Rollscope", "--resume", run.path, "steps=3")
    assert (run.path / "run.duckdb").read_bytes() == store


@pytest.mark.slow
def test_retention_keeps_fork_and_clean_checkpoints(train):
    settings = (
        "checkpoint.every_steps=2 checkpoint.keep=2 reward.function=tests.tiny_models:with_outlier"
    )
    run = train(f"advantage.baseline=group optimizer.lr=1e-4 {settings} steps=6")
    assert list(run.checkpoints()) == [4, 6]
    child = train.fork_run(run, 4, "steps=10 reward.function=null")
    assert list(child.checkpoints()) == [4, 8, 10]
    run = train.resume_run(run, "steps=18")  # Step 12 has the outlier, so 10 is the last clean one.
    assert list(run.checkpoints()) == [4, 10, 16, 18]
    assert len(list((run.path / "checkpoints").iterdir())) == 4


@pytest.mark.parametrize("settings", [f"{PPO} model.train_layers=1", f"{GRPO} model.lora.rank=2"])
def test_exported_model_is_policy(train, tmp_path, settings):
    run = train(f"{settings} checkpoint.every_steps=3 optimizer.lr=0.02")
    arguments = [str(run.path), "--step", "3", "--out", str(tmp_path / "model")]
    assert command_line.invoke_command(export_command.main, "export", arguments) == 0
    assert command_line.invoke_command(export_command.main, "export", arguments) == 2
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "model").eos_token_id
        == tiny_models.EOS
    )
    prompts = read_column(
        run, "SELECT prompt_token_ids FROM groups WHERE step = 4 ORDER BY group_id"
    )
    first = run.query("FROM tokens WHERE step = 4 AND position = 0 ORDER BY rollout_id LIMIT 4")
    logp = model(torch.tensor(prompts[:1])).logits[0, -1].log_softmax(-1)[first.token_id.tolist()]
    assert logp.tolist() == pytest.approx(first.logp_old.tolist(), abs=1e-4)
    assert logp.tolist() != pytest.approx(first.logp_ref.tolist(), abs=1e-2)


@pytest.mark.slow
def test_fork_reaches_step_between_checkpoints(train):
    parent = train(f"{STATEFUL} checkpoint.every_steps=3 critic.kind=separate", "parent")
    child = train.fork_run(parent, 5, "--exact")
    assert child.info().fork_step == 5 and list(child.checkpoints()) == [5, 6]
    assert read_history(child, 5) == read_history(parent, 5)
    assert_same_tensors(load_tensors(child), load_tensors(parent))
    assert {path.name for path in train.directory.iterdir()} == {"parent", "child", "tiny.yaml"}


def interrupted(responses):
    if tiny_models._count_call() == 3:
        raise KeyboardInterrupt
    return [response.count("a") for response in responses]


def test_abandoned_step_checkpoints_previous_step(train):
    run = train(f"{GRPO} reward.function={__name__}:interrupted", exit_code=130)
    assert (run.info().status, list(run.checkpoints())) == ("stopped", [2])
    assert train.resume_run(run).info().last_step == 4
