"""Groups before filtering: zero-variance groups, pass rates and a filter preview."""

from dataclasses import dataclass

import pandas as pd
import streamlit as st

from diagnosis.analyses import groups
from diagnosis.evidence import Evidence
from diagnosis.findings import Diagnosis
from rollscope import InputError
from store import Run
from store.catalog import CatalogEntry
from store.read import queries
from trainer.config import build_config, format_override, parse_overrides
from workbench.render import chart_sql, evidence_charts
from workbench.render.formats import format_latency, format_number
from workbench.render.markup import tag, with_link
from workbench.ui import data, elements, plots, query_params

_COLUMNS, _PROMPTS = 24, 64
_PASS_RATE, _MAX_DISCRETE_REWARDS = "Pass rate", 8
_FILTERS = ("zero_variance", "top_k", "top_p", "top_k_abs", "min_p", "none")
_UNSTORED = "dropped"
_KINDS = groups.KINDS | {
    _UNSTORED: "counted by the trainer's filter, and absent from its rollout dump"
}


@dataclass(frozen=True)
class _GroupStats:
    zero_variance: pd.DataFrame
    """Fraction of groups with zero variance, by step and kind."""
    rates: pd.DataFrame
    """Indexed by prompt, hardest first, with a column for each step."""
    metric_title: str
    prompts: list[str]
    forecast: groups.FillForecast | None


def show_panel(run: CatalogEntry, _: Diagnosis) -> None:
    stats = data.read_cached(run, _compute_group_stats)
    if stats is None:
        elements.show_note("This run has no groups of two or more rollouts.")
        return
    left, right = st.columns(2, gap="medium")
    with left:
        sql = elements.build_sql_link(run.key, chart_sql.ZERO_VARIANCE_GROUPS)
        caption = _format_forecast(stats.forecast)
        elements.show_html(
            elements.build_heading("Zero-variance groups, before filtering", caption, sql)
        )
        if stats.zero_variance.columns.empty:
            elements.show_note("No group has zero reward variance.")
        else:
            plots.show_plot(
                evidence_charts.plot_stacked(stats.zero_variance, list(_KINDS)).update_yaxes(
                    tickformat=".0%"
                ),
                "groups",
                "flat",
            )
            kinds = [f"{kind}: {_KINDS[str(kind)]}." for kind in stats.zero_variance.columns]
            elements.show_html([tag(".sub", text) for text in kinds])
    with right:
        description = (
            f"The {len(stats.prompts)} most sampled prompts, hardest at the bottom. Hover "
            "to read one."
        )
        sql = elements.build_sql_link(run.key, chart_sql.PASS_RATES)
        elements.show_html(
            elements.build_heading(f"{stats.metric_title} by prompt and step", description, sql)
        )
        figure = evidence_charts.plot_heatmap(
            stats.rates, stats.prompts, stats.metric_title.lower()
        )
        if stats.metric_title == _PASS_RATE:
            figure.update_traces(zmin=0, zmax=1)
        plots.show_plot(figure, "groups", "map")
    steps = stats.zero_variance.index
    plots.on_click(
        "groups",
        lambda _, x: query_params.navigate_to(
            "trajectories", run=run.key, step=plots.find_nearest(steps, x)
        ),
    )
    if (
        _UNSTORED not in stats.zero_variance.columns
    ):  # A preview needs the groups from before any filter.
        _show_filter_preview(run)


def _compute_group_stats(run: Run) -> _GroupStats | None:
    with run.snapshot():
        evidence = Evidence(run)
        group_counts = run.query(
            "SELECT step, count(*) AS n FROM groups WHERE size > 1 GROUP BY step"
        )
        if group_counts.empty:
            return None
        group_counts = group_counts.set_index("step")["n"].sort_index()
        zero_variance = groups.flat_groups(evidence)
        first = int(group_counts.index[0])
        span = int(group_counts.index[-1] - group_counts.index[0]) + 1
        rates = groups.pass_rates(evidence, first, steps_per_cell=-(-span // _COLUMNS))
        refills = (evidence.get_finite("refill_rounds") > 1).any()
        forecast = groups.fill_forecast(evidence) if refills else None
        unstored_counts = evidence.get_finite("dropped_groups").reindex(
            group_counts.index, fill_value=0
        )
        unstored_counts *= not queries.has_dropped_rollouts(run)
        (distinct_rewards,) = run.rows("SELECT approx_count_distinct(reward) AS n FROM rollouts")
    # With continuous rewards, almost no rollout reaches the maximum.
    metric_title, column = (
        (_PASS_RATE, "pass_rate")
        if distinct_rewards["n"] <= _MAX_DISCRETE_REWARDS
        else ("Reward", "reward")
    )
    zero_variance = zero_variance.pivot_table(
        index="step", columns="kind", values="groups", aggfunc="sum"
    )
    counts = zero_variance.reindex(group_counts.index).fillna(0)
    if unstored_counts.any():
        counts[_UNSTORED] = unstored_counts
    fractions = counts.div(group_counts + unstored_counts, axis=0)
    frequent_prompts = rates["prompt_id"].value_counts().index[:_PROMPTS]
    rates = rates.loc[rates["prompt_id"].isin(frequent_prompts)]
    cells = rates.pivot_table(index="prompt_id", columns="step", values=column)
    cells = cells.loc[cells.mean(axis=1).sort_values().index]
    texts = dict(zip(rates["prompt_id"], rates["prompt"], strict=True))
    return _GroupStats(
        fractions, cells, metric_title, [str(texts[key]) for key in cells.index], forecast
    )


def _format_forecast(forecast: groups.FillForecast | None) -> str:
    if forecast is None:
        return "Fraction of each step's groups whose rollouts all got the same reward."
    verb = "exceeded" if forecast.reached else "is projected to exceed"
    return f"Dynamic sampling {verb} its limit of {forecast.budget} rounds at step {forecast.step}."


def _show_filter_preview(run: CatalogEntry) -> None:
    elements.show_html(
        elements.build_heading(
            "Preview a filter", "Applied to the first sampling round of each step."
        )
    )
    value = query_params.get_text("value") or "0.5"
    with st.container(horizontal=True, vertical_alignment="bottom"):
        strategy = query_params.show_select("filter.strategy", "filter", _FILTERS, width=200)
        uses_value = strategy not in ("zero_variance", "none")
        widget_arguments = query_params.bind_value("value", value, typed=True)
        st.text_input("filter.value", width=120, disabled=not uses_value, **widget_arguments)
    settings = [
        format_override("filter.strategy", strategy),
        *([f"filter.value={value}"] if uses_value else []),
    ]
    try:
        filter_preview = data.read_cached(run, _apply_filter, tuple(settings))
    except InputError as error:
        elements.show_notice("warning", str(error))
        return
    kept_fraction = filter_preview["kept_groups"].sum() / filter_preview["groups"].sum()
    metrics = [
        ("groups kept", f"{kept_fraction:.0%}", "Fraction of the first sampling round."),
        (
            "rollouts per step",
            format_number(filter_preview["kept_rollouts"].mean()),
            "Mean number of rollouts kept.",
        ),
        (
            "zero-variance groups kept",
            f"{filter_preview['kept_flat'].sum():,}",
            "Their advantages are zero.",
        ),
        (
            "mean reward kept",
            format_number(filter_preview["kept_reward"].mean()),
            "Mean reward of the kept groups.",
        ),
        (
            "discarded time per step",
            format_latency(filter_preview["dropped_seconds"].mean()),
            "Time spent generating the dropped groups.",
        ),
        (
            "underfilled steps",
            f"{(~filter_preview['fills_minibatch']).sum()}",
            "Steps with fewer rollouts than one minibatch.",
        ),
    ]
    fork = {"mode": "fork", "run": run.key, "set": "\n".join(settings)}
    action = with_link(tag("span.link", "Fork with this filter →"), "launch", **fork)
    forkable = run.info and run.info.source == "rollscope"
    nodes = elements.build_metric_row(metrics), action if forkable else None
    elements.show_clickable(tag("", *nodes), "filter-preview")


def _apply_filter(run: Run, settings: tuple[str, ...]) -> pd.DataFrame:
    run_config = (
        {"filter": run.info().config.get("filter", {})} if run.info().source == "rollscope" else {}
    )
    rule = build_config(run_config | {"batch": {"group_size": 2}}, parse_overrides(settings)).filter
    with run.snapshot():
        filter_preview = groups.preview_filter(Evidence(run), rule)
    if filter_preview.empty:
        raise InputError("No group of this run has a reward to filter by.")
    return filter_preview
