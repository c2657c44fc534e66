"""The checks that need a GPU. `make test-gpu` runs them, and fails where there is none."""

import json
import sys

import pytest
import torch

from store import Run
from tests import tiny_models
from tests.trainer_harness import (
    GRPO,
    PPO,
    assert_same_tensors,
    load_tensors,
    read_column,
    run_trainer_process,
)
from trainer.config import get_last_launch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
GAP = "SELECT avg(abs(logp_sampler - logp_old)) FROM tokens"


def assert_learns(run):
    reward = run.signals()["reward"]
    assert reward.iloc[-3:].mean() > reward.iloc[:3].mean() + 0.3
    assert json.loads(read_column(run, "SELECT hardware FROM attempts")[0])["device"] == "cuda"
    assert run.signals()["peak_gpu_memory_bytes"].min() > 0


@pytest.mark.parametrize("settings", [PPO, GRPO, f"{GRPO} model.lora.rank=4 optimizer.lr=0.02"])
@pytest.mark.parametrize(("dtype", "gap"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_one_gpu_learns_and_resumes(train, settings, dtype, gap):
    run = train(f"{settings} model.dtype={dtype} model.gradient_checkpointing=true steps=10")
    run = train.resume_run(run, "steps=25")
    assert_learns(run)
    assert read_column(run, GAP)[0] < gap


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("strategy", ["--multi_gpu", "--use_fsdp --fsdp_version=2"])
def test_two_gpus_match_one(train, strategy):
    launcher = (sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2")
    done = run_trainer_process(
        train.build_arguments(f"{PPO} steps=25", "two"), (*launcher, *strategy.split())
    )
    assert done.returncode == 0, done.stderr
    two_gpu_run, single_gpu_run = Run(train.directory / "two"), train(f"{PPO} steps=1")
    assert_learns(two_gpu_run)
    assert two_gpu_run.signals()["grad_norm"][1] == pytest.approx(
        single_gpu_run.signals()["grad_norm"][1], rel=1e-4
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_long_rollouts_resume_bit_for_bit(train, tmp_path, dtype):
    """At this length, attention's default backward pass adds in a nondeterministic order."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": 1024}
    model = tiny_models.save_model(tmp_path / "long", **sizes)
    settings = (
        f"{PPO} model.name={model} model.dtype={dtype} optimizer.lr=1e-4 "
        "sampling.min_new_tokens=300 sampling.max_new_tokens=300"
    )
    uninterrupted_run = train(f"{settings} steps=2", "whole")
    resumed_run = train.resume_run(train(f"{settings} steps=1"), "steps=2")
    assert get_last_launch(resumed_run)["deterministic"]
    assert_same_tensors(load_tensors(resumed_run), load_tensors(uninterrupted_run))
    assert not get_last_launch(train(f"{GRPO} steps=1 parallel.deterministic=false", "fast"))[
        "deterministic"
    ]
