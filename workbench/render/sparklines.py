"""Reward and KL sparklines for the runs table."""

import numpy as np
import pandas as pd

from store import Run
from workbench.analysis import source_metrics
from workbench.render import charts
from workbench.render.formats import format_number
from workbench.render.markup import Node, tag

_WIDTH, _HEIGHT = 96, 28


def build_sparklines(run: Run) -> list[Node]:
    series_by_name = source_metrics.read_series(run, "signals", ("reward", "kl", "kl_token"))
    kl = _build_sparkline(series_by_name.get("kl"))
    if "kl_token" in series_by_name and "kl" not in series_by_name:
        kl = _build_sparkline(series_by_name["kl_token"])
        kl.children.append(tag("small.muted", "per token"))
    return [_build_sparkline(series_by_name.get("reward")), kl]


def _build_sparkline(series: pd.Series | None) -> Node:
    if series is None:
        return tag("span.muted", format_number(None))
    last = float(series.iloc[-1])
    return tag(".spark", build_line(series), format_number(last), data_value=last)


def build_line(series: pd.Series) -> Node:
    finite = charts.downsample(series[np.isfinite(series)], 2 * _WIDTH)

    def scale_values(values: np.ndarray, size: int) -> np.ndarray:
        return 1 + (size - 2) * (values - values.min()) / (np.ptp(values) or 1)

    points = ""
    if len(finite) > 1:
        xs = scale_values(finite.index.to_numpy(float), _WIDTH)
        ys = scale_values(-finite.to_numpy(float), _HEIGHT)
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    return tag("svg", tag("polyline", points=points), width=_WIDTH, height=_HEIGHT)
