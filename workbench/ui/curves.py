"""A grid of metric curves. Clicking a step opens its rollouts or its timing."""

import hashlib
from collections.abc import Sequence

import pandas as pd
import streamlit as st

from diagnosis.analyses.slices import SliceSummary
from diagnosis.findings import Finding
from diagnosis.series import select_steps
from rollscope import InputError
from rollscope.signals.definitions import SIGNALS, Signal, get_unit
from store import Run
from store.catalog import CatalogEntry
from store.read import queries
from workbench.analysis import source_metrics
from workbench.jobs import launch
from workbench.render import chart_sql, charts, slice_view
from workbench.render.formats import format_number
from workbench.render.markup import Node, tag
from workbench.ui import data, elements, plots, query_params, slice_filter


def describe_signal(name: str, table: str = "signals") -> Signal:
    """Return the title and definition of `name`.

    A trainer metric that shares a signal's name does not get the signal's definition.
    """
    if table == "signals" and name.startswith("reward/"):
        return Signal(name, "Mean of this reward component over the step's rollouts.")
    if table == "signals" and name.startswith("tool/"):
        return Signal(name, "This tool's calls, errors or timeouts in the step, or its mean time.")
    logged_signal = Signal(name, "As logged by the trainer, under its original name.")
    return SIGNALS.get(name, logged_signal) if table == "signals" else logged_signal


def build_help_icon(name: str, table: str = "signals") -> Node:
    meaning = describe_signal(name, table).meaning
    return tag("span.explained", "?", aria_label=f"{name}: {meaning}", tabindex=0)


def show_curve_grid(
    run: CatalogEntry,
    names: Sequence[str],
    findings: Sequence[Finding],
    key: str,
    columns: int = 4,
    metrics: Sequence[str] = (),
    window: tuple[int, int] | None = None,
) -> None:
    """Plot the signals `names`, then `metrics`, restricted to `window` if it is set."""
    signals = data.read_cached(run, queries.read_overview).signals
    parent_signals = _read_parent_signals(run)
    metric_series = (
        data.read_cached(run, source_metrics.read_series, "metrics", tuple(metrics))
        if metrics
        else {}
    )
    plotted_series = {_make_slug(name): ("signals", name, signals[name]) for name in names}
    plotted_series |= {
        _make_slug(f"metric {name}"): ("metrics", name, series)
        for name, series in metric_series.items()
    }
    annotations = _build_annotations(
        run, findings, [series for _, _, series in plotted_series.values()], window
    )
    plots.on_click(key, lambda slug, x: _open_step(run, *plotted_series[slug][1:], x))
    grid = st.grid(columns, min_column_width=280, gap="small")
    for slug, (table, name, series) in plotted_series.items():
        if (table, name) == ("signals", "eval_reward") and (sets := _list_validation_sets(run)):
            with grid.container(border=True, gap=None, key=f"card-{key}-{slug}"):
                caption = f"{min(len(sets), slice_view.PLOTTED_SLICES)} of {len(sets)} sets"
                elements.show_html(elements.build_heading(SIGNALS[name].title, caption))
                plots.show_plot(slice_view.plot_slices(sets, name, 180), key, slug)
            continue
        parent_series = parent_signals.get(name) if table == "signals" else None
        if window:
            series, parent_series = select_steps(series, *window), None
        log = charts.needs_log_scale(name, series, parent_series)
        with grid.container(border=True, gap=None, key=f"card-{key}-{slug}"):
            _show_title(run, table, name, series, log)
            unit = get_unit(name) if table == "signals" and name in SIGNALS else None
            figure = charts.plot_curve(series, annotations, parent_series, log)
            plots.show_plot(
                figure.update_layout(yaxis_title_text=unit) if unit else figure, key, slug
            )


def _list_validation_sets(run: CatalogEntry) -> list[SliceSummary]:
    """Return the slices that have a validation curve, if there are several."""
    summaries = [] if run.selection else data.get_slice_report(run).slices
    sets = [summary for summary in summaries if "eval_reward" in summary.curves]
    return sets if len(sets) > 1 else []


def _read_parent_signals(run: CatalogEntry) -> dict[str, pd.Series]:
    try:
        return data.read_cached(parent, Run.signals) if (parent := data.find_parent(run)) else {}
    except InputError:
        return {}


def _build_annotations(
    run: CatalogEntry,
    findings: Sequence[Finding],
    plotted_series: list[pd.Series],
    window: tuple[int, int] | None,
) -> charts.Annotations:
    assert run.info
    last = max([run.info.last_step, *(int(series.index[-1]) for series in plotted_series)])
    # An external log may begin at any step.
    first = 1 if run.info.source == "rollscope" else min(int(s.index[0]) for s in plotted_series)
    total = run.info.config.get("steps")
    if launch.get_status(run) in launch.ACTIVE_STATUSES and isinstance(total, int):
        last = max(last, min(total, max(2 * last, 50)))
    first, last = window or (first, last)
    checkpoint_steps = [
        step
        for step in data.read_cached(run, queries.read_overview).checkpoints
        if first - 1 <= step <= last
    ]
    return charts.Annotations(last, findings, checkpoint_steps, run.info.fork_step, first)


def _make_slug(name: str) -> str:
    """Return a form of `name` that is valid in a CSS class."""
    return name if name in SIGNALS else hashlib.sha256(name.encode()).hexdigest()[:8]


def _show_title(run: CatalogEntry, table: str, name: str, series: pd.Series, log: bool) -> None:
    sql = slice_filter.build_sql_link(
        run.key, run.selection, table, chart_sql.build_curves_query([name], table)
    )
    latest = [
        tag("b.push", format_number(float(value)), title=f"At step {step}")
        for step, value in series.iloc[-1:].items()
    ]
    scale = tag("small.muted", "log scale") if log else None
    title = tag("b", describe_signal(name, table).title)
    sources = data.read_cached(run, queries.read_overview).import_details.get("signals", {})
    source_name = sources.get(name) if table == "signals" else None
    source = tag("code.sub", source_name, title="The trainer's metric") if source_name else None
    elements.show_html(
        tag(".line", title, build_help_icon(name, table), sql, scale, latest), source
    )


def _open_step(run: CatalogEntry, name: str, series: pd.Series, x: float) -> None:
    step = plots.find_nearest(series.index, x)
    owner: CatalogEntry | None = run
    while owner and owner.info and owner.info.fork_step and step <= owner.info.fork_step:
        owner = data.find_parent(owner)
    if name.endswith("_seconds"):
        query_params.navigate_to("timing", run=(owner or run).key, step=step)
        return
    query_params.navigate_to(
        "trajectories",
        run=(owner or run).key,
        step=step,
        split="eval" if name.startswith("eval_") else None,
        **get_rollout_view(name, series[step]),
        **slice_filter.get_link_params(run),
    )


def get_rollout_view(name: str, value: float) -> dict[str, str]:
    """Return the sort order and color that rank the cause of signal `name` first."""
    if name.startswith("kl"):
        return {"order": "kl-low" if value < 0 else "kl-high"}
    views = {
        "sampler_gap": {"order": "sampler-gap", "colour": "gap"},
        "entropy": {"colour": "entropy"},
        "grad_norm": {"colour": "advantage"},
        "value_loss": {"colour": "value"},
        "response_length": {"order": "longest"},
    }
    return views.get(name, {})
