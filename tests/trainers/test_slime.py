"""slime's own source, which SLIME_SOURCE names, with its heavy parts stubbed."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from diagnosis import diagnose
from store import Run
from tests import commands

SCRIPT = Path(__file__).parent / "scripts" / "run_slime.py"
USER_HOOKS = [
    f'{name}_path="__main__.own_hook"'
    for name in (
        "custom_rollout_log_function",
        "custom_eval_rollout_log_function",
        "rollout_all_samples_process",
    )
]
needs_source = pytest.mark.skipif(
    "SLIME_SOURCE" not in os.environ, reason="needs SLIME_SOURCE, a checkout of slime"
)


@pytest.fixture(scope="module")
def train(tiny_model, tmp_path_factory):
    made = {}

    def record_training(*settings, code=0, directory=None):
        if settings not in made:
            options = ["--out=run", *(["--resume"] if directory else []), "--"]
            directory = made[settings] = directory or tmp_path_factory.mktemp("slime")
            arguments = (sys.executable, SCRIPT, tiny_model / "tokenizer", *settings)
            done = commands.run_rollscope("record", *options, *arguments, cwd=directory)
            assert done.returncode == code, done.stderr
        return Run(made[settings] / "run")

    return record_training


def read_observed_calls(directory):
    return json.loads((directory / "seen.json").read_text())


def read_notes(run):
    return [r["message"] for r in run.rows("FROM events WHERE kind IN ('gap', 'warning')")]


@needs_source
def test_samples_are_recorded_with_no_flag(train):
    run = train()
    info = run.info()
    assert (info.source, info.status, info.last_step, read_notes(run)) == (
        "slime",
        "finished",
        2,
        [],
    )
    assert info.config["batch"] == {"groups": 2, "group_size": 2}
    assert "0123456789abcdef" not in json.dumps(info.config)
    for step, samples in enumerate(read_observed_calls(run.path.parent)["trained"]):
        rollouts = run.table("rollouts", step=step)
        kept_rollouts = rollouts[rollouts["kept"]]
        assert list(kept_rollouts["reward"]) == [sample["reward"]["score"] for sample in samples]
        assert sorted(rollouts["drop_reason"].dropna()) == ["surplus"] * 2 + ["zero_variance"] * 2
        for rollout_id, sample in zip(kept_rollouts["rollout_id"], samples, strict=True):
            tokens = run.table("tokens", rollout_id=rollout_id)
            assert list(tokens["text"]) == ["a", "b", "c", "<eos>"]
            assert list(tokens["role"] == "observation") == [False, False, True, False]
            assert list(tokens["logp_sampler"][tokens["trained"]]) == [
                -0.5,
                -sample["index"],
                -0.25,
            ]
    signals = run.signals()
    assert signals["eval_reward"].to_dict() == {1: 0.25}
    assert signals["reward/format"].to_dict() == dict.fromkeys(range(3), 0.5)
    assert not run.rows("SELECT 1 FROM signals GROUP BY step, name HAVING count(*) > 1")
    assert run.rows("SELECT slice, value FROM slice_signals WHERE name = 'eval_reward'") == [
        {"slice": "letters", "value": 0.25}
    ]
    assert diagnose(run).worst.rule == "grader-error"  # The same text gets two rewards.


@needs_source
@pytest.mark.parametrize("settings", [(), ("wandb_always_use_train_step=true",)])
def test_steps_equal_those_of_the_imported_log(train, tmp_path, settings):
    run = train(*settings)
    log = shutil.copy(run.path / "train.log", tmp_path)
    commands.run_rollscope("import", log, "--out", "imported", cwd=tmp_path).check_returncode()
    imported_run = Run(tmp_path / "imported")
    recorded_metrics, imported_metrics = (
        source_run.read_series("metrics") for source_run in (run, imported_run)
    )
    for name in ("rollout/log_probs", "rollout/response_len/mean", "eval/sums"):
        assert recorded_metrics[name].to_dict() == imported_metrics[name].to_dict()
    norms = imported_metrics["train/grad_norm"]  # The log counts updates, of which a batch has two.
    assert (
        recorded_metrics["train/grad_norm"].to_dict()
        == norms.groupby(norms.index // 2).max().to_dict()
    )
    assert run.signals()["kl_token"].to_dict() == dict.fromkeys(range(3), 0.125)
    assert run.signals()["reward_kept"].to_dict() == imported_run.signals()["reward"].to_dict()


@needs_source
def test_rows_are_those_of_the_dataset_file(train):
    run = train("use_dataset=true", "no_logps=true", "split_episodes=true")
    rows = list(map(json.loads, (run.path.parent / "rows.jsonl").read_text().splitlines()))
    groups = run.rows(
        "SELECT g.slice, g.row_index, r.prompt, r.metadata "
        "FROM groups g JOIN dataset_rows r USING (row_id)"
    )
    slices = set(run.table("slice_signals", name="eval_reward")["slice"])

    assert len(groups) == 12 and len(run.table("dataset_rows")) == 5
    for group in groups:
        row = json.loads(group["prompt"]) | json.loads(group["metadata"])
        assert row == rows[group["row_index"]] and group["slice"] == row["metadata"]["task"]
    assert {name.partition("/task_")[0] for name in slices} == {"sums", "products"}


@needs_source
def test_segments_of_an_episode_are_one_rollout_with_turns(train):
    run = train("use_dataset=true", "no_logps=true", "split_episodes=true")
    rollouts = run.table("rollouts", kept=True)
    turns = run.table("turns", rollout_id=int(rollouts["rollout_id"].iloc[0]))

    assert len(rollouts) == 12 and not read_notes(run)
    assert set(rollouts["generated_tokens"]) == {6} and set(rollouts["finish_reason"]) == {"stop"}
    assert list(turns["action"]) == ["ab", "<eos>"] * 2
    assert list(turns["observation"].dropna()) == ["c"] * 2
    assert not rollouts["response"].str.contains("c").any()


@needs_source
def test_user_hooks_are_called_unchanged(train, tiny_model, tmp_path):
    settings = (*USER_HOOKS, "over_sampling_batch_size=1", "own_hook_returns=true")
    arguments = (sys.executable, SCRIPT, tiny_model / "tokenizer", *settings)
    commands.run(*arguments, cwd=tmp_path).check_returncode()
    run = train(*settings)
    assert read_observed_calls(run.path.parent) == read_observed_calls(tmp_path)
    assert set(read_observed_calls(tmp_path)["calls"]) == {3, 4, 5}
    assert len(run.table("rollouts", kept=True)) == 12
    assert "rollout/response_len/mean" not in run.read_series("metrics")


@needs_source
def test_log_probabilities_of_mismatched_length_are_omitted(train):
    run = train("short_logps=true")
    assert run.table("tokens").empty and set(run.table("rollouts")["response"]) == {"abc"}
    assert any("as text" in note for note in read_notes(run))


@needs_source
def test_unreadable_sample_records_a_gap(train):
    run = train("silent_failure=true")
    assert (run.info().status, run.info().last_step) == ("finished", 2)
    assert any("Step 1 lacks its rollouts" in note for note in read_notes(run))


@needs_source
def test_crash_keeps_rollouts_and_resume_continues(train):
    run = train("crash_at=3", "num_rollout=5", code=1)
    assert run.info().status == "failed" and "the actor died" in run.info().ending
    assert len(run.table("rollouts", step=3)) == 8
    run = train("start_rollout_id=2", "num_rollout=5", directory=run.path.parent)
    assert (run.info().status, run.get_latest_attempt()) == ("finished", 2)
    assert list(run.signals()["reward"].index) == list(range(5))
    assert run.signals()["grad_norm"].to_dict() == {step: 2 * step + 1.5 for step in range(5)}


def test_ray_job_with_its_own_path_keeps_hooks(get_trainer_python, record, tmp_path):
    submit = """
from unittest.mock import MagicMock
from ray.job_submission import JobSubmissionClient
client, job = MagicMock(), {"env_vars": {"PYTHONPATH": "/megatron"}}
JobSubmissionClient.submit_job(client, entrypoint="true", runtime_env=job)
print(client._do_request.call_args.kwargs["json_data"]["runtime_env"]["env_vars"]["PYTHONPATH"])
"""
    done = record("run", get_trainer_python("verl"), "-c", submit, cwd=tmp_path)
    assert done.stdout.strip() == f"{tmp_path}/run/hook:/megatron", done.stderr
