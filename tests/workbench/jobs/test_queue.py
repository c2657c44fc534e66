"""Sweeps, with real trainers."""

import subprocess
import sys
import time

import psutil
import pytest

from rollscope import InputError
from store import Run
from tests.trainer_harness import GRPO, ROOT, read_column
from workbench.jobs import job_set, launch_specs, queue, sweep


def test_grid_and_seed_expansion():
    axes = ["optimizer.betas=[0.9,0.99],[0.5,0.9]", "kl.coef=0 loss.clip=0.1 | kl.coef=1"]
    jobs = sweep.expand_grid(
        launch_specs.create_new_run_template("sentiment-ppo"),
        ["steps=2"],
        axes,
        sweep.parse_seeds("3-4"),
    )
    assert len({job.name for job in jobs}) == 8
    assert jobs[5].arguments[1:] == ["steps=2", "optimizer.betas=[0.9,0.99]", "kl.coef=1", "seed=4"]
    with pytest.raises(InputError, match=r"optimizer\.lr"):
        sweep.expand_grid(
            launch_specs.create_new_run_template("sentiment-ppo"), [], ["optimizer.lr=1,fast"], []
        )


@pytest.mark.long
def test_killing_the_queue_and_a_worker_loses_no_run_and_starts_none_twice(train, monkeypatch):
    monkeypatch.chdir(ROOT)
    out, origin = train.directory / "sweep", launch_specs.create_new_run_template(str(train.config))
    fixed_overrides = [*GRPO.split(), "checkpoint.every_steps=2"]
    data = train.directory / "absent.csv"
    axis = f"steps=2 | steps=40 | data.path={data}"
    with pytest.raises(InputError, match=r"absent\.csv does not exist"):
        sweep.expand_grid(origin, fixed_overrides, [axis], [])
    data.touch()
    jobs = sweep.expand_grid(origin, fixed_overrides, [axis], [])
    data.unlink()
    job_set.create_job_set(out, jobs, job_set.Resources(concurrency=2, gpus=["", ""]))
    short_path, long_path, broken_path = (out / job.name for job in jobs)
    with subprocess.Popen([sys.executable, "-m", "workbench.jobs.queue", out]) as first:
        while not long_path.exists():
            assert first.poll() is None
            time.sleep(0.05)
        with pytest.raises(InputError, match="already working"):
            queue.run_queue(out, print)
        first.kill()
    while not (long_path / "checkpoints/step-000004").exists():
        assert job_set.get_job_state(long_path)[0] == "running"
        time.sleep(0.02)
    assert not broken_path.exists()  # Concurrency is 2, and no queue is left to start the third.
    psutil.Process(Run(long_path).get_heartbeat().pid).kill()

    assert list(queue.run_queue(out, print).values()) == ["done", "done", "failed"]
    kinds = "SELECT kind FROM events WHERE kind IN ('start', 'resume', 'finish') ORDER BY time"
    assert read_column(Run(short_path), kinds) == ["start", "finish"]
    assert read_column(Run(long_path), kinds) == ["start", "resume", "finish"]
    assert "absent.csv" in job_set.get_job_state(broken_path)[1]
