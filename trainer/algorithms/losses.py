"""Per-token losses. Every tensor is flat, with one entry per trained token."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.algorithms import kl
from trainer.config.update_settings import KlSettings, LossSettings


@dataclass(frozen=True)
class LossTargets:
    """Per-token inputs of the loss that are computed before the update."""

    advantage: Tensor
    logp_old: Tensor | None = None
    """None in the only update of a batch, where the current policy is the old one."""
    logp_sampler: Tensor | None = None
    logp_ref: Tensor | None = None
    value: Tensor | None = None
    value_target: Tensor | None = None
    rollout: Tensor | None = None
    """Zero-based index of the token's rollout in the micro-batch."""


CustomLoss = Callable[[dict[str, Tensor | None]], Tensor]
"""Maps named per-token tensors to the per-token loss."""


def compute_token_weights(
    lengths: np.ndarray, aggregation: str, max_length: int, count_empty: bool = False
) -> np.ndarray:
    """Return each rollout's per-token loss weight, from the trained token counts `lengths`.

    The weights are fixed over the minibatch, so the gradient does not depend on the split into
    micro-batches or processes. With `count_empty`, fully masked rollouts count in the mean, as in
    TRL; verl excludes them.
    """
    rollout_count = max(1, len(lengths) if count_empty else int((lengths > 0).sum()))
    if aggregation == "token_mean":
        return np.full(len(lengths), 1 / max(1, lengths.sum()))
    if aggregation == "sequence_mean":
        return 1 / (np.maximum(lengths, 1) * rollout_count)
    divisor = rollout_count * (max_length if aggregation == "fixed_length" else 1)
    return np.full(len(lengths), 1 / divisor)


def compute_clipped_policy_loss(
    ratio: Tensor, advantage: Tensor, settings: LossSettings
) -> tuple[Tensor, Tensor]:
    """Return the PPO loss and a mask of the tokens at which the clipped term is larger."""
    high = settings.clip if settings.clip_high is None else settings.clip_high
    unclipped_loss = -advantage * ratio
    clipped_loss = -advantage * ratio.clamp(1 - settings.clip, 1 + high)
    loss = torch.maximum(unclipped_loss, clipped_loss)
    if settings.dual_clip is not None:
        capped_loss = torch.minimum(loss, -settings.dual_clip * advantage)
        loss = torch.where(advantage < 0, capped_loss, loss)
    return loss, clipped_loss > unclipped_loss


def compute_sequence_ratio(logp: Tensor, logp_denominator: Tensor, rollout: Tensor) -> Tensor:
    """Return GSPO's sequence-level importance ratio at each token.

    Each token's gradient flows through its own log-probability. With one advantage per response the
    sum equals the gradient through the mean, and replay can attribute it to tokens.
    """
    log_ratio = (logp - logp_denominator).detach()
    empty = torch.zeros_like(log_ratio, dtype=torch.float64)
    rollout = rollout.unique_consecutive(return_inverse=True)[1]
    sums, counts = (
        empty.index_add(0, rollout, summands) for summands in (log_ratio.double(), empty + 1)
    )
    return ((sums / counts).float()[rollout] + (logp - logp.detach())).exp()


def compute_policy_loss(
    logp: Tensor, ratio: Tensor, advantage: Tensor, settings: LossSettings
) -> tuple[Tensor, Tensor | None]:
    """Return the loss of `settings.kind` and its clip mask, which is None for SAPO."""
    if settings.kind == "cispo":
        weight = ratio.detach().clamp(max=settings.cispo_cap)
        return -weight * advantage * logp, (ratio > settings.cispo_cap) & (advantage > 0)
    if settings.kind == "sapo":
        temperature = torch.where(advantage > 0, *settings.sapo_temperatures)
        return -advantage * torch.sigmoid(temperature * (ratio - 1)) * 4 / temperature, None
    return compute_clipped_policy_loss(ratio, advantage, settings)


def compute_importance_weights(
    logp_old: Tensor, logp_sampler: Tensor, settings: LossSettings
) -> tuple[Tensor, Tensor]:
    """Return the importance-sampling weights and a mask of those above the cap."""
    weights = (logp_old - logp_sampler).exp()
    cap = settings.behaviour_cap or float("inf")
    is_capped = weights > cap
    return weights.masked_fill(
        is_capped, 0.0 if settings.behaviour_weight == "mask" else cap
    ), is_capped


def compute_value_terms(value: Tensor, targets: LossTargets, clip: float) -> dict[str, Tensor]:
    assert targets.value is not None and targets.value_target is not None
    unclipped_loss = (value - targets.value_target).square()
    clipped_value = value.clamp(targets.value - clip, targets.value + clip)
    clipped_loss = (clipped_value - targets.value_target).square()
    return {
        "value_loss": torch.maximum(unclipped_loss, clipped_loss) / 2,
        "value_clip_fraction": clipped_loss > unclipped_loss,
    }


def compute_policy_terms(
    logp: Tensor,
    entropy: Tensor,
    value: Tensor | None,
    targets: LossTargets,
    settings: LossSettings,
    kl_settings: KlSettings,
    kl_coef: float,
    custom_loss: CustomLoss | None = None,
) -> dict[str, Tensor]:
    """Return the total `loss` and its terms, keyed as in the `updates` table."""
    logp_old = logp.detach() if targets.logp_old is None else targets.logp_old
    logp_denominator = targets.logp_sampler if settings.old_logp == "sampler" else logp_old
    assert logp_denominator is not None
    weight = ratio = (logp - logp_denominator).exp()
    if settings.kind == "gspo":
        assert targets.rollout is not None
        weight = compute_sequence_ratio(logp, logp_denominator, targets.rollout)
    if custom_loss and settings.function:
        inputs = {"logp": logp, "logp_old": logp_denominator, "ratio": ratio, "entropy": entropy}
        loss, is_clipped = custom_loss(vars(targets) | inputs), None
    else:
        loss, is_clipped = compute_policy_loss(logp, weight, targets.advantage, settings)
    terms = {
        **({} if is_clipped is None else {"clip_fraction": is_clipped}),
        "entropy": entropy,
        "ratio_max": ratio,
        "approx_kl_old": (logp - logp_denominator).square() / 2,
        "advantage_mean": targets.advantage,
    }
    if settings.behaviour_weight != "none":
        assert targets.logp_sampler is not None
        weights, terms["capped_fraction"] = compute_importance_weights(
            logp_old, targets.logp_sampler, settings
        )
        loss = loss * weights
    terms["policy_loss"] = loss
    if kl_coef and kl_settings.placement == "loss":
        assert targets.logp_ref is not None
        divergence = kl.estimate_kl(
            logp, targets.logp_ref, kl_settings.estimator, kl_settings.clamp
        )
        terms["kl_loss"] = divergence * ratio if kl_settings.ratio_weighted else divergence
        loss = loss + kl_coef * terms["kl_loss"]
    if settings.entropy_coef:
        loss = loss - settings.entropy_coef * entropy
    if value is not None:
        terms |= compute_value_terms(value, targets, settings.value_clip)
        loss = loss + settings.value_coef * terms["value_loss"]
    return terms | {"loss": loss}
