"""A trainable network with its optimizer, on one process or under DDP or FSDP."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from trainer.algorithms.losses import CustomLoss
from trainer.config.update_settings import OptimizerSettings
from trainer.models import trainable_parameters
from trainer.models.network import Network
from trainer.models.sharding import distribute_like, get_local_shard
from trainer.runtime.processes import DistributedContext


class Learner:
    """`module` runs the updates. It is `network`, under DDP's wrapper if there is one."""

    def __init__(
        self,
        name: str,
        network: Network,
        settings: OptimizerSettings,
        processes: DistributedContext,
        gradient_checkpointing: bool = False,
        custom_loss: CustomLoss | None = None,
    ) -> None:
        self.name, self.settings, self._processes = name, settings, processes
        self.network, self.custom_loss = network, custom_loss
        if gradient_checkpointing:
            trainable_parameters.checkpoint_layers(network.model)
        self.weights = {n: w for n, w in network.named_parameters() if w.requires_grad}
        self.module: Any = network
        if not processes.sharded:
            self.module = processes.accelerator.prepare_model(network)
        self.optimizer = _build_optimizer(list(self.weights.values()), settings)

    @contextmanager
    def accumulate_gradients(self, is_last: bool) -> Iterator[None]:
        """Wrap a micro-batch's forward and backward pass. DDP synchronizes only if `is_last`."""
        defer = not (is_last or self._processes.sharded)
        with self._processes.accelerator.no_sync(self.module) if defer else nullcontext():
            yield

    @contextmanager
    def override_temperature(self, temperature: float) -> Iterator[None]:
        original, self.network.temperature = self.network.temperature, temperature
        try:
            yield
        finally:
            self.network.temperature = original

    def compute_layer_norms(self) -> dict[str, float]:
        grads = {
            name: get_local_shard(w.grad) for name, w in self.weights.items() if w.grad is not None
        }
        # Row by row, since one float32 sum over millions of entries loses digits.
        squares = torch.stack(
            [torch.linalg.vector_norm(g, dim=-1).square().sum() for g in grads.values()]
        )
        if self._processes.sharded:
            torch.distributed.all_reduce(squares := squares.to(self.network.device))
        by_layer: defaultdict[str, float] = defaultdict(float)
        for name, square in zip(grads, squares.tolist(), strict=True):
            by_layer[trainable_parameters.get_layer_name(name)] += square
        return {layer: math.sqrt(square) for layer, square in by_layer.items()}

    def apply_gradient(self, grad_norm: float, learning_rate: float) -> bool:
        """Clip and apply the gradient, unless it is not finite. Returns whether it was applied."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        if is_finite := math.isfinite(grad_norm):
            limit = self.settings.max_grad_norm
            if limit is not None and grad_norm > limit:
                for weight in self.weights.values():
                    if weight.grad is not None:
                        get_local_shard(weight.grad).mul_(limit / (grad_norm + 1e-6))
            self.optimizer.step()
        self.optimizer.zero_grad()
        return is_finite

    def get_optimizer_state(self) -> dict[str, Tensor]:
        """Return the optimizer's tensors, keyed `weight/slot` and sharded like the weights."""
        return {
            f"{name}/{slot}": value
            for name, weight in self.weights.items()
            for slot, value in self.optimizer.state.get(weight, {}).items()
        }

    @torch.no_grad()
    def load_weights(self, state: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(distribute_like(weight, state[name]))

    def load_optimizer(self, state: dict[str, Tensor]) -> None:
        """Load the optimizer's moments. The learning rate and decay always come from the config."""
        index = {name: position for position, name in enumerate(self.weights)}
        slots: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in state.items():
            name, _, slot = key.rpartition("/")
            slots[index[name]][slot] = (
                distribute_like(self.weights[name], value) if value.ndim else value.clone()
            )
        groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict({"state": dict(slots), "param_groups": groups})


def compute_total_norm(layer_norms: dict[str, float]) -> float:
    return math.sqrt(sum(norm * norm for norm in layer_norms.values()))


def _build_optimizer(
    weights: list[nn.Parameter], settings: OptimizerSettings
) -> torch.optim.Optimizer:
    """Build a fused or per-parameter optimizer, since `foreach` allocates a copy of the weights."""
    common = {"lr": settings.lr, "eps": settings.eps, "weight_decay": settings.weight_decay}
    if settings.name == "rmsprop":
        return torch.optim.RMSprop(weights, alpha=settings.alpha, foreach=False, **common)  # pyright: ignore[reportArgumentType]
    adam: Any = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    return adam(weights, betas=settings.betas, fused=True, **common)
