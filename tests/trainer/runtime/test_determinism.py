"""The kernel flags for a GPU. They also apply on a CPU; test_gpu.py checks their effect."""

import os

import pytest
import torch

from tests.trainer_harness import PPO
from trainer.config import get_last_launch
from trainer.models import logprobs
from trainer.runtime.determinism import configure_kernels, has_deterministic_kernels


@pytest.fixture
def gpu_flags(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    configure_kernels(torch.device("cuda"), deterministic=True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.utils.deterministic.fill_uninitialized_memory = True


def test_only_the_backward_pass_is_strict(train, gpu_flags, monkeypatch):
    backward, warn_only_flags = logprobs._TiledHead.backward, []

    def record_flag(*arguments):
        warn_only_flags.append(torch.is_deterministic_algorithms_warn_only_enabled())
        return backward(*arguments)

    monkeypatch.setattr(logprobs._TiledHead, "backward", staticmethod(record_flag))
    assert get_last_launch(train(f"{PPO} steps=1"))["deterministic"]
    assert set(warn_only_flags) == {False}
    assert torch.is_deterministic_algorithms_warn_only_enabled()


def test_operation_without_a_deterministic_kernel_is_detected(gpu_flags):
    assert has_deterministic_kernels(lambda: torch.ones(2).sum())
    assert not has_deterministic_kernels(
        lambda: torch.ones(2).put_(torch.tensor([0]), torch.ones(1))
    )


def test_asynchronous_run_is_recorded_as_nondeterministic(train):
    assert not get_last_launch(train(f"{PPO} steps=1 asynchronous.enabled=true"))["deterministic"]
