"""Baselines, GAE and whitening. Token arrays are [rollouts, tokens]; others are [rollouts]."""

import math

import numpy as np


def center_scores(
    scores: np.ndarray, group_ids: np.ndarray, baseline: str, std: str, eps: float
) -> np.ndarray:
    """Subtract `baseline` from `scores`, and divide by the sample std that `std` selects.

    A group of one rollout is its own baseline.
    """
    centered_values = scores.astype(np.float64)
    for group_id in np.unique(group_ids):
        members = group_ids == group_id
        group_scores, size = scores[members], int(members.sum())
        if baseline in ("group", "leave_one_out"):
            # Shifting first makes equal scores cancel exactly.
            deviation = (group_scores - group_scores[0]) - (group_scores - group_scores[0]).mean()
            leave_out = baseline == "leave_one_out" and size > 1
            centered_values[members] = deviation * size / (size - 1) if leave_out else deviation
        elif baseline == "batch":
            centered_values[members] = group_scores - scores.mean()
        if std != "none":
            sample = group_scores if std == "group" else scores
            if len(sample) > 1 and (divisor := sample.std(ddof=1) + eps) != 0:
                centered_values[members] /= divisor
    return centered_values


def compute_token_rewards(
    scores: np.ndarray, penalties: np.ndarray, mask: np.ndarray
) -> np.ndarray:
    """Return per-token rewards: `-penalties`, plus the score at the last token in `mask`."""
    rewards = np.where(mask, -penalties, 0.0)
    last_indices = mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1)
    rewards[np.arange(len(scores)), last_indices] += scores * mask.any(axis=1)
    return rewards


def compute_gae(
    rewards: np.ndarray, values: np.ndarray, mask: np.ndarray, gamma: float, lam: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return GAE advantages and returns. Tokens outside `mask` are skipped, not discounted."""
    advantages = np.zeros(rewards.shape)
    next_value, next_advantage = np.zeros((2, len(rewards)))
    for t in reversed(range(rewards.shape[1])):
        delta = rewards[:, t] + gamma * next_value - values[:, t]
        advantage = delta + gamma * lam * next_advantage
        next_value = np.where(mask[:, t], values[:, t], next_value)
        next_advantage = np.where(mask[:, t], advantage, next_advantage)
        advantages[:, t] = np.where(mask[:, t], advantage, 0.0)
    return advantages, np.where(mask, advantages + values, 0.0)


def whiten_values(values: np.ndarray, std: str) -> np.ndarray:
    """Normalize `values` to mean 0 and variance 1. `std` is `sample` or `population`."""
    if len(values) < 2:
        return np.zeros(len(values))
    centered_values = values - values.mean()
    if std == "sample":
        return centered_values / np.sqrt(values.var(ddof=1) + 1e-8)
    return centered_values / (values.std() + 1e-5)


def compute_loss_scale(kept_count: int, total_count: int, scaling: str) -> float:
    """Return the advantage scale when `kept_count` of `total_count` groups pass the filter."""
    return {
        "none": 1.0,
        "linear": kept_count / total_count,
        "sqrt": math.sqrt(kept_count / total_count),
    }[scaling]
