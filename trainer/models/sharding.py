"""FSDP sharding of a network.

Accelerate's wrapper needs a GPU and the full model in float32, so this module calls FSDP2 directly,
with the options of the user's Accelerate config.
"""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from trainer.models import trainable_parameters
from trainer.models.network import Network

_NO_RESHARD_VALUES = ("false", "shard_grad_op", "no_shard", "2", "3")


def shard_network(network: Network, mesh: DeviceMesh) -> None:
    """Shard `network` in place, one layer at a time, from CPU weights of any dtype."""
    low_precision_weights = trainable_parameters.get_frozen_matrices(network.model)
    options: dict[str, Any] = {"mesh": mesh}
    if os.environ.get("FSDP_OFFLOAD_PARAMS", "").lower() == "true":
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda")

    def shard_module(module: nn.Module, **extra_options: Any) -> None:
        for weight in module.parameters():
            if not isinstance(weight, DTensor):
                weight.data = weight.data.to(
                    network.dtype if weight in low_precision_weights else torch.float32
                )
                low_precision_weights.discard(weight)
        fully_shard(module, **options, **extra_options)

    reshard = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "").lower() not in _NO_RESHARD_VALUES
    precision = MixedPrecisionPolicy(network.dtype, torch.float32, cast_forward_inputs=False)
    for layer in trainable_parameters.get_decoder_layers(network.model):
        if network.dtype != torch.float32:
            for child in layer.children():
                if {weight.ndim for weight in child.parameters()} == {1}:  # Norms stay in float32.
                    shard_module(child)
        shard_module(layer, mp_policy=precision, reshard_after_forward=reshard)
    shard_module(network)


@torch.no_grad()
def share_storage(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Point the first shard of each of `pairs` at the second's storage, before any forward pass."""
    for weight, source in pairs:
        source_shard: Any = get_local_shard(source)
        get_local_shard(weight).set_(source_shard)


def reshard_network(network: Network) -> None:
    """Reshard `network`. A forward pass without a backward pass leaves weights unsharded."""
    for module in network.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def get_local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gather_full_tensor(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return `tensor` unsharded. All processes must gather the same tensors in the same order."""
    tensor = tensor.detach().to(dtype or tensor.dtype)
    if not isinstance(tensor, DTensor):
        return tensor
    on_device: Any = tensor.to(tensor.device_mesh.device_type)
    return on_device.full_tensor()


def distribute_like(weight: Tensor, value: Tensor) -> Tensor:
    """Return a copy of `value` with the device and sharding of `weight`."""
    if isinstance(weight, DTensor) and not isinstance(value, DTensor):
        value = distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
    return value.to(weight.device, copy=True)
