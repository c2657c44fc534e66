"""A run's reward trend, its findings in order of impact, and the other checks."""

import streamlit as st

from diagnosis import Thresholds
from diagnosis.findings import Diagnosis, Finding
from diagnosis.thresholds import SECTIONS
from rollscope import InputError
from rollscope.signals.definitions import SIGNALS
from store import Run
from store.catalog import CatalogEntry
from store.read import queries
from workbench.experiments import verdicts
from workbench.render import finding_text
from workbench.render.finding_text import list_passed_rules
from workbench.render.formats import get_rule_title
from workbench.render.markup import tag
from workbench.reports import html_report, markdown_report
from workbench.ui import curves, data, elements, finding_card, header, query_params
from workbench.ui.panels import gradient, groups, kl, onset_order, responses, reward

_PANELS = {
    "kl": ("KL", kl.show_panel),
    "groups": ("Groups", groups.show_panel),
    "gradient": ("Gradient", gradient.show_panel),
    "reward": ("Reward", reward.show_panel),
    "order": ("Change points", onset_order.show_panel),
    "texts": ("Responses before and after", responses.show_panel),
}
_RULE_PANELS = {
    **dict.fromkeys(("negative-kl", "kl-runaway", "sampler-mismatch"), "kl"),
    **dict.fromkeys(("starvation", "no-update", "stall"), "groups"),
    **dict.fromkeys(("gradient-blowup", "non-finite", "loss-spike"), "gradient"),
    **dict.fromkeys(("reward-collapse", "reward-component", "length-drift"), "reward"),
    **dict.fromkeys(("no-learning", "overfitting"), "reward"),
    **dict.fromkeys(("entropy-collapse", "entropy-explosion"), "texts"),
}


def main() -> None:
    run, _ = header.open_run(live=False)
    thresholds = _parse_thresholds()
    result = header.read_once(
        run, f"diagnosis {thresholds}", lambda: data.get_diagnosis(run, thresholds)
    )
    top_finding = result.worst
    headline_style = elements.get_status_style(
        top_finding.severity if top_finding else "passed" if result.has_judged else "plain"
    )
    headline = tag(f".headline.{headline_style}", result.headline, role="status")
    elements.show_html(finding_text.build_outcome(result), headline)
    roots = [finding for finding in result.problems if not finding.follows]
    roots.sort(key=lambda finding: finding.rule != query_params.get_text("finding"))
    for finding in roots[:1]:
        _show_root_cause(run, finding, result)
    if not roots:
        logged_signals = data.read_cached(run, queries.read_overview).signals
        if rewards := [name for name in ("reward", "eval_reward") if name in logged_signals]:
            curves.show_curve_grid(run, rewards, [], "outcome", columns=2)
    _show_details(
        run, result, next((_RULE_PANELS[f.rule] for f in roots if f.rule in _RULE_PANELS), None)
    )
    for finding in roots[1:]:
        _show_root_cause(run, finding, result)
    with st.expander("Informational findings and other checks", expanded=not result.has_judged):
        _show_other_rules(result)
    _show_downloads(run, result, thresholds)
    with st.expander("Thresholds", expanded=bool(query_params.get_text("thresholds"))):
        example = "starvation.share=0.6 negative_kl.depth=2"
        query_params.show_text_input(
            "Threshold overrides for this view", "thresholds", placeholder=example
        )
        st.json(
            {n: vars(Thresholds.parse(thresholds).get_section(s)) for n, s in SECTIONS.items()},
            expanded=1,
        )


def _show_downloads(run: CatalogEntry, result: Diagnosis, thresholds: list[str]) -> None:
    assert run.info
    experiment_verdicts = verdicts.list_verdicts(
        run.path, run.info.run_id, data.get_workspace().directories
    )
    with st.container(horizontal=True):
        st.download_button(
            "Download a report",
            lambda: html_report.render_html(Run(run.path), experiment_verdicts, result, thresholds),
            f"{run.path.name}.html",
            "text/html",
            icon=":material/download:",
            on_click="ignore",
        )
        with st.popover("Summary for a bug report"):
            outline = data.read_cached(run, queries.read_overview)
            text = markdown_report.render_markdown(
                run.info, outline, result, experiment_verdicts, thresholds
            )
            st.code(text, language=None, wrap_lines=True)


def _parse_thresholds() -> list[str]:
    assignments = query_params.get_text("thresholds").split()
    try:
        Thresholds.parse(assignments)
    except InputError as error:
        elements.show_error(error, "The default thresholds apply")
        return []
    return assignments


def _show_root_cause(run: CatalogEntry, root: Finding, result: Diagnosis) -> None:
    with st.container(border=True):
        finding_card.show_finding(run, root, with_summary=root.summary != result.headline)
        for finding in result.get_consequences(root):
            title = (
                f"Same root cause: {get_rule_title(finding.rule)}, from step {finding.onset_step}"
            )
            name = f"open-{finding.rule}"
            is_open = query_params.get_text(name) == "True"
            with st.expander(
                f"{title} ({finding.severity})", **query_params.bind_value(name, is_open)
            ):
                if is_open:  # Render its charts only when it is open.
                    finding_card.show_finding(run, finding)


def _show_details(run: CatalogEntry, result: Diagnosis, suggested: str | None) -> None:
    panel = query_params.get_text("look") if query_params.get_text("look") in _PANELS else suggested
    with st.container(border=True):
        with elements.create_row():
            elements.show_html(tag("b", "Details"))
            st.segmented_control(
                "Details",
                list(_PANELS),
                format_func=lambda name: _PANELS[name][0],
                label_visibility="collapsed",
                **query_params.bind_value("look", panel, "step"),
            )
        if panel:
            _PANELS[panel][1](run, result)


def _show_other_rules(result: Diagnosis) -> None:
    notes = [f for f in result.findings if f.severity == "info" and not f.follows]
    outcomes = [(f.rule, "info", " ".join([f.summary, *f.evidence])) for f in notes]
    outcomes += [(s.rule, "skipped", _describe_missing(s.missing)) for s in result.not_assessable]
    outcomes += [(s.rule, "does not apply", s.why) for s in result.not_applicable]
    for name, outcome, reason in outcomes:
        with elements.create_row(border=True, key=f"card-{name}"):
            nodes = (
                elements.build_badge(outcome),
                tag("b", get_rule_title(name)),
                tag("span.muted", reason),
            )
            elements.show_html(tag(".line", *nodes))
            finding_card.show_rule_explanation(name)
    if passed_rules := list_passed_rules(result):
        names = ", ".join(map(get_rule_title, passed_rules))
        elements.show_html(tag(".line", elements.build_badge("passed"), tag("span.muted", names)))


def _describe_missing(names: list[str]) -> str:
    definition = f" {SIGNALS[names[0]].meaning}" if len(names) == 1 and names[0] in SIGNALS else ""
    return f"Requires: {', '.join(names)}.{definition}"


main()
