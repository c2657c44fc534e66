"""The logged metrics that changed at a finding's onset, including those that map to no signal."""

import re

import numpy as np

from diagnosis import limits
from diagnosis.evidence import Evidence
from diagnosis.findings import MetricChange


class CorrelatedMetricLimits(limits.Limits, section="changed-with"):
    values: int = limits.define_count(8, "Values compared on each side of the onset.")
    noise: float = limits.define_amount(
        5, "Required change, as a multiple of the metric's std before the onset."
    )
    share: float = limits.define_fraction(
        0.4, "Required change, as a fraction of the metric's larger level."
    )
    shown: int = limits.define_count(5, "Maximum number of metrics listed.")


_AROUND = """
    SELECT name, arg_max(value, step, $2) FILTER (step < $1) AS before,
           arg_min(value, step, $2) FILTER (step >= $1) AS after
    FROM metrics WHERE step <= $3 AND isfinite(value) GROUP BY name
    HAVING len(before) > 0 AND len(after) > 0"""
_COUNTERS = re.compile(r"epoch|global.step|(?:^|[/_])(?:lr|step|time|episode)$|learning.rate", re.I)
_ERROR_NAME = re.compile(r"error|fail|timeout|timed.out|exception|unavailable", re.I)
_WARNING_NAME = re.compile(
    rf"{_ERROR_NAME.pattern}|(?<![a-z])(?:abort|invalid|nan|retr[yi]e?s?\b|drop)", re.I
)
_STATISTIC = re.compile(r"(?:mean|max|min|std|avg|best|worst|maj)(?:@\d+)?$", re.I)


def find_correlated_metrics(
    evidence: Evidence, onset: int, finding_signal: str = ""
) -> list[MetricChange]:
    """Return the metrics that changed at `onset`: error counts first, then by effect size.

    Of the statistics of one metric, only the largest change is returned.
    """
    limits, candidates = evidence.get_limits(CorrelatedMetricLimits), []
    # An evaluation just before the onset may be the first to show it.
    steps = evidence.logged_steps
    start = int(steps[max(1, int(steps.searchsorted(onset)) - 1) :].min()) if len(steps) > 1 else 0
    signal_baseline = (
        evidence.get_finite(finding_signal).loc[: start - 1].iloc[-limits.values :].median()
    )
    for row in evidence.read_rows(_AROUND, [start, limits.values, evidence.horizon]):
        before, after = float(np.median(row["before"])), float(np.median(row["after"]))
        change, size = abs(after - before), max(abs(before), abs(after))
        effect_size = change / max(float(np.std(row["before"])), size / 100, 1e-12)
        is_warning = bool(_WARNING_NAME.search(row["name"]))
        has_baseline = len(row["before"]) > 2 or (is_warning and abs(before) < abs(after) / 10)
        is_informative = (before != signal_baseline or is_warning) and not _COUNTERS.search(
            row["name"]
        )
        if (
            has_baseline
            and is_informative
            and effect_size > limits.noise
            and change > limits.share * size
        ):
            candidates.append((is_warning, effect_size, row["name"], before, after))
    families: dict[str, MetricChange] = {}
    for *_, name, before, after in sorted(candidates, reverse=True):
        segments = [segment for segment in name.split("/") if not _STATISTIC.fullmatch(segment)]
        if all((metric.before, metric.after) != (before, after) for metric in families.values()):
            families.setdefault(
                segments[-1] if segments else name, MetricChange(name, before, after)
            )
    return list(families.values())[: limits.shown]


def find_error_increase(evidence: Evidence, onset: int) -> MetricChange | None:
    """Return a count of errors or timeouts that rose at `onset`, if any."""
    increases = (
        metric
        for metric in find_correlated_metrics(evidence, onset)
        if metric.after > metric.before >= 0
    )
    return next((metric for metric in increases if _ERROR_NAME.search(metric.name)), None)
