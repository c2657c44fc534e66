"""Every run, with its status, lineage and worst finding."""

import contextlib
import time
from collections import Counter
from pathlib import Path

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from rollscope import InputError
from rollscope.records import get_utc_now
from store import catalog
from store.catalog import CatalogEntry
from store.read.revision import compute_revision
from workbench.experiments import design
from workbench.jobs import job_set, launch
from workbench.render import sparklines
from workbench.render.finding_text import list_passed_rules
from workbench.render.formats import format_count, format_duration, get_rule_title
from workbench.render.markup import Node, tag, with_link
from workbench.server.workspace import is_sample
from workbench.ui import data, elements, header, query_params

Rows = list[tuple[CatalogEntry, int]]
PAGE_SIZE = 50
_FIRST_RENDER_SECONDS, _BATCH_SECONDS = 0.5, 3.0
_LOADED_RUNS = "runs-read"


def main() -> None:
    data.rerun_on_change(_compute_fingerprint)
    with st.spinner("Finding runs"):
        rows = catalog.sort_by_lineage(data.list_entries())
    with elements.create_row():
        hint = "Open a run for its curves, or a finding for its cause."
        elements.show_html(tag(".heading", tag("span.title", "Runs"), tag("span.muted", hint)))
        state = st.empty()
        query_params.show_search_box(
            "Filter", "search", "page", placeholder="Filter by name or status", width=260
        )
        st.button(
            "New run",
            type="primary",
            icon=":material/add:",
            on_click=query_params.navigate_to,
            args=["launch"],
        )
    if not rows:
        header.show_no_runs()
        return
    search = query_params.get_text("search").lower()
    rows = [r for r in rows if search in f"{r[0].key} {launch.get_status(r[0])}".lower()]
    if not rows:
        elements.show_empty_state("No run matches", "Clear the filter to see them all.")
        return
    rows, job_sets = (rows, {}) if search else _collapse_job_sets(rows)
    pages = -(-len(rows) // PAGE_SIZE)
    page = min(query_params.get_integer("page") or 1, pages)
    pending_runs = _show_table(rows[(page - 1) * PAGE_SIZE : page * PAGE_SIZE], job_sets)
    if pages > 1:
        st.pagination(pages, **query_params.bind_value("page", page))
    if pending_runs:
        _diagnose_remaining(pending_runs, state)


def _collapse_job_sets(rows: Rows) -> tuple[Rows, dict[Path, list[CatalogEntry]]]:
    """Keep one row for each experiment or sweep, and group its runs by directory."""
    job_sets: dict[Path, list[CatalogEntry]] = {
        p: [] for p in job_set.find_job_sets(data.get_workspace().directories)
    }
    visible_rows = []
    for run, depth in rows:
        members = job_sets.get(run.path.parent, [])
        if not members:
            visible_rows.append((run, depth))
        members.append(run)
    return visible_rows, job_sets


def _show_table(rows: Rows, job_sets: dict[Path, list[CatalogEntry]]) -> list[CatalogEntry]:
    """Show every row, and return the runs that were not diagnosed before the deadline."""
    deadline = time.monotonic() + _FIRST_RENDER_SECONDS
    loaded_keys = st.session_state.setdefault(_LOADED_RUNS, set())
    table_rows, pending_runs = [], []
    for run, depth in rows:
        if members := job_sets.get(run.path.parent):
            table_rows.append(_build_job_set_row(run.path.parent, members, depth))
            continue
        is_loaded = run.info is None or run.key in loaded_keys or time.monotonic() < deadline
        table_rows.append(_build_run_row(run, depth, is_loaded))
        if is_loaded:
            loaded_keys.add(run.key)
        else:
            pending_runs.append(run)
    columns = ["Run", "Status", "Step", "Reward", "KL", "Worst finding", ">Started"]
    elements.show_clickable(elements.build_table(columns, table_rows, "runs"), "runs")
    return pending_runs


def _diagnose_remaining(waiting: list[CatalogEntry], state: DeltaGenerator) -> None:
    """Fill the caches for `_BATCH_SECONDS`, then rerun the page."""
    deadline = time.monotonic() + _BATCH_SECONDS
    for done, run in enumerate(waiting):
        if time.monotonic() > deadline:
            break
        # Writing to the page also lets a click interrupt the loop.
        state.caption(f"Diagnosing: {len(waiting) - done} remaining")
        with contextlib.suppress(InputError):
            data.read_cached(run, sparklines.build_sparklines)
            data.get_slice_report(run)
        data.get_problems(run)
        st.session_state[_LOADED_RUNS].add(run.key)
    st.rerun()


def _compute_fingerprint() -> object:
    return [
        (compute_revision(p), launch.get_pending_status(p))
        for p in data.list_run_directories().values()
    ]


def _build_job_set_row(path: Path, members: list[CatalogEntry], depth: int) -> Node:
    counts = Counter(map(launch.get_status, members))
    pills = [elements.build_badge(status, f"{count} {status}") for status, count in counts.items()]
    kind = "experiment" if (path / design.FILE).exists() else "sweep"
    details = [tag("span", f"{kind} of {format_count(len(members), 'run')}")]
    results_link = tag("span.link.push", "Results →")
    cells = [
        _build_name_cell(path.name, details, depth),
        tag("td", tag(".line", pills, results_link), colspan=6),
    ]
    return with_link(tag("tr", cells), "experiments", folder=str(path))


def _build_run_row(run: CatalogEntry, depth: int, is_loaded: bool) -> Node:
    status, info = launch.get_status(run), run.info
    cells = [_build_run_name(run, depth), tag("td", elements.build_badge(status))]
    waiting_message = "Waiting for the log's first step." if launch.is_follower(run.path) else None
    problem = run.error or waiting_message or launch.read_log_tail(run.path, 1)
    try:
        sparkline_nodes = (
            data.read_cached(run, sparklines.build_sparklines)
            if info and is_loaded
            else [tag("span.muted", "…")] * 2
        )
    except InputError as error:
        sparkline_nodes, problem = None, str(error)
    if info is None or sparkline_nodes is None:
        cells.append(tag("td.muted", tag(".clamp", problem), colspan=5))
    else:
        total = info.config.get("steps")
        done = f"--done: {info.last_step / total:.0%}" if isinstance(total, int) and total else None
        age = format_duration((get_utc_now() - info.created_at).total_seconds())
        age = "sample" if is_sample(run.path) else f"{age} ago"
        bar = tag(".progress", style=done) if done else None
        cells += [
            tag("td.nowrap", header.format_progress(info), bar, data_value=info.last_step),
            *(
                tag("td", spark, data_value=spark.attributes.get("data-value"))
                for spark in sparkline_nodes
            ),
            _build_finding_cell(run)
            if is_loaded
            else with_link(tag("td.finding.muted", "…"), "diagnosis", run=run.key),
            tag("td.num.muted", age, data_value=f"{info.created_at:%Y-%m-%dT%H:%M:%SZ}"),
        ]
    return with_link(tag("tr", cells), "overview", run=run.key)


def _build_run_name(run: CatalogEntry, depth: int) -> Node:
    details: list[Node] = []
    if (info := run.info) and info.parent_run_id:
        origin = "forked " if depth else f"fork of {info.parent_name} "
        details = [tag("span", f"{origin}after step {info.fork_step}")]
        details += elements.build_change_chips(info.changes, limit=2)
    elif info:
        details = [tag("span", header.get_model_name(info))]
    return _build_name_cell(run.key, details, depth)


def _build_name_cell(name: str, details: list[Node], depth: int) -> Node:
    return tag(
        "td",
        tag("", tag("span.muted", "↳ ") if depth else None, tag("span.link.name", name)),
        tag(".sub.line", details),
        style=f"padding-left: {0.7 + 1.1 * min(depth, 6):.1f}rem",
        data_value=name,
    )


def _build_finding_cell(run: CatalogEntry) -> Node:
    result = data.get_problems(run)
    if result is None:
        return tag("td.muted", tag(".clamp", data.get_failure_message(run)))
    if top_finding := result.worst:
        title = get_rule_title(top_finding.rule)
        others = (
            f" (+{format_count(count, 'finding')})" if (count := len(result.findings) - 1) else ""
        )
        onset = tag("span.muted", f"from step {top_finding.onset_step}{others}")
        content = [
            tag(".line", elements.build_badge(top_finding.severity), tag("b", title), onset),
            tag(".sub.clamp", top_finding.summary),
        ]
    else:
        passed_count, skipped_count = len(list_passed_rules(result)), len(result.not_assessable)
        content = tag(
            ".line",
            elements.build_badge("passed", f"{format_count(passed_count, 'check')} passed")
            if passed_count
            else None,
            tag("span.muted", f"{skipped_count} skipped (missing data)") if skipped_count else None,
        )
    cell = tag("td.finding", _build_regression_line(run), content)
    return with_link(cell, "diagnosis", run=run.key)


def _build_regression_line(run: CatalogEntry) -> Node | None:
    try:
        regressing = data.get_slice_report(run).regressing
    except InputError:  # The run's own pages report it.
        return None
    if not regressing:
        return None
    others = tag("span.muted", f"and {len(regressing) - 1} more") if regressing[1:] else None
    badge = elements.build_badge("warning", "regressing")
    return with_link(
        tag(".line", badge, tag("b", regressing[0].slice), others), "slices", run=run.key
    )


main()
