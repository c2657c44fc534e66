"""Each slice's trend, and the parts of a change in the mean reward."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

import scipy  # It loads `special` on first use.

from store import Run

Status = Literal["regressing", "no clear change", "too little data", "improving"]
"""In the order of the listing: worst first."""
SUMMARY_SIGNALS = (
    *("reward", "eval_reward", "response_length", "truncated_fraction", "zero_advantage_fraction"),
    *("infrastructure_failure_fraction", "batch_fraction", "token_fraction", "time_fraction"),
)
_SHARES = ("batch_fraction", "token_fraction", "time_fraction")
_WINDOW_COUNT, _CURVE_POINTS, _MIN_STEPS, _SIGNIFICANCE = 5, 30, 3, 0.05
_STATUS_ORDER: tuple[Status, ...] = (
    "regressing",
    "no clear change",
    "too little data",
    "improving",
)
_BIN = "(step - $1) * $3 // ($2 - $1 + 1)"
_EXTENT = "SELECT min(step) AS first, max(step) AS last FROM slice_signals"
_WINDOWS = f"""
    SELECT slice, name, {_BIN} AS bin, avg(value) AS mean,
           coalesce(var_samp(least(greatest(value, -1e150), 1e150)), 0) AS variance,
           count(*) AS step_count, min(step) AS first_step, max(step) AS last_step
    FROM slice_signals WHERE name IN {(*SUMMARY_SIGNALS, "eval_reward_stderr")} AND isfinite(value)
    GROUP BY ALL ORDER BY bin"""
_WEIGHTED_REWARDS = f"""
    SELECT slice, {_BIN} AS bin, weighted_avg(r.value, n.value) AS mean, sum(n.value) AS rollouts
    FROM (FROM slice_signals WHERE name = 'reward' AND isfinite(value)) r
    JOIN (FROM slice_signals WHERE name = 'reward_count' AND value > 0) n USING (slice, step)
    GROUP BY ALL"""
_CURVES = f"""
    SELECT slice, name, list(step ORDER BY step) AS steps, list(mean ORDER BY step) AS means
    FROM (SELECT slice, name, max(step) AS step, avg(value) AS mean FROM slice_signals
          WHERE name IN ('reward', 'eval_reward') AND isfinite(value) GROUP BY slice, name, {_BIN})
    GROUP BY ALL"""


class _Window(NamedTuple):
    """One signal of one slice, in a fifth of the run's steps."""

    bin: int
    mean: float
    variance: float
    step_count: int
    first_step: int
    last_step: int
    rollout_count: float | None = None


_Windows = dict[str, list[_Window]]


@dataclass(frozen=True)
class SliceTrend:
    before: float
    after: float
    before_steps: tuple[int, int]
    after_steps: tuple[int, int]
    margin: float | None
    """The half-width of the change's 95% confidence interval. None if the noise is unknown."""
    direction: int
    """The sign of the change if it is significant among all slices, and otherwise 0."""

    @property
    def change(self) -> float:
        return self.after - self.before


@dataclass(frozen=True)
class SliceSummary:
    slice: str
    status: Status
    latest: dict[str, float]
    """The mean of each of `SUMMARY_SIGNALS` in the last window that has it."""
    trends: dict[str, SliceTrend]
    """From the first window to the last. For a reward that fell, from its best window."""
    curves: dict[str, tuple[list[int], list[float]]]
    """The steps and binned values of `reward` and `eval_reward`."""

    @property
    def leading_signal(self) -> str | None:
        """The reward signal that shows `status`."""
        names = [name for name in ("reward", "eval_reward") if name in self.trends]
        sign = -1 if self.status == "regressing" else 1
        return max(names, key=lambda name: self.trends[name].direction == sign, default=None)


@dataclass(frozen=True)
class RewardDecomposition:
    """The change of the mean reward over all slices, which is `within` plus `mixture`."""

    before: float
    after: float
    before_steps: tuple[int, int]
    after_steps: tuple[int, int]
    within: float
    """The change at a constant mixture: the mean of both windows' mixtures."""
    mixture: float
    """The change at constant rewards. It includes slices that occur in only one window."""
    within_by_slice: dict[str, float]


@dataclass(frozen=True)
class SliceReport:
    slices: list[SliceSummary]
    """Worst first."""
    decomposition: RewardDecomposition | None

    @property
    def regressing(self) -> list[SliceSummary]:
        return [summary for summary in self.slices if summary.status == "regressing"]


def summarize_slices(run: Run) -> SliceReport:
    """Compare each slice's first and last fifth of the steps of `run`."""
    windows: defaultdict[str, _Windows] = defaultdict(lambda: defaultdict(list))
    curves: defaultdict[str, dict[str, tuple[list[int], list[float]]]] = defaultdict(dict)
    with run.snapshot():
        extent = list(run.rows(_EXTENT)[0].values())
        if None in extent:
            return SliceReport([], None)
        weighted_rewards = {
            (row["slice"], "reward", row["bin"]): {
                "mean": row["mean"],
                "rollout_count": row["rollouts"],
            }
            for row in run.rows(_WEIGHTED_REWARDS, [*extent, _WINDOW_COUNT])
        }
        for row in run.rows(_WINDOWS, [*extent, _WINDOW_COUNT]):
            name, signal = row.pop("slice"), row.pop("name")
            row |= weighted_rewards.get((name, signal, row["bin"]), {})
            windows[name][signal].append(_Window(**row))
        for row in run.rows(_CURVES, [*extent, _CURVE_POINTS]):
            curves[row["slice"]][row["name"]] = row["steps"], row["means"]
    _normalize_shares(windows)
    summaries = [
        _summarize_slice(name, signals, curves[name], len(windows))
        for name, signals in windows.items()
    ]
    return SliceReport(sorted(summaries, key=_rank_summary), _decompose_reward(windows))


def _normalize_shares(windows: dict[str, _Windows]) -> None:
    """Average each share over all steps of a window, since it is 0 where the slice is absent."""
    for name in _SHARES:
        totals: defaultdict[int, float] = defaultdict(float)
        for signals in windows.values():
            for window in signals.get(name, ()):
                totals[window.bin] += window.mean * window.step_count
        for signals in windows.values():
            if name in signals:
                by_bin = {window.bin: window for window in signals[name]}
                absent = signals[name][-1]._replace(mean=0.0)
                signals[name] = [
                    (window := by_bin.get(index, absent))._replace(
                        bin=index, mean=window.mean * window.step_count / (totals[index] or 1)
                    )
                    for index in sorted(totals)
                ]


def _summarize_slice(
    name: str, signals: _Windows, curves: dict[str, tuple[list[int], list[float]]], slice_count: int
) -> SliceSummary:
    latest, trends = {}, {}
    for signal in (signal for signal in SUMMARY_SIGNALS if signal in signals):
        latest[signal] = signals[signal][-1].mean
        errors = {w.bin: w.mean for w in signals.get(f"{signal}_stderr", ())}
        if len(signals[signal]) > 1:
            trends[signal] = _compute_trend(signal, signals[signal], errors, slice_count)
    rewards = [trends[signal] for signal in ("reward", "eval_reward") if signal in trends]
    directions = {trend.direction for trend in rewards if trend.margin is not None}
    status: Status = "no clear change" if directions else "too little data"
    if directions - {0}:
        status = "regressing" if -1 in directions else "improving"
    return SliceSummary(name, status, latest, trends, curves)


def _compute_trend(
    signal: str, windows: list[_Window], errors: dict[int, float], slice_count: int
) -> SliceTrend:
    """`errors` are standard errors by window, which repeated evaluations do not reduce."""
    freedom = sum(window.step_count - 1 for window in windows)
    pooled_variance = sum(w.variance * (w.step_count - 1) for w in windows) / max(freedom, 1)

    def compare_with(before: _Window) -> SliceTrend:
        after, margin, direction = windows[-1], None, 0
        pair, error, degrees = (before, after), None, freedom
        if all(window.bin in errors for window in pair):
            error, degrees = math.hypot(*(errors[window.bin] for window in pair)), 10
        elif freedom >= 2 * (_MIN_STEPS - 1):
            error = math.sqrt(sum(max(w.variance, pooled_variance) / w.step_count for w in pair))
        if error is not None:
            # Bonferroni's correction, for both rewards and every earlier window of every slice.
            level = _SIGNIFICANCE / (2 * slice_count * (len(windows) - 1))
            margin, threshold = (
                -error * float(scipy.special.stdtrit(degrees, p / 2))
                for p in (_SIGNIFICANCE, level)
            )
            change = after.mean - before.mean
            if abs(change) > max(threshold, 1e-9):
                direction = 1 if change > 0 else -1
        steps = [(window.first_step, window.last_step) for window in pair]
        return SliceTrend(before.mean, after.mean, steps[0], steps[1], margin, direction)

    if signal.endswith("reward"):
        decline = compare_with(max(windows[:-1], key=lambda window: window.mean))
        if decline.direction < 0:
            return decline
    return compare_with(windows[0])


def _rank_summary(summary: SliceSummary) -> tuple[int, float, str]:
    """Rank by status, and then by the relative size of a decline, or by the latest reward."""
    signal = summary.leading_signal
    value = summary.latest.get("reward", summary.latest.get("eval_reward", math.inf))
    if signal and summary.status in ("regressing", "too little data"):
        trend = summary.trends[signal]
        value = trend.change / (max(abs(trend.before), abs(trend.after)) or 1)
    return _STATUS_ORDER.index(summary.status), value, summary.slice


def _decompose_reward(windows: dict[str, _Windows]) -> RewardDecomposition | None:
    rewards = {
        name: {window.bin: window for window in signals.get("reward", ()) if window.rollout_count}
        for name, signals in windows.items()
    }
    bins = sorted({index for by_bin in rewards.values() for index in by_bin})
    if len(bins) < 2:
        return None
    ends = [
        {name: by_bin[index] for name, by_bin in rewards.items() if index in by_bin}
        for index in (bins[0], bins[-1])
    ]
    weights, means, steps = [], [], []
    for end in ends:
        total = sum(window.rollout_count or 0 for window in end.values())
        weights.append({name: (w.rollout_count or 0) / total for name, w in end.items()})
        means.append(sum(weights[-1][name] * window.mean for name, window in end.items()))
        steps.append(
            (min(w.first_step for w in end.values()), max(w.last_step for w in end.values()))
        )
    within_by_slice = {
        name: (weights[0][name] + weights[1][name]) / 2 * (ends[1][name].mean - ends[0][name].mean)
        for name in ends[0]
        if name in ends[1]
    }
    within = sum(within_by_slice.values())
    mixture = means[1] - means[0] - within
    return RewardDecomposition(
        means[0], means[1], steps[0], steps[1], within, mixture, within_by_slice
    )
