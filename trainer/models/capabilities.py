"""Detection of the optimizations that a model supports, against its plain forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollscope import InputError
from rollscope.records import Rollout
from trainer.models import packing
from trainer.models.decoding import CachedDecoder
from trainer.models.loader import get_context_length
from trainer.runtime.determinism import has_deterministic_kernels

_PROMPT, _FIRST, _SECOND = [3, 1, 4], [1, 5, 9, 2], [6, 5, 3]
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size")
_TOLERANCE = 4e-4
"""Relative to the largest logit. Rounding error reaches a tenth of this in real models."""


@dataclass(frozen=True)
class ModelCapabilities:
    linear_head: bool
    """The logits are a linear map of the last hidden state, with no cap or scale after it."""
    shared_row_limit: int
    """Longest row in which responses can share a prompt. 0 if the model ignores the mask."""
    cached_decoding: bool
    """A left-padded batch decodes correctly from a cache whose rows can be dropped."""
    deterministic_kernels: bool = True
    """No operation of the forward pass lacks a deterministic kernel on its device."""


@torch.no_grad()
def detect_capabilities(model: Any, name: str) -> ModelCapabilities:
    def compute_logits(tokens: list[int]) -> Tensor:
        return model(input_ids=torch.tensor([tokens], device=model.device)).logits[0]

    expected_logits = compute_logits(_PROMPT + _SECOND)
    if not _is_close(compute_logits(_PROMPT + _FIRST[:3])[:3], expected_logits[:3]):
        raise InputError(
            f"'{name}' attends to future tokens, so it is not a causal language model. "
            "Choose one such as EleutherAI/pythia-14m."
        )
    config = model.config.get_text_config()
    limits = [get_context_length(model), *(getattr(config, key, None) for key in _WINDOWS)]
    limit = min((n for n in limits if isinstance(n, int) and n > 0), default=2**31)
    return ModelCapabilities(
        linear_head=_matches_logits(lambda: _forward_linear_head(model), expected_logits),
        shared_row_limit=limit
        if _matches_logits(lambda: _forward_shared_row(model), expected_logits[2:5])
        else 0,
        cached_decoding=_matches_logits(lambda: _forward_cached(model), expected_logits[4]),
        deterministic_kernels=has_deterministic_kernels(lambda: compute_logits(_PROMPT)),
    )


def _matches_logits(compute_optimized: Callable[[], Tensor], expected_logits: Tensor) -> bool:
    try:
        return _is_close(compute_optimized(), expected_logits)
    except Exception:  # Architectures raise arbitrary types for unsupported inputs.
        return False


def _is_close(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= _TOLERANCE * second.abs().max())


def _forward_linear_head(model: Any) -> Tensor:
    """Compute logits via the linear head. A soft cap is nearly linear, so check the config too."""
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    if type(head) is not nn.Linear or getattr(config, "final_logit_softcapping", None):
        raise TypeError("not a linear head")
    tokens = torch.tensor([_PROMPT + _SECOND], device=model.device)
    return head(model.base_model(input_ids=tokens).last_hidden_state[0])


def _forward_shared_row(model: Any) -> Tensor:
    items = [
        (_PROMPT, Rollout(0, np.array(tokens), [], np.ones(len(tokens), bool), "length", 0))
        for tokens in (_FIRST, _SECOND)
    ]
    packed = packing.pack_rows(packing.plan_micro_batches(items, 64, 64)[0], model.device)
    logits = model(
        input_ids=packed.input_ids,
        position_ids=packed.position_ids,
        attention_mask=packed.build_attention_mask(),
        use_cache=False,
    ).logits
    return logits[0, packed.sources[len(_FIRST) :]]


def _forward_cached(model: Any) -> Tensor:
    decoder = CachedDecoder(model)
    decoder.prefill_prompts([_PROMPT + _FIRST, _PROMPT])
    for rows, tokens in (([0, 1, 1], [2, 2, _SECOND[0]]), ([2], [_SECOND[1]])):
        decoder.select_rows(torch.tensor(rows, device=model.device))
        logits = decoder.decode_step(torch.tensor(tokens, device=model.device))
    return logits[0]  # pyright: ignore[reportPossiblyUnboundVariable]
