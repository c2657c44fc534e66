"""The formula of each signal that is computed from a step's record, for every trainer."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from rollscope.dataset_rows import NO_SLICE
from rollscope.records import Group, Rollout, StepRecord, Update
from rollscope.signals.episodes import compute_episode_signals

Scalars = dict[str, float | None]

ROLLOUT_PHASES = ("generate", "tools", "wait", "reward", "gather")
UNCOUNTED_PHASES = ("evaluate", "checkpoint")
"""Excluded from `step_seconds`, since they occur only in some steps."""


def compute_signals(record: StepRecord) -> dict[str, float]:
    """Return the signals of `record`, omitting those whose inputs it lacks."""
    with np.errstate(all="ignore"):  # Overflow and NaN are recorded as evidence.
        signals = _compute_group_signals(record.groups) if record.groups else {}
        signals |= _compute_policy_signals(
            record.step, list_rollouts(record.groups, kept_only=True)
        )
        signals |= _compute_update_signals(record.updates) | _compute_timing_signals(
            record.timings if record.taken else {}
        )
        signals |= compute_component_means(record.groups, "reward")
        signals |= compute_episode_signals(list_rollouts(record.groups))
        signals["eval_reward"] = compute_mean(
            r for group in record.eval_groups for r in group.rewards
        )
    return {name: value for name, value in signals.items() if value is not None}


def compute_slice_signals(record: StepRecord) -> dict[str, dict[str, float]]:
    """Return the signals of each slice of `record`, and its fractions of the whole step."""
    records: defaultdict[str, StepRecord] = defaultdict(lambda: StepRecord(record.step))
    for split in ("groups", "eval_groups"):
        groups = getattr(record, split)
        for group in groups if any(group.slice for group in groups) else ():
            getattr(records[group.slice or NO_SLICE], split).append(group)
    totals = _compute_totals(record.groups) if records else {}
    signals = {}
    for name, slice_record in records.items():
        signals[name] = compute_signals(slice_record)
        for prefix in ("", "eval_"):
            if groups := getattr(slice_record, f"{prefix}groups"):
                signals[name][f"{prefix}reward_count"] = sum(len(g.rewards) for g in groups)
        prompt_means = [
            m for g in slice_record.eval_groups if (m := compute_mean(g.rewards)) is not None
        ]
        if (std := compute_std(prompt_means)) is not None:
            signals[name]["eval_reward_stderr"] = std / len(prompt_means) ** 0.5
        if slice_record.groups:
            amounts = _compute_totals(slice_record.groups)
            signals[name] |= {key: amounts[key] / total for key, total in totals.items() if total}
    return signals


def _compute_totals(groups: list[Group]) -> dict[str, float]:
    rollouts = list_rollouts(groups)
    return {
        "batch_fraction": len(rollouts),
        "token_fraction": sum(rollout.generated_tokens or 0 for rollout in rollouts),
        "time_fraction": sum(group.seconds or 0 for group in groups),
    }


def compute_staleness(step: int, policy_version: int) -> int:
    return max(step - 1 - policy_version, 0)


def list_rollouts(groups: Iterable[Group], kept_only: bool = False) -> list[Rollout]:
    return [r for group in groups for r in group.rollouts if r.kept or not kept_only]


def compute_mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return float(np.mean(present, dtype=np.float64)) if present else None


def compute_std(values: Sequence[float]) -> float | None:
    return float(np.std(values, ddof=1, dtype=np.float64)) if len(values) > 1 else None


def compute_component_means(groups: Iterable[Group], prefix: str) -> Scalars:
    values: defaultdict[str, list[float]] = defaultdict(list)
    for rollout in list_rollouts(groups):
        for name, value in rollout.reward_components.items():
            if math.isfinite(value) and not rollout.reward_error:
                values[name].append(value)
    return {
        f"{prefix}/{name}": compute_mean(component_values)
        for name, component_values in values.items()
    }


def _compute_group_signals(groups: list[Group]) -> Scalars:
    rollouts = list_rollouts(groups)
    rewards = [reward for group in groups for reward in group.rewards]
    group_stds = [group_std for group in groups if (group_std := group.reward_std) is not None]
    graded_count = _count_graded_rollouts(groups)
    rounds = [group.refill_round for group in groups if group.refill_round is not None]
    drops_recorded = any(group.drops_recorded for group in groups)
    advantages = [abs(a) for r in rollouts if (a := r.summary["advantage"]) is not None]
    return {
        "reward": compute_mean(rewards),
        "reward_std": compute_std(rewards),
        "reward_min": min(rewards, default=None),
        "reward_max": max(rewards, default=None),
        "reward_kept": compute_mean(r.finite_reward for r in rollouts if r.kept)
        if drops_recorded
        else None,
        "reward_error_fraction": 1 - len(rewards) / graded_count if graded_count else None,
        "group_reward_std": compute_mean(group_stds),
        "zero_advantage_fraction": compute_mean(group_std == 0 for group_std in group_stds),
        "advantage_max": float(np.max(advantages)) if advantages else None,
        "response_length": compute_mean(rollout.generated_tokens for rollout in rollouts),
        "truncated_fraction": compute_mean(_is_truncated(r) for r in rollouts if r.finish_reason),
        "kept_fraction": compute_mean(group.kept for group in groups) if drops_recorded else None,
        "refill_rounds": max(rounds) + 1 if rounds else None,
    }


def _count_graded_rollouts(groups: list[Group]) -> int:
    """Count the rollouts of the slices that have a reward, since a task may have none."""
    graded_slices = {
        group.slice
        for group in groups
        if any(r.reward is not None or r.reward_error for r in group.rollouts)
    }
    return sum(len(group.rollouts) for group in groups if group.slice in graded_slices)


def _is_truncated(rollout: Rollout) -> bool:
    return rollout.truncated or any(turn.outcome == "length" for turn in rollout.turns)


def _compute_policy_signals(step: int, kept: list[Rollout]) -> Scalars:
    sums = ("kl", "kl_k2", "kl_k3", "sampler_gap")
    signals = {name: compute_mean(rollout.summary[name] for rollout in kept) for name in sums}
    for name in ("entropy", "sampler_gap_abs", "masked_fraction"):
        signals[name] = _compute_token_mean(kept, name)
    divergences = [kl for rollout in kept if (kl := rollout.summary["kl"]) is not None]
    kl_std = compute_std(divergences)
    signals["kl_stderr"] = None if kl_std is None else kl_std / len(divergences) ** 0.5
    versions = [r.policy_version for r in kept if r.policy_version is not None]
    signals["staleness"] = compute_staleness(step, min(versions)) if versions else None
    return signals


def _compute_token_mean(rollouts: list[Rollout], name: str) -> float | None:
    """Return the mean of summary `name` over `rollouts`, weighted by trained tokens or length."""
    measured_rollouts = [rollout for rollout in rollouts if rollout.summary[name] is not None]
    weights = [rollout.trained_tokens or rollout.length or 1 for rollout in measured_rollouts]
    means = np.array([rollout.summary[name] for rollout in measured_rollouts], np.float64)
    return float(np.average(means, weights=weights)) if measured_rollouts else None


def _compute_update_signals(updates: list[Update]) -> Scalars:
    names = ("policy_loss", "value_loss", "clip_fraction", "approx_kl_old", "capped_fraction")
    signals = {
        name: compute_mean(update.statistics.get(name) for update in updates) for name in names
    }
    policy = [update for update in updates if update.model == "policy"]
    return signals | {
        "loss": compute_mean(update.loss for update in policy),
        "lr": policy[-1].lr if policy else None,
        "grad_norm": _compute_max(update.grad_norm for update in policy),
        "critic_grad_norm": _compute_max(u.grad_norm for u in updates if u.model == "critic"),
        "ratio_max": _compute_max(update.statistics.get("ratio_max") for update in updates),
    }


def _compute_max(values: Iterable[float | None]) -> float | None:
    """Return the maximum of `values`, ignoring None and propagating NaN."""
    present = [value for value in values if value is not None]
    return float(np.max(present)) if present else None


def _compute_timing_signals(timings: Mapping[str, float]) -> Scalars:
    counted_seconds = [
        seconds for phase, seconds in timings.items() if phase not in UNCOUNTED_PHASES
    ]
    rollout_timings = [timings[phase] for phase in ROLLOUT_PHASES if phase in timings]
    return {
        "step_seconds": sum(counted_seconds) if counted_seconds else None,
        "rollout_seconds": sum(rollout_timings) if rollout_timings else None,
        "sync_seconds": timings.get("sync"),
    }
