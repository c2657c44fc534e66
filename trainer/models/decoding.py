"""Next-token logits for a batch whose rows can be repeated and dropped.

Padding is known by position and never by token id, so a pad token equal to EOS does no harm.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer

_SPARE_TOKENS = 64
_PACKED_BATCH_SIZES, _CALLS_BEFORE_PACKING = range(4, 65), 12
_MASK_VALUE = torch.finfo(torch.bfloat16).min


class CachedDecoder:
    """Left-pads the prompts, and keeps the model's cache. Logits are [rows, vocabulary]."""

    def __init__(self, model: Any, explicit_mask_limit: int = 0) -> None:
        """Pass a 4D mask below `explicit_mask_limit` tokens, to avoid a device sync in `model`."""
        self._model, self._explicit_mask_limit = model, explicit_mask_limit
        forward_parameters = inspect.signature(model.forward).parameters
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in forward_parameters else {}
        self._takes_positions = "position_ids" in forward_parameters
        self._cache_name = "cache" if "cache" in forward_parameters else "past_key_values"
        self._cache: Any = None
        self._mask = torch.empty(0)

    def prefill_prompts(self, prompts: list[list[int]]) -> Tensor:
        width, device = max(map(len, prompts)), self._model.device
        tokens = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=device)
        mask = [[0] * (width - len(p)) + [1] * len(p) for p in prompts]
        self._mask, self._cache = torch.tensor(mask, device=device), None
        logits = self._compute_logits(tokens)
        preallocate_cache(self._cache)
        return logits

    def select_rows(self, rows: Tensor) -> None:
        """Keep only the batch indices `rows`, which may repeat."""
        self._cache.reorder_cache(rows)
        self._mask = self._mask[rows]

    def decode_step(self, tokens: Tensor) -> Tensor:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._compute_logits(tokens[:, None])

    def _compute_logits(self, tokens: Tensor) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        mask = self._mask
        if self._cache is not None and mask.shape[1] < self._explicit_mask_limit:
            mask = torch.where(mask[:, None, None] > 0, 0.0, _MASK_VALUE)
        output = self._model(
            input_ids=tokens,
            attention_mask=mask,
            use_cache=True,
            **{self._cache_name: self._cache},
            **self._last_only,
            **({"position_ids": positions} if self._takes_positions else {}),
        )
        self._cache = getattr(output, self._cache_name)
        return output.logits[:, -1]


class UncachedDecoder:
    """Decoder without a KV cache: slow, but correct for any causal model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._sequences: list[list[int]] = []

    def prefill_prompts(self, prompts: list[list[int]]) -> Tensor:
        self._sequences = prompts
        return self._compute_logits()

    def select_rows(self, rows: Tensor) -> None:
        self._sequences = [self._sequences[row] for row in rows.tolist()]

    def decode_step(self, tokens: Tensor) -> Tensor:
        self._sequences = [
            [*text, new] for text, new in zip(self._sequences, tokens.tolist(), strict=True)
        ]
        return self._compute_logits()

    def _compute_logits(self) -> Tensor:
        width = max(map(len, self._sequences))
        padded_sequences = [
            token_ids + [0] * (width - len(token_ids)) for token_ids in self._sequences
        ]
        tokens = torch.tensor(padded_sequences, device=self._model.device)
        logits = self._model(input_ids=tokens, use_cache=False).logits
        return logits[
            range(len(padded_sequences)), [len(token_ids) - 1 for token_ids in self._sequences]
        ]


class PreallocatedCacheLayer(DynamicLayer):
    """Appends into preallocated buffers; `DynamicLayer` copies the cache for every token."""

    _views: tuple[Tensor | None, Tensor | None] = (None, None)
    _buffers: list[Tensor]

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        assert self.keys is not None and self.values is not None
        start_index, end = self.keys.shape[-2], self.keys.shape[-2] + key_states.shape[-2]
        # Selecting rows replaces the views with new tensors.
        if self.keys is not self._views[0] or end > self._buffers[0].shape[-2]:
            spare = (0, 0, 0, end - start_index + _SPARE_TOKENS)
            self._buffers = [
                nn.functional.pad(cached, spare) for cached in (self.keys, self.values)
            ]
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[..., start_index:end, :] = states
        keys, values = (buffer[..., :end, :] for buffer in self._buffers)
        self.keys, self.values = self._views = keys, values
        return keys, values


def preallocate_cache(cache: Any) -> None:
    """Replace the plain layers of a cache that holds the prompts."""
    layers = getattr(cache, "layers", [])
    for index, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.is_initialized:
            layers[index] = PreallocatedCacheLayer()
            vars(layers[index]).update(vars(layer))


@contextmanager
def prepack_linear_layers(model: nn.Module) -> Iterator[None]:
    """Prepack CPU linear weights. BLAS repacks on every product, half the cost at few rows."""
    layers = [
        module
        for module in model.modules()
        if type(module) is nn.Linear and module.weight.is_cpu and "forward" not in vars(module)
    ]
    if torch.is_autocast_enabled("cpu") or not torch.backends.mkl.is_available():
        layers = []
    for layer in layers:
        vars(layer)["forward"] = _PackedLinear(layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


class _PackedLinear:
    """Linear layer that prepacks its weight with oneDNN after `_CALLS_BEFORE_PACKING` calls."""

    def __init__(self, layer: nn.Linear) -> None:
        self._weight, self._bias, self._calls, self._packed = layer.weight, layer.bias, 0, None

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = inputs.numel() // inputs.shape[-1]
        self._calls += 1
        if rows not in _PACKED_BATCH_SIZES or self._calls <= _CALLS_BEFORE_PACKING:
            return nn.functional.linear(inputs, self._weight, self._bias)
        operations: Any = torch.ops.mkldnn
        if self._packed is None:
            self._packed = operations._reorder_linear_weight(self._weight.detach(), rows)
        return operations._linear_pointwise(inputs, self._packed, self._bias, "none", [], "")
