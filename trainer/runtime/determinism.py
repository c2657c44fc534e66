"""Deterministic kernels on a GPU, so that a resume or an unchanged fork reproduces its run."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator

import torch

_NO_DETERMINISTIC_KERNEL = "does not have a deterministic implementation"


def configure_kernels(device: torch.device, deterministic: bool) -> None:
    """Select the kernels of this process. Call it before the first computation on `device`."""
    if device.type != "cuda":
        return
    # cuDNN's attention builds a plan for each input shape, and decoding has a new one per token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.utils.deterministic.fill_uninitialized_memory = False  # pyright: ignore[reportAttributeAccessIssue]
    # With `warn_only`, a reward may still use an operation that has no deterministic kernel.
    torch.use_deterministic_algorithms(deterministic, warn_only=True)


def has_deterministic_kernels(forward: Callable[[], object]) -> bool:
    """Whether every operation that `forward` runs has a deterministic kernel."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        forward()
    return not any(_NO_DETERMINISTIC_KERNEL in str(warning.message) for warning in caught)


@contextlib.contextmanager
def enforce_deterministic_backward(supported: bool) -> Iterator[None]:
    """Leave `warn_only` mode, in which attention keeps its nondeterministic backward pass."""
    is_enabled = supported and torch.are_deterministic_algorithms_enabled()
    if is_enabled:
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        if is_enabled:
            torch.use_deterministic_algorithms(True, warn_only=True)
