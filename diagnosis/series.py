"""Baselines, intervals and onsets of a series indexed by step."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

_MIN_BASELINE_STEPS = 6


def find_intervals(flags: pd.Series, min_length: int = 1) -> list[tuple[int, int]]:
    """Return the first and last step of each interval of at least `min_length` true `flags`."""
    edges = np.diff(np.concatenate([[0], flags.to_numpy(dtype=int), [0]]))
    pairs = zip(np.flatnonzero(edges == 1), np.flatnonzero(edges == -1), strict=True)
    steps = flags.index.to_numpy()
    return [(int(steps[a]), int(steps[b - 1])) for a, b in pairs if b - a >= min_length]


def find_peak_step(series: pd.Series) -> int:
    return int(series.index.to_numpy()[series.to_numpy().argmax()])


def find_interval_start(flags: pd.Series, step: int) -> int:
    """Return the start of the interval of true `flags` containing `step`, or else `step`."""
    return next((first for first, last in find_intervals(flags) if first <= step <= last), step)


def select_steps(series: pd.Series, first: int, last: int) -> pd.Series:
    return series.loc[(series.index >= first) & (series.index <= last)]


def count_missing_initial_steps(steps: pd.Index) -> int:
    """Return the number of steps missing before `steps`, allowing for a logging interval."""
    if steps.empty:
        return 0
    return max(0, int(steps[0] - max(np.diff(steps[:3]), default=steps[0])))


def format_step_range(series: pd.Series) -> str:
    """Return the step range of `series` as text."""
    if series.empty:
        return "no steps"
    first, last = series.index[0], series.index[-1]
    return f"step {first}" if first == last else f"steps {first} to {last}"


def compute_rolling_median(series: pd.Series, window: int = 3) -> pd.Series:
    """Return the rolling median of `series` over `window` values, which ignores isolated spikes."""
    return series.rolling(window).median().dropna()


def select_window(series: pd.Series) -> int:
    """Return a smoothing window that grows with `series`, as long runs have more outliers."""
    return min(15, max(3, len(series) // 30))


def compute_baseline(series: pd.Series, highest: bool = False) -> pd.Series:
    """Return the running minimum (maximum if `highest`) of the expanding median of `series`.

    A gradual drift cannot move this baseline. The first few medians are too noisy to enter the
    minimum.
    """
    medians = series.expanding().median()
    is_settled = np.arange(len(medians)) >= _MIN_BASELINE_STEPS
    settled_medians = medians.where(is_settled)
    return (settled_medians.cummax() if highest else settled_medians.cummin()).where(
        is_settled, medians
    )


def estimate_noise_std(series: pd.Series) -> float:
    """Estimate the step-to-step std of `series` from its differences, without the largest 10%."""
    jumps = series.diff().abs().dropna()
    if jumps.empty:
        return 0.0
    # For Gaussian noise, the trimmed mean is 0.93 standard deviations.
    return float(jumps.loc[jumps <= jumps.quantile(0.9, interpolation="higher")].mean() / 0.93)


def detect_trend(series: pd.Series) -> int:
    """Compare the last quarter of `series` to the first: 1 or -1 if significant, else 0."""
    size = max(2, len(series) // 4)
    if len(series) < 2 * size:
        return 0
    change = series.iloc[-size:].mean() - series.iloc[:size].mean()
    return (
        int(np.sign(change))
        if abs(change) > 3 * estimate_noise_std(series) * (2 / size) ** 0.5
        else 0
    )


@dataclass(frozen=True)
class Drift:
    onset: int
    last: int
    """The last step at which it is still flagged."""
    before: float
    extreme: float
    """Of the three-step median, so single steps may lie beyond it."""
    recovered: bool


def detect_drift(series: pd.Series, flags: pd.Series, baseline: pd.Series) -> Drift | None:
    """Describe the drift of `series` from `baseline` up to `flags`, ignoring earlier transients.

    The onset is where `series` last left the baseline by 40% of the move up to the first flag.
    """
    if not flags.any():
        return None
    episodes = find_intervals(flags)
    longest, last = max(end - start for start, end in episodes), episodes[-1][1]
    first = next(start for start, end in episodes if end - start >= longest / 3)
    before, smooth = float(baseline.loc[first]), series.rolling(3, min_periods=1).median()
    displacement = smooth.loc[first] - before
    direction = 1 if displacement >= 0 else -1
    away = direction * (series.loc[:first] - before) > 0.4 * abs(displacement)
    # A single step back inside the band does not end an interval.
    away |= away.shift(1, fill_value=False) & away.shift(-1, fill_value=False)
    onset = next((start for start, _ in reversed(find_intervals(away))), first)
    extreme = direction * (direction * select_steps(smooth, first, last)).max()
    return Drift(onset, last, before, float(extreme), recovered=last < flags.index[-1])
