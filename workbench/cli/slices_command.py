"""The `slices` command."""

import json
from dataclasses import asdict

from diagnosis.analyses.slices import summarize_slices
from rollscope import InputError
from rollscope.strict_json import to_strict_json
from rollscope_core import command_line
from rollscope_core.formatting import printable
from store import Run
from store.read import slices
from store.sql.console import QueryResult
from workbench.cli import terminal
from workbench.cli.slice_options import SliceColumn
from workbench.render import slice_view


def main(
    path: command_line.RunPath, slice_by: SliceColumn = None, as_json: command_line.AsJson = False
) -> None:
    """List each task's rewards, lengths and share of the batch, with trends, worst first."""
    run = Run(path)
    report = summarize_slices(slices.select_slice(run, None, slice_by))
    if not report.slices:
        columns = ", ".join(slices.list_columns(run))
        advice = f"Give --slice-by one of: {columns}." if columns else "It has no dataset columns."
        raise InputError(f"{path} has no slices. {advice}")
    if as_json:
        print(json.dumps(to_strict_json(asdict(report))))
        return
    print(*map(printable, slice_view.summarize_report(report)), sep="\n")
    print("\nMeans over the last fifth of the steps. An arrow marks a significant change.")
    names = slice_view.list_measured_signals(report.slices)
    rows = [
        (summary.slice, summary.status, *(slice_view.format_latest(summary, n) for n in names))
        for summary in report.slices
    ]
    titles = [slice_view.COLUMN_TITLES[name].lower() for name in names]
    terminal.print_table(QueryResult(["slice", "trend", *titles], rows))
