"""The `verdict` command."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from rollscope import InputError
from rollscope.strict_json import to_strict_json
from rollscope_core.command_line import AsJson
from rollscope_core.formatting import printable
from store.sql.console import QueryResult
from workbench.cli import import_command, terminal
from workbench.experiments import independent_runs, unpaired
from workbench.experiments.design import format_overrides
from workbench.experiments.unpaired import IndependentRunResult, UnpairedVerdict
from workbench.render.formats import format_number

_ARM_FLAGS = ("--control", "--fix")


def main(
    control: Annotated[
        list[Path], typer.Option(metavar="PATH...", help="Runs or logs trained without the fix.")
    ],
    fix: Annotated[
        list[Path], typer.Option(metavar="PATH...", help="Runs or logs trained with the fix.")
    ],
    as_json: AsJson = False,
    maps: import_command.MappingFiles = None,
    framework: import_command.FrameworkOption = None,
    decimal: import_command.DecimalOption = None,
) -> None:
    """Compare existing runs with and without a fix. Each path is one run."""
    runs, seen = [], dict[object, Path]()

    def register_run(identity: object, path: Path) -> None:
        if identity in seen:
            duplicate_reason = (
                "is given twice" if seen[identity] == path else f"is the run {seen[identity]}"
            )
            raise InputError(f"{path} {duplicate_reason}. Give each run once, on one side.")
        seen[identity] = path

    for path in (*control, *fix):
        register_run(path.expanduser().resolve(), path)
    for path in (*control, *fix):
        with import_command.open_run_or_log(
            [path], maps, framework, None, decimal, brief=True
        ) as run:
            register_run(run.info().run_id, path)
            runs.append(independent_runs.read_run(run, str(path)))
    result = unpaired.judge_runs(runs[: len(control)], runs[len(control) :])
    if as_json:
        print(json.dumps(to_strict_json(asdict(result)), indent=2, allow_nan=False))
    else:
        _print_verdict(result)


def repeat_flags(arguments: Sequence[str]) -> list[str]:
    """Turns `--fix A B` into `--fix A --fix B`, since an option takes one value."""
    expanded_arguments, flag = list[str](), None
    for argument in arguments:
        if argument.startswith("-") and argument != "-":
            if expanded_arguments and expanded_arguments[-1] in _ARM_FLAGS:
                raise InputError(
                    f"{expanded_arguments[-1]} has no path after it. Name a run or a log."
                )
            name = argument.partition("=")[0]
            flag = name if name in _ARM_FLAGS else None
        elif flag and expanded_arguments[-1] != flag:
            expanded_arguments.append(flag)
        expanded_arguments.append(argument)
    return expanded_arguments


def _print_verdict(result: UnpairedVerdict) -> None:
    (arm,) = result.arms
    change = f" ({format_overrides(arm.overrides)})" if arm.overrides else ""
    print(printable("\n".join([f"{arm.verdict}{change}: {arm.reason}", *arm.checks])), end="\n\n")
    rows = [
        (
            title,
            run.path,
            run.last_step,
            run.finding or "none",
            _format_failure(run),
            format_number(run.reward),
        )
        for title, side in (("control", result.control), ("fix", arm))
        for run in side.results
    ]
    columns = ["side", "run", "steps", "finding", "failed", result.reward_signal or "reward"]
    terminal.print_table(QueryResult(columns, rows))
    method = f"Steps {result.start_step + 1} to {result.last_step}."
    if result.measure:
        method += f" A run fails if {result.measure}, by the controls' {result.rule}."
    method += f" Corrected p-value for doing better: {format_number(arm.p_value)}."
    print(printable("\n".join(["", method, *result.notes])))


def _format_failure(run: IndependentRunResult) -> str:
    if run.failed_at is not None:
        return f"at step {run.failed_at}"
    return "not measured" if run.failed is None else "no"
