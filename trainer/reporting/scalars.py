"""Scalars logged in addition to the signals: memory, and TRL's classic PPO metrics."""

import resource
import sys

import numpy as np
import torch

from rollscope.records import Rollout, StepRecord
from rollscope.signals.formulas import (
    Scalars,
    compute_component_means,
    compute_mean,
    compute_signals,
    compute_slice_signals,
    compute_std,
    list_rollouts,
)

# TRL's classic PPO names for quantities that are signals here too.
_CLASSIC_NAMES = {
    "env/reward_mean": "reward",
    "env/reward_std": "reward_std",
    "ppo/mean_scores": "reward",
    "ppo/std_scores": "reward_std",
    "objective/kl": "kl",
    "objective/kl_coef": "kl_coef",
    "ppo/learning_rate": "lr",
    "ppo/loss/total": "loss",
    "ppo/loss/policy": "policy_loss",
    "ppo/loss/value": "value_loss",
    "ppo/policy/approxkl": "approx_kl_old",
    "ppo/policy/clipfrac": "clip_fraction",
}
_SEARCH_SIGNALS = {
    "passage_recall": "reward/passage_recall",
    "eval_passage_recall": "eval/passage_recall",
    "eval_exact_match": "eval/exact_match",
}


def measure_peak_memory() -> Scalars:
    unit = 1 if sys.platform == "darwin" else 1024
    peaks: Scalars = {
        "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    }
    if torch.cuda.is_initialized():
        peaks["peak_gpu_memory_bytes"] = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
    return peaks


def add_scalars(record: StepRecord, base_signals: Scalars, kl_in_reward: bool) -> None:
    """Fill `signals`, and `metrics` with the measured signals and all else that is logged."""
    signals, extras = base_signals | compute_signals(record), {}
    with np.errstate(all="ignore"):
        if record.groups:
            signals = {"zero_advantage_fraction": None, "kl": None} | signals  # NULL, not absent.
            extras |= {name: signals.get(signal) for name, signal in _CLASSIC_NAMES.items()}
            extras |= _compute_classic_metrics(record, kl_in_reward) | _compute_tool_metrics(record)
            extras |= {f"time/{phase}": seconds for phase, seconds in record.timings.items()}
        extras |= compute_component_means(record.eval_groups, "eval")
    logged_values = {name: value for name, value in (signals | extras).items() if value is not None}
    signals |= {
        signal: logged_values[name]
        for signal, name in _SEARCH_SIGNALS.items()
        if name in logged_values
    }
    record.signals, record.slice_signals = signals, compute_slice_signals(record)
    record.metrics = {name: v for name, v in (signals | logged_values).items() if v is not None}


def _collect_token_values(rollouts: list[Rollout], field: str) -> list[float]:
    """Return the values of `field` at every trained token."""
    arrays = ((getattr(rollout, field), rollout.loss_mask) for rollout in rollouts)
    return [v for values, mask in arrays if values is not None for v in values[mask].tolist()]


def _compute_tool_metrics(record: StepRecord) -> Scalars:
    """Return TRL's tool metrics: calls per rollout and the fraction of failed calls."""
    rollouts = [rollout for group in record.groups for rollout in group.rollouts]
    if all(rollout.tool_seconds is None for rollout in rollouts):
        return {}
    calls = [call for rollout in rollouts for turn in rollout.turns for call in turn.calls]
    return {
        "tools/call_frequency": len(calls) / len(rollouts),
        "tools/failure_frequency": compute_mean(float(call.error is not None) for call in calls),
    }


def _compute_classic_metrics(record: StepRecord, kl_in_reward: bool) -> Scalars:
    kept_rollouts, updates = list_rollouts(record.groups, kept_only=True), record.updates
    if not kept_rollouts:
        return {}
    returns = _collect_token_values(kept_rollouts, "value_target")
    return_std = compute_std(returns)
    penalty = compute_mean(_collect_token_values(kept_rollouts, "kl_penalty"))
    return {
        "objective/entropy": -sum(_collect_token_values(kept_rollouts, "logp_old"))
        / len(kept_rollouts),
        "ppo/mean_non_score_reward": -penalty if kl_in_reward and penalty is not None else None,
        "ppo/policy/entropy": compute_mean(update.statistics.get("entropy") for update in updates),
        "ppo/policy/advantages_mean": compute_mean(
            u.statistics.get("advantage_mean") for u in updates
        ),
        "ppo/returns/mean": compute_mean(returns),
        "ppo/returns/var": None if return_std is None else return_std * return_std,
    }
