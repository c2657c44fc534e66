"""The thresholds of the rules, and a user's overrides of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar


@dataclass(frozen=True)
class Limits:
    """A section of thresholds. Each field is created by one of the `define_` functions."""

    section: ClassVar[str]

    def __init_subclass__(cls, section: str) -> None:
        cls.section = section
        dataclass(frozen=True)(cls)


def _define_limit(
    default: float, meaning: str, expected: str, lowest: float, highest: float
) -> Any:
    return field(
        default=default, metadata={"meaning": meaning, "range": (expected, lowest, highest)}
    )


def define_count(default: int, meaning: str) -> int:
    return _define_limit(default, meaning, "an integer of at least 1", 1, math.inf)


def define_amount(default: float, meaning: str) -> float:
    return _define_limit(float(default), meaning, "a number of at least 0", 0, math.inf)


def define_factor(default: float, meaning: str) -> float:
    return _define_limit(
        float(default), meaning, "a number above 1", math.nextafter(1, 2), math.inf
    )


def define_fraction(default: float, meaning: str) -> float:
    return _define_limit(
        float(default), meaning, "a number above 0 and at most 1", math.nextafter(0, 1), 1
    )


@dataclass(frozen=True)
class ThresholdOverrides:
    """The thresholds that differ from their defaults, by section."""

    changes: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def get_section[Section: Limits](self, section: type[Section]) -> Section:
        return section(**self.changes.get(section.section, {}))
