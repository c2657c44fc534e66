"""TRL's real `AsyncGRPOTrainer`, with replacements for vLLM and the attention kernel."""

import json
from pathlib import Path

import pytest

from store import Run
from tests import commands
from tests.trainers.completion_server import serve_model
from tests.trainers.scripts.arithmetic_agent import build_rows
from tests.trainers.test_trl_tools import check_observations

SCRIPT = Path(__file__).parent / "scripts" / "train_trl_async.py"
TORCHRUN = "-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port=29645"


@pytest.fixture(scope="module", params=["", TORCHRUN], ids=["python", "torchrun"])
def run(request, agent_model, get_trainer_python, tmp_path_factory):
    directory = tmp_path_factory.mktemp("async")
    launcher = (get_trainer_python("trl-async"), *request.param.split())
    with serve_model(agent_model) as url:
        command = (*launcher, SCRIPT, agent_model, "trl", url)
        process = commands.run_record("run", *command, cwd=directory)
        assert process.returncode == 0, process.stderr[-3000:]
        yield Run(directory / "run")


def test_each_step_has_the_rollouts_that_it_trained_on(run):
    metrics, rollouts = run.read_series("metrics"), run.table("rollouts")
    trained_tokens = rollouts[rollouts["kept"]].groupby("step")["trained_tokens"].sum()

    assert run.info().status == "finished" and not run.rows("FROM events WHERE kind = 'gap'")
    assert trained_tokens.to_dict() == metrics["batch/trained_tokens_per_step"].to_dict()
    assert list(trained_tokens.index) == list(range(1, 9))


def test_stale_and_zero_variance_rollouts_are_recorded_as_dropped(run):
    metrics, rollouts = run.read_series("metrics"), run.table("rollouts")
    stale = rollouts[rollouts["drop_reason"] == "stale"]
    staleness = rollouts["step"] - 1 - rollouts["policy_version"]
    expected_counts = metrics["sample/dropped_stale_count"].dropna().to_dict()

    # A rollout has a sample for each turn at most, and TRL counts samples.
    counts = stale.groupby("step").size().to_dict()
    assert counts.keys() == expected_counts.keys()
    assert all(count <= expected_counts[step] <= 3 * count for step, count in counts.items())
    assert staleness[stale.index].min() > 1 and staleness[rollouts["kept"]].min() == 0
    assert set(run.table("groups", drop_reason="zero_variance")["reward_std"]) == {0}
    assert (run.table("groups", kept=True)["reward_std"] > 0).all()


def test_token_values_equal_those_of_the_loss(run):
    metrics = run.read_series("metrics")
    tokens = run.query("FROM tokens JOIN rollouts USING (step, rollout_id) WHERE kept AND trained")
    gaps = (tokens["logp_old"] - tokens["logp_sampler"]).abs()
    expected_gaps = metrics["sampling/sampling_logp_difference/max"]

    assert gaps.groupby(tokens["step"]).max().to_dict() == pytest.approx(expected_gaps.to_dict())
    assert gaps.median() < 0.01
    assert (tokens["importance_weight"][gaps > 2.9] == 0).all() and (gaps > 2.9).any()
    assert (tokens["importance_weight"][gaps < 0.5] > 0).all()
    # TRL averages over micro-batches.
    assert list(run.signals()["masked_fraction"]) == pytest.approx(
        list(metrics["sampling/masked_mean"]), abs=0.02
    )


def test_waiting_times(run):
    expected_seconds = run.read_series("metrics")["perf/rollout_wait_s"].sum()

    assert run.table("timings", phase="wait")["seconds"].sum() >= expected_seconds > 0
    assert len(run.table("timings", phase="sync")) == 8
    assert (run.table("rollouts", kept=True)["queue_seconds"] > 0).all()


def test_rows_and_turns(run):
    groups = run.rows("FROM groups JOIN dataset_rows USING (row_id)")

    assert len(groups) == len(run.table("groups"))
    assert all(group["slice"] == build_rows()[group["row_index"]]["task"] for group in groups)
    assert {"timeout", "tool_error"} <= set(run.table("tool_calls")["error_kind"])
    check_observations(run)
    for call in run.rows("FROM tool_calls WHERE error IS NULL"):
        a, b = json.loads(call["arguments"]).values()
        assert int(call["result"]) == (a + b if call["name"] == "add" else a * b)


def test_fork_continues_with_its_overrides(run):
    arguments = ("fork", "run", "--step=4", "learning_rate=1e-5", "--until=6", "--out=child")
    process = commands.run_rollscope(*arguments, cwd=run.path.parent)
    assert process.returncode == 0, process.stderr[-3000:]
    child = Run(run.path.parent / "child")

    assert child.signals()["lr"].loc[5:].to_dict() == pytest.approx({5: 1e-5, 6: 1e-5})
    assert set(child.table("rollouts")["policy_version"]) <= {4, 5}
