"""The weights of TRL's vLLM importance-sampling correction, where only its loss computes them."""

from typing import Any

import numpy as np


def compute_importance_weights(log_ratio: np.ndarray, mode: str, config: Any) -> np.ndarray:
    """Return each token's weight, which is 0 if it is masked.

    `log_ratio` is logp_old - logp_sampler, and 0 for an untrained token. `mode` is a
    `vllm_importance_sampling_mode`, and `config` has the bounds.
    """
    low, high = config.vllm_importance_sampling_clip_min, config.vllm_importance_sampling_clip_max
    low, high = -np.inf if low is None else low, np.inf if high is None else high
    log_ratio = np.nan_to_num(log_ratio, nan=0.0)  # TRL does not correct an unscored token.
    with np.errstate(over="ignore"):
        if mode.startswith("sequence"):
            log_ratio = np.full_like(log_ratio, log_ratio.sum())
        ratio = np.exp(log_ratio)
    if mode.endswith("truncate"):
        return np.clip(ratio, low, high)
    return np.where((ratio < low) | (ratio > high), 0, ratio)
