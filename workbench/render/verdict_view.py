"""A verdict as markup, for the app and for reports."""

from workbench.experiments.design import format_overrides
from workbench.experiments.verdicts import (
    ArmSummary,
    ArmVerdict,
    ExperimentVerdict,
    format_interval,
)
from workbench.render.formats import format_number
from workbench.render.markup import Node, build_download_button, tag

_VERDICT_STYLES = {"fixed": "good", "worse": "bad", "no-effect": "warn", "inconclusive": "plain"}
_COLUMNS = {
    "Arm": "The settings that the arm changes. The control changes none.",
    "Verdict": "Compared with the control, on the same seeds.",
    "Failed": "Runs that met the failure criterion below.",
    "Validation reward": "Mean on prompts excluded from training, at the last step (95% CI).",
    "Gain from start": "Change in validation reward since the common starting checkpoint.",
}


def build_verdict_badge(arm: ArmVerdict) -> Node:
    return tag(f"span.pill.{_VERDICT_STYLES[arm.verdict]}", arm.verdict, title=arm.reason)


def build_verdict_table(verdict: ExperimentVerdict) -> Node:
    rows = [tag("tr", tag("td", "control"), tag("td"), _build_summary_cells(verdict.control))]
    for arm in verdict.arms:
        checks = [
            *arm.checks,
            f"One-sided p-value, corrected for multiple comparisons: {format_number(arm.p_value)}.",
        ]
        details = tag(
            "details", tag("summary.muted", "Checks"), tag("ul.sub", [tag("li", c) for c in checks])
        )
        arm_cell = tag(
            "td", tag("code", format_overrides(arm.overrides)), tag(".sub", arm.reason), details
        )
        rows.append(
            tag("tr", arm_cell, tag("td", build_verdict_badge(arm)), _build_summary_cells(arm))
        )
    method = (
        f"Steps {verdict.start_step + 1} to {verdict.last_step}, on paired seeds. A run "
        f"fails if {verdict.measure}. Intervals are 95% confidence intervals."
    )
    header_cells = [tag("th", name, title=tooltip) for name, tooltip in _COLUMNS.items()]
    header_cells[-1].children.append(build_download_button())
    head = tag("thead", tag("tr", header_cells))
    notes = [tag("p.muted", text) for text in (method, *verdict.notes)]
    return tag(".verdict", tag("table", head, tag("tbody", rows)), notes)


def _build_summary_cells(summary: ArmSummary) -> list[Node]:
    texts = (
        f"{summary.failures} of {summary.runs}",
        format_interval(summary.held_out_reward),
        format_interval(summary.held_out_gain),
    )
    return [tag("td.nowrap", text) for text in texts]
