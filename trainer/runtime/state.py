"""The trainer's non-tensor state, and its random streams."""

import random
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
import torch

from trainer.algorithms.scores import ScoreStatistics


@dataclass
class TrainerState:
    """The same on every process. With the seed, the counters fix every random stream."""

    step: int = 0
    """Steps finished."""
    groups_drawn: int = 0
    """Position in the data, and the next group's id."""
    rollouts_drawn: int = 0
    updates_done: int = 0
    kl_coef: float = 0.0
    empty_steps: int = 0
    """Consecutive steps without an update."""
    scores: ScoreStatistics = field(default_factory=ScoreStatistics)
    reward_range: list[float] = field(default_factory=list)
    """The minimum and the maximum reward so far."""
    solved_streaks: dict[str, int] = field(default_factory=dict)
    """By prompt id, the consecutive groups in which every rollout had the maximum reward."""
    recent_norms: dict[str, list[float]] = field(default_factory=dict)
    """Each model's recent gradient norms, the baseline for spike detection."""


class RandomStream(IntEnum):
    """The numbers are part of the checkpoint format."""

    INIT = 0
    ORDER = 1
    PROMPT = 2
    TOKENS = 3
    MINIBATCH = 4
    GLOBAL = 5
    HOLDOUT = 6
    EVAL_PROMPT = 7
    EVAL_TOKENS = 8
    WARMUP = 9
    SHUFFLED_PASSAGES = 10


def create_rng(seed: int, stream: RandomStream, *keys: int) -> np.random.Generator:
    """Return a generator seeded by `seed`, `stream` and `keys`, independent of call order."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *keys)))


def seed_globals(seed: int, stream: RandomStream, *keys: int) -> None:
    """Seed the global generators, which weight initialization and reward functions use."""
    value = int(create_rng(seed, stream, *keys).integers(2**32))
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)
