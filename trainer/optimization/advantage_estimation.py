"""Credit assignment: from rewards to each token's advantage and value target."""

import itertools

import numpy as np
import torch

from rollscope.records import GENERATED, Group, Rollout
from trainer.algorithms import advantages, kl
from trainer.algorithms.scores import ScoreStatistics, compute_overlong_penalties, compute_scores
from trainer.config import RunConfig


def assign_scores(groups: list[Group], config: RunConfig, statistics: ScoreStatistics) -> None:
    rollouts = [r for group in groups for r in group.rollouts if r.finite_reward is not None]
    if rollouts:
        lengths = np.array([_get_max_turn_length(rollout) for rollout in rollouts])
        penalties = compute_overlong_penalties(
            lengths, config.sampling.max_new_tokens, config.reward
        )
        rewards = np.array([rollout.reward for rollout in rollouts]) - penalties
        scores = compute_scores(rewards, config.reward, statistics)
        for rollout, score in zip(rollouts, scores.tolist(), strict=True):
            rollout.score = score


def mask_truncated(groups: list[Group]) -> None:
    for rollout in (r for group in groups for r in group.rollouts if r.truncated):
        rollout.loss_mask = np.zeros_like(rollout.loss_mask)


def _get_max_turn_length(rollout: Rollout) -> int:
    """Return the token count of the longest turn, since the length limit applies per turn."""
    spans = itertools.groupby(rollout.roles)
    return max((len(list(span)) for role, span in spans if role == GENERATED), default=0)


def assign_penalties(rollouts: list[Rollout], config: RunConfig, kl_coef: float) -> None:
    for rollout in rollouts:
        if rollout.logp_old is not None and rollout.logp_ref is not None:
            by_sampler = config.loss.old_logp == "sampler" and config.kl.placement != "loss"
            pair = (rollout.logp_sampler if by_sampler else rollout.logp_old, rollout.logp_ref)
            logp, logp_ref = (torch.tensor(values, dtype=torch.float64) for values in pair)
            divergence = kl.estimate_kl(
                logp, logp_ref, config.kl.estimator, config.kl.clamp
            ).numpy()
            rollout.kl_penalty = kl_coef * divergence if kl_coef else np.zeros(len(divergence))


@np.errstate(over="ignore", invalid="ignore")  # A non-finite update is skipped and reported.
def assign_advantages(groups: list[Group], config: RunConfig, scale: float = 1.0) -> None:
    """Set the advantages of the kept rollouts, from their scores, KL penalties and values."""
    settings = config.advantage
    rollouts = [rollout for group in groups for rollout in group.rollouts if rollout.kept]
    group_ids = np.array([g.group_id for g in groups for r in g.rollouts if r.kept])
    mask = _pad_field(rollouts, "loss_mask").astype(bool)
    penalties = np.where(mask, _pad_field(rollouts, "kl_penalty"), 0.0)
    scores = np.array([rollout.score for rollout in rollouts], np.float64)
    if config.kl.placement == "score":
        scores -= penalties.sum(axis=1)
    if config.kl.placement != "reward":
        penalties[:] = 0
    scores = advantages.center_scores(
        scores, group_ids, settings.baseline, settings.std, settings.std_eps
    )
    if config.reward.truncated_score is not None:
        scores[[rollout.truncated for rollout in rollouts]] = config.reward.truncated_score
    rewards = advantages.compute_token_rewards(scores, penalties, mask)
    values = _pad_field(rollouts, "value")
    estimates, returns = advantages.compute_gae(rewards, values, mask, settings.gamma, settings.lam)
    if settings.whiten in ("batch", "group"):
        partition_ids = group_ids if settings.whiten == "group" else np.zeros_like(group_ids)
        for partition_id in np.unique(partition_ids):
            tokens = mask & (partition_ids == partition_id)[:, None]
            estimates[tokens] = advantages.whiten_values(estimates[tokens], settings.whiten_std)
    for index, rollout in enumerate(rollouts):
        length = len(rollout.token_ids)
        # Use the store's precision, so that a replay gets identical values.
        rollout.advantage = (scale * estimates[index, :length]).astype(np.float32)
        if rollout.value is not None:
            rollout.value_target = returns[index, :length].astype(np.float32)


def _pad_field(rollouts: list[Rollout], field: str) -> np.ndarray:
    """Return `field` as [rollouts, tokens], with zeros for padding and missing values."""
    result = np.zeros((len(rollouts), max(len(rollout.token_ids) for rollout in rollouts)))
    for row, rollout in zip(result, rollouts, strict=True):
        if (values := getattr(rollout, field)) is not None:
            row[: len(values)] = values
    return result
