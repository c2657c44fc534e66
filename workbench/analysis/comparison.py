"""Run comparison: grouping seeds by config, and finding where two runs diverge."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from rollscope.signals.definitions import SIGNALS
from store import Run
from store.read.queries import Row
from trainer.config import flatten_config, get_last_launch
from workbench.analysis import source_metrics
from workbench.render.formats import format_setting

CLASSIC_METRICS = (
    *("env/reward_mean", "env/reward_std", "objective/kl_coef", "objective/kl"),
    *("objective/entropy", "ppo/std_scores", "ppo/mean_scores", "ppo/learning_rate"),
    *("ppo/mean_non_score_reward", "ppo/loss/value", "ppo/loss/total", "ppo/loss/policy"),
    *("ppo/policy/advantages_mean", "ppo/policy/approxkl", "ppo/policy/clipfrac"),
    *("ppo/policy/entropy", "ppo/returns/mean", "ppo/returns/var"),
)
"""The 18 metrics by which TRL's classic PPO runs are usually compared."""
_NON_TRAINING_KEYS = (
    *("seed", "config_version", "checkpoint.", "wandb.", "imported."),
    *("guards.every_", "guards.thresholds", "gradients.spike_budget", "gradients.terms_"),
)
"""Settings that affect no update, measurement or stopping decision."""
_FLOAT32_ROUNDING = 1e-6
"""The absolute error of a mean that is 0 in exact arithmetic, such as the first step's KL."""
_EXACT_SIGNALS = ("lr", "kl_coef")
"""Scheduled settings, which can be smaller than that tolerance."""
_NONDETERMINISTIC = ("_seconds", "_bytes", "time_fraction")

Curves = Mapping[str, pd.Series]


@dataclass(frozen=True)
class RunProfile:
    properties: dict[str, Any]
    tables: dict[str, str]
    """The table of each logged name: `signals` or `metrics`."""
    curves: dict[str, pd.Series]
    """The requested series only."""


def read_profile(run: Run, names: tuple[str, ...]) -> RunProfile:
    """Read the data for Compare over one connection, since connecting dominates the cost."""
    with run.snapshot():
        tables = {
            name: t for t in ("metrics", "signals") for name in source_metrics.list_names(run, t)
        }
        # TRL's `kl` is k3 per token, and must not be plotted with the signal of that name.
        tables = {name: t for name, t in tables.items() if t == "signals" or name not in SIGNALS}
        series_by_name: dict[str, pd.Series] = {}
        for table in {tables[name] for name in names if name in tables}:
            series_by_name |= source_metrics.read_series(
                run, table, tuple(n for n in names if tables.get(n) == table)
            )
        return RunProfile(read_properties(run), tables, series_by_name)


def read_properties(run: Run) -> dict[str, Any]:
    """Return the run's settings, and the code and library versions of its latest attempt."""
    with run.snapshot():
        properties = run.rows(
            "SELECT 'version of ' || key AS name, value ->> '$' AS value "
            "FROM (FROM attempts ORDER BY attempt DESC LIMIT 1) a, json_each(a.versions) UNION ALL "
            "SELECT 'git commit', arg_max(left(git ->> 'commit', 10) || "
            "if(git ->> 'dirty' = 'true', ' with changes', ''), attempt) FROM attempts"
        )
        snapshot_ids = get_last_launch(run).get("code_snapshots") or {}
        properties += [
            {"name": f"code of {key}", "value": value[:8]} for key, value in snapshot_ids.items()
        ]
        (run_row,) = run.rows("SELECT config, parent_name, fork_step FROM run")
        if run_row["fork_step"]:
            start = f"{run_row['parent_name']} after step {run_row['fork_step']}"
        else:
            start = "the initial model"
        properties.append({"name": "start", "value": start})
        return flatten_config(json.loads(run_row["config"] or "{}")) | {
            row["name"]: row["value"] for row in properties
        }


def find_differing_keys(run_properties: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose values differ among the runs that have them."""
    keys = dict.fromkeys(
        key
        for properties in run_properties
        for key in properties
        if not key.startswith(_NON_TRAINING_KEYS)
    )
    return [
        key
        for key in keys
        if len(
            {format_setting(properties[key]) for properties in run_properties if key in properties}
        )
        > 1
    ]


def group_by_config(properties: Mapping[str, Mapping[str, Any]]) -> dict[str, list[str]]:
    """Group runs that differ only in their seed. The keys name what differs between groups."""
    keys, groups = find_differing_keys(list(properties.values())), {}
    for name, run_values in properties.items():
        label = ", ".join(f"{key}={format_setting(run_values.get(key))}" for key in keys)
        groups.setdefault(label or "one config", []).append(name)
    return groups


def find_first_difference(first: Curves, second: Curves) -> tuple[int, dict[str, float]] | None:
    """Return the first step at which two runs differ, and each signal's relative difference."""
    differences: dict[str, tuple[int, float]] = {}
    for name in (name for name in first if name in second and not name.endswith(_NONDETERMINISTIC)):
        a, b = first[name].align(second[name], join="inner")
        tolerance = 0.0 if name in _EXACT_SIGNALS else _FLOAT32_ROUNDING
        if len(
            steps := np.flatnonzero(~np.isclose(a, b, rtol=1e-5, atol=tolerance, equal_nan=True))
        ):
            x, y = a.iloc[steps[0]], b.iloc[steps[0]]
            size = abs(x - y) / max(abs(x), abs(y)) if np.isfinite(x - y) else np.inf
            differences[name] = int(a.index.to_numpy()[steps[0]]), float(size)
    if not differences:
        return None
    step = min(first_step for first_step, _ in differences.values())
    first_differences = {
        name: size for name, (first_step, size) in differences.items() if first_step == step
    }
    return step, dict(sorted(first_differences.items(), key=lambda item: -item[1]))


def read_latest_responses(run: Run, through_step: int) -> dict[str, list[Row]]:
    """Return each prompt's rollouts from the last step that sampled it."""
    responses: dict[str, list[Row]] = {}
    for row in run.rows(
        """
        WITH recent AS (
            SELECT *, 'eval' AS split FROM eval_rollouts WHERE step <= $1
            UNION ALL BY NAME FROM rollouts WHERE step BETWEEN $1 - 50 AND $1)
        SELECT prompt_id, right(prompt, 300) AS prompt, step, rollout_id, split, reward,
               left(response, 2000) AS response
        FROM recent QUALIFY step = max(step) OVER (PARTITION BY prompt_id)
        ORDER BY step DESC, rollout_id LIMIT 4000""",
        [through_step],
    ):
        responses.setdefault(row["prompt_id"], []).append(row)
    return responses
