"""The failures and rewards of independent runs, over the steps that all of them cover."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from diagnosis import statistics
from diagnosis.failure_criteria import FailureCriterion
from diagnosis.statistics import MeanDifference
from workbench.experiments.decision import evaluate_failure, is_reward_unchanged
from workbench.experiments.graders import find_grader_difference
from workbench.experiments.independent_runs import IndependentRun, list_changed_settings

_OTHER_REWARD = re.compile(r"^(?!.*kl).*(reward|(train|val)_files|dataset)")
_VALIDATION_DATA = ("data.eval_", "data.holdout", "eval.prompts")
_SCALE_SIGNALS = ("reward", "reward_std", "group_reward_std", "reward_max", "reward_min")
_MIN_RUNS_FOR_STD = 3
_SCALE_STANDARD_ERRORS = 4
"""Standard errors by which initial rewards must differ to count as differently scaled."""
_NOISE_POINTS = 4


@dataclass(frozen=True)
class RunFailures:
    """The failure criterion of one run's finding, applied to every run."""

    rule: str
    measure: FailureCriterion
    onsets: list[int | None]
    """The step at which each run first fails, if it ever does."""
    unmeasured: list[bool]
    end: int
    """The last step up to which every run's result is known."""

    def has_failed(self, run: int) -> bool:
        return (onset := self.onsets[run]) is not None and onset <= self.end

    def count_failures(self, control: Iterable[int], fix: Iterable[int]) -> tuple[int, int]:
        """Return the failure counts of `control` and `fix`.

        A missing signal counts against the fix.
        """
        fix_failures = sum(self.has_failed(run) or self.unmeasured[run] for run in fix)
        return sum(map(self.has_failed, control)), fix_failures

    def format_condition(self) -> str:
        return "it crashes" if self.rule == "crash" else self.measure.format_condition()


def evaluate_runs(
    model: IndependentRun, runs: Sequence[IndependentRun], start: int
) -> RunFailures | None:
    """Apply the criterion of the main finding of `model` to `runs`, regardless of their side."""
    if not (model.rule and (measure := model.measure)):
        return None
    onsets, unmeasured_flags = list[int | None](), list[bool]()
    for run in runs:
        if model.rule == "crash":
            onsets.append(run.last_step if run.crashed or run.diverged else None)
            unmeasured_flags.append(False)
            continue
        series = run.get_signal(measure.signal, start)
        other_unit = measure.signal == "kl_token" and run.kl_estimator != model.kl_estimator
        onset = None if other_unit else evaluate_failure(measure, run.signals, start).onset_step
        onsets.append(run.last_step if onset is None and run.diverged else onset)
        unmeasured_flags.append(onsets[-1] is None and (other_unit or _stops_early(series, run)))
    ends = [run.last_step for run, onset in zip(runs, onsets, strict=True) if onset is None]
    end = min(ends, default=max(run.last_step for run in runs))
    return RunFailures(model.rule, measure, onsets, unmeasured_flags, end)


def _stops_early(series: pd.Series, run: IndependentRun) -> bool:
    if series.empty:
        return True
    stride = max(np.diff(series.index), default=series.index[0] - run.start_step)
    return bool(run.last_step - series.index[-1] > 2 * stride)


def select_criterion(
    control: Sequence[int], runs: Sequence[IndependentRun], measures: Sequence[RunFailures | None]
) -> tuple[str | None, RunFailures | None]:
    """Return the controls' most common main finding, and its criterion that most of them fail."""
    rules = Counter(rule for run in control if (rule := runs[run].rule))
    if not rules:
        return None, None

    def compute_rank(run: int) -> tuple[int, int, str]:
        run_failures = measures[run]
        failure_count = sum(map(run_failures.has_failed, control)) if run_failures else 0
        return rules[runs[run].rule or ""], failure_count, runs[run].digest

    best_run = max((run for run in control if runs[run].rule), key=compute_rank)
    return runs[best_run].rule, measures[best_run]


@dataclass(frozen=True)
class RunRewards:
    signal: str
    """The validation reward if every run has one, and otherwise the training reward."""
    curves: list[pd.Series]
    finals: list[float]
    """The mean of each curve's last quarter."""
    end: int


def collect_rewards(runs: Sequence[IndependentRun], start: int) -> RunRewards | None:
    """Return the rewards of `runs` after `start`, up to the end of the shortest uncrashed run."""
    for name in ("eval_reward", "reward"):
        # An evaluation at the start is of the weights that the run began with.
        curves = [
            run.signals[name].loc[start + (name == "reward") :].loc[np.isfinite]
            for run in runs
            if name in run.signals
        ]
        if len(curves) < len(runs) or any(curve.empty for curve in curves):
            continue
        lasts = [int(curve.index[-1]) for curve in curves]
        completed_last_steps = [
            n for n, r in zip(lasts, runs, strict=True) if not (r.diverged or r.crashed)
        ]
        end = min(completed_last_steps or lasts)
        curves = [curve.loc[:end] for curve in curves]
        if all(len(curve) > (name == "eval_reward") for curve in curves):
            return RunRewards(
                name, curves, [float(_get_last_quarter(c).mean()) for c in curves], end
            )
    return None


def _get_last_quarter(curve: pd.Series) -> pd.Series:
    return curve.loc[curve.index[-1] - (curve.index[-1] - curve.index[0]) // 4 :]


def compute_gain(curve: pd.Series, to_best: bool = False) -> MeanDifference:
    """Return the change of `curve` from its first steps to its last or its best quarter."""
    first, late = curve.iloc[: max(1, len(curve) // 8)], _get_last_quarter(curve)
    if to_best:
        end = int(np.nanargmax(curve.rolling(len(late)).mean())) + 1
        late = curve.iloc[end - len(late) : end]
    return statistics.compare_means(first, late, _estimate_noise(curve), len(curve))


def compute_gap(control: pd.Series, fix: pd.Series) -> MeanDifference:
    """Return the difference between the last quarters of `control` and `fix`, with its error."""
    late_control, late_fix = _get_last_quarter(control), _get_last_quarter(fix)
    error = math.hypot(
        _estimate_noise(control) / len(late_control) ** 0.5,
        _estimate_noise(fix) / len(late_fix) ** 0.5,
    )
    difference = statistics.compare_means(late_control, late_fix, 0, min(len(control), len(fix)))
    return difference._replace(error=error)


def _estimate_noise(curve: pd.Series) -> float:
    return statistics.estimate_long_run_std(curve) if len(curve) >= _NOISE_POINTS else math.inf


def explain_scale_difference(
    control: Sequence[IndependentRun],
    fix: Sequence[IndependentRun],
    changed: dict[str, object],
    signal: str,
) -> str | None:
    """Why the two sides' values of the reward `signal` cannot be compared, if they cannot."""
    is_native, runs = all(run.source == "rollscope" for run in fix), [*control, *fix]
    evaluators = {run.grader.evaluation_code_hash for run in runs}
    if signal == "eval_reward" and any(key.startswith(_VALIDATION_DATA) for key in changed):
        return "Its validation prompts differ from the controls'"
    if signal == "eval_reward" and evaluators != {None}:
        if len(evaluators) > 1:
            return "The runs differ in eval.reward or in its code"
        if is_reward_unchanged(changed, True):
            return None
    if (
        not is_reward_unchanged(changed, False)
        if is_native
        else any(map(_OTHER_REWARD.match, changed))
    ):
        return "It changes the reward or the task"
    components = [
        {name for run in side for name in run.signals if name.startswith("reward/")}
        for side in (control, fix)
    ]
    if all(components) and components[0] != components[1]:
        return "Its reward has different components from the controls'"
    control_graders, fix_graders = ([run.grader for run in side] for side in (control, fix))
    if difference := find_grader_difference(
        control_graders, fix_graders, list_changed_settings(runs)
    ):
        return difference
    differences = (_compare_first_values(control, fix, name) for name in _SCALE_SIGNALS)
    return next(filter(None, differences), None)


def _compare_first_values(
    control: Sequence[IndependentRun], fix: Sequence[IndependentRun], signal: str
) -> str | None:
    """Both sides start from one policy, so a difference in their first step is the grader's."""
    start = max(run.start_step for run in (*control, *fix))
    sides = [[run.get_signal(signal, start).loc[np.isfinite] for run in s] for s in (control, fix)]
    if any(curve.empty for side in sides for curve in side):
        return None
    firsts = [np.array([curve.iloc[0] for curve in side]) for side in sides]
    noises = [max(np.median([_estimate_noise(curve) for curve in side]), 1e-9) for side in sides]
    if min(map(len, firsts)) >= _MIN_RUNS_FOR_STD:  # A curve is noisier once its reward has risen.
        pooled_std = math.sqrt(sum(first.var(ddof=1) for first in firsts) / 2)
        noises = [min(noise, max(pooled_std, 1e-9)) for noise in noises]
    error = math.hypot(*(n / len(f) ** 0.5 for n, f in zip(noises, firsts, strict=True)))
    apart = firsts[0].max() < firsts[1].min() or firsts[1].max() < firsts[0].min()
    if apart and abs(firsts[0].mean() - firsts[1].mean()) > _SCALE_STANDARD_ERRORS * error:
        control_start, fix_start = (f"{first.mean():.3g}" for first in firsts)
        return (
            f"Its {signal} starts at {fix_start} and the controls' at {control_start}, "
            "which suggests a different scale"
        )
    return None
