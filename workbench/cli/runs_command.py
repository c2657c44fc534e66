"""The `runs` command."""

import sys

from rollscope_core.command_line import AsJson
from rollscope_core.formatting import printable
from store import catalog
from store.sql import console
from workbench.cli import terminal
from workbench.cli.options import DirectoriesArgument
from workbench.jobs import launch
from workbench.render import formats
from workbench.server import workspace


def main(directories: DirectoriesArgument = None, as_json: AsJson = False) -> None:
    """List runs, with each fork under its parent."""
    workspace.check_directories(directories or [])
    entries = catalog.scan_directories(directories or workspace.open_workspace().directories)
    columns = ["run", "status", "step", "steps", "parent", "fork_step", "path", "run_id", "error"]
    rows = []
    for entry, depth in catalog.sort_by_lineage(entries):
        info, name = entry.info, entry.key if as_json else "  " * depth + entry.key
        progress_cells = (None,) * 4
        if info:
            progress_cells = (
                info.last_step,
                info.config.get("steps"),
                info.parent_name,
                info.fork_step,
            )
        identity_cells = (str(entry.path), info and info.run_id, entry.error)
        rows.append((name, launch.get_status(entry), *progress_cells, *identity_cells))
    if as_json:
        print(formats.to_json(console.QueryResult(columns, rows)))
        return
    table_rows = [tuple("" if value is None else value for value in row[:6]) for row in rows]
    terminal.print_table(console.QueryResult(columns[:6], table_rows))
    for entry in entries:
        if entry.error:
            print(f"warning: {printable(entry.error)}", file=sys.stderr)
