"""KL estimators and the adaptive KL controller."""

import math

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0


def estimate_kl(
    logp: Tensor, logp_ref: Tensor, estimator: str, clamp: float | None = None
) -> Tensor:
    """Return the per-token KL to the reference. `clamp` bounds the k3 estimator."""
    difference = logp - logp_ref
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    if estimator == "abs":
        return difference.abs()
    if clamp is not None:
        difference = difference.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    k3 = torch.expm1(-difference) + difference
    return k3 if clamp is None else k3.clamp(max=clamp)


def adapt_coefficient(
    coef: float, kl: float, target: float, rollout_count: int, horizon: float
) -> float:
    """Apply the proportional controller of Ziegler et al. (2019). A NaN `kl` keeps `coef`."""
    if math.isnan(kl):
        return coef
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * max(0.0, 1 + error * rollout_count / horizon)
