"""Compare runs, grouped by config: their curves, results, differences and responses."""

import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import streamlit as st

from rollscope import InputError
from rollscope.signals.definitions import SIGNALS
from store import Run, catalog
from store.catalog import CatalogEntry
from store.read.slice_views import SliceSelection
from workbench.analysis import comparison, run_groups, run_results
from workbench.analysis.comparison import RunProfile
from workbench.analysis.run_groups import RunGroup
from workbench.analysis.run_results import RunResult
from workbench.experiments.design import ExperimentDesign
from workbench.render import chart_sql, evidence_charts
from workbench.render.markup import Node, tag, with_link
from workbench.ui import (
    curves,
    data,
    elements,
    header,
    plots,
    query_params,
    run_comparison,
    slice_filter,
    time_breakdown,
)

_DEFAULT_SIGNALS = (
    "reward",
    "eval_reward",
    "kl",
    "kl_token",
    "grad_norm",
    "entropy",
    "response_length",
)
_MAX_RUNS, _LISTED_RUNS, _MAX_KEYS, _MAX_CHARTS = 200, 8, 8, 48
_PROGRESS_DELAY_SECONDS = 0.3


def main() -> None:
    if not (run_directories := data.list_run_directories()):
        header.show_no_runs()
        return
    paths = {key: run_directories[key] for key in _select_runs(run_directories)}
    experiment = run_groups.find_experiment(paths)
    requested_names = list(dict.fromkeys(query_params.get_list("signals") or _DEFAULT_SIGNALS))[
        :_MAX_CHARTS
    ]
    entries = (data.get_entry(key, path) for key, path in list(paths.items())[:_LISTED_RUNS])
    selection = slice_filter.select_slice(entry for entry in entries if entry.info)
    runs, profiles = _read_profiles(paths, requested_names, selection)
    if not runs:
        text = "Seeds of one config are plotted together."
        elements.show_empty_state("Choose runs to compare", text)
        return
    groups = run_groups.group_runs(
        {key: profile.properties for key, profile in profiles.items()}, experiment
    )
    summary = st.container()  # Filled last, since it may have to diagnose every run.
    _show_metric_grid(groups, profiles, requested_names, selection)
    if len(runs) > 1:
        run_comparison.show_comparison(runs, [group.members[0] for group in groups])
    with st.expander("Lineage"):
        rows = [
            _build_lineage_row(entry, depth)
            for entry, depth in catalog.sort_by_lineage(_add_ancestors(runs))
        ]
        elements.show_clickable(tag("", rows), "lineage")
    with summary:
        _show_outcomes(groups, runs)


def _select_runs(run_directories: dict[str, Path]) -> list[str]:
    requested = {
        key: data.resolve_run_key(key, run_directories) for key in query_params.get_list("runs")
    }
    if unknown := [key for key, resolved_key in requested.items() if resolved_key is None]:
        elements.show_notice("warning", f"These runs were not found: {', '.join(unknown)}.")
    keys = [key for key in dict.fromkeys(requested.values()) if key]
    keys = keys or [
        key
        for key, path in run_directories.items()
        if str(path.parent) == query_params.get_text("folder")
    ]
    if len(keys) > _MAX_RUNS:
        elements.show_notice("info", f"These are the first {_MAX_RUNS} of {len(keys):,} runs.")
    keys = keys[:_MAX_RUNS]
    with st.expander(f"{len(keys)} runs") if len(keys) > _LISTED_RUNS else st.container():
        widget_arguments = query_params.bind_value("runs", keys, "folder")
        st.multiselect("Runs", list(run_directories), max_selections=_MAX_RUNS, **widget_arguments)
    return keys


def _track_progress(items: Collection[str], label: str) -> Iterator[str]:
    """Yield `items`, with a progress bar if iteration takes over `_PROGRESS_DELAY_SECONDS`."""
    bar, started = st.empty(), time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - started > _PROGRESS_DELAY_SECONDS:
            bar.progress(done / len(items), f"{label}: {done} of {len(items)}")
        yield item
    bar.empty()


def _read_profiles(
    paths: dict[str, Path], names: list[str], selection: SliceSelection
) -> tuple[dict[str, CatalogEntry], dict[str, RunProfile]]:
    runs, profiles, unread = {}, {}, []
    for key in _track_progress(paths, "Reading runs"):
        try:
            if (run := replace(data.get_entry(key, paths[key]), selection=selection)).info:
                profiles[key], runs[key] = (
                    data.read_cached(run, comparison.read_profile, tuple(names)),
                    run,
                )
                continue
        except InputError:
            pass
        unread.append(key)
    if unread:
        elements.show_notice("info", f"These runs have no readable data yet: {', '.join(unread)}.")
    return runs, profiles


def _show_outcomes(groups: list[RunGroup], runs: dict[str, CatalogEntry]) -> None:
    designs = {key: _find_measured_design(run) for key, run in runs.items()}
    results = {
        key: _compute_result(runs[key], designs[key]) for key in _track_progress(runs, "Diagnosing")
    }
    rows = [
        _build_group_row(i, group, [results[key] for key in group.members])
        for i, group in enumerate(groups)
    ]
    measures = dict.fromkeys(
        design.measure.format_condition() for design in designs.values() if design
    )
    criteria = [f"A run fails if {measure}, as the experiment defined it." for measure in measures]
    if None in designs.values():
        subject = "Any other run" if criteria else "A run"
        criteria.append(
            f"{subject} fails if it has a warning or critical finding that is not inherited "
            "from its parent, or if it crashed."
        )
    elements.show_html(
        elements.build_table(["Configuration", "Outcome", "Differences from the first"], rows),
        tag("span.muted", " ".join(criteria)),
    )


def _find_measured_design(run: CatalogEntry) -> ExperimentDesign | None:
    """Return the design of the experiment that `run` belongs to, if it has a failure measure."""
    experiment = run_groups.find_experiment({run.key: run.path})
    is_measured = experiment and run.key in experiment.arms and not experiment.design.by_reward
    return experiment.design if experiment and is_measured else None


def _compute_result(run: CatalogEntry, design: ExperimentDesign | None) -> RunResult:
    assert run.info
    result, signals = (
        data.get_problems(run),
        data.read_cached(replace(run, selection=SliceSelection()), Run.signals),
    )
    if design:
        measure, first = design.measure, design.start_step + 1
        return run_results.classify_by_criterion(run.info, result, signals, measure, first)
    return run_results.classify_by_findings(run.info, result, signals)


def _build_group_row(index: int, group: RunGroup, members: list[RunResult]) -> Node:
    outcome = (
        tag(".nowrap", run_results.format_counts(members)),
        tag(".sub", run_results.format_reasons(members)),
    )
    line = evidence_charts.get_line_style(index, 1)
    name = [time_breakdown.build_swatch(line["color"]), tag("b", group.label)]
    name += [] if line["dash"] == "solid" else [tag("span.muted", f" ({line['dash']})")]
    chips = elements.build_difference_chips(group.differences)
    overflow = tag(
        "details", tag("summary.muted", f"{len(chips) - _MAX_KEYS} more"), chips[_MAX_KEYS:]
    )
    differences = tag(".line", chips[:_MAX_KEYS]), overflow if len(chips) > _MAX_KEYS else None
    return tag("tr", tag("td.label", name), tag("td", *outcome), tag("td", *differences))


def _show_metric_grid(
    groups: list[RunGroup],
    profiles: dict[str, RunProfile],
    requested_names: list[str],
    selection: SliceSelection,
) -> None:
    tables = {
        name: table
        for profile_data in profiles.values()
        for name, table in profile_data.tables.items()
    }
    selected = [name for name in requested_names if name in tables]
    if not query_params.get_list("signals") and all(
        "kl" in profile_data.tables for profile_data in profiles.values()
    ):
        selected = [name for name in selected if name != "kl_token"]
    with st.container(horizontal=True, vertical_alignment="bottom"):
        names = sorted(tables, key=lambda name: (name not in SIGNALS, name))
        st.multiselect(
            "Metrics",
            names,
            max_selections=_MAX_CHARTS,
            **query_params.bind_value("signals", selected),
        )
        if not tables.keys().isdisjoint(comparison.CLASSIC_METRICS):
            classic = {"signals": list(comparison.CLASSIC_METRICS)}
            st.button("TRL PPO metrics", on_click=query_params.update_params, kwargs=classic)
    grid = st.grid(5 if len(selected) > 9 else 3, min_column_width=240, gap="small")
    for index, name in enumerate(selected):
        seeds = [
            [
                profile_data[name]
                for key in group.members
                if name in (profile_data := profiles[key].curves)
            ]
            for group in groups
        ]
        query = chart_sql.build_curves_query([name], tables[name], several_runs=len(profiles) > 1)
        links = (
            curves.build_help_icon(name),
            slice_filter.build_sql_link(list(profiles), selection, tables[name], query),
        )
        with grid.container(border=True, gap=None, key=f"card-compare-{index}"):
            elements.show_html(tag(".line", tag("b", curves.describe_signal(name).title), *links))
            plots.show_plot(
                evidence_charts.plot_bands(seeds, [g.label for g in groups]), "compare", str(index)
            )


def _add_ancestors(runs: dict[str, CatalogEntry]) -> list[CatalogEntry]:
    lineage, visited = dict(runs), set()
    pending = list(runs.values())
    while pending:
        info = (child := pending.pop()).info
        if info and info.parent_run_id not in visited:
            visited.add(info.parent_run_id)
            if parent := data.find_parent(child):
                pending.append(lineage.setdefault(parent.key, parent))
    return list(lineage.values())


def _build_lineage_row(run: CatalogEntry, depth: int) -> Node:
    name = with_link(tag("span.link", run.key), "overview", run=run.key)
    details = []
    if (info := run.info) and info.parent_run_id:
        details = [
            tag("span.muted", f"after step {info.fork_step}"),
            elements.build_change_chips(info.changes),
        ]
    return tag(".line", "↳" if depth else None, name, details, style=f"padding-left: {depth}rem")


main()
