"""Independently trained runs, reduced to the data that a verdict needs."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from diagnosis.analyses import progress
from diagnosis.evidence import Evidence
from diagnosis.failure_criteria import FailureCriterion
from diagnosis.rules import BY_NAME
from diagnosis.series import count_missing_initial_steps
from rollscope import InputError
from store import Run
from trainer.config import flatten_config
from workbench.analysis.fault_fixes import diagnose_with_fault_fixes
from workbench.experiments.graders import GraderEvidence, read_grader_evidence
from workbench.jobs import job_set

_TRACED = ("reward", "grad_norm", "kl", "kl_token", "entropy", "loss", "response_length")
_BY_REWARD = ("no-learning",)
_DISTINCT_VALUES = 3
"""Series that agree on fewer distinct values may agree by chance."""
_IGNORED_SETTINGS = re.compile(
    r"seed|(^|[._])(dir|(run|experiment|exp|project|trial)_name|port|resume\w*|hub_\w+)$"
    r"|^(steps|max_steps|trainer\.total_training_steps|name|recipe)$|^(wandb|_wandb)\b"
    r"|(save|ckpt|output|log)_path$|total_training_steps$"
)


@dataclass(frozen=True)
class IndependentRun:
    label: str
    """The run's path, for messages only."""
    signals: dict[str, pd.Series]
    last_step: int
    start_step: int = 0
    """The steps up to this one are inherited from a parent, or are not in the log."""
    rule: str | None = None
    """The rule of its main finding."""
    measure: FailureCriterion | None = None
    """None if no signal shows that finding."""
    diverged: bool = False
    crashed: bool = False
    idle: bool = False
    """Whether its policy gets no update, or barely changes."""
    source: str = "rollscope"
    kl_estimator: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    grader: GraderEvidence = field(default_factory=GraderEvidence)

    def get_signal(self, name: str, start: int = 0, end: int | None = None) -> pd.Series:
        """Return the signal `name` after both `start_step` and `start`, up to `end`."""
        series = self.signals.get(name, pd.Series(dtype=float, index=pd.Index([], dtype=int)))
        return series.loc[max(start, self.start_step) + 1 : end]

    @cached_property
    def trace(self) -> pd.DataFrame:
        """The signals that are equal in two logs of one run.

        Timings are used only if there are no others.
        """
        names = [name for name in _TRACED if name in self.signals] or sorted(self.signals)
        return pd.DataFrame({name: self.signals[name] for name in names}).sort_index()

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.trace.to_csv(float_format="%.6g").encode()).hexdigest()


def read_run(run: Run, label: str) -> IndependentRun:
    with run.snapshot():
        info, evidence, result = run.info(), Evidence(run), diagnose_with_fault_fixes(run)
        signals = {name: s for name in run.signals() if len(s := evidence.get_signal(name))}
        is_static = (
            progress.compute_late_kl(evidence)
            < evidence.get_limits(progress.ProgressLimits).still_kl
        )
        steps = evidence.logged_steps
        grader = read_grader_evidence(run, info.fork_step or 0, evidence.get_components().keys())
    start = info.fork_step or count_missing_initial_steps(steps)
    if not signals or steps[-1] <= start:
        raise InputError(f"{label} has no training steps after its fork. Leave it out.")
    later_findings = [f for f in result.problems if f.last_step > start or f.rule == "crash"]
    main = next((f for f in later_findings if BY_NAME[f.rule].kind != "record"), None)
    measure = None
    if main and not (BY_NAME[main.rule].judged_by_reward or main.rule in _BY_REWARD):
        measure = BY_NAME[main.rule].build_criterion(main, signals)
        if main.rule == "non-finite":  # Any signal may be the one that shows it.
            non_finite_names = (name for name, s in signals.items() if not np.isfinite(s).all())
            candidates = {*non_finite_names} & {*main.signals}
            measure = FailureCriterion(
                signal=min(candidates, key=main.signals.index, default=measure.signal)
            )
    causes = {name for finding in result.findings for name in (finding.rule, finding.cause)}
    source_config = info.config.get("source_config") or {}
    return IndependentRun(
        label,
        signals,
        int(max(series.index[-1] for series in signals.values())),
        start,
        main.rule if main else None,
        measure,
        diverged=job_set.has_training_failed(info),
        crashed=any(finding.rule == "crash" for finding in later_findings),
        idle=is_static or not causes.isdisjoint(("no-update", "steps-too-small")),
        source=info.source,
        kl_estimator=evidence.get_setting("kl.estimator"),
        settings=flatten_config(source_config if evidence.is_external else info.config),
        grader=grader,
    )


def deduplicate_runs(side: Sequence[IndependentRun]) -> tuple[list[IndependentRun], list[str]]:
    """Return the runs of `side` without duplicates and shared initial steps, and notes on them."""
    unique_runs, notes = list[IndependentRun](), []
    for run in sorted(side, key=lambda run: -run.last_step):
        duplicates = (
            o
            for o in unique_runs
            if o.digest == run.digest or _find_shared_history(run, o) >= run.last_step
        )
        if duplicate := next(duplicates, None):
            notes.append(
                f"{run.label} has the same metrics as {duplicate.label}, so they count as one run."
            )
        else:
            unique_runs.append(run)
    unique_runs.sort(key=lambda run: [other.label for other in side].index(run.label))
    starts = [
        run.start_step
        or max((_find_shared_history(run, o) for o in unique_runs if o is not run), default=0)
        for run in unique_runs
    ]
    return [replace(run, start_step=n) for run, n in zip(unique_runs, starts, strict=True)], notes


def _find_shared_history(first: IndependentRun, second: IndependentRun) -> int:
    """Return the last step of the history that `first` and `second` share, as after a resume."""
    names = first.trace.columns.intersection(second.trace.columns)
    size = min(len(first.trace), len(second.trace))
    first_trace, second_trace = (run.trace[names].iloc[:size] for run in (first, second))
    equal = np.isclose(first_trace, second_trace, rtol=1e-6, atol=0, equal_nan=True).all(axis=1)
    shared_trace = first_trace.iloc[
        : int(np.cumprod(equal & (first_trace.index == second_trace.index)).sum())
    ]
    has_distinct_values = len(names) and shared_trace.nunique().max() >= _DISTINCT_VALUES
    return int(shared_trace.index[-1]) if has_distinct_values else 0


def find_overrides(
    control: Sequence[IndependentRun], fix: Sequence[IndependentRun]
) -> dict[str, Any]:
    """Return the settings that all `fix` runs share, and that differ in every `control` run."""
    fix_settings, control_settings = (
        [run.settings for run in side if run.settings] for side in (fix, control)
    )
    return {
        key: value
        for key, value in (fix_settings[0] if fix_settings and control_settings else {}).items()
        if not _IGNORED_SETTINGS.search(key)
        and all(key in other and other[key] == value for other in fix_settings)
        and all(key in other and other[key] != value for other in control_settings)
    }


def list_varying_settings(side: Sequence[IndependentRun]) -> list[str]:
    """Return the settings in which the runs of `side` differ from each other."""
    first, *other_settings = [run.settings for run in side if run.settings] or [{}]
    return [
        key
        for key, value in first.items()
        if not _IGNORED_SETTINGS.search(key)
        and any(repr(o.get(key, value)) != repr(value) for o in other_settings)
    ]


def list_changed_settings(runs: Sequence[IndependentRun]) -> list[tuple[str, Any]]:
    """Return each run's value of every setting in which any two of `runs` differ."""
    settings = [(key, value) for run in runs for key, value in run.settings.items()]
    first_values = dict(settings)
    changed_keys = {key for key, value in settings if repr(value) != repr(first_values[key])}
    return [(key, value) for key, value in settings if key in changed_keys]
