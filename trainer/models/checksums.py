"""Weight checksums: the sum of one hash per value, where 0 hashes to 0.

The sum does not depend on the order of values, so a layer's checksum is invariant under vLLM's
fusing, sharding and padding.
"""

import re
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

_HASH_MULTIPLIER = 0x1E3779B97F4A7C15
_CPU_CHUNK_SIZE = 2**18
_GPU_CHUNK_SIZE = 2**24
_MODULUS = 2**64


def compute_checksum(weight: Tensor) -> int:
    total = torch.zeros((), dtype=torch.int64, device=weight.device)
    for chunk in (
        weight.detach().flatten().split(_CPU_CHUNK_SIZE if weight.is_cpu else _GPU_CHUNK_SIZE)
    ):
        values = chunk.float()
        # Kernels may flush subnormal numbers and lose the sign of 0.
        values = values.masked_fill(values.abs() < torch.finfo(torch.float32).tiny, 0.0)
        mixed_bits = (
            values.view(torch.int32).long().mul_(_HASH_MULTIPLIER)
        )  # Overflow wraps, as it should.
        total += mixed_bits.bitwise_xor_(mixed_bits >> 29).sum()
    return int(total)


def get_layer_label(name: str) -> str:
    """Return the layer of the parameter `name`, which is the same in the trainer and in vLLM."""
    match = re.search(r"\.(\d+)\.", name)
    return f"layer {match[1]}" if match else "outer weights"


def compute_layer_checksums(weights: Iterable[tuple[str, Tensor]]) -> dict[str, int]:
    return combine_checksums(
        {get_layer_label(name): compute_checksum(weight)} for name, weight in weights
    )


def combine_checksums(shards: Iterable[dict[str, int]]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for shard in shards:
        totals.update(shard)
    return {layer: total % _MODULUS for layer, total in totals.items()}
