"""Synthetic GRPO steps. Every value has a full mantissa, so compression is realistic."""

import math
import string
from functools import cache
from typing import Any

import numpy as np

from rollscope.records import GENERATED, PADDING, Group, Rollout, StepRecord, Update

GROUP_SIZE = 8
_VOCABULARY = 50_000
_PROMPT_TOKENS = 80
_KL_COEF = 0.04
_PHASES = {"generate": 40.0, "reward": 3.0, "reference": 6.0, "old_policy": 6.0, "update": 18.0}
_BASELINES = {
    **{"reward": 0.5, "reward_std": 0.5, "reward_kept": 0.5, "kl": 3.0, "kl_stderr": 0.5},
    **{"kl_k2": 4.0, "kl_k3": 4.0, "sampler_gap": 0.02, "sampler_gap_abs": 0.004, "entropy": 0.8},
    **{"grad_norm": 0.6, "response_length": 580.0, "truncated_fraction": 0.02, "loss": 0.05},
    **{"zero_advantage_fraction": 0.1, "kept_fraction": 0.9, "policy_loss": 0.01, "lr": 1e-6},
    **{"clip_fraction": 0.01, "approx_kl_old": 1e-4, "kl_coef": _KL_COEF, "sync_seconds": 1.0},
    **{"step_seconds": 73.0, "rollout_seconds": 43.0, "peak_memory_bytes": 4e10},
}


def make_curves(steps: int, seed: int) -> dict[str, np.ndarray]:
    """Return a healthy run's signals, each with 5% lognormal noise around its baseline."""
    random = np.random.default_rng(seed)
    return {
        name: baseline * random.lognormal(0, 0.05, steps) for name, baseline in _BASELINES.items()
    }


def make_step(step: int, groups: int, tokens: int, faulty: bool = False) -> StepRecord:
    """Return a step of exactly `tokens` tokens. A `faulty` step scores padding."""
    random = np.random.default_rng([step, groups, tokens])
    count = groups * GROUP_SIZE
    weights = random.lognormal(0, 0.5, count)
    lengths = 1 + random.multinomial(tokens - count, weights / weights.sum())
    group_records = [
        _make_group(random, step, step * groups + index, group_lengths, faulty)
        for index, group_lengths in enumerate(lengths.reshape(groups, GROUP_SIZE))
    ]
    rollouts = [rollout for group in group_records for rollout in group.rollouts]
    signals: dict[str, Any] = {name: float(v[0]) for name, v in make_curves(1, step).items()}
    signals["reward"] = float(
        np.mean([reward for group in group_records for reward in group.rewards])
    )
    signals["kl"] = _compute_mean_difference(rollouts, "logp_old", "logp_ref")
    signals["sampler_gap"] = _compute_mean_difference(rollouts, "logp_sampler", "logp_old")
    update = Update(0, "policy", signals["loss"], signals["grad_norm"], 1e-6, tokens=tokens)
    update.rollout_ids = [rollout.rollout_id for rollout in rollouts]
    update.layer_norms = {f"layers.{n}": float(random.lognormal(-2, 0.3)) for n in range(32)}
    timings = {name: seconds * random.lognormal(0, 0.05) for name, seconds in _PHASES.items()}
    return StepRecord(step, group_records, [], [update], dict(signals), signals, timings)


def _compute_mean_difference(rollouts: list[Rollout], first: str, second: str) -> float:
    return float(np.mean([(getattr(r, first) - getattr(r, second)).sum() for r in rollouts]))


def _make_group(
    random: np.random.Generator, step: int, group_id: int, lengths: np.ndarray, faulty: bool
) -> Group:
    rewards = (random.random(GROUP_SIZE) < random.beta(3, 3)).astype(float)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    rollouts = []
    for index, length in enumerate(lengths):
        rollout = make_rollout(random, group_id * GROUP_SIZE + index, step, int(length), faulty)
        rollout.reward = rollout.score = float(rewards[index])
        rollout.advantage = np.full(length, advantages[index], np.float32)
        rollouts.append(rollout)
    ids, texts = _sample_tokens(random, _PROMPT_TOKENS)
    return Group(
        group_id, f"{random.integers(20_000):012x}", "".join(texts), ids.tolist(), rollouts
    )


def make_rollout(
    random: np.random.Generator, rollout_id: int, step: int, length: int, faulty: bool = False
) -> Rollout:
    ids, texts = _sample_tokens(random, length)
    entropy = random.gamma(0.6, 1.3, length)
    old = -entropy * random.exponential(1, length)
    # The reference differs most at high entropy, with heavy tails.
    ref = -np.abs(old - 0.01 - 0.08 * np.sqrt(entropy) * random.standard_t(4, length))
    sampler = old * random.lognormal(0, 0.005, length)
    padding_count = min(int(random.integers(1, 12)), length - 1) if faulty else 0
    if padding_count:
        ids[-padding_count:], texts[-padding_count:], sampler[-padding_count:] = (
            0,
            ["<pad>"] * padding_count,
            0.0,
        )
        old[-padding_count:] = ref[-padding_count:] - random.gamma(4, 1.5, padding_count)
    old, ref = old.astype(np.float32), ref.astype(np.float32)
    return Rollout(
        rollout_id,
        ids,
        [GENERATED] * (length - padding_count) + [PADDING] * padding_count,
        np.ones(length, bool),
        "stop",
        step - 1,
        response="".join(texts[: length - padding_count]),
        token_texts=texts,
        logp_sampler=sampler.astype(np.float32),
        logp_old=old,
        logp_ref=ref,
        entropy=entropy.astype(np.float32),
        kl_penalty=_KL_COEF * (old - ref),
        sampler_temperature=1.0,
        trainer_temperature=1.0,
        generation_seconds=length * 2.7e-4,
        reward_seconds=float(random.lognormal(-4.5, 0.3)),
    )


def _sample_tokens(random: np.random.Generator, count: int) -> tuple[np.ndarray, list[str]]:
    """Sample independent Zipf-distributed tokens, which compress worse than language."""
    ranks = np.exp(random.random(count) * math.log(_VOCABULARY)).astype(np.int64)
    ids, texts = _build_vocabulary()
    return ids[ranks], texts[ranks].tolist()


@cache
def _build_vocabulary() -> tuple[np.ndarray, np.ndarray]:
    random, letters = np.random.default_rng(0), np.array(list(string.ascii_lowercase))
    sizes = 1 + random.poisson(0.45 * np.log(np.arange(_VOCABULARY) + 2))
    texts = [" " + "".join(letters[random.integers(26, size=size)]) for size in sizes]
    return 1 + random.permutation(_VOCABULARY), np.array(texts, object)
