"""Conversion of an external trainer's tensors for a `Recorder`."""

from typing import Any

import numpy as np


def to_numpy(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor.long()).numpy()
