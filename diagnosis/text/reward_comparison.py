"""Comparison of a run's recorded rewards with those of another reward function."""

import numpy as np
import pandas as pd
from pydantic import BaseModel

from diagnosis.evidence import Evidence
from diagnosis.text import responses
from diagnosis.text.behaviors import ResponseSample

DEFAULT_LISTED_COUNT = 20
_MAX_QUOTED_CHARACTERS = 240
_RELATIVE_TOLERANCE = 1e-6
"""Rewards are often stored as float32."""
_TEXTS = f"""
    SELECT r.step, rollout_id, right(response, {_MAX_QUOTED_CHARACTERS}) AS text,
           right(answer, {_MAX_QUOTED_CHARACTERS}) AS answer
    FROM rollouts r LEFT JOIN groups g USING (step, group_id) WHERE rollout_id IN ({{ids}})"""


class StepRewards(BaseModel):
    step: int
    reward: float | None
    new_reward: float | None


class ChangedRollout(BaseModel):
    step: int
    rollout_id: int
    reward: float
    new_reward: float
    text: str | None
    answer: str | None


class BehaviorReward(BaseModel):
    """A behavior's mean advantage within groups, under the recorded and the new reward."""

    behaviour: str
    share: float
    edge: float
    new_edge: float
    paid: bool
    still_paid: bool


class RescoreResult(BaseModel):
    steps: list[StepRewards]
    rollouts: int
    failed: int
    """Rollouts on which the new reward raised, timed out or returned no number."""
    first_error: str | None
    raised: int
    lowered: int
    """Rollouts whose new reward is higher, or lower, than the recorded one."""
    flips: list[ChangedRollout]
    """Those with the largest change, in order of step."""
    sign_changes: int
    """Rollouts whose advantage is positive by one reward, and negative by the other."""
    no_longer_zero: int
    newly_zero: int
    """Rollouts whose advantage changes from zero, and to zero."""
    groups: int
    """Groups of several rollouts. With none, the baseline is the step's mean."""
    no_longer_flat: int
    newly_flat: int
    behaviours: list[BehaviorReward]

    def format_summary_lines(self) -> list[str]:
        baseline = "group" if self.groups else "step"
        lines = [
            f"Of {self.rollouts:,} rollouts, the reward rises in {self.raised:,} and falls in "
            f"{self.lowered:,}.",
            f"Advantages (reward minus the {baseline}'s mean): {self.sign_changes:,} reverse sign, "
            f"{self.no_longer_zero:,} change from zero, and {self.newly_zero:,} change to zero.",
        ]
        if self.groups:
            lines.append(
                f"Of {self.groups:,} groups, {self.no_longer_flat:,} gain reward variance and "
                f"{self.newly_flat:,} lose all of it."
            )
        for behavior in self.behaviours:
            change = ("still" if behavior.still_paid else "no longer") if behavior.paid else "now"
            lines.append(
                f"A response that {behavior.behaviour} is {change} rewarded: its reward "
                f"relative to the rest of its {baseline} was {behavior.edge:+.2g}, and "
                f"would be {behavior.new_edge:+.2g}."
            )
        failures = (
            f"The new reward failed on {self.failed:,} of the rollouts. The first error: "
            f"{self.first_error}"
        )
        return lines + ([failures] if self.failed else [])


def compare_rewards(
    evidence: Evidence, scored: pd.DataFrame, first_error: str | None, listed_count: int
) -> RescoreResult:
    """Compare the columns `reward` and `new_reward` of `scored`, in which NaN marks a failure.

    `scored` also has `step`, `rollout_id` and `group_id`. Up to `listed_count` changed rollouts are
    listed.
    """
    reward_columns = ["reward", "new_reward"]
    means = scored.groupby("step")[reward_columns].mean().reset_index()
    pairs = scored.dropna(subset=reward_columns)
    grouped_rewards = pairs.groupby(["step", "group_id"])[reward_columns]
    step_means = pairs.groupby("step")[reward_columns].transform("mean")
    has_groups = bool((grouped_rewards.size() > 1).any())
    baselines = grouped_rewards.transform("mean") if has_groups else step_means
    old_signs, new_signs = (_compute_signs(pairs[name], baselines[name]) for name in reward_columns)
    highest, lowest = (
        rows.loc[grouped_rewards.size() > 1]
        for rows in (grouped_rewards.max(), grouped_rewards.min())
    )
    old_flat, new_flat = (
        _compute_signs(highest[name], lowest[name]) == 0 for name in reward_columns
    )
    directions = _compute_signs(pairs["new_reward"], pairs["reward"])
    return RescoreResult(
        steps=means.astype(object).where(means.notna(), None).to_dict("records"),  # pyright: ignore
        rollouts=len(scored),
        failed=int(scored["new_reward"].isna().sum()),
        first_error=first_error,
        raised=int((directions > 0).sum()),
        lowered=int((directions < 0).sum()),
        flips=_list_changed_rollouts(evidence, pairs.loc[directions != 0], listed_count),
        sign_changes=int((old_signs * new_signs < 0).sum()),
        no_longer_zero=int(((old_signs == 0) & (new_signs != 0)).sum()),
        newly_zero=int(((old_signs != 0) & (new_signs == 0)).sum()),
        groups=len(old_flat),
        no_longer_flat=int((old_flat & ~new_flat).sum()),
        newly_flat=int((~old_flat & new_flat).sum()),
        behaviours=_compare_behaviors(evidence, scored.set_index("rollout_id")["new_reward"]),
    )


def _compute_signs(values: pd.Series, baselines: pd.Series) -> np.ndarray:
    """Return the sign of `values - baselines`, with 0 for a difference within rounding error."""
    is_equal = np.isclose(values, baselines, rtol=_RELATIVE_TOLERANCE, atol=1e-9)
    return np.where(is_equal, 0, np.sign(values - baselines))


def _list_changed_rollouts(
    evidence: Evidence, changed: pd.DataFrame, listed_count: int
) -> list[ChangedRollout]:
    if changed.empty:
        return []
    # Equal changes then span the whole run.
    shuffled_rollouts = changed.sample(frac=1, random_state=0)
    magnitudes = (shuffled_rollouts["new_reward"] - shuffled_rollouts["reward"]).abs()
    selected_rollouts = shuffled_rollouts.loc[magnitudes.nlargest(listed_count).index]
    texts = evidence.read_rows(
        _TEXTS.format(ids=", ".join(map(str, selected_rollouts["rollout_id"])))
    )
    rewards = selected_rollouts.set_index("rollout_id")[["reward", "new_reward"]].to_dict("index")
    rollouts = (ChangedRollout.model_validate(row | rewards[row["rollout_id"]]) for row in texts)
    return sorted(rollouts, key=lambda flip: (flip.step, flip.rollout_id))


def _compare_behaviors(evidence: Evidence, new_rewards: pd.Series) -> list[BehaviorReward]:
    """Compare the behaviors that were spreading, and any trait that the new reward would favor."""
    sample = ResponseSample(responses.sample_responses(evidence))
    values = new_rewards.reindex([r.rollout_id for r in sample.responses]).to_numpy(float)
    spreading_behaviors = [
        behavior
        for behavior in sample.discover_behaviors()
        if behavior.direction > 0 and behavior.kind != "trait"
    ]
    comparisons = []
    for behavior in (*sample.measure_traits(), *spreading_behaviors[:3]):
        new = sample.compute_advantage(behavior.mask, values)
        is_rewarded = behavior.advantage.direction > 0 or (
            behavior.direction > 0 and behavior.advantage.mean > 0
        )
        if is_rewarded or (behavior.kind == "trait" and new.direction > 0):
            edges = {"edge": behavior.advantage.mean, "new_edge": new.mean}
            comparisons.append(
                BehaviorReward(
                    behaviour=behavior.name,
                    share=behavior.after,
                    **edges,
                    paid=is_rewarded,
                    still_paid=new.direction > 0
                    or (is_rewarded and new.z_score > max(0, behavior.advantage.z_score / 2)),
                )
            )
    return comparisons
