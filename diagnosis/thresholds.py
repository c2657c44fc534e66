"""The registry of all threshold sections, and parsing of a user's overrides."""

import math
from collections.abc import Iterable
from dataclasses import fields
from typing import Self

from diagnosis import ranking
from diagnosis.analyses import correlated_metrics, logprob_mismatch, progress, updates
from diagnosis.limits import Limits, ThresholdOverrides
from diagnosis.rules import RULES
from diagnosis.text import responses
from rollscope import InputError

SHARED_LIMITS = (
    *(progress.ProgressLimits, ranking.RankingLimits, correlated_metrics.CorrelatedMetricLimits),
    *(updates.UpdateLimits, logprob_mismatch.MismatchLimits, responses.TextLimits),
)
"""Sections that several rules share."""
SECTIONS = {s.section: s for s in (*(rule.limits for rule in RULES), *SHARED_LIMITS) if s}


class Thresholds(ThresholdOverrides):
    """The thresholds that differ from their defaults, by section. `diagnose` accepts them."""

    @classmethod
    def parse(cls, assignments: Iterable[str]) -> Self:
        """Parse `assignments` such as `starvation.share=0.6`."""
        changes: dict[str, dict[str, float]] = {}
        for assignment in assignments:
            key, _, text = assignment.partition("=")
            section, _, name = key.strip().replace("-", "_").partition(".")
            section = section.replace("_", "-")
            fields_by_name = {f.name: f for f in fields(SECTIONS.get(section, Limits))}
            if name not in fields_by_name:
                options = [f"{section}.{name}" for name in fields_by_name] or list(SECTIONS)
                raise InputError(
                    f"'{key}' is not a threshold. Write RULE.NAME=VALUE, with one of: "
                    f"{', '.join(options)}. docs/rules.md defines each."
                )
            expected, lowest, highest = fields_by_name[name].metadata["range"]
            try:
                value = type(fields_by_name[name].default)(text)  # pyright: ignore[reportCallIssue]
            except ValueError:
                value = math.nan
            if not lowest <= value <= highest:  # pyright: ignore[reportOperatorIssue]
                raise InputError(f"Cannot set {key} to '{text}'. It must be {expected}.")
            changes.setdefault(section, {})[name] = value  # pyright: ignore[reportArgumentType]
        return cls(changes)
