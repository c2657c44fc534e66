"""Sequence packing, so that a group's prompt is computed once per forward pass.

A row holds a prompt followed by several of its responses. The attention mask lets each response
attend to the prompt and itself, and its positions restart at the end of the prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rollscope.records import Rollout

PromptRollout = tuple[list[int], Rollout]
"""A prompt's tokens, and one response to it."""

# Attention is quadratic in the row, so a row stops growing once sharing has little left to save.
_RESPONSE_TOKENS_PER_ROW = 512
_MAX_SHARED_ROW_TOKENS = 2048
"""A shared row needs a mask, which flash attention does not take. Past this, that costs more."""
_PROMPT, _PAD, _ALIGNMENT = 0, -1, 16


@dataclass(frozen=True)
class PackedBatch:
    """One micro-batch. `sources` and `targets` run over the trained tokens of `rollouts`."""

    rollouts: list[Rollout]
    input_ids: Tensor
    position_ids: Tensor
    segments: Tensor | None
    """The response that each input belongs to. None where no row has more than one."""
    sources: Tensor
    """Flat index of the input whose output predicts each trained token."""
    targets: Tensor

    def build_attention_mask(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the additive mask, of shape [rows, 1, length, length].

        It has the dtype and alignment that attention requires; otherwise each layer would save a
        copy for the backward pass.
        """
        assert self.segments is not None
        keys, queries = self.segments[:, None, :], self.segments[:, :, None]
        visible = ((keys == queries) | (keys == _PROMPT)).tril()
        rows, length = self.segments.shape
        mask = visible.new_zeros((rows, 1, length, length + -length % _ALIGNMENT), dtype=dtype)
        return mask[..., :length].masked_fill_(~visible[:, None], torch.finfo(dtype).min)

    def split_by_rollout(self, values: Tensor) -> list[np.ndarray]:
        """Split `values` into one array per rollout, with zeros at untrained tokens."""
        ends = np.cumsum([len(rollout.token_ids) for rollout in self.rollouts])
        all_values = np.zeros(ends[-1], np.float32)
        trained = np.concatenate([rollout.loss_mask for rollout in self.rollouts])
        all_values[trained] = values.detach().float().cpu().numpy()
        return np.split(all_values, ends[:-1])


@dataclass
class PackedRow:
    prompt: list[int]
    length: int
    rollouts: list[Rollout] = field(default_factory=list)


def plan_micro_batches(
    items: Sequence[PromptRollout], token_budget: int, shared_row_limit: int
) -> list[list[PackedRow]]:
    """Group `items` into micro-batches of at most `token_budget` padded inputs, or of one row.

    Responses share a row only up to `shared_row_limit` tokens; 0 disables sharing.
    """
    rows: list[PackedRow] = []
    open_rows: dict[tuple[int, ...], PackedRow] = {}
    for prompt, rollout in items:
        inputs = len(rollout.token_ids) - 1  # Nothing is predicted from the last token.
        efficient_length = len(prompt) + max(_RESPONSE_TOKENS_PER_ROW, 2 * len(prompt))
        limit = min(shared_row_limit, token_budget, efficient_length, _MAX_SHARED_ROW_TOKENS)
        row = open_rows.get(tuple(prompt))
        if row is None or row.length + inputs > limit:
            row = open_rows[tuple(prompt)] = PackedRow(prompt, len(prompt))
            rows.append(row)
        row.rollouts.append(rollout)
        row.length += inputs
    batches: list[list[PackedRow]] = []
    for row in sorted(rows, key=lambda row: -row.length):
        if batches and _fits_batch(batches[-1], row, token_budget):
            batches[-1].append(row)
        else:
            batches.append([row])
    return batches


def _fits_batch(batch: list[PackedRow], row: PackedRow, token_budget: int) -> bool:
    """Return whether `row` fits `batch` without much padding. Rows arrive longest first."""
    width = batch[0].length
    return width * (len(batch) + 1) <= token_budget and width - row.length <= max(32, width // 8)


def pack_rows(rows: list[PackedRow], device: torch.device) -> PackedBatch:
    width = max(row.length for row in rows)
    input_ids, position_ids = np.zeros((2, len(rows), width), np.int64)
    segments = np.full((len(rows), width), _PAD)
    sources = []
    for index, row in enumerate(rows):
        start = prompt_length = len(row.prompt)
        input_ids[index, :start] = row.prompt
        position_ids[index, :start] = np.arange(start)
        segments[index, :start] = _PROMPT
        for number, rollout in enumerate(row.rollouts, 1):
            inputs = rollout.token_ids[:-1]
            span = np.arange(start, start + len(inputs))
            input_ids[index, span] = inputs
            position_ids[index, span] = prompt_length + np.arange(len(inputs))
            segments[index, span] = number
            sources.append(index * width + np.concatenate([[prompt_length - 1], span]))
            start += len(inputs)
    rollouts = [rollout for row in rows for rollout in row.rollouts]
    trained = np.concatenate([rollout.loss_mask for rollout in rollouts])

    def to_tensor(array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.long, device=device)

    return PackedBatch(
        rollouts,
        to_tensor(input_ids),
        to_tensor(position_ids),
        to_tensor(segments) if len(rollouts) > len(rows) else None,
        to_tensor(np.concatenate(sources)[trained]),
        to_tensor(np.concatenate([rollout.token_ids for rollout in rollouts])[trained]),
    )
