"""A run's curves, live, with its findings, timings, events and config."""

from collections.abc import Callable

import pandas as pd
import streamlit as st

from diagnosis.findings import Diagnosis, Finding
from rollscope.signals.definitions import SIGNALS
from store import RunInfo
from store.catalog import CatalogEntry
from store.read import queries
from workbench.analysis import source_metrics, step_time
from workbench.jobs import launch
from workbench.render import charts, slice_view
from workbench.render.formats import get_rule_title
from workbench.render.markup import Node, tag, with_link
from workbench.ui import (
    curves,
    data,
    elements,
    header,
    monitor,
    query_params,
    run_details,
    time_breakdown,
)
from workbench.ui.error_text import replace_flags

_PRIMARY_SIGNALS = ("reward", "kl", "kl_token", "grad_norm", "entropy")
_SECONDARY_SIGNALS = (
    *(
        "eval_reward",
        "infrastructure_failure_fraction",
        "tool_calls",
        "eval_exact_match",
        "passage_recall",
        "eval_passage_recall",
        "staleness",
    ),
    *("zero_advantage_fraction", "refill_rounds", "value_loss", "sampler_gap"),
    *("response_length", "clip_fraction", "step_seconds", "policy_loss", "kl_coef", "sync_seconds"),
)
_DEFAULT_COUNT, _MAX_CURVES = 8, 48


def main() -> None:
    run, info = header.open_run(live=True, filter_slices=True)
    outline, result = data.read_cached(run, queries.read_overview), data.get_problems(run)
    findings, status = result.findings if result else [], launch.get_status(run)
    # One container for all transient notices, so that later elements keep their position.
    with st.container():
        _show_exit_notice(info, status, outline)
        if result is None:
            elements.show_notice(
                "warning", data.get_failure_message(run), "The run could not be diagnosed"
            )
        if status == "running":
            monitor.show_activity(run)
        if result and findings:
            banners = [_build_banner(run, root, result) for root in _select_root_causes(findings)]
            elements.show_clickable(tag("", banners), "findings")
        _show_slice_banner(run)
    available = data.read_cached(run, source_metrics.list_names, "metrics")
    if outline.signals or available:
        _show_curves(run, info, outline, findings, available)
    elif run.selection:
        elements.show_empty_state("No curves", "This slice has no signals.")
    elif status in launch.ACTIVE_STATUSES:
        elements.show_empty_state("Waiting for the first step", "Its curves will appear here.")
    else:
        reason = (
            "The run ended before its first step."
            if info.source == "rollscope"
            else "No metric was logged."
        )
        elements.show_empty_state("No steps", f"{reason} Its events are below.")
    _show_tabs(run, info, status, outline)


def _show_exit_notice(info: RunInfo, status: str, outline: queries.RunOverview) -> None:
    if status == "failed":
        event = next((e for e in outline.events if e["kind"] == "exception"), None)
        location = (
            f" in {event['phase']}, on rank {event['rank']}" if event and event["phase"] else ""
        )
        elements.show_notice(status, info.ending or "", f"Failed{location}")
    elif status == "killed":
        text = (
            "The trainer was terminated without recording an error: SIGKILL, out of memory or "
            "power loss."
        )
        elements.show_notice(status, text, f"Killed after step {info.last_step}")
    elif status == "stopped":
        elements.show_notice(status, replace_flags(info.ending or ""), "Stopped")


def _show_slice_banner(run: CatalogEntry) -> None:
    if run.selection:
        text = (
            f"The curves are those of {run.selection.name}. Findings and tabs cover the whole run."
        )
        style = "plain"
    elif len((report := data.get_slice_report(run)).slices) > 1:
        text, style = slice_view.describe_slices(report), "warn" if report.regressing else "plain"
    else:
        return
    banner = tag(f".notice.banner.{style}", tag("span", text), tag("span.link", "Slices →"))
    elements.show_clickable(
        with_link(banner, "slices", run=run.key, by=run.selection.column), "slice-banner"
    )


def _build_banner(run: CatalogEntry, root: Finding, result: Diagnosis) -> Node:
    consequences = result.get_consequences(root)
    consequence_list = ", ".join(
        f"{get_rule_title(f.rule)} ({f.severity}, step {f.onset_step})" for f in consequences
    )
    banner = tag(
        f".notice.banner.{elements.get_status_style(root.severity)}",
        elements.build_badge(root.severity),
        tag("b", get_rule_title(root.rule)),
        tag(
            "span",
            root.summary,
            tag("span.muted", f" Same root cause: {consequence_list}.")
            if consequence_list
            else None,
        ),
        tag("span.link", "Diagnosis →"),
    )
    return with_link(banner, "diagnosis", run=run.key, finding=root.rule)


def _select_root_causes(findings: list[Finding]) -> list[Finding]:
    return [f for f in findings if f.follows not in {other.rule for other in findings}]


def _show_curves(
    run: CatalogEntry,
    info: RunInfo,
    outline: queries.RunOverview,
    findings: list[Finding],
    metric_names: list[str],
) -> None:
    signals = outline.signals
    signal_names = [name for name in dict.fromkeys([*SIGNALS, *signals]) if name in signals]
    names = [name for name in dict.fromkeys(query_params.get_list("signals")) if name in signals]
    metrics = [
        name for name in dict.fromkeys(query_params.get_list("metrics")) if name in metric_names
    ]
    ranked_names, has_reward = _rank_signals(signals, signal_names, findings), "reward" in signals
    names = names or _keep_defaults("signals", ranked_names, _DEFAULT_COUNT, has_reward)
    if not metrics and info.source != "rollscope":
        candidates = [name for name in metric_names if name not in signals]
        count = max(_DEFAULT_COUNT - len(names), 0)
        metrics = _keep_defaults("metrics", candidates, count, has_reward)
    names, metrics = names[:_MAX_CURVES], metrics[:_MAX_CURVES]
    legend_items = [
        "Click a step to open its rollouts; drag to zoom."
        if outline.training_steps
        else "Drag to zoom."
    ]
    legend_items += ["▲ checkpoint"] if outline.checkpoints else []
    legend_items += ["shaded: steps of a finding"] if findings else []
    legend_items += ["gray: steps inherited from the parent"] if info.fork_step else []
    legend_items += ["dotted: the parent run after the fork"] if info.parent_run_id else []
    with elements.create_row():
        elements.show_html(tag(".legend", [tag("span", item) for item in legend_items]))
        with st.container(width="content"):
            window = (
                _select_step_range(info.last_step) if info.last_step > charts.MAX_POINTS else None
            )
        _show_picker(
            "signals", signal_names, names, lambda name: curves.describe_signal(name).title
        )
        _show_picker("metrics", metric_names, metrics, str)
    curves.show_curve_grid(
        run, names, _select_root_causes(findings), "overview", metrics=metrics, window=window
    )


def _rank_signals(
    signals: dict[str, pd.Series], signal_names: list[str], findings: list[Finding]
) -> list[str]:
    finding_signals = [name for finding in findings for name in finding.signals[:2]]
    varying_names = [
        name
        for name in _SECONDARY_SIGNALS
        if name in signals and signals[name].round(3).nunique() > 1
    ]
    ranked_names = dict.fromkeys(
        [*_PRIMARY_SIGNALS, *finding_signals, *varying_names, *_SECONDARY_SIGNALS, *signal_names]
    )
    return [name for name in ranked_names if name in signals]


def _keep_defaults(kind: str, ranked: list[str], count: int, has_reward: bool) -> list[str]:
    """Return the default curves, which are fixed once the run has a reward.

    A change would replace a chart and erase text that is being typed into the picker.
    """
    defaults = query_params.get_view_state().setdefault("default-curves", {})
    names, is_fixed = defaults.get(kind, ([], False))
    if not is_fixed:
        names = list(dict.fromkeys([*names, *ranked]))[:count]
        defaults[kind] = names, has_reward
    return [name for name in names if name in ranked]


def _show_picker(
    kind: str, options: list[str], selected: list[str], title: Callable[[str], str]
) -> None:
    if not options:
        return
    noun = "Standard metrics" if kind == "signals" else "Trainer metrics"
    label = f"{noun}: {len(selected)} of {len(options)}"
    with st.popover(label, key=kind, size="small"):
        st.multiselect(
            f"{noun} to plot",
            options,
            default=selected,
            format_func=title,
            max_selections=_MAX_CURVES,
            width=460,
            wrap=True,
            **query_params.bind_default(kind, selected),
        )


def _select_step_range(last_step: int) -> tuple[int, int] | None:
    """Show a step range selector. Unlike a zoom, it restores downsampled points."""
    first = min(query_params.get_integer("from") or 0, last_step - 1)
    last = min(max(query_params.get_integer("to") or last_step, first + 1), last_step)
    with st.popover(f"Steps {first:,} to {last:,}", key="window", size="small"):
        for name, label, end in (("from", "From step", "first"), ("to", "To step", "latest")):
            requested_step = query_params.get_integer(name)
            widget_arguments = query_params.bind_value(
                name, requested_step and min(requested_step, last_step)
            )
            st.number_input(label, 0, value=None, placeholder=f"The {end}", **widget_arguments)
    return None if (first, last) == (0, last_step) else (first, last)


def _show_tabs(run: CatalogEntry, info: RunInfo, status: str, outline: queries.RunOverview) -> None:
    imports = data.read_cached(run, source_metrics.read_imports)
    renderers = {
        **({"Imports": lambda: run_details.show_imports(imports)} if imports else {}),
        "Time": lambda: _show_time_tab(run),
        "Events": lambda: run_details.show_events(outline),
        "Config": lambda: run_details.show_config(
            source_metrics.get_source_config(info.config), info.changes
        ),
        "Environment": lambda: run_details.show_environment(outline, info),
        "Log": lambda: monitor.show_log(run, live=status == "running", key="log"),
    }
    names = sorted(
        renderers, key=lambda name: not (name == "Events" and status in ("failed", "killed"))
    )
    tabs = st.tabs(names, **query_params.bind_value("tab", query_params.get_choice("tab", names)))
    for name, tab in zip(names, tabs, strict=True):
        with tab:
            renderers[name]()


def _show_time_tab(run: CatalogEntry) -> None:
    categories = data.read_cached(run, step_time.read_step_times).categories
    if categories.empty:
        elements.show_note("No step has been timed.")
    else:
        time_breakdown.show_heading(run.key, "Click a step to open it.")
        time_breakdown.show_run_breakdown(
            categories, lambda step: query_params.navigate_to("timing", run=run.key, step=step)
        )


main()
