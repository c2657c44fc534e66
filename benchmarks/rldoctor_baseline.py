"""rldoctor on a run's signals. Install it separately: `pip install rldoctor==0.2.0`."""

import importlib
from typing import Any

import pandas as pd

from benchmarks.diagnosis_ground_truth import Signals

DETECTORS = {
    "negative-kl": "kl_drift",
    "starvation": "advantage_collapse",
    "gradient-blowup": "gradient_pathology",
}
_FIELDS = {
    "reward": "reward_mean",
    "reward_std": "reward_std",
    "eval_reward": "eval_score",
    "zero_advantage_fraction": "zero_var_group_frac",
    "entropy": "entropy",
    "clip_fraction": "pg_clipfrac",
    "grad_norm": "grad_norm",
    "lr": "lr",
    "policy_loss": "policy_loss",
    "response_length": "response_len_mean",
    "truncated_fraction": "response_len_clip_ratio",
    "step_seconds": "time_per_step",
}


def is_installed() -> bool:
    try:
        return bool(importlib.import_module("rl_doctor"))
    except ImportError:
        return False


def list_alarms(
    signals: Signals, config: dict[str, Any], through_step: int | None = None
) -> list[str]:
    """Return the detectors that warn, given every supported signal and KL per token."""
    peer: Any = importlib.import_module("rl_doctor")
    frame = pd.DataFrame({field: signals[n] for n, field in _FIELDS.items() if n in signals})
    if "kl" in signals:
        frame["kl"] = signals["kl"] / signals["response_length"]
    frame = frame.loc[:through_step]
    settings = peer.RunConfig(
        group_size=config["batch"]["group_size"],
        max_response_length=config["sampling"]["max_new_tokens"],
        kl_coef=config["kl"]["coef"],
        entropy_coef=config["loss"]["entropy_coef"],
        learning_rate=config["optimizer"]["lr"],
    )
    series = {name: frame[name].to_numpy() for name in frame}
    findings = peer.diagnose(peer.Run(frame.index.to_numpy(), series, settings)).findings
    return [f.detector for f in findings if f.severity >= peer.Severity.WARNING]
