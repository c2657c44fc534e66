"""Unattended runs: checkpoints, device selection, time limits, requeues and hangs."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from store import Run
from tests import tiny_models
from tests.trainer_harness import GRPO, read_column, read_history, run_trainer_process
from trainer.checkpoints import retention
from trainer.config import build_config
from trainer.run import main
from trainer.runtime import processes, slurm, timers
from trainer.runtime.run_log import find_surplus_checkpoints

GUARDED = (
    "guards.on_critical=stop guards.every_seconds=0.2 "
    "guards.thresholds=[stall.seconds=1,stall.factor=2]"
)


def get_checkpoint_reasons(run):
    details = read_column(run, "SELECT details FROM events WHERE kind = 'stop' ORDER BY time")
    return [json.loads(text)["reason"] for text in details]


def test_checkpoints_are_saved_by_time_and_thinned(train, monkeypatch):
    minutes = iter(range(0, 10**6, 8))
    monkeypatch.setattr(
        timers,
        "time",
        SimpleNamespace(monotonic=lambda: 60 * next(minutes), perf_counter=time.perf_counter),
    )
    run = train("steps=9 checkpoint.thin_to=4 guards.on_warning=none guards.on_critical=none")
    saved_steps = list(run.checkpoints())
    assert (saved_steps[0], saved_steps[-1]) == (1, 9) and 4 <= len(saved_steps) <= 5


def test_thinning_leaves_a_checkpoint_near_any_step():
    steps = []
    for step in range(100, 100_001, 100):
        steps.append(step)
        removed_steps = retention.select_steps_to_thin(steps, 20)
        steps = [kept_step for kept_step in steps if kept_step not in removed_steps]
    assert (len(steps), steps[0], steps[-1]) == (20, 100, 100_000)
    assert max(b - a for a, b in itertools.pairwise(steps)) < 20_000


def test_full_disk_thins_checkpoints_further(train, monkeypatch):
    run = train("steps=6 checkpoint.every_steps=1")
    settings = build_config(run.info().config).checkpoint
    assert find_surplus_checkpoints(run, settings) == {}
    monkeypatch.setattr(retention.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert len(find_surplus_checkpoints(run, settings)) == 2


@pytest.mark.parametrize(("settings", "on_cpu"), [({}, True), ({"parallel.device": "mps"}, False)])
def test_mps_is_used_only_if_requested(monkeypatch, settings, on_cpu):
    recorded_options = {}

    def build_accelerator(**options):
        recorded_options.update(options)
        return SimpleNamespace(process_index=0, num_processes=1, device=torch.device("cpu"))

    monkeypatch.setattr(processes, "Accelerator", build_accelerator)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    processes.DistributedContext(build_config(settings))
    assert recorded_options["cpu"] == on_cpu


def install_script(directory, name, script, monkeypatch):
    (directory / name).write_text(f"#!/bin/sh\n{script}\n")
    (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize(("message", "seconds"), [("1-02:03:04", 93_784), ("0:20", 20)])
def test_slurm_remaining_time_is_parsed(tmp_path, monkeypatch, message, seconds):
    install_script(tmp_path, "squeue", f"echo {message}", monkeypatch)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert slurm._get_remaining_seconds() == seconds


@pytest.mark.parametrize("placed", [True, False])
def test_job_saves_before_its_limit_and_requeue_continues(train, trained, monkeypatch, placed):
    uninterrupted_run = trained(GRPO)
    install_script(train.directory, "squeue", "exit 1", monkeypatch)
    monkeypatch.chdir(train.directory)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 25))
    arguments = train.build_arguments(GRPO, "runs/job")[: None if placed else -2]
    assert main(arguments) == 0
    (path,) = Path("runs").iterdir()
    assert (get_checkpoint_reasons(Run(path)), list(Run(path).checkpoints())) == (
        ["time_limit"],
        [1],
    )

    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 3600))
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    if placed:
        assert main([*arguments, "seed=5"]) == 2  # Another experiment is not taken over.
    assert main(arguments) == 0
    assert list(Path("runs").iterdir()) == [path] and read_history(Run(path)) == read_history(
        uninterrupted_run
    )


def test_slurms_warning_stops_at_a_checkpoint(train, monkeypatch):
    monkeypatch.setenv("TINY_SIGNAL", "SIGUSR2:2")
    previous = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    try:
        run = train("reward.function=tests.tiny_models:signalling")
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert (get_checkpoint_reasons(run), list(run.checkpoints())) == (["time_limit"], [2])


def hanging(responses):
    if tiny_models._count_call() >= 3:
        threading.Event().wait(60)
    return [response.count("a") for response in responses]


def stubborn(responses):
    """Swallows every interruption."""
    from trainer.runtime import stop_signals

    stop_signals.GRACE_SECONDS = 0.5
    for _ in range(3):
        try:
            return hanging(responses)
        except BaseException:
            continue
    return None


@pytest.mark.slow
def test_monitor_abandons_hung_reward_every_time(train):
    run = train(f"{GUARDED} reward.function={__name__}:hanging", exit_code=1)
    assert (run.info().last_step, list(run.checkpoints())) == (2, [2])
    assert get_checkpoint_reasons(train.resume_run(run, exit_code=1)) == ["guard", "guard"]


@pytest.mark.long
def test_uninterruptible_reward_still_stops_at_checkpoint(train):
    done = run_trainer_process(
        train.build_arguments(f"{GUARDED} reward.function={__name__}:stubborn", "run")
    )
    run = Run(train.directory / "run")
    assert (done.returncode, run.info().status, list(run.checkpoints())) == (1, "stopped", [2])


@pytest.mark.long
def test_submitted_job_execs_trainer_and_survives_warning_signal(tmp_path, monkeypatch):
    from workbench.jobs import slurm as submitting

    (tmp_path / "bin").mkdir()
    scripts = {
        "srun": "exit 1",
        "sbatch": "echo Submitted batch job 7",
    }
    for name, script in scripts.items():
        install_script(tmp_path / "bin", name, script, monkeypatch)
    trainer = ["sh", "-c", "kill -USR2 $$; echo $$ $PWD"]
    submitting.submit_job(tmp_path / "run", trainer, {}, str(tmp_path / "bin"))
    directory = tmp_path / "run" / "slurm"
    job = [sys.executable, "-m", "submitit.core._submit", str(directory)]
    variables = os.environ | {"SLURM_JOB_ID": "7", "SUBMITIT_EXECUTOR": "slurm"}
    with subprocess.Popen(job, env=variables) as task:
        assert task.wait() == 0
    assert (tmp_path / "run/train.log").read_text() == f"{task.pid} {tmp_path / 'bin'}\n"
    assert directory.stat().st_mode & 0o077 == 0


def test_resume_loads_pinned_hub_commit(train, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--me--tiny"
    (repository / "refs").mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish_commit(commit, spread):
        tiny_models.save_model(repository / "snapshots" / commit, initializer_range=spread)
        (repository / "refs" / "main").write_text(commit)

    publish_commit("a" * 40, 0.1)
    settings = f"{GRPO} model.name=me/tiny model.train_layers=1"
    uninterrupted_run = train(f"{settings} steps=2", "whole")
    partial_run = train(f"{settings} steps=1", "half")
    publish_commit("b" * 40, 0.3)
    assert read_history(train.resume_run(partial_run, "steps=2")) == read_history(uninterrupted_run)


def test_retention_keeps_warmup_checkpoint(train):
    settings = "model.name=pocket model.tokenizer=null task.name=pocket-reviews warmup.steps=2"
    run = train(f"{settings} steps=3 checkpoint.every_steps=1 checkpoint.keep=1")
    assert list(run.checkpoints()) == [0, 3]
