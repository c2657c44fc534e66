"""Plotly figures of the analyses behind findings."""

import html
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.render.charts import (
    build_layout,
    create_step_figure,
    downsample,
    get_integer_ticks,
    plot_bars,
    to_plot_values,
)

# The Okabe-Ito colorblind-safe palette.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#767c90")
_DASHES = ("solid", "dash", "dot", "dashdot")
_POINTS_PER_SEED = 300
_LABEL_CHARACTERS = 60


def plot_stacked(components: pd.DataFrame, order: list[str]) -> go.Figure:
    """Plot signed stacked bars by step. A column's color follows its index in `order`."""
    return plot_bars(components, dict(zip(order, COLORS, strict=False)))


def get_line_style(index: int, width: float) -> dict[str, Any]:
    """Return the line style for `index`. Colors repeat with a different dash pattern."""
    cycle, color_index = divmod(index, len(COLORS))
    return {"color": COLORS[color_index], "width": width, "dash": _DASHES[cycle % len(_DASHES)]}


def plot_lines(curves: dict[str, pd.Series], log: bool = False) -> go.Figure:
    traces = [
        {
            "type": "scatter",
            "x": sampled_curve.index.tolist(),
            "y": to_plot_values(sampled_curve),
            "name": _format_label(name),
        }
        | {"mode": "lines+markers", "marker": {"size": 4}, "line": get_line_style(index, 1.8)}
        | {"hovertemplate": "%{y:.4~g}"}
        for index, (name, series) in enumerate(curves.items())
        for sampled_curve in [downsample(series)]
    ]
    figure = create_step_figure(traces, max(map(len, curves.values()), default=0))
    return figure.update_yaxes(type="log", dtick=1) if log else figure


def plot_signed_lines(curves: dict[str, pd.Series]) -> go.Figure:
    """Plot `curves`, on a symmetric log scale if their magnitude reaches 100."""
    figure = plot_lines(curves)
    values = np.concatenate([curve.to_numpy(float) for curve in curves.values()])
    largest = np.abs(values[np.isfinite(values)]).max(initial=0)
    if largest < 100:
        return figure

    def apply_arcsinh(trace: Any) -> None:
        raw_values = np.array(trace.y, float)
        trace.update(
            y=to_plot_values(np.arcsinh(raw_values)), customdata=to_plot_values(raw_values)
        )

    powers = range(1, int(np.log10(largest)) + 2, int(np.log10(largest)) // 6 + 1)
    ticks = [0.0, *(sign * 10.0**power for power in powers for sign in (1, -1))]
    figure.for_each_trace(apply_arcsinh).update_traces(hovertemplate="%{customdata:.4~g}")
    figure.update_layout(yaxis_title_text="symmetric log scale")
    return figure.update_yaxes(tickvals=np.arcsinh(ticks), ticktext=[f"{t:g}" for t in ticks])


def plot_bands(groups: list[list[pd.Series]], labels: list[str] | None = None) -> go.Figure:
    """Plot each group's seeds, with their median and interquartile band."""
    traces, medians = [], []
    for index, seeds in enumerate(groups):
        if len(seeds) > 1:
            table = pd.concat(seeds, axis=1).sort_index()
            quartiles = table.quantile([0.25, 0.5, 0.75], axis=1)
            low, middle, high = (quartiles.iloc[row] for row in range(3))
            edge_style = get_line_style(index, 0)
            fill_color = "rgba({}, {}, {}, 0.15)".format(*bytes.fromhex(edge_style["color"][1:]))
            traces += [
                _join_curves([low], edge_style),
                _join_curves([high], edge_style) | {"fill": "tonexty"},
            ]
            traces[-1]["fillcolor"] = fill_color
            traces.append(_join_curves(seeds, get_line_style(index, 0.8)) | {"opacity": 0.45})
            seeds = [middle]
        if seeds:
            name = _format_label(labels[index]) if labels else ""
            mode = "lines+markers" if len(seeds[0]) < 4 else "lines"
            style = {"mode": mode, "name": name, "hoverinfo": "y+name"}
            # The first group is the reference: keep it visible under an identical curve.
            width = 4 if index == 0 and len(groups) > 1 else 2
            medians.append(_join_curves(seeds, get_line_style(index, width)) | style)
    layout = build_layout(170) | {"hovermode": "x unified", "hoverlabel": {"namelength": 32}}
    return go.Figure(traces + medians, layout)


def _join_curves(curves: list[pd.Series], line: dict[str, Any]) -> dict[str, Any]:
    """Return one trace with gaps between `curves`, since each trace costs milliseconds."""
    sampled_curves = [downsample(series, _POINTS_PER_SEED) for series in curves]
    xs = [x for sampled_curve in sampled_curves for x in (None, *sampled_curve.index.tolist())][1:]
    ys = [y for sampled_curve in sampled_curves for y in (None, *to_plot_values(sampled_curve))][1:]
    return {"type": "scatter", "mode": "lines", "line": line, "x": xs, "y": ys, "hoverinfo": "skip"}


def plot_heatmap(
    cells: pd.DataFrame, labels: list[str], title: str, log: bool = False
) -> go.Figure:
    """Plot a heat map with a row for each label and a column for each step."""
    values = cells.to_numpy(float)
    values = np.where(np.isfinite(values), values, np.nan)
    scaled = np.log10(np.where(values > 0, values, np.nan)) if log else values
    texts = [_format_label(label) for label in labels]
    trace = {
        "type": "heatmap",
        "x": cells.columns.tolist(),
        "y": list(range(len(labels))),
        "z": [to_plot_values(row) for row in scaled],
        "text": [[f"{t}<br>{v:.3g}" for v in row] for t, row in zip(texts, values, strict=True)],
        "hovertemplate": "step %{x}<br>%{text}<extra></extra>",
        "hoverongaps": False,
        "colorscale": "Cividis" if log else [[0, COLORS[1]], [0.5, "#b9bece"], [1, COLORS[0]]],
        "colorbar": {"title": {"text": title, "side": "right"}, "thickness": 10},
    }
    layout = build_layout(260)
    layout["hovermode"] = "closest"
    ticks = {"tickvals": trace["y"], "ticktext": texts} if log else {"showticklabels": False}
    layout["yaxis"] |= {"showgrid": False, "zeroline": False, **ticks}
    layout["xaxis"] |= {"showgrid": False, **get_integer_ticks(len(cells.columns))}
    return go.Figure([trace], layout)


def _format_label(label: str) -> str:
    """Truncate and escape `label`, since Plotly interprets some HTML."""
    truncated = f"…{label[-_LABEL_CHARACTERS:]}" if len(label) > _LABEL_CHARACTERS else label
    return html.escape(truncated, quote=False)
