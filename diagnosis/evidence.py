"""The data that a rule may read.

It excludes the run name, recipe name and fault injection settings.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from diagnosis.limits import ThresholdOverrides
from rollscope.records import NEW_RUN
from rollscope.spool.heartbeat import Heartbeat, read_last_heartbeat
from rollscope.trees import flatten_tree
from rollscope_core.mixture_keys import get_base_key
from store import Run
from store.read import recomputed_signals
from store.read.gaps import Gap, find_gaps
from store.read.queries import read_import_details

REWARD_SETTINGS = (
    *("task.name", "task.options", "reward.function", "reward.model", "reward.label"),
    *("reward.output", "reward_weights", "reward.custom_", "reward.reward_", "custom_reward"),
    *("search.format_penalty", "search.f1_threshold"),
)
"""Prefixes of the settings that define the reward, in the native trainer, TRL and verl."""
_EXCLUDED_SETTINGS = ("faults", "recipe")
_NEVER_ZERO = (
    *("entropy", "kl", "kl_token", "response_length", "step_seconds", "rollout_seconds"),
    *("importance_weight", "sampler_gap_abs", "lr"),
)
_ZERO_STEPS = 3
_TOOLS = re.compile(r"search|retriev|tool|passage", re.I)
_UNBOUNDED = 2**62
_COMPONENTS = (
    "SELECT name, step, avg(value) AS value FROM {rows} WHERE isfinite(value) GROUP BY ALL"
)
_EVENTS = """
    SELECT coalesce(step, 0) AS step, message, details, phase FROM events e
    WHERE kind = ? AND coalesce(step, 0) <= ? AND NOT EXISTS (
        SELECT 1 FROM attempts a WHERE a.attempt > e.attempt AND a.start_step < e.step)
    ORDER BY step, time"""
_RUN_CACHES: WeakKeyDictionary[Run, dict[tuple[str, str], dict[Any, Any]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Restart:
    step: int
    """The last step before the restart."""
    changes: dict[str, list[Any]]
    """Settings and library versions, each as [old, new]."""


@dataclass(frozen=True)
class LogEvent:
    """An event that the trainer reported as text."""

    step: int
    message: str
    details: dict[str, Any]
    phase: str | None = None


class Evidence:
    def __init__(
        self,
        run: Run,
        thresholds: ThresholdOverrides | None = None,
        through_step: int | None = None,
    ) -> None:
        self._run, self._info = run, run.info()
        self.get_limits = (thresholds or ThresholdOverrides()).get_section
        """Returns a section of thresholds, with the user's overrides."""
        self.horizon = _UNBOUNDED if through_step is None else through_step
        """No query may read past this step."""
        self._query_cache: dict[tuple[str, str], list[dict[str, Any]]] = {}
        self._signals = {name: s.loc[: self.horizon] for name, s in run.signals().items()}
        self._settings = _flatten_settings(self._info.config)
        self.is_external, self.status = self._info.source != "rollscope", self._info.status
        self.imported: dict[str, Any] = self._info.config.get("imported") or {}
        """Metadata of the trainer that wrote an imported run."""
        if self.is_external:
            # Metrics that were recomputed on retokenized text are not evidence of a fault.
            recomputed_names = recomputed_signals.read_signal_names(run)
            logged_signals = {
                name: s for name, s in self._signals.items() if name not in recomputed_names
            }
            self._signals = _drop_uncomputed(self._select_single_run(logged_signals))
        self.reward_change_step = self._find_last_change(REWARD_SETTINGS)
        """The last step under an earlier reward function, whose values are not comparable."""
        self._drop_other_rewards()

    def _find_last_change(self, prefixes: tuple[str, ...]) -> int | None:
        steps = (
            r.step
            for r in self.restarts
            if any(get_base_key(k).startswith(prefixes) for k in r.changes)
        )
        return max((step for step in steps if step < self.horizon), default=None)

    def select_inherited_signals(self, fork_step: int) -> list[dict[str, Any]]:
        """Return the signal rows for a fork after `fork_step`, without those of an earlier reward.

        A fork has no record of its ancestors' reward changes, so those rows would mislead it.
        """
        rows = self.read_rows(
            "SELECT step, slice, name, value FROM (FROM signals UNION ALL BY NAME "
            "FROM slice_signals) WHERE step <= ?",
            [fork_step],
        )
        return [row for row in rows if row["step"] > (self._get_stale_step(row["name"]) or -1)]

    def _drop_other_rewards(self) -> None:
        for name, series in self._signals.items():
            if last_step := self._get_stale_step(name):
                self._signals[name] = series.loc[last_step + 1 :]

    def _get_stale_step(self, signal: str) -> int | None:
        """Return the last step at which `signal` came from another reward function."""
        name = re.sub(r"(_min|_max|_std|/.*)$", "", signal)
        if name != "eval_reward":
            return self.reward_change_step if name == "reward" else None
        keys = ("eval.reward", *(() if self.get_setting("eval.reward") else REWARD_SETTINGS))
        step = self._find_last_change(keys)
        # With `eval.at_start`, the checkpoint was evaluated again.
        return step - 1 if step and self.get_setting("eval.at_start") else step

    def _select_single_run(self, signals: dict[str, pd.Series]) -> dict[str, pd.Series]:
        """Restrict `signals` to one of the runs in a log without step numbers: the last, unless
        another has over twice as many rewards.
        """
        starts = [event.step + 1 for event in self.get_events(NEW_RUN)]
        if not starts:
            return signals
        spans = list(pairwise([0, *starts, _UNBOUNDED]))
        reward = signals.get("reward", pd.Series(index=pd.Index([], int)))
        sizes = [len(reward.loc[first : end - 1]) for first, end in spans]
        first, end = spans[-1 if 2 * sizes[-1] >= max(sizes) else sizes.index(max(sizes))]
        return {name: series.loc[first : end - 1] for name, series in signals.items()}

    @cached_property
    def logged_steps(self) -> pd.Index:
        return max(self._signals.values(), key=len, default=pd.Series()).index

    def count_steps(self, series: pd.Series) -> int:
        """Return the trainer steps that `series` spans.

        A log without step numbers may skip steps.
        """
        stride = (self.imported.get("bar") or {}).get("stride", 1)
        return int(series.index[-1] - series.index[0] + 1) * stride if len(series) else 0

    @cached_property
    def uses_tools(self) -> bool:
        names = self.read_rows("SELECT DISTINCT name FROM metrics")
        return any(_TOOLS.search(row["name"]) for row in names)

    def get_token_kl(self) -> pd.Series:
        """Return the KL to the reference per token, from whichever estimator is logged."""
        for series in (
            self.get_per_token("kl_k3"),
            self.get_finite("kl_token"),
            self.get_per_token("kl"),
        ):
            if len(series):
                break
        return series

    def get_reward_spread(self) -> pd.Series:
        """Return a series that is 0 in the steps where every advantage is 0."""
        useful = 1 - self.get_finite("zero_advantage_fraction")
        return (
            useful
            if len(useful)
            else self.get_finite("group_reward_std", "advantage_max", "reward_std")
        )

    def get_signal(self, name: str) -> pd.Series:
        """Return the signal `name` by step. It is empty if it was never measured."""
        return self._signals.get(name, pd.Series(dtype=float, index=pd.Index([], dtype=int)))

    def get_finite(self, *names: str) -> pd.Series:
        """Return the finite values of the first signal in `names` that has any, under its name."""
        values = pd.Series(dtype=float)
        for name in names:
            values = self.get_signal(name)
            values = values.loc[np.isfinite(values)].rename(name)
            if len(values):
                break
        return values

    def get_per_token(self, name: str) -> pd.Series:
        """Return the per-response signal `name` divided by the mean response length."""
        length = self.get_finite("response_length")
        return (self.get_finite(name) / length.loc[length > 0]).dropna()

    def get_components(self) -> dict[str, pd.Series]:
        """Return the mean of each reward component by step."""
        component_names = [name for name in self._signals if name.startswith("reward/")]
        if component_names:
            return {name.removeprefix("reward/"): self.get_finite(name) for name in component_names}
        return self.read_series("reward_components", _COMPONENTS)

    def read_series(self, table: str, sql: str) -> dict[str, pd.Series]:
        """Return `Run.read_series(table, sql)`, up to the horizon."""
        truncated = {
            name: s.loc[: self.horizon] for name, s in self._run.read_series(table, sql).items()
        }
        return {name: series for name, series in truncated.items() if len(series)}

    def get_cache(self, owner: str) -> dict[Any, Any]:
        """Return the cache of `owner`, which persists across diagnoses of the same `Run`."""
        return _RUN_CACHES.setdefault(self._run, {}).setdefault((self._info.run_id, owner), {})

    def get_setting(self, key: str) -> Any:
        """Return the setting with the dotted `key`, or None if the run lacks it."""
        return self._settings.get(key)

    def get_settings_after(self, step: int) -> dict[str, Any]:
        """Return the flat settings of the attempt that ran the step after `step`."""
        attempts = self.read_rows("SELECT start_step, config FROM attempts ORDER BY attempt")
        started = [row for row in attempts if row["start_step"] <= step] or attempts[:1]
        return (
            _flatten_settings(json.loads(started[-1]["config"] or "{}"))
            if started
            else self._settings
        )

    def get_number(self, key: str) -> float | None:
        """Return the setting `key` as a float, or None. JSON stores infinity as a string."""
        try:
            return float(self._settings[key])
        except (KeyError, TypeError, ValueError):
            return None

    def get_events(self, kind: str, code: str | None = None) -> list[LogEvent]:
        """Return the events of `kind` in the surviving history, in order.

        `code` selects a known warning.
        """
        rows = self.read_rows(_EVENTS, [kind, self.horizon])
        events = (
            LogEvent(r["step"], r["message"], json.loads(r["details"] or "{}"), r["phase"])
            for r in rows
        )
        return [event for event in events if code in (None, event.details.get("code"))]

    def get_final_error(self) -> LogEvent | None:
        has_failed = self._info.status == "failed" and self.horizon == _UNBOUNDED
        errors = self.get_events("exception") if has_failed else []
        return next((e for e in reversed(errors) if e.message == self._info.ending), None)

    @cached_property
    def restarts(self) -> list[Restart]:
        """The run's resumes, and the fork that created it."""
        changes_by_step = {}
        for row in self.read_rows(
            "SELECT step FROM events WHERE kind = 'resume' AND step NOT NULL"
        ):
            changes_by_step[row["step"]] = {}
        if self._info.fork_step:
            changes = self._info.changes.items()
            changes_by_step[self._info.fork_step] = {
                k: v for k, v in changes if not k.startswith(_EXCLUDED_SETTINGS)
            }
        attempts = self.read_rows(
            "SELECT start_step, config, versions, launch FROM attempts ORDER BY attempt"
        )
        for before, after in pairwise(attempts):
            old, new = _get_attempt_settings(before), _get_attempt_settings(after)
            changes = {k: [old.get(k), v] for k, v in new.items() if old.get(k) != v}
            changes |= json.loads(after["launch"] or "{}").get("code_changes") or {}
            changes_by_step[after["start_step"]] = (
                changes_by_step.get(after["start_step"], {}) | changes
            )
        return [
            Restart(step, changes_by_step[step]) for step in sorted(changes_by_step) if step > 0
        ]

    def get_restart_before(self, step: int) -> Restart | None:
        """Return the latest restart if `step` is among the first two steps logged after it."""
        logged_steps = self.logged_steps
        for restart in reversed(self.restarts):
            if restart.step < step:
                return (
                    restart
                    if ((logged_steps > restart.step) & (logged_steps < step)).sum() < 2
                    else None
                )
        return None

    def get_source_metrics(self) -> dict[str, str]:
        """Return the trainer's metric name for each signal of an imported run."""
        return read_import_details(self._run).get("signals", {})

    def get_gaps(self) -> list[Gap]:
        """Return the steps that are missing from the store."""
        return [gap for gap in find_gaps(self._run) if gap.first_step <= self.horizon]

    def get_heartbeat(self) -> Heartbeat | None:
        return self._run.get_heartbeat() if self.horizon == _UNBOUNDED else None

    def get_last_heartbeat(self) -> Heartbeat | None:
        """Return the trainer's last heartbeat if it was killed."""
        is_killed = self._info.status == "killed" and self.horizon == _UNBOUNDED
        return read_last_heartbeat(self._run.path) if is_killed else None

    def read_rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[dict[str, Any]]:
        """Return the rows of `sql`.

        They are cached and shared between rules, so do not modify them.
        """
        cache_key = sql, repr(parameters)
        if cache_key not in self._query_cache:
            self._query_cache[cache_key] = self._run.rows(sql, parameters)
        return self._query_cache[cache_key]

    def read_frame(self, sql: str, parameters: Sequence[Any] = ()) -> pd.DataFrame:
        return self._run.query(sql, parameters)


def _drop_uncomputed(signals: dict[str, pd.Series]) -> dict[str, pd.Series]:
    """Drop all-zero signals.

    A trainer logs 0 for what it does not compute, such as a disabled KL.
    """
    varies = signals.get("reward", pd.Series()).nunique() > _ZERO_STEPS
    never_zero = (*_NEVER_ZERO, *(("reward_std", "group_reward_std") if varies else ()))
    return {
        name: series
        for name, series in signals.items()
        if name not in never_zero or (series != 0).any() or _may_begin_at_zero(name, series)
    }


def _may_begin_at_zero(name: str, series: pd.Series) -> bool:
    return name in ("kl", "kl_token", "lr") and len(series) < _ZERO_STEPS


def _get_attempt_settings(attempt: dict[str, Any]) -> dict[str, Any]:
    config = json.loads(attempt["config"] or "{}")
    return _flatten_settings(
        config.get("source_config", config) | json.loads(attempt["versions"] or "{}")
    )


def _flatten_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` by dotted key, without the settings that a rule must not read."""
    return {
        key: value
        for key, value in flatten_tree(config).items()
        if not any(name.startswith(_EXCLUDED_SETTINGS) for name in key.split("."))
    }
