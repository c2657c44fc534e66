"""Analyses of prompt groups before filtering: zero variance, pass rates and filter previews."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from diagnosis.evidence import Evidence
from rollscope_core.group_filters import FilterRule, select_groups

KINDS = {
    "prompts-solved": "every rollout gets the maximum reward",
    "prompts-too-hard": "every response is wrong",
    "no-diversity": "the rollouts are identical",
    "reward-broken": "the reward function fails, or scores correct and wrong answers equally",
    "retrieval-miss": "the searches do not return the passages that hold the answer",
    "truncation": "the responses are truncated before they can be rewarded",
    "constant": "the reward has never varied, so it is broken or cannot rank the responses",
}
_RANGE = """
    SELECT min(reward) AS worst, max(reward) AS best FROM rollouts
    WHERE isfinite(reward) AND step <= $3"""
_MARKS = r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|####([^\n#]*)|<answer>\s*(.*?)\s*</answer>"
MARKED_ANSWER = (
    rf"lower(trim(regexp_replace(right(response, 400), '(?s).*(?:{_MARKS}).*', '\1\2\3')))"
)
"""The last answer that a response marks with `\\boxed`, `####` or `<answer>`."""
_FLAT = f"""
    WITH seen AS ({_RANGE}),
    searches AS (
        SELECT step, rollout_id, bool_or(gold) AS found FROM retrievals
        WHERE step BETWEEN $1 AND $2 GROUP BY ALL),
    answers AS (SELECT step, group_id, answer FROM groups WHERE step BETWEEN $1 AND $2),
    flat AS (
        SELECT step, min(rollout_id) AS rollout_id, max(reward) FILTER (isfinite(reward)) AS level,
               count(DISTINCT response) = 1 AND max(concat(prompt, response)) != '' AS identical,
               count(*) AS size,
               count(*) FILTER (reward_error NOT NULL OR NOT isfinite(reward)) AS errors,
               count(*) FILTER (drop_reason = 'tool_error'
                                AND finish_reason IS DISTINCT FROM 'environment_error')
                   AS unanswered,
               bool_or(CASE WHEN answer NOT NULL
                       THEN lower(trim(answer)) IN (lower(trim(response)), {MARKED_ANSWER})
                       END) AS answered,
               avg(found::INT) AS found
        FROM rollouts LEFT JOIN searches USING (step, rollout_id)
                      LEFT JOIN answers USING (step, group_id)
        WHERE step BETWEEN $1 AND $2 GROUP BY step, group_id
        HAVING size > 1 AND count(DISTINCT reward) FILTER (isfinite(reward)) <= 1)
    SELECT step,
           CASE WHEN 2 * unanswered > size THEN 'retrieval-miss'
                WHEN 2 * errors > size OR (answered AND level = worst AND level <= 0)
                    THEN 'reward-broken'
                WHEN level = best AND (answered OR best > worst AND (best > 0 OR answered IS NULL))
                    THEN 'prompts-solved'
                WHEN found < 0.5 THEN 'retrieval-miss'
                WHEN identical THEN 'no-diversity'
                WHEN best > worst OR (best <= 0 AND NOT answered) THEN 'prompts-too-hard'
                ELSE 'constant' END AS kind,
           count(*) AS groups, count(*) FILTER (identical) AS identical,
           max(rollout_id) AS rollout_id
    FROM flat, seen GROUP BY ALL ORDER BY step, kind"""
_PASS_RATES = f"""
    WITH seen AS ({_RANGE})
    SELECT prompt_id, any_value(prompt) AS prompt, (step - $1) // $4 * $4 + $1 AS step,
           avg((reward = best AND (best > worst OR best > 0))::INT) AS pass_rate,
           avg(reward) AS reward, count(*) AS rollouts
    FROM rollouts, seen WHERE rollouts.step BETWEEN $1 AND $2 AND isfinite(reward)
    GROUP BY 1, 3 ORDER BY 1, 3"""
_SCORED = """
    SELECT step, coalesce(refill_round, 0) AS round, coalesce(reward_std, 0) AS std, size,
           reward_mean, kept, seconds
    FROM groups WHERE step BETWEEN ? AND ? AND reward_mean NOT NULL ORDER BY step, group_id"""
_FORECAST_STEPS = 20
_DEFAULT_MAX_ROUNDS = 10


def flat_groups(evidence: Evidence, first: int = 0, last: int | None = None) -> pd.DataFrame:
    """Count zero-variance groups in steps `first` to `last`, by `step` and `kind` (see `KINDS`).

    The other columns are `groups`, the number of them with `identical` rollouts, and an example
    `rollout_id`.
    """
    return evidence.read_frame(_FLAT, [first, _resolve_last_step(evidence, last), evidence.horizon])


def pass_rates(
    evidence: Evidence, first: int = 1, last: int | None = None, steps_per_cell: int = 1
) -> pd.DataFrame:
    """Return `prompt`, `pass_rate`, `reward` and `rollouts` by `prompt_id` and `step`.

    A rollout passes if it has the run's maximum reward. Steps are binned by `steps_per_cell`, and
    `step` is the first of its bin.
    """
    bounds = [first, _resolve_last_step(evidence, last), evidence.horizon, steps_per_cell]
    return evidence.read_frame(_PASS_RATES, bounds)


def preview_filter(
    evidence: Evidence, rule: FilterRule, first: int = 0, last: int | None = None
) -> pd.DataFrame:
    """Return what the filter `rule` keeps of each step's first sampling round.

    Columns: `step`, `groups`, `kept_groups`, `kept_rollouts`, `kept_flat`, `kept_reward`,
    `dropped_seconds`, and `fills_minibatch`, which is false below `batch.minibatch_size`.
    """
    scored_groups = evidence.read_frame(_SCORED, [first, _resolve_last_step(evidence, last)])
    minibatch, rows = evidence.get_number("batch.minibatch_size") or 1, []
    for step, first_round in scored_groups.loc[scored_groups["round"] == 0].groupby("step"):
        kept_groups = first_round.iloc[select_groups(first_round["std"].to_numpy(), rule)]
        rollouts = int(kept_groups["size"].sum())
        dropped_seconds = first_round["seconds"].drop(kept_groups.index).sum()
        counts = (
            len(first_round),
            len(kept_groups),
            rollouts,
            int((kept_groups["std"] == 0).sum()),
        )
        rows.append(
            (
                step,
                *counts,
                kept_groups["reward_mean"].mean(),
                dropped_seconds,
                rollouts >= minibatch,
            )
        )
    names = "step groups kept_groups kept_rollouts kept_flat kept_reward dropped_seconds"
    return pd.DataFrame(rows, columns=[*names.split(), "fills_minibatch"])


@dataclass(frozen=True)
class FillForecast:
    step: int
    """The step at which dynamic sampling exceeds `budget` rounds. It may be in the past."""
    share: float
    """The zero-variance fraction at which that happens: 1 - 1 / budget."""
    budget: int
    """`filter.max_rounds`, or DAPO's 10 if the run does not record it."""
    reached: bool


def fill_forecast(evidence: Evidence) -> FillForecast | None:
    """Extrapolate the recent exponential decay of the fraction of groups with nonzero advantage.

    Return None if it is not decaying.
    """
    budget = int(evidence.get_number("filter.max_rounds") or _DEFAULT_MAX_ROUNDS)
    nonzero_fraction, limit = 1 - evidence.get_finite("zero_advantage_fraction"), 1 / budget
    unfilled_steps = nonzero_fraction.index[
        nonzero_fraction.rolling(3, min_periods=min(3, len(nonzero_fraction))).mean() < limit
    ]
    if len(unfilled_steps) and unfilled_steps[-1] == nonzero_fraction.index[-1]:
        return FillForecast(int(unfilled_steps[0]), 1 - limit, budget, reached=True)
    recent = nonzero_fraction.iloc[-_FORECAST_STEPS:].clip(limit / 4)
    if len(recent) < 5:
        return None
    (slope, intercept), covariance = np.polyfit(recent.index, np.log(recent), 1, cov=True)
    if slope > -max(1e-9, 2 * covariance[0, 0] ** 0.5):
        return None
    step = max(
        int(np.ceil((np.log(limit) - intercept) / slope)), int(nonzero_fraction.index[-1]) + 1
    )
    return FillForecast(step, 1 - limit, budget, reached=False)


def _resolve_last_step(evidence: Evidence, last: int | None) -> int:
    return evidence.horizon if last is None else last
