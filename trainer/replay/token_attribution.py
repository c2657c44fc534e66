"""Each token's contribution <g_token, g> / |g|^2 to a gradient g, in bounded memory.

The contribution is the directional derivative of the token's loss along g, so one forward-mode pass
computes it for all tokens, instead of one backward pass per token.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from trainer.models import sharding
from trainer.models.layer_offload import fetch_weights_by_layer
from trainer.models.network import Network, TokenOutputs
from trainer.models.packing import PackedBatch, PromptRollout
from trainer.optimization.forward_backward import iterate_micro_batches
from trainer.runtime.processes import DistributedContext

LossTermsFunction = Callable[[PackedBatch, TokenOutputs], Tensor]
"""Computes the loss terms, as [terms, tokens]."""
_MAX_TOKENS = 512
_ATTENTION_SCORES = 2**21


def compute_token_contributions(
    network: Network,
    items: Sequence[PromptRollout],
    terms: LossTermsFunction,
    grad_norm: float,
    token_budget: int,
    processes: DistributedContext | None = None,
) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """Return contributions by rollout and token, and by term. Normalizes `.grad` in place."""
    for weight in network.parameters():
        if weight.grad is not None:
            sharding.get_local_shard(weight.grad).div_(grad_norm)
    compute_jvp = _compute_sharded_jvp if network.skeleton else _compute_unsharded_jvp
    tokens: list[tuple[int, np.ndarray]] = []
    totals, budget = [], min(token_budget, _MAX_TOKENS)
    with _use_forward_mode_operations(next(iter(network.skeleton), network)):
        for packed, is_real, _ in iterate_micro_batches(network, items, budget, processes):
            contributions = compute_jvp(network, packed, terms) / grad_norm
            if is_real:
                ids = [rollout.rollout_id for rollout in packed.rollouts]
                tokens += zip(ids, packed.split_by_rollout(contributions.sum(0)), strict=True)
                totals.append(contributions.sum(1).tolist())
    if processes:
        tokens, totals = processes.gather_items(tokens), processes.gather_items(totals)
    return dict(tokens), np.asarray(np.sum(totals, axis=0))


def _compute_unsharded_jvp(
    network: Network, packed: PackedBatch, terms: LossTermsFunction
) -> Tensor:
    weights_and_gradients = {
        n: (w.detach(), w.grad) for n, w in network.named_parameters() if w.grad is not None
    }

    def compute_loss_terms(*values: Tensor) -> Tensor:
        outputs = torch.func.functional_call(
            network, dict(zip(weights_and_gradients, values, strict=True)), packed
        )
        return terms(packed, outputs)

    return _compute_jvp(compute_loss_terms, *zip(*weights_and_gradients.values(), strict=True))


@torch.no_grad()
def _compute_sharded_jvp(network: Network, packed: PackedBatch, terms: LossTermsFunction) -> Tensor:
    """Compute the JVP under FSDP, which lacks forward mode, by gathering one layer at a time."""
    weights, skeleton = dict(network.named_parameters()), network.skeleton[0]

    def fetch_dual_weight(name: str) -> Tensor:
        weight = weights[name]
        if weight.grad is None:
            return sharding.gather_full_tensor(weight)
        return forward_ad.make_dual(
            sharding.gather_full_tensor(weight), sharding.gather_full_tensor(weight.grad)
        )

    with (
        forward_ad.dual_level(),
        fetch_weights_by_layer(skeleton, skeleton.model, fetch_dual_weight),
    ):
        values, tangents = forward_ad.unpack_dual(terms(packed, skeleton(packed)))
        return torch.zeros_like(values) if tangents is None else tangents


def _compute_jvp(
    function: Callable[..., Tensor], primals: tuple[Tensor, ...], tangents: tuple[Tensor, ...]
) -> Any:
    try:
        with torch.no_grad():
            return torch.func.jvp(function, primals, tangents)[1]
    except (RuntimeError, NotImplementedError) as error:
        if not any(marker in str(error) for marker in ("forward AD", "forward mode", "functorch")):
            raise
        # An operation with no forward mode. Differentiating twice takes more memory.
        return torch.autograd.functional.jvp(function, primals, tangents)[1]


@contextmanager
def _use_forward_mode_operations(network: Network) -> Iterator[None]:
    """Disable the tiled head and fused attention, which support only a single backward pass."""
    network.use_untiled_head = True
    try:
        with (
            sdpa_kernel(SDPBackend.MATH),
            _BlockwiseAttentionMode(),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        network.use_untiled_head = False


class _BlockwiseAttentionMode(TorchFunctionMode):
    """Computes attention in blocks of queries, to bound the size of the score matrix."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            return _compute_blockwise_attention(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _compute_blockwise_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    queries, keys = query.shape[-2], key.shape[-2]
    size = max(16, _ATTENTION_SCORES // (keys * query.shape[:-2].numel()))
    output = None
    for start in reversed(range(0, queries, size)):  # Largest block first, to reuse its memory.
        query_slice = slice(start, start + size)
        key_slice = slice(start + size if is_causal else None)
        mask = attn_mask
        if is_causal:
            positions = torch.arange(max(queries, keys), device=query.device)
            mask = positions[:keys][key_slice] <= positions[:queries][query_slice, None]
        elif mask is not None and mask.shape[-2] > 1:
            mask = mask[..., query_slice, :]
        inputs = query[..., query_slice, :], key[..., key_slice, :], value[..., key_slice, :]
        block = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, **options)
        if output is None:
            output = block.new_zeros((*block.shape[:-2], queries, block.shape[-1]))
        output[..., query_slice, :] = block
    assert output is not None
    return output
