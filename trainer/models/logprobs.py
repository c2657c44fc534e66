"""Log-probabilities and entropies from hidden states, a slice of the vocabulary at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

# On a CPU, a tile that stays in the cache makes the softmax nearly free.
_TILE_LOGITS = {"cpu": 2**19}
_DEFAULT_TILE_LOGITS = 2**26
_MIN_TILE_WIDTH = 256
_BLOCK_LOGITS, _MIN_BLOCK_TOKENS = 2**21, 8


def compute_from_logits(
    logits: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities of `targets` and entropies from [tokens, vocab] `logits`."""
    logp = (logits.float() / temperature).log_softmax(-1)
    finite = logp.clamp(min=torch.finfo(logp.dtype).min)
    return logp.gather(1, targets[:, None])[:, 0], -(logp.exp() * finite).sum(-1)


def compute_in_blocks(
    hidden: Tensor, head: nn.Linear, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Compute log-probabilities and entropies of `head(hidden)` in blocks, with plain autograd."""
    size = max(_MIN_BLOCK_TOKENS, _BLOCK_LOGITS // head.out_features)
    # Small results kept between the blocks would stop the allocator from reusing their memory.
    logp, entropy = (torch.zeros_like(hidden[:, 0], dtype=torch.float32) for _ in range(2))
    for start in range(0, len(hidden), size):
        block = slice(start, start + size)
        logp[block], entropy[block] = compute_from_logits(
            head(hidden[block]), targets[block], temperature
        )
    return logp, entropy


def compute_from_hidden(
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    temperature: float,
    dtype: torch.dtype,
    with_entropy: bool,
) -> tuple[Tensor, Tensor | None]:
    """Compute log-probabilities and entropies of `head(hidden)` without saving the logits."""
    bias = None if head.bias is None else head.bias.float() / temperature
    scaled = (hidden / temperature).to(dtype)
    with torch.autocast(hidden.device.type, enabled=False):
        result: Any = _TiledHead.apply(scaled, head.weight, bias, targets, with_entropy)
    return result[0], result[1] if with_entropy else None


def get_tile_logit_count(device_type: str) -> int:
    return _TILE_LOGITS.get(device_type, _DEFAULT_TILE_LOGITS)


def _iterate_tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields each slice of the vocabulary, its weights, and its float32 logits."""
    budget = get_tile_logit_count(hidden.device.type)
    width = max(_MIN_TILE_WIDTH, budget // max(1, len(hidden)) // 64 * 64)
    for start in range(0, len(weight), width):
        vocabulary_slice = slice(start, start + width)
        rows = weight[vocabulary_slice].to(hidden.dtype)
        logits = (hidden @ rows.T).float()
        yield (
            vocabulary_slice,
            rows,
            logits if bias is None else logits.add_(bias[vocabulary_slice]),
        )


class _TiledHead(torch.autograd.Function):
    """An online softmax: sums are kept relative to the largest logit so far.

    d logp / d hidden = weight[target] - p @ weight. The forward pass has p at hand and keeps that
    product, so only a head that trains or an entropy bonus needs the logits a second time.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        with_entropy: bool,
    ) -> tuple[Tensor, Tensor]:
        target_logit, sum_exp, moment = hidden.new_zeros((3, len(hidden), 1), dtype=torch.float32)
        max_logit = torch.full_like(sum_exp, torch.finfo(torch.float32).min / 4)
        mean_row = torch.zeros_like(hidden).float() if ctx.needs_input_grad[0] else None
        for vocabulary_slice, rows, logits in _iterate_tiles(hidden, weight, bias):
            index = targets[:, None] - vocabulary_slice.start
            tile_target_logit = logits.gather(1, index.clamp(0, len(rows) - 1))
            target_logit = torch.where(index >= 0, tile_target_logit, target_logit)
            new_max_logit = torch.maximum(max_logit, logits.amax(1, keepdim=True))
            max_shift, max_logit = max_logit - new_max_logit, new_max_logit
            rescale = max_shift.exp()
            logits -= max_logit
            exp_logits = logits.exp() if with_entropy else logits.exp_()
            if with_entropy:
                moment = rescale * (moment + max_shift * sum_exp) + logits.mul_(exp_logits).sum(
                    1, keepdim=True
                )
            sum_exp = rescale * sum_exp + exp_logits.sum(1, keepdim=True)
            if mean_row is not None:
                mean_row.mul_(rescale).add_(exp_logits.to(rows.dtype) @ rows)
        entropy = sum_exp.log() - moment / sum_exp
        mean_row = None if mean_row is None else mean_row / sum_exp
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, bias, targets, max_logit, sum_exp, entropy, mean_row)
        return (target_logit - max_logit - sum_exp.log())[:, 0], entropy[:, 0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        """d logp / d logits = onehot - p, and d entropy / d logits = -p (log p + entropy)."""
        hidden, weight, bias, targets, max_logit, sum_exp, entropy, mean_row = ctx.saved_tensors
        grad_logp = torch.zeros_like(sum_exp) if grads[0] is None else grads[0][:, None]
        grad_entropy = None if grads[1] is None else grads[1][:, None]
        grad_hidden = None if mean_row is None else grad_logp * (weight[targets] - mean_row)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        if grad_weight is None and grad_bias is None and grad_entropy is None:
            return grad_hidden, None, None, None, None
        for vocabulary_slice, rows, logits in _iterate_tiles(hidden, weight, bias):
            exp_logits = logits.sub_(max_logit).exp()
            if grad_entropy is None:
                grad = exp_logits.mul_(-grad_logp / sum_exp)
            else:
                grad = (
                    logits.add_(entropy - sum_exp.log())
                    .mul_(exp_logits)
                    .mul_(-grad_entropy / sum_exp)
                )
                if grad_hidden is not None:
                    grad_hidden += grad.to(rows.dtype) @ rows
                grad.addcmul_(exp_logits, -grad_logp / sum_exp)
            index = targets[:, None] - vocabulary_slice.start
            is_in_tile = (index >= 0) & (index < len(rows))
            grad.scatter_add_(1, index.clamp(0, len(rows) - 1), grad_logp * is_in_tile)
            if grad_weight is not None:
                grad_weight[vocabulary_slice] = grad.to(hidden.dtype).T @ hidden
            if grad_bias is not None:
                grad_bias[vocabulary_slice] = grad.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None
