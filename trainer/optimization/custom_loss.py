"""The user's policy loss, from `loss.function`."""

import inspect
from typing import Any

import torch
from torch import Tensor

from rollscope import InputError
from trainer.algorithms.losses import CustomLoss
from trainer.config import RunConfig
from trainer.tasks.code_loader import CodeLoader
from trainer.tasks.function_calls import describe_error

_ARGUMENTS = (
    *("logp", "logp_old", "ratio", "advantage", "entropy", "logp_sampler", "logp_ref", "rollout"),
)


def load_custom_loss(config: RunConfig, code: CodeLoader) -> CustomLoss | None:
    """Load `loss.function`, and call it on three test tokens so that errors surface early."""
    if not (name := config.loss.function):
        return None
    function, setting = code.load_setting(name, "loss.function"), f"loss.function={name}"
    if not callable(function):
        raise InputError(f"{setting} is not a function. Name one that takes logp and advantage.")
    parameters = inspect.signature(function).parameters
    accepts_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    argument_names = [key for key in _ARGUMENTS if accepts_kwargs or key in parameters]

    def compute_loss(inputs: dict[str, Tensor | None]) -> Any:
        return function(**{key: inputs[key] for key in argument_names})

    logp = torch.tensor([-1.0, -2.0, -0.5], requires_grad=True)
    test_inputs: dict[str, Tensor | None] = dict.fromkeys(_ARGUMENTS, logp.detach())
    test_inputs |= {"logp": logp, "ratio": (logp - logp.detach()).exp(), "entropy": -logp}
    test_inputs["rollout"] = torch.tensor([0, 0, 1])
    test_inputs["logp_ref"] = test_inputs["logp_ref"] if config.kl.reference else None
    try:
        result = compute_loss(test_inputs)
    except Exception as error:  # The user's code can raise anything.
        raise InputError(
            (
                f"{setting} failed on three test tokens: {describe_error(error)}. It may take any "
                f"of {', '.join(_ARGUMENTS)}, each with one entry per token."
            )
            + (
                " logp_ref is None unless kl.reference=true."
                if test_inputs["logp_ref"] is None
                else ""
            )
        ) from error
    if not (isinstance(result, Tensor) and result.shape == logp.shape and result.requires_grad):
        raise InputError(
            f"{setting} must return a tensor with one loss for each token, computed from logp, "
            "ratio or entropy. Leave the mean to loss.aggregation."
        )
    return compute_loss
