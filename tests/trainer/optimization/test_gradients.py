"""The gradient depends on the batch alone: not on its layout, nor on the processes."""

import json
import socket
import sys

import numpy as np
import pytest

from store import Run, replays
from tests.trainer_harness import (
    GRPO,
    PPO,
    assert_same_tensors,
    load_tensors,
    read_column,
    read_history,
    run_trainer_process,
)
from trainer.replay.runner import run_replay
from workbench.jobs import replay_job

# After one unclipped update, Adam's first moment is a tenth of the gradient.
ONE_UPDATE = "steps=1 batch.epochs=1 optimizer.max_grad_norm=null checkpoint.every_steps=1"
LAUNCHER = (sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2")


def assert_same_gradient(run, baseline):
    actual, expected = (
        np.concatenate(
            [10 * v.ravel() for k, v in load_tensors(r, 1).items() if k.endswith("exp_avg")]
        )
        for r in (run, baseline)
    )
    assert np.abs(expected).max() > 1e-2
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected)
    for name in ("loss", "grad_norm"):
        query = f"SELECT {name} FROM updates WHERE step = 1 ORDER BY model"
        assert read_column(run, query) == pytest.approx(
            read_column(baseline, query), rel=1e-5, abs=1e-6
        )


def train_on_two_processes(strategy, arguments, **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = (*LAUNCHER, *strategy.split(), f"--main_process_port={port}")
    return run_trainer_process(arguments, launcher, CUDA_VISIBLE_DEVICES="", **environment)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [f"{PPO} advantage.whiten=minibatch", f"{GRPO} loss.aggregation=sequence_mean"],
)
def test_gradient_is_invariant_to_micro_batches_and_checkpointing(train, settings):
    baseline = train(f"{settings} {ONE_UPDATE} batch.micro_tokens=1")  # No padding, no sharing.
    layouts = (
        "micro_tokens=40",
        "micro_tokens=9999",
        "shuffle=false model.gradient_checkpointing=true",
    )
    for index, layout in enumerate(layouts):
        assert_same_gradient(
            train(f"{settings} {ONE_UPDATE} batch.{layout}", f"r{index}"), baseline
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "flags", "settings"),
    [
        pytest.param("ddp", "--multi_gpu", PPO, marks=pytest.mark.long),
        (
            "fsdp",
            "--use_fsdp --fsdp_version=2",
            f"{GRPO} critic.kind=separate critic.optimizer.max_grad_norm=null",
        ),
    ],
)
def test_two_processes_match_one_and_resume(train, strategy, flags, settings):
    # Three groups split unevenly, and small micro-batches leave one process idle passes.
    settings += f" {ONE_UPDATE} batch.groups=3 batch.micro_tokens=24 steps=3"
    settings += " reward.function=tests.tiny_models:signalling"
    single = train(settings, "single")
    done = train_on_two_processes(flags, train.build_arguments(settings, "whole"))
    assert done.returncode == 0, done.stderr
    uninterrupted_run = Run(train.directory / "whole")
    assert (
        json.loads(read_column(uninterrupted_run, "SELECT launch FROM attempts")[0])["strategy"]
        == strategy
    )
    assert_same_gradient(uninterrupted_run, single)
    assert read_column(uninterrupted_run, "SELECT DISTINCT rank FROM rollouts ORDER BY 1") == [0, 1]
    responses = "SELECT response FROM rollouts ORDER BY rollout_id"
    assert read_column(uninterrupted_run, responses) == read_column(single, responses)

    killed_process = train_on_two_processes(
        flags, train.build_arguments(settings, "run"), TINY_SIGNAL="SIGKILL:3"
    )
    assert killed_process.returncode != 0
    assert list(Run(train.directory / "run").checkpoints())[-1] < 3
    done = run_trainer_process(["--resume", train.directory / "run", "--processes=recorded"])
    assert done.returncode == 0, done.stderr
    resumed_run = Run(train.directory / "run")
    assert read_history(resumed_run) == read_history(uninterrupted_run)
    assert_same_tensors(load_tensors(resumed_run), load_tensors(uninterrupted_run))

    if strategy == "fsdp":
        single_process_replay = run_replay(uninterrupted_run, 2, "policy")
        sharded_replay = replay_job.run_replay(
            uninterrupted_run,
            replays.select_update(uninterrupted_run, 2, "policy"),
            [],
            print,
            False,
            "2",
        )
        shares = [
            {r.rollout_id: r.share for r in result.rollouts}
            for result in (single_process_replay, sharded_replay)
        ]
        assert sharded_replay.mismatch < 1e-4 and shares[1] == pytest.approx(shares[0], abs=1e-4)

    on_one = train.fork_run(uninterrupted_run, 2)
    assert read_column(on_one, responses) == read_column(uninterrupted_run, responses)[24:]
