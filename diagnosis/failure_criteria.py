"""Failure criteria for experiments. Each is a threshold on one signal, independent of the rules."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, field_validator

from diagnosis.findings import Finding

Signals = Mapping[str, pd.Series]
WINDOW = 5
_SPIKE_FACTOR = 10.0


class FailureCriterion(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    signal: str
    direction: Literal["above", "below"] = "above"
    limit: float = float("inf")
    window: int = 1
    """Steps over which the signal is averaged."""
    rescales: bool = False
    """Whether the limit scales with a run's first values, so that rescaling cannot hide a failure.
    """

    @field_validator("limit", mode="before")
    @classmethod
    def _null_is_no_limit(cls, limit: object) -> object:
        return float("inf") if limit is None else limit

    def format_condition(self) -> str:
        if np.isinf(self.limit):
            return f"{self.signal} is not finite"
        mean = f"the {self.window}-step mean of " if self.window > 1 else ""
        return f"{mean}{self.signal} goes {self.direction} {float(f'{self.limit:.3g}'):,g}"

    def flag_failing_steps(self, series: pd.Series) -> pd.Series:
        """Return whether each step of `series` is beyond the limit or not finite."""
        limit, first = self.limit, series[series > 0].iloc[:WINDOW].median()
        if self.rescales and first > 0:
            limit = min(limit, 2 * _SPIKE_FACTOR * first)
        rolling_mean = series.rolling(min(self.window, max(1, len(series)))).mean()
        past = rolling_mean > limit if self.direction == "above" else rolling_mean < limit
        return past | ~np.isfinite(series)


NON_FINITE = FailureCriterion(signal="grad_norm")


def build_midpoint_criterion(
    finding: Finding, signals: Signals, rising: bool = False
) -> FailureCriterion:
    """Return a criterion on `finding`'s first signal, midway between baseline and worst value."""
    name, before, after = _split_at_onset(finding, signals)
    if after.empty:
        return FailureCriterion(signal=name)
    baseline = float(before.median() if len(before) else after.iloc[0])
    rolling_mean = after.rolling(min(WINDOW, len(after))).mean().dropna()
    worst_value = float(
        rolling_mean.iloc[
            (rolling_mean - baseline if rising else (rolling_mean - baseline).abs()).argmax()
        ]
    )
    direction = "above" if worst_value >= baseline else "below"
    return FailureCriterion(
        signal=name, direction=direction, limit=(baseline + worst_value) / 2, window=WINDOW
    )


def build_rising_criterion(finding: Finding, signals: Signals) -> FailureCriterion:
    return build_midpoint_criterion(finding, signals, rising=True)


def build_spike_criterion(finding: Finding, signals: Signals) -> FailureCriterion:
    """Return a criterion that a single step is far above the baseline."""
    name, before, after = _split_at_onset(finding, signals)
    if after.empty:
        return FailureCriterion(signal=name)
    baseline = float(before[before > 0].median() if (before > 0).any() else after.iloc[0])
    return FailureCriterion(
        signal=name,
        limit=min(_SPIKE_FACTOR * baseline, (baseline + after.max()) / 2),
        rescales=True,
    )


def _split_at_onset(finding: Finding, signals: Signals) -> tuple[str, pd.Series, pd.Series]:
    name = next((name for name in finding.signals if name in signals), None)
    series = signals[name].loc[np.isfinite] if name else pd.Series(dtype=float)
    before, after = series.loc[: finding.onset_step - 1], series.loc[finding.onset_step :]
    return name or NON_FINITE.signal, before, after
