"""A run's slices as text and as a table, for the workbench, the report and the terminal."""

from collections.abc import Callable, Sequence

import pandas as pd
import plotly.graph_objects as go

from diagnosis.analyses.slices import RewardDecomposition, SliceReport, SliceSummary, SliceTrend
from rollscope.signals.definitions import SIGNALS
from workbench.render import evidence_charts
from workbench.render.formats import ABSENT, format_count, format_number
from workbench.render.markup import Node, build_download_button, tag
from workbench.render.sparklines import build_line

COLUMN_TITLES = {
    "reward": "Reward",
    "eval_reward": "Validation",
    "response_length": "Length",
    "truncated_fraction": "Truncated",
    "zero_advantage_fraction": "Zero variance",
    "infrastructure_failure_fraction": "Infra. failures",
    "batch_fraction": "Batch",
    "token_fraction": "Tokens",
    "time_fraction": "Time",
}
PLOTTED_SLICES = 6
_STATUS_STYLES = {"regressing": "bad", "improving": "good"}
_ARROWS = {1: "↑", -1: "↓"}


def list_measured_signals(summaries: Sequence[SliceSummary]) -> list[str]:
    return [name for name in COLUMN_TITLES if any(name in s.latest for s in summaries)]


def format_value(name: str, value: float | None) -> str:
    if value is None:
        return ABSENT
    if name.endswith("_fraction"):
        return f"{value:.1%}" if 0 < value < 0.01 else f"{value:.0%}"
    return format_number(value if abs(value) > 1e-9 else 0.0)


def format_latest(summary: SliceSummary, name: str) -> str:
    """Return the latest value of the signal `name`, with an arrow if it changed significantly."""
    trend = summary.trends.get(name)
    arrow = _ARROWS.get(trend.direction) if trend else None
    return " ".join(filter(None, [format_value(name, summary.latest.get(name)), arrow]))


def describe_trend(name: str, trend: SliceTrend) -> str:
    text = (
        f"{SIGNALS[name].title.lower()} went from {format_value(name, trend.before)} "
        f"({_format_steps(trend.before_steps)}) to {format_value(name, trend.after)} "
        f"({_format_steps(trend.after_steps)})"
    )
    if trend.margin is None:
        return text
    low, high = (format_number(trend.change + sign * trend.margin, 2) for sign in (-1, 1))
    return f"{text}; 95% CI of the change {low} to {high}"


def describe_slices(report: SliceReport) -> str:
    """Return a sentence on the worst slice, or on the absence of a regression."""
    count = format_count(len(report.slices), "slice")
    if not (regressing := report.regressing):
        if all(summary.status == "too little data" for summary in report.slices):
            return f"The run has {count}, and too few steps or evaluations to test their trends."
        return f"No significant regression was found in {count}."
    worst, signal = regressing[0], regressing[0].leading_signal or "reward"
    sentences = [
        f"Of {count}, {worst.slice} regresses: its {describe_trend(signal, worst.trends[signal])}."
    ]
    failures = worst.trends.get("infrastructure_failure_fraction")
    if failures and failures.direction > 0:
        sentences.append(
            f"Infrastructure failures rose from {failures.before:.0%} to {failures.after:.0%} of "
            "its rollouts, so the policy may not be the cause."
        )
    if other_count := len(regressing) - 1:
        sentences.append(f"{format_count(other_count, 'other slice')} also regressed.")
    return " ".join(sentences)


def introduce_findings(report: SliceReport) -> list[str]:
    """Return the lines that precede a diagnosis, which does not tell slices apart."""
    if not report.slices:
        return []
    scope = "The outcome and the findings below are for the whole run, with its slices together."
    return [describe_slices(report), scope] if report.regressing else [scope]


def summarize_report(report: SliceReport) -> list[str]:
    """Return the worst slice's trend and, with several slices, the parts of the mean's change."""
    parts = report.decomposition if report.slices[1:] else None
    return [describe_slices(report), *([_describe_decomposition(parts)] if parts else [])]


def _describe_decomposition(parts: RewardDecomposition) -> str:
    return (
        f"Over all slices, mean reward went from {format_value('', parts.before)} "
        f"({_format_steps(parts.before_steps)}) to {format_value('', parts.after)} "
        f"({_format_steps(parts.after_steps)}): {_format_change(parts.within)} from changes "
        f"within slices, and {_format_change(parts.mixture)} from the change of mixture."
    )


def build_slice_table(
    report: SliceReport,
    summaries: Sequence[SliceSummary],
    add_links: Callable[[Node, SliceSummary], Node] | None = None,
) -> Node:
    """Return a row for each of `summaries`, to which `add_links` appends a cell."""
    names = list_measured_signals(report.slices)
    headers = [tag("th", "Slice"), tag("th", "Trend")]
    headers += [
        tag(
            "th" if name.endswith("reward") else "th.num",
            COLUMN_TITLES[name],
            title=SIGNALS[name].meaning,
        )
        for name in names
    ]
    effects = report.decomposition.within_by_slice if report.decomposition else {}
    if effects:
        meaning = "The part of the mean reward's change that this slice's own change caused."
        headers.append(tag("th.num", "Effect on mean", title=meaning))
    headers += [tag("th")] if add_links else []
    headers[-1].children.append(build_download_button())
    rows = []
    for summary in summaries:
        style = _STATUS_STYLES.get(summary.status, "plain")
        cells = [
            tag("td", tag("span.link.name", summary.slice)),
            tag("td", tag(f"span.pill.{style}", summary.status)),
            *(_build_cell(summary, name) for name in names),
        ]
        if effects:
            effect = effects.get(summary.slice)
            text = ABSENT if effect is None else _format_change(effect)
            cells.append(tag("td.num", text, data_value=effect))
        row = tag("tr", cells)
        rows.append(add_links(row, summary) if add_links else row)
    return tag("table.slices", tag("thead", tag("tr", headers)), tag("tbody", rows))


def plot_slices(summaries: Sequence[SliceSummary], name: str, height: int) -> go.Figure:
    """Plot the signal `name` of the first `PLOTTED_SLICES` of `summaries`."""
    plotted = summaries[:PLOTTED_SLICES]
    series = [[_get_curve(s, name)] if name in s.curves else [] for s in plotted]
    figure = evidence_charts.plot_bands(series, [summary.slice for summary in plotted])
    return figure.update_layout(showlegend=True, height=height, legend_font_size=11)


def _get_curve(summary: SliceSummary, name: str) -> pd.Series:
    steps, values = summary.curves[name]
    return pd.Series(values, steps, float)


def _build_cell(summary: SliceSummary, name: str) -> Node:
    trend, value = summary.trends.get(name), summary.latest.get(name)
    attributes = {"data_value": value, "title": trend and f"Its {describe_trend(name, trend)}."}
    if not name.endswith("reward"):
        return tag("td.num", format_latest(summary, name), **attributes)
    start = tag("span.muted", f"{format_value(name, trend.before)} →") if trend else None
    line = build_line(_get_curve(summary, name)) if name in summary.curves else None
    return tag("td", tag(".spark", line, start, format_latest(summary, name)), **attributes)


def _format_change(change: float) -> str:
    return f"{change:+.2g}" if abs(change) > 1e-9 else "0"


def _format_steps(steps: tuple[int, int]) -> str:
    return f"step {steps[0]}" if steps[0] == steps[1] else f"steps {steps[0]}-{steps[1]}"
