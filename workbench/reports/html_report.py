"""A report as one HTML file, with no script and no external resource."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from diagnosis import Diagnosis, Finding, Thresholds
from diagnosis.analyses.slices import SliceReport, summarize_slices
from rollscope.secrets import redact_tree
from rollscope.signals.definitions import SIGNALS, Signal, get_unit
from rollscope_core.formatting import printable
from store import Run
from store.read import queries
from trainer.config import flatten_config
from workbench.analysis import source_metrics
from workbench.analysis.fault_fixes import diagnose_with_fault_fixes
from workbench.experiments.design import format_overrides
from workbench.experiments.verdicts import ExperimentVerdict
from workbench.render import charts, finding_text, slice_view, top_rollouts
from workbench.render.finding_text import list_passed_rules
from workbench.render.formats import format_number, format_setting, get_rule_title
from workbench.render.markup import Node, tag, to_html
from workbench.render.verdict_view import build_verdict_table
from workbench.reports.markdown_report import describe_source, describe_status, render_markdown

_STYLE = Path(__file__).parents[1] / "ui" / "style.css"
_PAGE_STYLE = """
:root { color-scheme: light dark; font-family: system-ui, sans-serif; }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(16rem, 1fr)); }
.charts > div { margin: 0.5rem 1rem 0.5rem 0; }
.charts svg { width: 100%; height: auto; overflow: visible; }
.rs .save { display: none; }
.charts text { fill: var(--muted); font-size: 10px; }
"""
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_OVERVIEW = (
    "reward",
    "eval_reward",
    "kl",
    "grad_norm",
    "entropy",
    "response_length",
    "step_seconds",
)
_KL_SIGNALS = ("kl", "kl_token", "kl_k3", "kl_k2", "kl_warned")
_SEVERITY_STYLES = {"critical": "bad", "warning": "warn", "info": "info"}
_LEFT, _WIDTH, _HEIGHT = 44, 216, 90


def render_html(
    run: Run,
    verdicts: list[ExperimentVerdict],
    result: Diagnosis | None = None,
    thresholds: Sequence[str] = (),
    selected: Run | None = None,
) -> str:
    """Return the report's HTML. `result` is an existing diagnosis made with `thresholds`.

    `selected` is `run` regrouped, or restricted to a slice. It gives the curves and the slices.
    """
    selected = selected or run
    signals, slices = selected.signals(), summarize_slices(selected)
    with run.snapshot():
        info, outline = run.info(), queries.read_overview(run)
        result = result or diagnose_with_fault_fixes(run, Thresholds.parse(thresholds))
        findings = [
            _build_finding(run, f, outline.signals, result.headline) for f in result.findings
        ]
    problems, notes = findings[: len(result.problems)], findings[len(result.problems) :]
    headline_style = _SEVERITY_STYLES[result.worst.severity] if result.worst else "plain"
    skipped_rules = [f"{s.rule} (requires {', '.join(s.missing)})" for s in result.not_assessable]
    versions = {f"version of {k}": v for k, v in outline.attempts[-1]["versions"].items()}
    settings = [
        tag(".pair", tag("span", key), tag("span", printable(format_setting(value))))
        for key, value in (
            flatten_config(redact_tree(source_metrics.get_source_config(info.config))) | versions
        ).items()
    ]
    kl = next((name for name in _KL_SIGNALS if name in signals), "kl")
    body = tag(
        "body.rs",
        tag("h1", printable(info.name)),
        tag("p.muted", printable(describe_status(info))),
        [tag("p.lead", line) for line in slice_view.introduce_findings(slices)],
        finding_text.build_outcome(result),
        tag(f".headline.{headline_style}", result.headline),
        tag("p.muted", f"Thresholds: {' '.join(thresholds)}.") if thresholds else None,
        problems,
        [tag("h2", "Tested fixes"), *map(build_verdict_table, verdicts)] if verdicts else None,
        _build_slice_section(slices),
        tag(
            "h2", f"Metrics of {selected.selection.name}" if selected.selection.name else "Metrics"
        ),
        _build_charts(signals, [kl if name == "kl" else name for name in _OVERVIEW], None),
        tag(
            "details",
            tag("summary", "Informational findings and other checks"),
            notes,
            tag("p", f"Passed: {', '.join(list_passed_rules(result)) or 'none'}."),
            [
                tag("p", f"{skipped_rule.rule} does not apply: {skipped_rule.why}")
                for skipped_rule in result.not_applicable
            ],
            tag("p", f"Skipped (missing data): {'; '.join(skipped_rules)}.")
            if skipped_rules
            else None,
        ),
        tag(
            "details",
            tag("summary", "Markdown summary, for a bug report"),
            tag("pre", render_markdown(info, outline, result, verdicts, thresholds, slices)),
        ),
        tag("h2", "Source"),
        tag("ul", [tag("li", line) for line in describe_source(info, outline)]),
        tag("h2", "Config"),
        tag(".columns", settings),
    )
    title = _redact_node(tag("title", info.name))
    head = (
        '<meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
        f"{to_html(title)}<style>{_STYLE.read_text('utf-8')}{_PAGE_STYLE}</style>"
    )
    return f'<!doctype html><html lang="en"><head>{head}</head>{to_html(_redact_node(body))}</html>'


def _redact_node(node: Node | str) -> Node | str:
    """Redact the text of `node`, since an older store may contain unredacted secrets."""
    if isinstance(node, str):
        return printable(node)
    return node._replace(children=[_redact_node(child) for child in node.children])


def _build_slice_section(report: SliceReport) -> Node | None:
    if not report.slices:
        return None
    return tag(
        "section",
        tag("h2", "Slices"),
        [tag("p", line) for line in slice_view.summarize_report(report)],
        slice_view.build_slice_table(report, report.slices),
    )


def _build_finding(
    run: Run, finding: Finding, signals: dict[str, pd.Series], headline: str
) -> Node:
    labels = [f"from step {finding.onset_step}", finding.cause]
    labels += [f"caused by {finding.follows}"] if finding.follows else []
    pill = tag(f"span.pill.{_SEVERITY_STYLES[finding.severity]}", finding.severity)
    rollout_keys = tuple((suspect.step, suspect.rollout_id) for suspect in finding.suspects)
    fixes = [
        tag(
            "li",
            f"Suggested fix: {r.why} ",
            tag("code", format_overrides(r.overrides)) if r.overrides else None,
        )
        for r in finding.remedies
    ]
    lines = finding_text.format_details(finding)
    return tag(
        "section",
        tag("h2", f"{get_rule_title(finding.rule)} ", pill),
        tag("p.muted", ", ".join(filter(None, labels))),
        tag("p.lead", finding.summary) if finding.summary != headline else None,
        tag("ul", [tag("li", line) for line in lines], fixes),
        _build_charts(signals, finding.signals[:4], finding),
        top_rollouts.build_examples_table(finding, queries.read_rollout_details(run, rollout_keys))
        if rollout_keys
        else None,
    )


def _build_charts(signals: dict[str, pd.Series], names: list[str], finding: Finding | None) -> Node:
    definitions = {name: SIGNALS.get(name, Signal(name, "")) for name in names if name in signals}
    chart_nodes = [
        tag(
            "",
            tag("b", signal.title),
            tag("small.muted", f" ({unit})")
            if name in SIGNALS and (unit := get_unit(name))
            else None,
            tag("small.muted", " log scale") if is_logarithmic else None,
            _build_chart(signals[name], finding, is_logarithmic),
            title=signal.meaning,
        )
        for name, signal in definitions.items()
        for is_logarithmic in [charts.needs_log_scale(name, signals[name])]
    ]
    legend = (
        tag("p.muted", "Shaded: the steps of this finding.") if finding and chart_nodes else None
    )
    return tag("", tag(".charts", chart_nodes), legend)


def _build_chart(series: pd.Series, finding: Finding | None, is_logarithmic: bool) -> Node:
    series = charts.downsample(series, 2 * _WIDTH)
    finite = series.loc[np.isfinite(series)]
    first, last = series.index[0], series.index[-1]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)

    def scale_x(step: float) -> float:
        return round(
            _LEFT + _WIDTH * float(np.clip((step - first) / ((last - first) or 1), 0, 1)), 1
        )

    def scale_y(value: float) -> float:
        scale = math.log if is_logarithmic else float
        fraction = (scale(value) - scale(low)) / ((scale(high) - scale(low)) or 1)
        return round(_HEIGHT - (_HEIGHT - 6) * fraction, 1)

    svg_elements = []
    if finding:
        left, right = scale_x(finding.onset_step - 0.5), scale_x(finding.last_step + 0.5)
        fill_color = charts.get_severity_color(finding.severity)
        svg_elements.append(
            tag("rect", x=left, y=0, width=right - left, height=_HEIGHT, fill=fill_color)
        )
    points = " ".join(
        f"{scale_x(s)},{scale_y(v)}" for s, v in zip(finite.index, finite, strict=True)
    )
    style = "fill: none; stroke: #5b6cf0; stroke-width: 1.5; stroke-linecap: round"
    svg_elements.append(
        tag("polyline", points=f"{points} {points.rpartition(' ')[2]}", style=style)
    )
    svg_elements += [
        tag("text", "!", x=scale_x(step), y=10) for step in series.index.difference(finite.index)
    ]
    svg_elements += [
        tag("text", format_number(v), x=_LEFT - 4, y=scale_y(v) + 3, text_anchor="end")
        for v in (low, high)
    ]
    svg_elements += [
        tag("text", str(s), x=scale_x(s), y=_HEIGHT + 14, text_anchor="middle")
        for s in (first, last)
    ]
    svg_elements.append(
        tag("text", "step", x=_LEFT + _WIDTH / 2, y=_HEIGHT + 14, text_anchor="middle")
    )
    return tag("svg", svg_elements, viewBox=f"0 0 {_LEFT + _WIDTH + 8} {_HEIGHT + 16}", role="img")
