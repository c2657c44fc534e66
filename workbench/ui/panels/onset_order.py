"""Signals and findings in order of onset."""

from diagnosis.findings import Diagnosis
from store.catalog import CatalogEntry
from store.read import queries
from workbench.analysis import onset_order
from workbench.render.formats import format_number, get_rule_title
from workbench.render.markup import Node, tag, with_link
from workbench.ui import curves, data, elements


def show_panel(run: CatalogEntry, result: Diagnosis) -> None:
    findings = result.problems
    if not findings:
        elements.show_note("The run has no findings, so there are no change points to show.")
        return
    signals = data.read_cached(run, queries.read_overview).signals
    candidate_signals = {
        name: series for name, series in signals.items() if not name.endswith("_bytes")
    }
    rows: list[tuple[int, Node]] = []
    for change in onset_order.find_jumps(candidate_signals, findings[0].onset_step):
        name = tag(
            ".line", curves.describe_signal(change.name).title, curves.build_help_icon(change.name)
        )
        row = _build_row(
            change.step,
            name,
            f"from {format_number(change.before)} to {format_number(change.after)}",
        )
        rows.append((change.step, with_link(row, "overview", run=run.key, signals=change.name)))
    onsets = {finding.rule: finding.onset_step for finding in findings}
    for finding in findings:
        name = tag(
            ".line", elements.build_badge(finding.severity), tag("b", get_rule_title(finding.rule))
        )
        role = "primary finding"
        if root := finding.follows:
            precedes_root = finding.onset_step < onsets[root]
            relation = "an early sign of" if precedes_root else "same root cause as"
            role = f"{relation} {get_rule_title(root)}"
        rows.append((finding.onset_step, _build_row(finding.onset_step, name, role)))
    caption = (
        f"Within {onset_order.STEPS_AROUND} steps of the onset: the first step at which "
        "each metric deviates from the median of the previous 10 steps by 5 standard "
        "deviations of its noise. A slow drift has no such step, so an onset may be earlier."
    )
    sorted_rows = [row for _, row in sorted(rows, key=lambda pair: pair[0])]
    elements.show_html(elements.build_heading("Change points", caption))
    elements.show_clickable(
        elements.build_table([">Step", "Metric or finding", "Change"], sorted_rows, "tight"),
        "order",
    )


def _build_row(step: int, name: Node, change: str) -> Node:
    return tag("tr", tag("td.num", str(step)), tag("td", name), tag("td.muted", change))
