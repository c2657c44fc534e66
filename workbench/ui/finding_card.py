"""One finding: its summary, its evidence as curves and tokens, and suggested fixes."""

import streamlit as st

from diagnosis.findings import Finding, Remedy
from diagnosis.rules import BY_NAME
from store.catalog import CatalogEntry
from store.read import queries
from workbench.experiments import verdicts
from workbench.experiments.design import as_arguments, format_overrides
from workbench.render import finding_text, top_rollouts
from workbench.render.formats import get_rule_title
from workbench.render.markup import Node, tag, with_link
from workbench.render.verdict_view import build_verdict_badge
from workbench.ui import curves, data, elements, query_params

_REPLAYABLE_RULES = ("gradient-blowup", "non-finite", "loss-spike")


def show_rule_explanation(rule: str) -> None:
    if rule in BY_NAME:
        with st.popover("About this rule", type="tertiary", key=f"about-{rule}"):
            st.markdown(BY_NAME[rule].explanation)


def show_finding(run: CatalogEntry, finding: Finding, with_summary: bool = True) -> None:
    lines = finding_text.format_details(finding)
    with st.container(horizontal=True):
        elements.show_clickable(
            tag(
                "",
                tag(".line", _build_header(run, finding)),
                tag("p.lead", finding.summary) if with_summary else None,
                tag("ul", [tag("li", line) for line in lines]),
            ),
            f"facts-{finding.rule}",
        )
        show_rule_explanation(finding.rule)
    signals = data.read_cached(run, queries.read_overview).signals
    if names := [name for name in dict.fromkeys(finding.signals) if name in signals][:4]:
        curves.show_curve_grid(run, names, [finding], finding.rule, columns=max(len(names), 2))
        elements.show_note(f"Shaded: affected {_format_step_range(finding)}.")
    left, right = st.columns([3, 2], gap="medium") if finding.suspects else (None, st.container())
    if left:
        with left:
            _show_example_rollouts(run, finding)
    if finding.remedies:
        with right:
            _show_fixes(run, finding)


def _format_step_range(finding: Finding) -> str:
    if finding.onset_step == finding.last_step:
        return f"step {finding.onset_step}"
    return f"steps {finding.onset_step} to {finding.last_step}"


def _build_header(run: CatalogEntry, finding: Finding) -> list[Node | None]:
    has_causes = finding.rule in BY_NAME and BY_NAME[finding.rule].causes
    unknown_cause = tag("span.muted", "cause not determined") if has_causes else None
    nodes = [
        elements.build_badge(finding.severity),
        tag("b", get_rule_title(finding.rule)),
        tag("span.muted", _format_step_range(finding)),
        tag("code", finding.cause) if finding.cause else unknown_cause,
    ]
    if not finding.suspects:
        nodes.append(_build_rollouts_link(run, finding))
    if any(suspect.text is not None for suspect in finding.suspects):
        for page, label in (
            ("behaviour", "Response behaviors →"),
            ("rescore", "Rescore with another reward →"),
        ):
            nodes.append(with_link(tag("span.link", label), page, run=run.key))
    if not (run.info and run.info.forkable):
        return nodes
    checkpoint_label = (
        "none" if finding.clean_checkpoint is None else f"step {finding.clean_checkpoint}"
    )
    nodes.append(tag("span.muted", f"last checkpoint before onset: {checkpoint_label}"))
    if finding.rule in _REPLAYABLE_RULES:
        for step in sorted({finding.onset_step, *(s.step for s in finding.suspects[:1])}):
            action = tag("span.link", f"Replay step {step} →")
            nodes.append(with_link(action, "replay", run=run.key, step=step))
    return nodes


def _build_rollouts_link(run: CatalogEntry, finding: Finding) -> Node | None:
    """Return a link to the rollouts at the onset, for a finding without example rollouts."""
    outline = data.read_cached(run, queries.read_overview)
    step = next((step for step in outline.training_steps if step >= finding.onset_step), None)
    if step is None:
        return None
    name = next((name for name in finding.signals if name in outline.signals), "")
    view = curves.get_rollout_view(name, outline.signals[name].get(step, 0.0)) if name else {}
    action = tag("span.link", f"Read the rollouts of step {step} →")
    return with_link(action, "trajectories", run=run.key, step=step, finding=finding.rule, **view)


def _show_example_rollouts(run: CatalogEntry, finding: Finding) -> None:
    rollout_keys = tuple((suspect.step, suspect.rollout_id) for suspect in finding.suspects)
    table = top_rollouts.build_examples_table(
        finding, data.read_cached(run, queries.read_rollout_details, rollout_keys), run.key
    )
    elements.show_clickable(table, f"suspects-{finding.rule}")


def _show_fixes(run: CatalogEntry, finding: Finding) -> None:
    assert run.info
    results = verdicts.list_verdicts(run.path, run.info.run_id, data.get_workspace().directories)
    verdicts_by_fix = verdicts.select_best_tested(results, finding.rule)
    fixes = {format_overrides(fix.overrides) or fix.why: fix for fix in finding.remedies}
    fixes |= {
        name: Remedy(a.overrides, "Custom settings.")
        for name, a in verdicts_by_fix.items()
        if name not in fixes
    }
    cards = [
        _build_fix_card(run, finding, fix, verdicts_by_fix.get(name)) for name, fix in fixes.items()
    ]
    untested_names = [
        name for name, r in fixes.items() if r.overrides and name not in verdicts_by_fix
    ]
    action = None
    if untested_names and run.info.forkable:
        test = {
            "mode": "test",
            "run": run.key,
            "rule": finding.rule,
            "thresholds": query_params.get_text("thresholds"),
            "arms": "\n".join(untested_names[:3]),
        }
        action = with_link(tag("span.link.push", "Test against a control →"), "experiments", **test)
    title = tag(".line", tag("b", "Suggested fixes"), action)
    elements.show_clickable(tag("", title, cards), f"remedies-{finding.rule}")


def _build_fix_card(
    run: CatalogEntry, finding: Finding, fix: Remedy, arm: verdicts.ArmVerdict | None
) -> Node:
    overrides = as_arguments(fix.overrides)
    chips = [tag("code", override) for override in overrides]
    if run.info and not run.info.forkable:
        hint = tag("span.muted", f"Set this in {run.info.source}.") if chips else None
        return tag(".remedy", tag("p", fix.why), tag(".line", chips, hint) if chips else None)
    state = (
        [build_verdict_badge(arm), arm.reason]
        if arm
        else "No controlled experiment yet."
        if overrides
        else None
    )
    description = tag("", tag("p", fix.why), tag(".line.sub", state))
    if not overrides:
        return tag(".remedy", description, tag(".line", chips))
    return _link_to_fork(
        tag(".remedy", description, tag(".line", chips, _build_fork_label(finding))),
        run,
        finding,
        fix,
    )


def show_finding_banner(run: CatalogEntry, rule: str) -> None:
    """Show the finding that led to this page, with a link to fork with its first fix."""
    result = data.get_problems(run)
    finding = next((f for f in result.findings if f.rule == rule), None) if result else None
    if finding is None:
        return
    title = with_link(tag("b", get_rule_title(rule)), "diagnosis", run=run.key)
    nodes = [title, tag("span", finding.summary)]
    fix = next((fix for fix in finding.remedies if fix.overrides), None)
    if fix and run.info and run.info.forkable:
        fix_node = tag("span.push", f"{fix.why} ", _build_fork_label(finding))
        nodes.append(_link_to_fork(fix_node, run, finding, fix))
    elements.show_clickable(
        tag(f".notice.line.{elements.get_status_style(finding.severity)}", nodes), "reminder"
    )


def _build_fork_label(finding: Finding) -> Node:
    step = finding.clean_checkpoint
    return tag("span.link.push", f"Fork from step {step} →" if step else "Fork from the start →")


def _link_to_fork(node: Node, run: CatalogEntry, finding: Finding, fix: Remedy) -> Node:
    settings = "\n".join(as_arguments(fix.overrides))
    step = finding.clean_checkpoint or 0
    return with_link(node, "launch", mode="fork", run=run.key, checkpoint=step, set=settings)
