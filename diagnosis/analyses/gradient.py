"""The baseline gradient norm of a run, and the clipping threshold derived from it."""

import numpy as np
import pandas as pd

from diagnosis.evidence import Evidence
from diagnosis.series import compute_baseline

SIGNALS = {"policy": "grad_norm", "critic": "critic_grad_norm"}
BASELINE_STEPS = 3
_FIRST_UPDATES = """
    SELECT step, arg_min(grad_norm, update_index) AS norm FROM updates
    WHERE model = ? AND step <= ? AND grad_norm > 0 AND isfinite(grad_norm) GROUP BY step"""


def drop_zero_variance_steps(evidence: Evidence, norms: pd.Series) -> pd.Series:
    """Drop from `norms` the steps with only zero-variance groups, which have only a KL gradient."""
    return norms.loc[evidence.get_reward_spread().reindex(norms.index) != 0]


def compute_baseline_norms(evidence: Evidence, model: str = "policy") -> pd.Series:
    """Return the expected gradient norm of `model` by step, or NaN until there is a baseline.

    The baseline uses each step's first update, so that a later update can be flagged even in step
    1.
    """
    norms = evidence.get_signal(SIGNALS[model])
    norms = norms.loc[norms != 0]
    first = evidence.read_frame(_FIRST_UPDATES, [model, evidence.horizon]).set_index("step")["norm"]
    first = first.astype(float).reindex(norms.index)
    valid_norms = drop_zero_variance_steps(evidence, first.fillna(norms)).loc[
        lambda values: np.isfinite(values)
    ]
    levels = compute_baseline(valid_norms)
    previous_levels = levels.iloc[BASELINE_STEPS - 1 :].reindex(norms.index).ffill().shift()
    return previous_levels.fillna(levels.reindex(norms.index).where(first.notna()))


def suggested_clip(
    evidence: Evidence, before: int | None = None, model: str = "policy"
) -> float | None:
    """Return twice the median healthy gradient norm before step `before`, as a `max_grad_norm`."""
    norms = drop_zero_variance_steps(evidence, evidence.get_finite(SIGNALS[model]))
    expected = compute_baseline_norms(evidence, model)
    healthy = norms.loc[(norms > 0) & ~(norms > 3 * expected.reindex(norms.index))]
    healthy = healthy.loc[: evidence.horizon if before is None else before - 1]
    typical = healthy.median() if len(healthy) else expected.median()
    return float(f"{2 * typical:.2g}") if np.isfinite(typical) else None
