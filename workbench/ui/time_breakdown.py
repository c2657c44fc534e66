"""Step time by phase, as a chart over the run and as a table."""

from collections.abc import Callable

import pandas as pd
import streamlit as st

from diagnosis.analyses.time import PARTS
from workbench.render import chart_sql, charts
from workbench.render.charts import PHASE_COLORS
from workbench.render.formats import format_duration, format_latency
from workbench.render.markup import Node, tag
from workbench.ui import elements, plots


def show_heading(run_key: str, caption: str) -> None:
    sql = elements.build_sql_link(run_key, chart_sql.PHASES)
    elements.show_html(elements.build_heading("Time by step", caption, sql))


def show_run_breakdown(
    phase_seconds: pd.DataFrame, open_step: Callable[[int], None], step: int | None = None
) -> None:
    chart, summary = st.columns([3, 1], gap="medium")
    with chart:
        plots.show_plot(charts.plot_timings(phase_seconds, step), "timings")
        plots.on_click(
            "timings",
            lambda _, x: open_step(
                plots.find_nearest(charts.downsample_bars(phase_seconds)[0].index, x)
            ),
        )
    with summary:
        total = format_duration(float(phase_seconds.to_numpy().sum()))
        elements.show_html(build_phase_table(phase_seconds.mean(), f"{total} total", "Per step"))


def build_swatch(color: str) -> Node:
    return tag("span.swatch", style=f"background: {color}")


def build_phase_table(seconds: pd.Series, title: str, column: str) -> Node:
    """Return a table of `seconds` by phase. Zero phases are omitted, except `discarded`."""
    rows = [
        tag(
            "tr",
            tag("td.nowrap", build_swatch(PHASE_COLORS[name]), name),
            elements.build_number_cell(seconds[name], format_latency),
            elements.build_number_cell(seconds[name] / (seconds.sum() or 1), "{:.0%}".format),
            title=description,
        )
        for name, description in PARTS.items()
        if seconds[name] > 0 or name == "discarded"
    ]
    return elements.build_table([title, f">{column}", ">Fraction"], rows, "tight")
