"""A causal language model that scores packed rollouts: as policy, reference or critic."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.models import logprobs
from trainer.models.capabilities import ModelCapabilities
from trainer.models.packing import PackedBatch


class TokenOutputs(NamedTuple):
    """One entry per trained token. None where the network does not compute it."""

    logp: Tensor | None
    entropy: Tensor | None
    value: Tensor | None


class Network(nn.Module):
    def __init__(
        self,
        model: Any,
        capabilities: ModelCapabilities,
        dtype: torch.dtype,
        temperature: float | None,
        value_head: nn.Module | None = None,
        detach_values: bool = False,
        with_entropy: bool = True,
    ) -> None:
        """A critic has no `temperature`, and computes no log-probabilities."""
        super().__init__()
        self.model = model
        self.value_head = value_head
        self.capabilities = capabilities
        self.dtype = dtype
        self.temperature = temperature
        self.detach_values = detach_values
        self.with_entropy = with_entropy
        self.use_untiled_head = False
        """Use the untiled head, which supports forward-mode differentiation."""
        self.device: torch.device = model.device
        """The compute device. Shards may be offloaded elsewhere."""
        self.skeleton: list[Network] = []
        """After sharding, a weightless copy. The list keeps it from becoming a submodule."""

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def forward(self, packed: PackedBatch) -> TokenOutputs:
        inputs: dict[str, Any] = {"input_ids": packed.input_ids, "use_cache": False}
        if packed.segments is None:  # Padding on the right is never seen by a real token.
            inputs["attention_mask"] = torch.ones_like(packed.input_ids)
        else:
            inputs["attention_mask"] = packed.build_attention_mask(self.dtype)
            inputs["position_ids"] = packed.position_ids
        with self.autocast():
            hidden, logp, entropy = self._compute_outputs(inputs, packed)
        value = None
        if self.value_head is not None:
            value = self.value_head((hidden.detach() if self.detach_values else hidden).float())
        outputs = (logp, entropy, None if value is None else value[:, 0])
        # FSDP warns of outputs that are views.
        return TokenOutputs(*(None if output is None else output.clone() for output in outputs))

    def _compute_outputs(
        self, inputs: dict[str, Any], packed: PackedBatch
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        def select_source_positions(states: Tensor) -> Tensor:
            return states.flatten(0, 1).index_select(0, packed.sources)

        if self.temperature is None or self.capabilities.linear_head:
            hidden = select_source_positions(self.model.base_model(**inputs).last_hidden_state)
            if self.temperature is None:
                return hidden, None, None
            head = self.model.get_output_embeddings()
            if self.use_untiled_head:
                return hidden, *logprobs.compute_in_blocks(
                    hidden, head, packed.targets, self.temperature
                )
            return hidden, *logprobs.compute_from_hidden(
                hidden, head, packed.targets, self.temperature, self.dtype, self.with_entropy
            )
        output = self.model(**inputs, output_hidden_states=True)
        logits = select_source_positions(output.logits)
        logp, entropy = logprobs.compute_from_logits(logits, packed.targets, self.temperature)
        return (
            select_source_positions(output.hidden_states[-1]),
            logp,
            entropy if self.with_entropy else None,
        )
