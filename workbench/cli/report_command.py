"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from diagnosis import Thresholds
from diagnosis.analyses.slices import summarize_slices
from rollscope import InputError, run_directory
from store.read import queries, slices
from workbench.analysis.fault_fixes import diagnose_with_fault_fixes
from workbench.cli import import_command
from workbench.cli.diagnosis_options import ThresholdOverrides
from workbench.cli.slice_options import SliceColumn, SliceName
from workbench.experiments import verdicts
from workbench.server import workspace


def main(
    paths: import_command.InputPaths,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="FILE.html for the full report, or FILE.md for the summary."
        ),
    ] = None,
    threshold: ThresholdOverrides = None,
    maps: import_command.MappingFiles = None,
    framework: import_command.FrameworkOption = None,
    select: import_command.SelectOption = None,
    decimal: import_command.DecimalOption = None,
    slice_name: SliceName = None,
    slice_by: SliceColumn = None,
) -> None:
    """Write a self-contained HTML report on a run or log.

    Without --out, print a Markdown summary. --slice selects the curves; findings cover the run.
    """
    from workbench.reports import html_report, markdown_report

    suffix = out.suffix.lower() if out else ".md"
    if suffix not in (".html", ".htm", ".md"):
        raise InputError(f"{out} must end in .html, or in .md for the summary.")
    threshold_overrides = threshold or []
    thresholds = Thresholds.parse(threshold_overrides)
    # An import slices a log by the column itself, and a run is regrouped.
    is_run = paths[0].name == run_directory.STORE or run_directory.is_run(paths[0].expanduser())
    log_options = maps, framework, select, decimal, None if is_run else slice_by
    with import_command.open_run_or_log(paths, *log_options) as run:
        selected = slices.select_slice(run, slice_name, slice_by if is_run else None)
        info, result = run.info(), diagnose_with_fault_fixes(run, thresholds)
        experiment_verdicts = verdicts.list_verdicts(run.path, info.run_id, [workspace.RUNS])
        if suffix == ".md":
            text = markdown_report.render_markdown(
                info,
                queries.read_overview(run),
                result,
                experiment_verdicts,
                threshold_overrides,
                summarize_slices(selected),
            )
        else:
            text = html_report.render_html(
                run, experiment_verdicts, result, threshold_overrides, selected
            )
    if out is None:
        print(text, end="")
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text, encoding="utf-8", errors="replace")
    print(f"Wrote {out}.")
