"""Forward and backward passes over rollouts. They need only what the store records."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollscope.records import Rollout, Update
from trainer.algorithms import advantages, losses
from trainer.config import RunConfig
from trainer.models import packing, sharding
from trainer.models.network import Network, TokenOutputs
from trainer.models.packing import PackedBatch, PromptRollout
from trainer.optimization.learner import Learner, compute_total_norm
from trainer.runtime.determinism import enforce_deterministic_backward
from trainer.runtime.processes import DistributedContext

POLICY_FIELDS = {"logp": "logp_old", "entropy": "entropy", "value": "value"}
REFERENCE_FIELDS = {"logp": "logp_ref"}

RolloutOutputs = list[tuple[int, str, np.ndarray]]
"""Rollout id, field of the rollout, values."""


class Objective:
    """A minibatch's loss, as terms and weights for each trained token."""

    def __init__(
        self,
        minibatch: list[PromptRollout],
        config: RunConfig,
        kl_coef: float,
        custom_loss: losses.CustomLoss | None = None,
    ) -> None:
        self._config, self._kl_coef, self._custom_loss = config, kl_coef, custom_loss
        lengths = np.array([rollout.loss_mask.sum() for _, rollout in minibatch])
        max_length, loss = config.sampling.max_new_tokens, config.loss
        weights = losses.compute_token_weights(
            lengths, loss.aggregation, max_length, loss.mask_truncated
        )
        self._weights_by_id = {
            r.rollout_id: w for (_, r), w in zip(minibatch, weights, strict=True)
        }
        self.tokens = int(lengths.sum())
        whiten = config.advantage.whiten == "minibatch"
        self.items = _whiten_minibatch(minibatch, config) if whiten else minibatch

    def compute_terms(
        self, packed: PackedBatch, outputs: TokenOutputs
    ) -> tuple[dict[str, Tensor], Tensor]:
        config, rollouts, device = self._config, packed.rollouts, packed.targets.device
        mask = _concatenate_field(rollouts, "loss_mask")

        def select_trained_tokens(values: np.ndarray) -> Tensor:
            return torch.as_tensor(values[mask], dtype=torch.float32, device=device)

        target_fields = {
            field.name: select_trained_tokens(_concatenate_field(rollouts, field.name))
            for field in dataclasses.fields(losses.LossTargets)
            if getattr(rollouts[0], field.name, None) is not None
        }
        rollout_indices = np.repeat(range(len(rollouts)), [len(r.token_ids) for r in rollouts])
        targets = losses.LossTargets(
            **target_fields, rollout=select_trained_tokens(rollout_indices).long()
        )
        logp, entropy, value = outputs
        if logp is None or entropy is None:
            assert value is not None
            terms = losses.compute_value_terms(value, targets, config.loss.value_clip)
            terms["loss"] = terms["value_loss"]
        else:
            settings = (config.loss, config.kl, self._kl_coef, self._custom_loss)
            terms = losses.compute_policy_terms(logp, entropy, value, targets, *settings)
        weights = [np.full(len(r.token_ids), self._weights_by_id[r.rollout_id]) for r in rollouts]
        return terms, select_trained_tokens(np.concatenate(weights))


def iterate_micro_batches(
    network: Network,
    items: Sequence[PromptRollout],
    token_budget: int,
    processes: DistributedContext | None,
) -> Iterator[tuple[PackedBatch, bool, bool]]:
    """Yield this process's micro-batches as `(packed, is_real, is_last)`.

    DDP and FSDP need the same number of passes on every process, so some get dummy batches.
    """
    local_items = processes.get_local_items(items) if processes else items
    local_batches = packing.plan_micro_batches(
        local_items, token_budget, network.capabilities.shared_row_limit
    )
    pass_count = (
        max(processes.gather_items([len(local_batches)])) if processes else len(local_batches)
    )
    dummy_batch = packing.plan_micro_batches(
        [min(items, key=lambda item: len(item[1].token_ids))], 1, 0
    )[0]
    for index in range(pass_count):
        is_real = index < len(local_batches)
        yield (
            packing.pack_rows(local_batches[index] if is_real else dummy_batch, network.device),
            is_real,
            index == pass_count - 1,
        )


def accumulate_gradient(
    learner: Learner,
    minibatch: list[PromptRollout],
    config: RunConfig,
    kl_coef: float,
    processes: DistributedContext,
    term: str = "loss",
) -> dict[str, float]:
    """Leave the gradient of `term` on the learner's weights, and return the loss's statistics.

    Rollouts that lack `logp_old` get it from this pass, which must then be the batch's first.
    """
    objective = Objective(minibatch, config, kl_coef, learner.custom_loss)
    lacks_logp_old = minibatch[0][1].logp_old is None
    totals: list[tuple[str, float]] = []
    rollout_outputs: RolloutOutputs = []
    local_batches = iterate_micro_batches(
        learner.network, objective.items, config.batch.micro_tokens, processes
    )
    for packed, is_real, is_last in local_batches:
        with learner.accumulate_gradients(is_last):
            outputs = learner.module(packed)
            terms, token_weight = objective.compute_terms(packed, outputs)
            backward_term = terms[term]
            if term != "loss" and processes.count > 1:  # DDP needs a gradient for every output.
                backward_term = backward_term + 0 * terms["loss"]
            # Gradients are averaged over processes, and these weights are meant to be summed.
            factor = processes.count if is_real else 0
            with enforce_deterministic_backward(learner.network.capabilities.deterministic_kernels):
                (factor * (backward_term * token_weight).sum()).backward()
        if is_real:
            totals += _aggregate_terms(terms, token_weight, objective.tokens)
        if is_real and lacks_logp_old:
            rollout_outputs += unpack_outputs(packed, outputs, POLICY_FIELDS)
    if lacks_logp_old:
        assign_outputs(minibatch, processes.gather_items(rollout_outputs))
    return _combine_totals(processes.gather_items(totals))


def get_term_coefficients(config: RunConfig, kl_coef: float, learner: Learner) -> dict[str, float]:
    """Return the coefficient of each term of `learner`'s loss."""
    if learner.name == "critic":
        return {"value_loss": 1.0}
    weights = {
        "policy_loss": 1.0,
        "kl_loss": kl_coef if config.kl.placement == "loss" else 0.0,
        "value_loss": config.loss.value_coef if config.critic.kind == "head" else 0.0,
        "entropy": -config.loss.entropy_coef,
    }
    return {name: weight for name, weight in weights.items() if weight}


def compute_term_norms(
    learner: Learner,
    minibatch: list[PromptRollout],
    update: Update,
    config: RunConfig,
    kl_coef: float,
    processes: DistributedContext,
) -> dict[str, float]:
    """Return the gradient norm of each weighted loss term.

    The update's gradient is recomputed afterward, since keeping a copy would raise peak memory.
    """
    factors, norms = get_term_coefficients(config, kl_coef, learner), {}
    if len(factors) == 1:
        return dict.fromkeys(factors, update.grad_norm)
    for term, factor in factors.items():
        learner.optimizer.zero_grad()
        accumulate_gradient(learner, minibatch, config, kl_coef, processes, term)
        norms[term] = abs(factor) * compute_total_norm(learner.compute_layer_norms())
    learner.optimizer.zero_grad()
    accumulate_gradient(learner, minibatch, config, kl_coef, processes)
    return norms


def _whiten_minibatch(minibatch: list[PromptRollout], config: RunConfig) -> list[PromptRollout]:
    rollouts = [rollout for _, rollout in minibatch]
    values = _concatenate_field(rollouts, "advantage").astype(np.float64)
    mask = _concatenate_field(rollouts, "loss_mask")
    values[mask] = advantages.whiten_values(values[mask], config.advantage.whiten_std)
    rollout_advantages = np.split(
        values, np.cumsum([len(rollout.token_ids) for rollout in rollouts])[:-1]
    )
    return [
        (prompt, dataclasses.replace(rollout, advantage=advantage))
        for (prompt, rollout), advantage in zip(minibatch, rollout_advantages, strict=True)
    ]


def _concatenate_field(rollouts: list[Rollout], field: str) -> np.ndarray:
    return np.concatenate([getattr(rollout, field) for rollout in rollouts])


@torch.no_grad()
def _aggregate_terms(
    terms: dict[str, Tensor], weight: Tensor, tokens: int
) -> list[tuple[str, float]]:
    """Aggregate loss terms by `weight`, and other statistics as means over `tokens`."""
    if not len(weight):
        return []

    def aggregate_term(name: str, values: Tensor) -> Tensor:
        if name.endswith("_max"):
            return values.max()
        return (values * weight).sum() if name.endswith("loss") else values.sum() / tokens

    stacked_terms = torch.stack(
        [aggregate_term(name, values.float()) for name, values in terms.items()]
    )
    return list(zip(terms, stacked_terms.tolist(), strict=True))


def _combine_totals(totals: list[tuple[str, float]]) -> dict[str, float]:
    values_by_name: defaultdict[str, list[float]] = defaultdict(list)
    for name, value in totals:
        values_by_name[name].append(value)
    combined_totals = {
        n: float(np.max(v)) if n.endswith("_max") else sum(v) for n, v in values_by_name.items()
    }
    return {"loss": 0.0} | combined_totals


@torch.no_grad()
def assign_network_outputs(
    network: Network,
    fields: Mapping[str, str],
    items: list[PromptRollout],
    token_budget: int,
    processes: DistributedContext,
) -> None:
    """Store each of the network's outputs in the rollout field that `fields` maps it to."""
    rollout_outputs: RolloutOutputs = []
    for packed, is_real, _ in iterate_micro_batches(network, items, token_budget, processes):
        outputs = network(packed)
        rollout_outputs += unpack_outputs(packed, outputs, fields) if is_real else []
    sharding.reshard_network(network)
    assign_outputs(items, processes.gather_items(rollout_outputs))


def unpack_outputs(
    packed: PackedBatch, outputs: TokenOutputs, fields: Mapping[str, str]
) -> RolloutOutputs:
    return [
        (rollout.rollout_id, field, values)
        for output, field in fields.items()
        if getattr(outputs, output) is not None
        for rollout, values in zip(
            packed.rollouts, packed.split_by_rollout(getattr(outputs, output)), strict=True
        )
    ]


def assign_outputs(items: list[PromptRollout], measured: RolloutOutputs) -> None:
    rollouts: dict[int, Any] = {rollout.rollout_id: rollout for _, rollout in items}
    for rollout_id, field, values in measured:
        setattr(rollouts[rollout_id], field, values)
