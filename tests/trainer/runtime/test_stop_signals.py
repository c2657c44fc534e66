"""Stopping at a checkpoint, where signals reach more than the trainer."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest

from store import Run
from tests import tiny_models
from tests.trainer_harness import GRPO, ROOT, run_trainer_process
from trainer.runtime.stop_signals import StopSignals


@pytest.mark.slow
def test_ctrl_c_saves_checkpoint_with_broken_output_pipe(train):
    arguments = train.build_arguments(f"{GRPO} reward.function=tests.tiny_models:signalling", "run")
    with subprocess.Popen(
        [sys.executable, "-m", "trainer.run", *arguments],
        cwd=ROOT,
        env=os.environ | {"TINY_SIGNAL": "SIGINT:2"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        process.stdout.close()
    run = Run(train.directory / "run")
    assert (process.returncode, run.info().status, list(run.checkpoints())) == (0, "stopped", [2])


def test_reward_worker_terminates_on_sigterm():
    with StopSignals():
        worker = multiprocessing.get_context("fork").Process(
            target=signal.raise_signal, args=[signal.SIGTERM]
        )
        worker.start()
        worker.join()
    assert worker.exitcode == -signal.SIGTERM


def signal_proxy(responses):
    """Acts as the launcher: SIGTERM, and SIGKILL while the step is still running."""
    proxy_pid = os.getppid() if os.getpid() == os.getsid(0) else os.getpid()
    if tiny_models._count_call() == 2:
        os.kill(proxy_pid, signal.SIGTERM)
        time.sleep(1)
        os.kill(proxy_pid, signal.SIGKILL)
    return [response.count("a") for response in responses]


@pytest.mark.slow
def test_rank_reaches_its_checkpoint_after_the_launchers_timeout(train):
    arguments = train.build_arguments(f"{GRPO} reward.function={__name__}:signal_proxy", "run")
    assert run_trainer_process(arguments, TORCHELASTIC_RUN_ID="test").returncode == -signal.SIGKILL
    run = Run(train.directory / "run")
    assert (run.info().status, list(run.checkpoints())) == ("stopped", [2])
