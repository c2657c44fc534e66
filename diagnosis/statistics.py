"""Statistical tests of a series against its measured noise, which adapt to any batch size."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy  # It loads `stats`, which is slow, on first use.

from diagnosis.series import format_step_range

_BLOCKS, _MAX_POINTS = 20, 120
_CONFIDENCE = 0.95


class MeanDifference(NamedTuple):
    """The difference between the means of two windows of a series."""

    before: float
    after: float
    error: float
    """The standard error of `change`."""
    points: int
    before_steps: str
    after_steps: str
    """The step range of each window, as text."""

    @property
    def change(self) -> float:
        return self.after - self.before

    @property
    def margin(self) -> float:
        """The half-width of the 95% confidence interval of `change`."""
        freedom = max(2, min(self.points, _BLOCKS) - 2)
        return self.error * float(scipy.special.stdtrit(freedom, (1 + _CONFIDENCE) / 2))

    def format_interval(self) -> str:
        """Return the bounds of the 95% confidence interval of `change`, as text."""
        digits = max(0, 1 - math.floor(math.log10(self.margin))) if self.margin > 1e-6 else 3
        low, high = self.change - self.margin, self.change + self.margin
        return f"[{low:+.{digits}f}, {high:+.{digits}f}]"

    def get_sign(self, margins: float) -> int:
        """Return the sign of `change` if it exceeds `margins` half-widths, and otherwise 0."""
        return int(np.sign(self.change)) if abs(self.change) > margins * self.margin else 0


def estimate_long_run_std(series: pd.Series) -> float:
    """Estimate the long-run std of `series`, for the error of a mean under autocorrelation.

    It applies batch means to successive differences, so that neither a trend nor one jump counts as
    noise.
    """
    values = series.to_numpy(float)
    size = max(1, len(values) // _BLOCKS)
    return max(
        _estimate_std_from_differences(values),
        _estimate_std_from_differences(compute_block_means(values, size)) * size**0.5,
    )


def compute_block_means(values: np.ndarray, size: int) -> np.ndarray:
    return values[len(values) % size :].reshape(-1, size).mean(axis=1)


def _estimate_std_from_differences(values: np.ndarray) -> float:
    if len(values) < 3:
        return 0.0
    jumps = np.sort(np.abs(np.diff(values) - np.median(np.diff(values))))
    outlier_count = 1 if len(jumps) > 3 else 0
    retained_jumps = jumps[: len(jumps) - outlier_count]
    return float(
        np.sqrt((retained_jumps**2).sum() / (2 * max(1, len(retained_jumps) - 1 - outlier_count)))
    )


def compare_means(before: pd.Series, after: pd.Series, std: float, points: int) -> MeanDifference:
    error = std * (1 / len(before) + 1 / len(after)) ** 0.5
    return MeanDifference(
        float(before.mean()),
        float(after.mean()),
        error,
        points,
        format_step_range(before),
        format_step_range(after),
    )


def run_trend_test(series: pd.Series) -> tuple[float, float]:
    """Return the Mann-Kendall tau and p-value of the nearly independent block means of `series`."""
    means = compute_block_means(series.to_numpy(float), max(1, len(series) // _BLOCKS))
    if len(means) < 4 or np.ptp(means) == 0:
        return 0.0, 1.0
    tau, p_value = scipy.stats.kendalltau(np.arange(len(means)), means)
    return float(tau), float(p_value)  # pyright: ignore[reportArgumentType]


def find_change_point(series: pd.Series) -> int:
    """Return the first step after the single level shift that best fits `series`."""
    import ruptures

    size = max(1, len(series) // _MAX_POINTS)
    means = compute_block_means(series.to_numpy(float), size)
    if len(means) < 3:
        return int(series.index[-1])
    cut = ruptures.Binseg(min_size=1, jump=1).fit(means).predict(n_bkps=1)[0]
    return int(series.index.to_numpy()[len(series) % size + cut * size])
