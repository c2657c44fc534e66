"""Changing a restored optimizer's settings, and measuring its effective learning rate."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

_SAMPLE_SIZE, _TENSOR_COUNT = 16_384, 16


def override_settings(optimizer: Any, scheduler: Any, settings: Mapping[str, Any]) -> None:
    """Override a checkpoint's restored `lr`, `betas`, `eps` and `weight_decay` with `settings`.

    Moments are kept. Parameter groups keep their learning rate ratios, and only the first gets the
    weight decay.
    """
    groups, scheduler = optimizer.param_groups, getattr(scheduler, "scheduler", scheduler)
    peak_lrs = [group.get("initial_lr", group["lr"]) for group in groups]
    for index, (group, peak_lr) in enumerate(zip(groups, peak_lrs, strict=True)):
        names = ("betas", "eps") if index else ("betas", "eps", "weight_decay")
        group.update({name: settings[name] for name in names if name in settings})
        if "lr" in settings:
            group["initial_lr"] = settings["lr"] * (peak_lr / peak_lrs[0] if peak_lrs[0] else 1)
    if not isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
        if "lr" in settings:
            raise TypeError(f"the learning rate of a {type(scheduler).__name__} cannot be changed")
        return
    scheduler.base_lrs = [group["initial_lr"] for group in groups]
    for group, factor in zip(groups, scheduler.lr_lambdas, strict=True):
        group["lr"] = group["initial_lr"] * factor(scheduler.last_epoch)
    scheduler._last_lr = [group["lr"] for group in groups]


class EffectiveLrEstimator:
    """Create it just before an optimizer step, and call `measure_lr` after the step.

    Adam's update is the learning rate times a direction computed from its moments, so a
    least-squares fit on a sample of weights gives the effective learning rate.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer = _unwrap_optimizer(optimizer)
        is_deepspeed_adam = type(optimizer).__name__ in ("FusedAdam", "DeepSpeedCPUAdam")
        is_adam = is_deepspeed_adam or isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
        self._decouples_decay = isinstance(optimizer, torch.optim.AdamW) or (
            is_deepspeed_adam and getattr(optimizer, "adam_w_mode", False)
        )
        weights = self._optimizer.param_groups[0]["params"] if is_adam else []
        self._before = [
            (weight, _sample_tensor(weight), self._get_step_count(weight))
            for weight in [w for w in weights if w.requires_grad][-_TENSOR_COUNT:]
        ]

    def measure_lr(self) -> float | None:
        """Return the effective learning rate, or None without a step in a nonzero direction."""
        dot_product = squared_norm = 0.0
        for weight, before, steps in self._before:
            if self._get_step_count(weight) != steps + 1:
                continue
            group, state = self._optimizer.param_groups[0], self._optimizer.state[weight]
            first, second = (
                _sample_tensor(state[name]) / (1 - beta ** (steps + 1))
                for name, beta in zip(("exp_avg", "exp_avg_sq"), group["betas"], strict=True)
            )
            direction = first / (second.sqrt() + group["eps"])
            if self._decouples_decay:
                direction += group["weight_decay"] * before
            dot_product += float((before - _sample_tensor(weight)) @ direction)
            squared_norm += float(direction @ direction)
        return dot_product / squared_norm if squared_norm > 1 else None

    def _get_step_count(self, weight: Any) -> int:
        return int(self._optimizer.state.get(weight, {}).get("step", 0))


class EffectiveLrProbe:
    """Applies `EffectiveLrEstimator` to the next step of `optimizer`, wherever that is called.

    DeepSpeed steps inside `backward`, before a Trainer's `on_pre_optimizer_step`, and once for each
    parameter group.
    """

    def __init__(self, optimizer: Any) -> None:
        optimizer = _unwrap_optimizer(optimizer)
        self._estimator: EffectiveLrEstimator | None = None
        self._results: list[float | Exception | None] = []
        self._handles = [
            optimizer.register_step_pre_hook(partial(self._call_once, self._sample_weights)),
            optimizer.register_step_post_hook(partial(self._call_once, self._measure_lr)),
        ]

    def finish_measurement(self) -> float | None:
        """Remove the hooks, and return the learning rate.

        An error in a hook is raised only here.
        """
        for handle in self._handles:
            handle.remove()
        result = self._results[0] if self._results else None
        if isinstance(result, Exception):
            raise result
        return result

    def _call_once(self, function: Callable[[Any], None], optimizer: Any, *_: Any) -> None:
        try:
            if not self._results:
                function(optimizer)
        except Exception as error:
            self._results.append(error)

    def _sample_weights(self, optimizer: Any) -> None:
        self._estimator = self._estimator or EffectiveLrEstimator(optimizer)

    def _measure_lr(self, _: Any) -> None:
        self._results.append(self._estimator.measure_lr() if self._estimator else None)


def _unwrap_optimizer(optimizer: Any) -> Any:
    """Accelerate and DeepSpeed each wrap the optimizer that holds the moments."""
    while (inner := getattr(optimizer, "optimizer", None)) not in (None, optimizer):
        optimizer = inner
    return optimizer


def _sample_tensor(tensor: Any) -> torch.Tensor:
    local = tensor.detach()
    local = local.to_local() if hasattr(local, "to_local") else local
    return local.flatten()[:_SAMPLE_SIZE].to("cpu", torch.float64, copy=True)
