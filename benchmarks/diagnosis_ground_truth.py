"""The fault recipes, and whether and when a run failed, independent of the rules."""

import contextlib
import io
import shutil
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from rollscope import run_directory
from store import Run
from trainer.run import main

Signals = dict[str, pd.Series]
WINDOW = 5
KL_LIMIT = -1.0
"""TRL warns below this."""
ZERO_VARIANCE_LIMIT = 0.8
NORM_FACTOR = 10.0


@dataclass(frozen=True)
class Incident:
    rule: str
    cause: str
    baseline: str

    @property
    def recipe(self) -> str:
        return f"incident-{self.cause}"


INCIDENTS = tuple(
    Incident(rule, cause, baseline)
    for rule, baseline, causes in (
        ("negative-kl", "pocket-reinforce", "padding-after-eos suppressed-stop banned-ngrams"),
        ("negative-kl", "pocket-reinforce", "temperature-mismatch stale-sampler"),
        ("negative-kl", "pocket-grpo", "truncated-sampling"),
        ("starvation", "pocket-digits", "prompts-solved prompts-too-hard"),
        ("starvation", "pocket-digits", "no-diversity reward-broken"),
        ("starvation", "pocket-search", "retrieval-miss truncation"),
        ("gradient-blowup", "pocket-grpo", "reward-outlier kl-term importance-ratio"),
        ("gradient-blowup", "pocket-grpo", "step-too-large loss-scale-change"),
        ("gradient-blowup", "pocket-large-batch", "small-batch"),
        ("gradient-blowup", "pocket-ppo", "value-loss"),
    )
    for cause in causes.split()
)
BASELINES = tuple(dict.fromkeys(incident.baseline for incident in INCIDENTS))
SIGNALS = {
    "negative-kl": "kl",
    "starvation": "zero_advantage_fraction",
    "gradient-blowup": "grad_norm",
}


def train_or_load(path: Path, *arguments: str) -> Run:
    """Train a run in this process, unless `path` already holds one that was not killed."""
    if not run_directory.is_run(path) or Run(path).info().status == "killed":
        shutil.rmtree(path, ignore_errors=True)
        with (
            contextlib.redirect_stdout(output := io.StringIO()),
            contextlib.redirect_stderr(output),
        ):
            if main([*arguments, "--out", str(path)]) not in (0, 1):
                raise RuntimeError(output.getvalue())
    return Run(path)


def find_failure_step(rule: str, signals: Signals, baseline: Signals) -> int | None:
    """Return the first step at which a fixed threshold for `rule` is crossed, or None."""
    series = signals[SIGNALS[rule]]
    if rule == "negative-kl":
        is_failed = series.rolling(WINDOW).mean() < KL_LIMIT
    elif rule == "starvation":
        is_failed = series.rolling(WINDOW).mean() >= ZERO_VARIANCE_LIMIT
    else:
        is_failed = ~(series < NORM_FACTOR * baseline["grad_norm"].median())
    return int(series.index[is_failed][0]) if is_failed.any() else None


def find_true_onset(rule: str, run: Run, baseline: Signals, failed_at: int) -> int:
    """Return the fault's start step, or else where the signal last left the baseline's range."""
    if (injection_step := run.info().config["faults"]["from_step"]) > 1:
        return injection_step
    sign, name = -1 if rule == "negative-kl" else 1, SIGNALS[rule]
    series = sign * run.signals()[name].loc[:failed_at]
    outside = ~(series <= (sign * baseline[name]).max())
    if not outside.any():
        return failed_at
    inside = series.index[~outside & (series.index < series.index[outside][-1])]
    return int(series.index[series.index > inside[-1]][0] if len(inside) else series.index[0])


def find_doubling_step(series: pd.Series) -> int | None:
    """Return the first step whose 3-step median is twice the median of the first five."""
    is_doubled = series.rolling(3).median() >= 2 * series.iloc[:WINDOW].median()
    return int(series.index[is_doubled][0]) if is_doubled.any() else None
