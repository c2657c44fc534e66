"""Attribution of an update's gradient to rollouts, tokens and loss terms."""

import dataclasses
import math

import numpy as np
import torch
from torch import Tensor

from rollscope import InputError
from rollscope.records import Group, Rollout
from store.replays import AblationResult, Replay, ReplayableUpdate, RolloutContribution
from trainer.models.network import TokenOutputs
from trainer.models.packing import PackedBatch, PromptRollout
from trainer.optimization import advantage_estimation
from trainer.optimization.forward_backward import Objective, get_term_coefficients
from trainer.replay import token_attribution
from trainer.replay.restore import RestoredUpdate, select_rollouts

_MIN_EXCLUDED_CONTRIBUTION = 0.25
TokenContributions = dict[int, np.ndarray]
"""Per-token gradient contributions, by rollout id."""


def analyze_update(restored: RestoredUpdate, without: list[int] | None) -> Replay:
    target = restored.target
    validate_rollout_ids(target, without)
    minibatch = select_rollouts(restored.groups, target.rollout_ids)
    grad_norm, tokens, terms, nonfinite_ids = restored.compute_gradient_norm(minibatch), {}, {}, []
    if not math.isfinite(grad_norm):
        nonfinite_ids = [
            item[1].rollout_id for item in minibatch if _has_nonfinite_gradient(restored, item)
        ]
    elif grad_norm > 0:
        tokens, terms = attribute_gradient(restored, minibatch, grad_norm)
    rollouts, without = rank_rollouts(restored.groups, minibatch, tokens, nonfinite_ids, without)
    return Replay(
        step=target.step,
        model=target.model,
        update_index=target.update_index,
        origin=restored.origin,
        grad_norm=grad_norm,
        recorded_grad_norm=target.grad_norm,
        terms=terms,
        rollouts=rollouts,
        without=_recompute_without(restored, without) if without else None,
    )


def validate_rollout_ids(target: ReplayableUpdate, without: list[int] | None) -> None:
    if unknown := sorted(set(without or ()) - set(target.rollout_ids)):
        raise InputError(
            f"Rollout {unknown[0]} is not in update {target.update_index} of step {target.step}. "
            "Replay without --without to list those that are."
        )


def rank_rollouts(
    groups: list[Group],
    items: list[PromptRollout],
    tokens: TokenContributions,
    nonfinite_ids: list[int],
    without: list[int] | None,
) -> tuple[list[RolloutContribution], list[int]]:
    """Return the rollouts by descending contribution, and the ids to exclude.

    `groups` hold the rollouts of `items`.
    """
    slices = {rollout.rollout_id: group.slice for group in groups for rollout in group.rollouts}
    rollouts = [_describe_rollout(r, slices[r.rollout_id], tokens, nonfinite_ids) for _, r in items]
    rollouts.sort(key=lambda r: (r.finite, -(r.share or 0.0)))
    if without is None:
        large = [r.rollout_id for r in rollouts if (r.share or 0) >= _MIN_EXCLUDED_CONTRIBUTION]
        without = nonfinite_ids or large or [r.rollout_id for r in rollouts[:1] if r.share]
    return rollouts, without


def _has_nonfinite_gradient(restored: RestoredUpdate, item: PromptRollout) -> bool:
    return not math.isfinite(restored.compute_gradient_norm([item]))


def _describe_rollout(
    rollout: Rollout, slice_name: str | None, tokens: TokenContributions, nonfinite_ids: list[int]
) -> RolloutContribution:
    contributions = tokens.get(rollout.rollout_id)
    return RolloutContribution(
        rollout_id=rollout.rollout_id,
        share=None if contributions is None else float(contributions.sum(dtype=np.float64)),
        finite=rollout.rollout_id not in nonfinite_ids,
        reward=rollout.reward,
        slice=slice_name,
        token_texts=rollout.token_texts,
        token_roles=rollout.roles,
        token_shares=[] if contributions is None else contributions.tolist(),
    )


def _recompute_without(restored: RestoredUpdate, excluded_ids: list[int]) -> AblationResult:
    """Recompute the gradient without `excluded_ids`, whose rewards also leave the baselines."""
    all_groups, remaining_groups = (
        _recompute_advantages(restored, ids) for ids in ([], excluded_ids)
    )
    # Whatever else scaled the recorded advantages, such as the filter, scales these too.
    recorded_advantages = _concatenate_advantages(restored.groups)
    recomputed_advantages = _concatenate_advantages(all_groups)
    usable = (
        np.isfinite(recorded_advantages)
        & np.isfinite(recomputed_advantages)
        & (recomputed_advantages != 0)
    )
    scale = (
        float(np.median(recorded_advantages[usable] / recomputed_advantages[usable]))
        if usable.any()
        else 1.0
    )
    minibatch = select_rollouts(remaining_groups, restored.target.rollout_ids)
    for _, rollout in minibatch:
        rollout.advantage = scale * np.asarray(rollout.advantage)
    return AblationResult(
        rollout_ids=excluded_ids,
        grad_norm=restored.compute_gradient_norm(minibatch) if minibatch else 0.0,
    )


def _recompute_advantages(restored: RestoredUpdate, excluded_ids: list[int]) -> list[Group]:
    groups = [
        dataclasses.replace(
            group,
            rollouts=[
                dataclasses.replace(r)
                for r in group.rollouts
                if r.kept and r.rollout_id not in excluded_ids
            ],
        )
        for group in restored.groups
    ]
    if any(group.rollouts for group in groups):
        advantage_estimation.assign_advantages(groups, restored.config)
    return groups


def _concatenate_advantages(groups: list[Group]) -> np.ndarray:
    return np.concatenate(
        [np.asarray(r.advantage) for group in groups for r in group.rollouts if r.kept]
    )


def attribute_gradient(
    restored: RestoredUpdate, minibatch: list[PromptRollout], grad_norm: float
) -> tuple[TokenContributions, dict[str, float]]:
    """Return contributions by token and by loss term. The weights must hold a nonzero gradient."""
    config, learner = restored.config, restored.learner
    objective = Objective(minibatch, config, restored.target.kl_coef, learner.custom_loss)
    factors = get_term_coefficients(config, restored.target.kl_coef, learner)

    def compute_weighted_terms(packed: PackedBatch, outputs: TokenOutputs) -> Tensor:
        terms, weight = objective.compute_terms(packed, outputs)
        return torch.stack([factor * terms[name] * weight for name, factor in factors.items()])

    budget, processes = config.batch.micro_tokens, restored.processes
    tokens, totals = token_attribution.compute_token_contributions(
        learner.network, objective.items, compute_weighted_terms, grad_norm, budget, processes
    )
    return tokens, dict(zip(factors, totals.tolist(), strict=True))
