"""False positive rates of trend detection, on shuffled and resampled healthy runs.

python -m benchmarks.calibration DIRECTORY... (each with a manifest.json)

A shuffled run has no trend, so it must be neither learning nor declined. A resampled run keeps its
trend with shuffled residuals, so no rule may warn. With the noise of one prompt per step, a
learning run must not be reported as not learning.
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import logs, tables
from diagnosis import Finding
from diagnosis.analyses import progress
from diagnosis.evidence import Evidence
from diagnosis.rules import BY_NAME
from store import Run
from workbench.cli.import_command import open_run_or_log

_TRIAL_COUNT, _BLOCK_STEPS, _GROUP_SIZE = 20, 3, 8
_RULES = ("reward-collapse", "overfitting", "length-drift", "entropy-collapse", "kl-runaway")
Signals = dict[str, pd.Series]


class _ResampledRun(Run):
    def __init__(self, run: Run, signals: Signals) -> None:
        super().__init__(run.path)
        self._resampled_signals = signals

    def signals(self) -> Signals:
        return self._resampled_signals


def _shuffle_signals(signals: Signals, random: np.random.Generator) -> Signals:
    """Shuffle each signal in blocks, which preserves short-range autocorrelation."""
    shuffled_signals = {}
    for name, series in signals.items():
        size = _BLOCK_STEPS if len(series) > 20 * _BLOCK_STEPS else 1
        blocks = np.array_split(series.to_numpy(), max(1, len(series) // size))
        order = random.permutation(len(blocks))
        shuffled_signals[name] = pd.Series(np.concatenate([blocks[i] for i in order]), series.index)
    return shuffled_signals


def _resample_signals(signals: Signals, random: np.random.Generator) -> Signals:
    """Shuffle the residuals of each signal. Positive metrics use relative residuals."""
    baselines = {
        name: series.rolling(max(5, len(series) // 10), center=True, min_periods=1).median()
        for name, series in signals.items()
    }
    scales = {
        name: baseline if baseline.min() > 0 and "reward" not in name else 1
        for name, baseline in baselines.items()
    }
    noise = {
        name: (signals[name] - baseline) / scales[name] for name, baseline in baselines.items()
    }
    return {
        n: baselines[n] + scales[n] * residuals
        for n, residuals in _shuffle_signals(noise, random).items()
    }


def _simulate_single_prompt(signals: Signals, random: np.random.Generator) -> Signals | None:
    """Simulate one prompt per step, with a pass rate distributed around the logged mean."""
    reward = signals["reward"].dropna()
    if not reward.between(0.01, 0.99).all():
        return None
    pass_rate = random.binomial(_GROUP_SIZE, random.beta(reward, 1 - reward)) / _GROUP_SIZE
    return {"reward": pd.Series(pass_rate, reward.index)}


def _collect_outcomes(run: Run, signals: Signals) -> list[str]:
    evidence = Evidence(_ResampledRun(run, signals))
    outcomes = (BY_NAME[name].check(evidence) for name in _RULES)
    alarms = [f.rule for f in outcomes if isinstance(f, Finding) and f.severity != "info"]
    return [
        "runs",
        progress.assess_progress(evidence)[0],
        *alarms,
        *["any of these rules"] * bool(alarms),
    ]


def main() -> None:
    random = np.random.default_rng(0)
    shuffled_counts, resampled_counts, single_prompt = (Counter[str]() for _ in range(3))
    for directory in map(Path, sys.argv[1:]):
        for entry in (
            entry for entry in logs.read_manifest(directory) if entry["label"] == "healthy"
        ):
            with open_run_or_log([directory / entry["file"]]) as run:
                signals = run.signals()
                trend = progress.compute_reward_trend(Evidence(run), "reward")
                for _ in range(_TRIAL_COUNT):
                    shuffled_counts.update(
                        _collect_outcomes(run, _shuffle_signals(signals, random))[:2]
                    )
                    resampled_counts.update(
                        _collect_outcomes(run, _resample_signals(signals, random))
                    )
                    if trend and trend.rose and (noisy := _simulate_single_prompt(signals, random)):
                        single_prompt.update(_collect_outcomes(run, noisy))
    tables.print_header("", "Shuffled", "Resampled", "One prompt a step")
    for name in dict.fromkeys([*shuffled_counts, *resampled_counts, *single_prompt]):
        tables.print_row(name, shuffled_counts[name], resampled_counts[name], single_prompt[name])


if __name__ == "__main__":
    main()
