"""Log-probabilities over the tokens that top-k, top-p or min-p sampling left, as in TRL."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.models import logprobs
from trainer.models.network import Network
from trainer.models.packing import PackedBatch


class TruncatedNetwork(Network):
    """The entropy stays that of the whole vocabulary."""

    def __init__(self, network: Network, supports: Mapping[int, Sequence[np.ndarray]]) -> None:
        """`supports` has, by rollout id, the candidate token ids of each position."""
        super().__init__(network.model, network.capabilities, network.dtype, network.temperature)
        self._supports = supports

    def _compute_outputs(
        self, inputs: dict[str, Any], packed: PackedBatch
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        assert self.temperature
        logits = self.model(**inputs).logits.flatten(0, 1).index_select(0, packed.sources)
        candidates = [
            torch.tensor(ids, dtype=torch.int64)
            for rollout in packed.rollouts
            for ids in self._supports[rollout.rollout_id]
        ]
        support = pad_sequence(candidates, batch_first=True, padding_value=-1).to(logits.device)
        scaled = logits.gather(1, support.clamp(min=0)).float() / self.temperature
        normalizer = scaled.masked_fill(support < 0, -torch.inf).logsumexp(1)
        target_logits = logits.gather(1, packed.targets[:, None])[:, 0].float() / self.temperature
        entropy = None
        if self.with_entropy:
            entropy = logprobs.compute_from_logits(logits, packed.targets, self.temperature)[1]
        return logits, target_logits - normalizer, entropy
