"""Tables and diagnoses for a terminal. Data is wrapped in `Text`, so its markup is not parsed."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from shlex import join

import pandas as pd
from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from diagnosis.findings import Diagnosis, Finding
from rollscope.signals.definitions import get_unit
from rollscope_core.formatting import printable
from store.sql.console import QueryResult
from trainer.config import format_override
from workbench.cli import terminal_curve
from workbench.experiments.verdicts import ExperimentVerdict, select_best_tested
from workbench.render import finding_text
from workbench.render.finding_text import list_passed_rules
from workbench.render.formats import format_cell, get_rule_title

_STYLES = {"critical": "bold red", "warning": "bold yellow", "info": "bold blue"}
_PIPE_WIDTH, _CURVE_WIDTH = 100_000, 60
_BRIEF_ITEM_COUNT = 2
"""The number of example rollouts and suggested fixes shown without --all."""


def _create_console() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def print_table(answer: QueryResult) -> None:
    def to_single_line(text: str) -> Text:
        return Text(printable(text).replace("\n", "\\n").replace("\t", "\\t"))

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(answer.columns):
        numeric = any(type(row[index]) in (int, float, Decimal) for row in answer.rows)
        table.add_column(
            to_single_line(name), justify="right" if numeric else "left", overflow="fold"
        )
    for row in answer.rows:
        table.add_row(*(to_single_line(format_cell(value)) for value in row))
    _create_console().print(table)


def print_diagnosis(
    diagnosis: Diagnosis,
    signals: Mapping[str, pd.Series],
    run: Path | None,
    experiment_verdicts: Sequence[ExperimentVerdict] = (),
    show_all: bool = False,
) -> None:
    """Print the outcome and the top finding.

    `run` is the path for suggested commands, or None if it cannot be forked.
    """
    console, top_finding = _create_console(), diagnosis.worst

    def print_indented(text: str, indent: int = 0, style: str = "") -> None:
        console.print(Padding.indent(Text(printable(text), style), indent))

    verdict, outcome_details = diagnosis.verdict
    console.print(Text.assemble((verdict, "bold"), f" {outcome_details}".rstrip()))
    console.print()
    _draw_curves(console, signals, top_finding)
    if not top_finding:
        print_indented(diagnosis.headline, style="bold")
    for finding in diagnosis.findings if show_all else diagnosis.problems:
        indent, is_expanded = 2 if finding.follows else 0, show_all or finding is top_finding
        severity = finding.severity, _STYLES[finding.severity]
        summary = printable(finding.summary), "bold" if finding is top_finding else ""
        title = Text.assemble(severity, "  ", summary, (f"  [{_format_labels(finding)}]", "dim"))
        console.print(Padding.indent(title, indent))
        if is_expanded:
            for text in (
                *_format_finding_details(finding, run, show_all),
                *_format_verdicts(finding, experiment_verdicts),
            ):
                print_indented(text, indent + 2)
            console.print()
    if show_all:
        _print_other_rules(console, diagnosis)
    else:
        console.line(len(diagnosis.problems) != 1)
        print_indented(_format_footer(diagnosis), style="dim")


def _draw_curves(
    console: Console, signals: Mapping[str, pd.Series], top_finding: Finding | None
) -> None:
    """Draw the first available signal of `top_finding`, or else the reward."""
    names = [*(top_finding.signals if top_finding else ()), "reward", "eval_reward"]
    name = next((name for name in names if name in signals), None)
    if name and not console.options.ascii_only:
        width = min(_CURVE_WIDTH, max(10, console.width - 24))
        onset = top_finding and top_finding.onset_step
        label = printable(f"{name} ({unit})" if (unit := get_unit(name)) else name)
        if lines := terminal_curve.render_curve(signals[name], label, width, onset):
            console.print(Text("\n".join(lines)), end="\n\n")


def _format_labels(finding: Finding) -> str:
    labels = [f"rule: {finding.rule}", finding.cause and f"cause: {finding.cause}"]
    labels.append(finding.follows and f"related to {finding.follows}")
    return ", ".join(filter(None, labels))


def _format_footer(diagnosis: Diagnosis) -> str:
    info_rules = (f.rule for f in diagnosis.findings if f.severity == "info")
    notes = [get_rule_title(rule) for rule in info_rules if rule != "normal-figures"]
    sentences = [f"Informational findings: {', '.join(notes)}."] if notes else []
    counts = (
        f"{len(list_passed_rules(diagnosis))} passed, {len(diagnosis.not_assessable)} skipped "
        "(missing data)"
    )
    return " ".join([*sentences, f"Checks: {counts}. --all shows everything."])


def _print_other_rules(console: Console, diagnosis: Diagnosis) -> None:
    if passed_rules := list_passed_rules(diagnosis):
        console.print(Text.assemble(("checks passed", "bold green"), "  ", ", ".join(passed_rules)))
    for other in diagnosis.not_applicable:
        console.print(Text.assemble(("does not apply", "bold"), f"  {other.rule}: {other.why}"))
    for skipped_rule in diagnosis.not_assessable:
        missing = printable(f"  {skipped_rule.rule}: missing {', '.join(skipped_rule.missing)}")
        console.print(Text.assemble(("skipped", "bold"), missing))


def _format_verdicts(
    finding: Finding, experiment_verdicts: Sequence[ExperimentVerdict]
) -> list[str]:
    arms = select_best_tested(experiment_verdicts, finding.rule)
    return [f"Tested {name}: {arm.verdict}. {arm.reason}" for name, arm in arms.items()]


def _format_finding_details(finding: Finding, run: Path | None, show_all: bool) -> Sequence[str]:
    lines = [f"- {evidence}" for evidence in finding_text.format_evidence(finding)]
    if finding.severity == "info":
        return lines
    if show_all or len(finding.candidates) < 3:
        lines += [f"- {text}" for text in finding_text.format_possible_causes(finding)]
    else:
        causes = ", ".join(candidate.cause for candidate in finding.candidates)
        lines.append(f"- Possible causes: {causes}. --all shows what to log to distinguish them.")
    for example in finding.suspects[: None if show_all else _BRIEF_ITEM_COUNT]:
        token = "" if example.position is None else f", token {example.position}"
        lines.append(
            f"Example rollout {example.rollout_id}, step {example.step}{token}: {example.why}"
        )
        if example.text is not None:
            reference = f"  (reference: {example.answer!r})" if example.answer else ""
            lines.append(f"  {example.text!r}{reference}")
    if run and finding.rule == "gradient-blowup" and finding.suspects:
        replay = ["rollscope", "replay", str(run), "--step", str(finding.suspects[0].step)]
        lines.append(f"  {join(replay)}")
    fork = ["rollscope", "fork", str(run)]
    fork = [*fork, "--step", str(finding.clean_checkpoint or 0)] if run else []
    for suggested_fix in finding.remedies[: None if show_all else _BRIEF_ITEM_COUNT]:
        overrides = [format_override(key, value) for key, value in suggested_fix.overrides.items()]
        lines += [
            f"Suggested fix: {suggested_fix.why}",
            *([f"  {join(fork + overrides)}"] if overrides else []),
        ]
    return lines
