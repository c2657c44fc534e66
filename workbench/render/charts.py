"""Plotly figures, in colors that suit both light and dark themes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from diagnosis.analyses.time import PARTS
from diagnosis.findings import Finding
from store.read.queries import Row
from workbench.render.formats import format_number

MAX_POINTS, MAX_BARS = 1200, 300
_LINE, _GRAY, _ALARM = "#5b6cf0", "#8b91a5", "#e0405a"
_SHADES = {"critical": "224, 64, 90", "warning": "232, 160, 20", "info": "90, 140, 230"}
_ORANGE, _GREEN = "#e69f00", "#009e73"
# The Okabe-Ito colorblind-safe palette, plus two grays.
_PALETTE = "#0072b2 #e69f00 #009e73 #d55e00 #b9bece #56b4e9 #cc79a7 #767c90 #e3d534 #5d3a9b"
PHASE_COLORS = dict(zip(PARTS, _PALETTE.split(), strict=True))
_GRID = "rgba(139, 145, 165, 0.16)"


@dataclass(frozen=True)
class Annotations:
    """Markers drawn on every curve of a run."""

    last_step: int
    findings: Sequence[Finding] = ()
    checkpoints: Sequence[int] = ()
    fork_step: int | None = None
    first_step: int = 1


def downsample(series: pd.Series, limit: int = MAX_POINTS) -> pd.Series:
    """Keep the minimum, maximum and one non-finite point of each bucket, to preserve spikes."""
    if len(series) <= limit:
        return series
    values = series.to_numpy(float)
    keep = {0, len(values) - 1}
    for bucket in np.array_split(np.arange(len(values)), limit // 3 - 1):
        is_finite = np.isfinite(values[bucket])
        keep.update(bucket[~is_finite][:1])
        if len(finite := bucket[is_finite]):
            keep.update(finite[[values[finite].argmin(), values[finite].argmax()]])
    return series.iloc[sorted(keep)]


def count_orders_of_magnitude(series: pd.Series, parent: pd.Series | None) -> float:
    """Return the orders of magnitude that both series span, or 0 if a value is not positive."""
    values = np.concatenate([part.to_numpy(float) for part in (series, parent) if part is not None])
    finite = values[np.isfinite(values)]
    return float(np.ptp(np.log10(finite))) if len(finite) and finite.min() > 0 else 0.0


def needs_log_scale(name: str, series: pd.Series, parent: pd.Series | None = None) -> bool:
    """Return whether `series` spans too wide a range for a linear axis."""
    is_magnitude = name.endswith(("grad_norm", "loss", "kl_k2", "kl_k3", "kl_token", "ratio_max"))
    return is_magnitude and count_orders_of_magnitude(series, parent) > 2


def plot_curve(
    series: pd.Series, annotations: Annotations, parent: pd.Series | None = None, log: bool = False
) -> go.Figure:
    """Plot one signal by step. `parent` is the same signal in the parent of a fork."""
    series, fork = downsample(series), annotations.fork_step or 0
    traces = []
    if parent is not None and len(parent := downsample(parent[parent.index >= fork])) > 1:
        line = {"color": _GRAY, "width": 1.3, "dash": "dot"}
        traces.append(
            _build_line_trace(parent, _GRAY) | {"line": line, "mode": "lines", "hoverinfo": "skip"}
        )
        del traces[0]["hovertemplate"]
    if fork:
        traces.append(_build_line_trace(series[series.index <= fork], _GRAY))
    traces.append(_build_line_trace(series[series.index >= fork], _LINE))
    if len(non_finite := series[~np.isfinite(series)]):
        marker = {"symbol": "x", "size": 9, "color": _ALARM}
        texts = [format_number(value) for value in non_finite]
        heights = [0.08 if value < 0 else 0.94 for value in non_finite]
        hover = {"text": texts, "hovertemplate": "%{text}<extra></extra>"}
        traces.append(_build_edge_markers(list(non_finite.index), heights, marker) | hover)
    if steps := list(annotations.checkpoints):
        marker = {"symbol": "triangle-up", "size": 8, "color": _GRAY}
        traces.append(
            _build_edge_markers(steps, [0.0] * len(steps), marker) | {"hoverinfo": "skip"}
        )
    first, last = min([annotations.first_step, *series.index[:1]]), max(annotations.last_step, 2)
    margin = (last - first) * 0.015
    layout = build_layout(180)
    layout["xaxis"] |= {"range": [first - margin, last + margin], **get_integer_ticks(last - first)}
    if log:
        powers_per_tick = int(count_orders_of_magnitude(series, parent) // 5) + 1
        layout["yaxis"] |= {"type": "log", "dtick": powers_per_tick}
    layout["yaxis2"] = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
    return go.Figure(traces, layout | {"shapes": _build_shapes(annotations)})


def downsample_bars(components: pd.DataFrame) -> tuple[pd.DataFrame, float]:
    """Return the step with the tallest bar in each bucket of steps, and the bar width."""
    bucket = max(1, -(-len(components) // MAX_BARS))
    heights = np.nan_to_num(np.abs(components.to_numpy(float)).sum(axis=1), nan=np.inf)
    rows = [
        start + int(heights[start : start + bucket].argmax())
        for start in range(0, len(components), bucket)
    ]
    spacing = np.median(np.diff(components.index)) if len(components) > 1 else 1
    return components.iloc[rows], 0.8 * bucket * float(spacing)


def plot_bars(
    components: pd.DataFrame, colors: Mapping[str, str], step: int | None = None
) -> go.Figure:
    """Plot stacked bars by step, with a line at `step`. A long run is downsampled."""
    table, width = downsample_bars(components)
    traces = [
        {"type": "bar", "x": table.index.tolist(), "y": to_plot_values(table[name]), "name": name}
        | {"marker": {"color": color, "line": {"width": 0}}, "hovertemplate": "%{y:.3g}"}
        | {"width": width}
        for name, color in colors.items()
        if name in table
    ]
    figure = create_step_figure(traces, len(table))
    return figure.update_layout(
        barmode="relative", shapes=[] if step is None else [_build_vertical_line(step)]
    )


def create_step_figure(traces: list[dict], steps: int) -> go.Figure:
    layout = build_layout(260, legend=True)
    layout["xaxis"] |= get_integer_ticks(steps)
    return go.Figure(traces, layout | {"hovermode": "x unified"})


def plot_counts(series: pd.Series, step: int) -> go.Figure:
    figure = plot_bars(series.to_frame("count"), {"count": _LINE}, step)
    figure.update_traces(hovertemplate="%{y}<extra></extra>")
    return figure.update_layout(height=110, showlegend=False, hovermode="x")


def plot_timings(components: pd.DataFrame, step: int | None = None) -> go.Figure:
    figure = plot_bars(components.loc[:, components.any()], PHASE_COLORS, step)
    figure.update_traces(hovertemplate="%{y:.3g} s")
    return figure.update_layout(showlegend=False, yaxis_ticksuffix=" s")


def plot_log_probabilities(tokens: list[Row], position: int | None) -> go.Figure:
    """Plot the policy, reference and sampler log-probabilities along a response."""
    styles = {
        "logp_old": ("policy", _LINE, "solid"),
        "logp_ref": ("reference", _ORANGE, "solid"),
        "logp_sampler": ("sampler", _GREEN, "dot"),
    }
    traces = []
    for column, (name, color, dash) in styles.items():
        values = {token["position"]: token[column] for token in tokens}
        if any(value is not None for value in values.values()):
            line = {"color": color, "width": 1.8, "dash": dash}
            # It often overlaps the policy's line.
            mode = "lines" if dash == "dot" else "lines+markers"
            style = {"name": name, "line": line, "mode": mode}
            traces.append(
                _build_line_trace(downsample(pd.Series(values, dtype=float)), color) | style
            )
    layout = build_layout(185, legend=True, x_title="token position")
    layout["yaxis"]["title"]["text"] = "log-probability"
    layout["xaxis"] |= get_integer_ticks(len(tokens))
    return go.Figure(
        traces, layout | {"shapes": [] if position is None else [_build_vertical_line(position)]}
    )


def plot_prompt_rewards(rollouts: list[Row]) -> go.Figure:
    rewards = pd.Series([r["reward"] for r in rollouts], [r["step"] for r in rollouts], float)
    points = _build_line_trace(rewards, _GRAY) | {
        "mode": "markers",
        "hoverinfo": "skip",
        "hovertemplate": None,
    }
    layout = build_layout(145)
    layout["xaxis"] |= get_integer_ticks(int(np.ptp(rewards.index)))
    return go.Figure([points, _build_line_trace(rewards.groupby(level=0).mean(), _LINE)], layout)


def _build_line_trace(series: pd.Series, color: str) -> dict[str, Any]:
    size = 6 if len(series) <= 12 else 3.5 if len(series) <= 100 else 2
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "x": series.index.tolist(),
        "y": to_plot_values(series),
        "line": {"color": color, "width": 1.8},
        "marker": {"size": size, "color": color},
        "hovertemplate": "%{y:.4~g}<extra></extra>",
    }


def to_plot_values(values: pd.Series | np.ndarray) -> list[float | None]:
    """Return `values` with NaN and infinity replaced by None, which Plotly draws as gaps."""
    return [value if np.isfinite(value) else None for value in values.tolist()]


def _build_edge_markers(
    steps: list[int], heights: list[float], marker: dict[str, Any]
) -> dict[str, Any]:
    """Return markers at `heights`, as fractions of the plot height."""
    coordinates = {"x": steps, "y": heights, "yaxis": "y2", "cliponaxis": False}
    return {"type": "scatter", "mode": "markers", "marker": marker, **coordinates}


def _build_vertical_line(x: float) -> dict[str, Any]:
    line = {"color": _GRAY, "width": 1.2, "dash": "dash"}
    return {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": line}


def _build_shapes(annotations: Annotations) -> list[dict[str, Any]]:
    shapes = [
        {"type": "rect", "x0": finding.onset_step - 0.5, "x1": finding.last_step + 0.5}
        | {"yref": "paper", "y0": 0, "y1": 1, "layer": "below", "line": {"width": 0}}
        | {"fillcolor": get_severity_color(finding.severity)}
        for finding in annotations.findings
    ]
    return (
        [*shapes, _build_vertical_line(annotations.fork_step)] if annotations.fork_step else shapes
    )


def get_severity_color(severity: str) -> str:
    return f"rgba({_SHADES[severity]}, 0.11)"


def get_integer_ticks(span: int) -> dict[str, Any]:
    return {"dtick": 1} if span < 8 else {}


def build_layout(height: int, legend: bool = False, x_title: str = "step") -> dict[str, Any]:
    ticks = {"tickfont": {"size": 11}, "gridcolor": _GRID, "automargin": True}
    title_style = {"font": {"size": 11}, "standoff": 2}
    spikes = {"showspikes": True, "spikemode": "across", "spikethickness": 1, "spikedash": "solid"}
    return {
        "height": height,
        "margin": {"l": 36, "r": 6, "t": 6, "b": 22},
        "showlegend": legend,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "font": {"size": 12}},
        "dragmode": "zoom",
        "hovermode": "x",
        "hoverdistance": -1,
        "xaxis": {**ticks, **spikes, "spikecolor": _GRAY, "zeroline": False}
        | {"title": {"text": x_title, **title_style}},
        "yaxis": {**ticks, "zerolinecolor": "rgba(139, 145, 165, 0.55)", "nticks": 5}
        | {"title": title_style},
    }
