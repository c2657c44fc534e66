"""The `diagnose` command."""

import json
from typing import Annotated

import typer

from diagnosis import Thresholds
from rollscope_core.command_line import AsJson
from rollscope_core.formatting import printable
from workbench.analysis.fault_fixes import diagnose_with_fault_fixes
from workbench.cli import import_command, terminal
from workbench.cli.diagnosis_options import ThresholdOverrides, get_exit_code
from workbench.experiments import verdicts
from workbench.server import workspace


def main(
    paths: import_command.InputPaths,
    as_json: AsJson = False,
    show_all: Annotated[
        bool,
        typer.Option(
            "--all", help="Print every finding in full, info findings, and the checks that passed."
        ),
    ] = False,
    threshold: ThresholdOverrides = None,
    maps: import_command.MappingFiles = None,
    framework: import_command.FrameworkOption = None,
    select: import_command.SelectOption = None,
    decimal: import_command.DecimalOption = None,
    slice_by: import_command.SliceByOption = None,
) -> None:
    """Diagnose a run or a training log.

    Exits with 1 if there is a warning or critical finding, and with 3 if no rule had enough data.
    """
    thresholds = Thresholds.parse(threshold or [])
    with import_command.open_run_or_log(paths, maps, framework, select, decimal, slice_by) as run:
        result, info = diagnose_with_fault_fixes(run, thresholds), run.info()
        experiment_verdicts = verdicts.list_verdicts(run.path, info.run_id, [workspace.RUNS])
        signals = run.signals()
    if as_json:
        print(json.dumps(result.to_json(), indent=2, allow_nan=False))
    else:
        # A run extracted from an archive is gone by now.
        forkable_path = paths[0] if info.forkable and run.path.exists() else None
        terminal.print_diagnosis(result, signals, forkable_path, experiment_verdicts, show_all)
        has_crash_finding = any(finding.rule == "crash" for finding in result.problems)
        if info.status not in ("finished", "running") and not has_crash_finding:
            verb = "failed" if info.status == "failed" else f"is {info.status}"
            exit_description = f"The run {verb} after step {info.last_step}. {info.ending or ''}"
            print(printable(exit_description.strip()))
    raise typer.Exit(get_exit_code(result))
