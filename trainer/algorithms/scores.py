"""Conversion of task rewards to training scores."""

from dataclasses import dataclass

import numpy as np

from trainer.config.rollout_settings import RewardSettings


@dataclass
class ScoreStatistics:
    """Running moments of all scores so far, and the first batch's std."""

    count: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0
    first_std: float | None = None

    @property
    def std(self) -> float:
        return (self.squared_deviations / (self.count - 1)) ** 0.5 if self.count > 1 else 0.0

    @np.errstate(over="ignore", invalid="ignore")  # The update is then skipped and reported.
    def add_scores(self, scores: np.ndarray) -> None:
        """Add `scores` with Chan's pairwise update."""
        total, shift = self.count + len(scores), float(scores.mean()) - self.mean
        batch_squared_deviations = float(scores.var()) * len(scores)
        self.squared_deviations += (
            batch_squared_deviations + shift * shift * self.count * len(scores) / total
        )
        self.mean += shift * len(scores) / total
        self.count = total
        if self.first_std is None and np.ptp(scores) > 0:
            self.first_std = float(scores.std(ddof=1))


def compute_overlong_penalties(
    lengths: np.ndarray, max_length: int, settings: RewardSettings
) -> np.ndarray:
    if settings.overlong_tokens is None:
        return np.zeros(len(lengths))
    excess = np.maximum(0, lengths - (max_length - settings.overlong_tokens))
    return settings.overlong_penalty * excess / settings.overlong_tokens


def compute_scores(
    rewards: np.ndarray, settings: RewardSettings, statistics: ScoreStatistics
) -> np.ndarray:
    """Return the scores of `rewards`, and add them to `statistics`.

    Normalization starts once the standard deviation is nonzero.
    """
    scores = (rewards + settings.bias) * settings.scale
    if settings.clip is not None:
        scores = scores.clip(-settings.clip, settings.clip)
    statistics.add_scores(scores)
    if settings.normalize == "running" and statistics.std > 1e-12:
        return scores / statistics.std
    if settings.normalize == "reference":
        return scores / (settings.reference_std or statistics.first_std or 1.0)
    return scores
