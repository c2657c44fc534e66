"""Step time by phase, and each step's slowest rollouts."""

import pandas as pd
import streamlit as st

from store import RunInfo
from store.catalog import CatalogEntry
from store.read import queries, timing_queries
from workbench.analysis import step_time
from workbench.render import chart_sql
from workbench.render.formats import format_latency
from workbench.render.markup import tag
from workbench.ui import curves, data, elements, header, monitor, query_params, time_breakdown
from workbench.ui.step_picker import get_selected_step, show_step_picker
from workbench.ui.timeline import build_timeline


def main() -> None:
    requested_step = query_params.get_integer("step")
    run, info = header.open_run(live=True if requested_step is None else None)
    with st.container():
        if info.status == "running":
            monitor.show_activity(run)
    categories, phases = data.read_cached(run, step_time.read_step_times)
    if categories.empty:
        _show_untimed_run(run, info)
        return
    steps = categories.index.tolist()
    step = get_selected_step(steps)
    time_breakdown.show_heading(run.key, _build_caption(phases))
    time_breakdown.show_run_breakdown(
        categories, lambda clicked_step: query_params.update_params(step=clicked_step), step
    )
    with elements.create_row():
        show_step_picker(steps, step)
        slowest = {"step": steps[categories.to_numpy().sum(axis=1).argmax()]}
        st.button(
            "Slowest step", key="slowest-step", on_click=query_params.update_params, kwargs=slowest
        )
    if requested_step not in (None, step):
        elements.show_notice(
            "info", f"This run has no timings at step {requested_step}. Showing step {step}."
        )
    left, right = st.columns([3, 1], gap="medium")
    with left:
        _show_slowest_rollouts(run, step)
    with right:
        _show_step_breakdown(step, categories.T[step], phases.T[step])


def _show_untimed_run(run: CatalogEntry, info: RunInfo) -> None:
    names = [
        name
        for name in data.read_cached(run, queries.read_overview).signals
        if name.endswith("_seconds")
    ]
    if names:
        elements.show_notice("info", "This run has these durations, but no breakdown by phase.")
        curves.show_curve_grid(run, names, [], "timing", columns=max(len(names), 2))
    elif info.source == "rollscope":
        elements.show_empty_state("No step has been timed", "Timings appear with the first step.")
    else:
        text = (
            f"{info.source} logged no recognized timing metric. Overview shows all of its metrics."
        )
        elements.show_empty_state("No step has been timed", text)


def _build_caption(phases: pd.DataFrame) -> str:
    sentences = ["Click a step to open it."]
    if "wait" in phases:
        sentences.append("Generation overlaps training, so it counts only while the trainer waits.")
    if 0 in phases.index:
        sentences.append(f"Excludes {format_latency(phases.loc[[0]].to_numpy().sum())} of startup.")
    return " ".join(sentences)


def _show_slowest_rollouts(run: CatalogEntry, step: int) -> None:
    rollouts = data.read_cached(run, timing_queries.read_slowest_rollouts, step)
    sql = elements.build_sql_link(run.key, chart_sql.build_turns_query(step))
    elements.show_html(
        elements.build_heading(f"Slowest rollouts of step {step}", "Click one to open it.", sql)
    )
    if rollouts:
        elements.show_clickable(build_timeline(rollouts, run.key, step), "timeline")
    else:
        elements.show_note("No rollout of this step was timed.")


def _show_step_breakdown(step: int, categories: pd.Series, phases: pd.Series) -> None:
    recorded = [
        tag(".pair", tag("span", str(phase)), tag("span", format_latency(seconds)))
        for phase, seconds in phases.sort_values(ascending=False).items()
        if seconds > 0
    ]
    table = time_breakdown.build_phase_table(
        categories, f"Step {step}: {format_latency(categories.sum())}", "Time"
    )
    details = tag("details", tag("summary.muted", "Recorded phases"), recorded)
    elements.show_clickable(tag("", table, details), "one-step")


main()
