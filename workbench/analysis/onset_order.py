"""The order in which signals jumped around a finding's onset."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from diagnosis.series import estimate_noise_std

STEPS_AROUND, _BASELINE_STEPS, _NOISE_MULTIPLE = 20, 10, 5
_MIN_RELATIVE_CHANGE = 0.05


@dataclass(frozen=True)
class Jump:
    name: str
    step: int
    before: float
    after: float


def find_jumps(signals: Mapping[str, pd.Series], onset: int) -> list[Jump]:
    """Return each signal's first jump near `onset`, earliest first.

    A jump is a deviation from the rolling median of more than `_NOISE_MULTIPLE` times the noise.
    """
    jumps = []
    for name, full_series in signals.items():
        series = full_series.loc[: onset + STEPS_AROUND].iloc[
            -(2 * STEPS_AROUND + _BASELINE_STEPS) :
        ]
        finite = series.where(np.isfinite(series))
        baseline = finite.shift().rolling(_BASELINE_STEPS, min_periods=1).median()
        # Estimate noise before the onset: noise after it would mask the jump.
        before_onset = finite.loc[: onset - 1].dropna()
        noise_std = estimate_noise_std(
            before_onset if len(before_onset) >= _BASELINE_STEPS // 2 else finite.dropna()
        )
        limit = np.maximum(_NOISE_MULTIPLE * noise_std, _MIN_RELATIVE_CHANGE * baseline.abs())
        is_outlier = ((finite - baseline).abs() > np.maximum(limit, 1e-4)) | (
            finite.isna() & baseline.notna()
        )
        if len(steps := series.index[is_outlier & (series.index >= onset - STEPS_AROUND)]):
            step = int(steps[0])
            jumps.append(Jump(name, step, float(baseline[step]), float(series[step])))
    return sorted(jumps, key=lambda jump: jump.step)
