"""Strict JSON, which has no NaN or infinity."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any


def to_strict_json(value: Any) -> Any:
    """Convert `value` to JSON types.

    Non-finite numbers become "NaN", "Infinity" and "-Infinity".
    """
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, Mapping):
        return {str(key): to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_strict_json(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return str(value)
