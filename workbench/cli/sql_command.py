"""The `sql` command."""

import sys
from typing import Annotated, Literal

import typer

from rollscope import InputError
from rollscope_core.formatting import printable
from store import Run
from store.sql import console
from workbench.cli import terminal
from workbench.render import formats


def main(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="RUN... QUERY", help="One or more run directories, then the query."),
    ],
    output: Annotated[
        Literal["table", "csv", "json"], typer.Option("--format", help="The output format.")
    ] = "table",
    timeout: Annotated[
        float, typer.Option(min=0.001, max=1e6, help="Query timeout, in seconds.")
    ] = console.TIME_LIMIT_SECONDS,
) -> None:
    """Query runs with read-only SQL. With several runs, every table gains run_id and run_name."""
    *paths, query = arguments
    if unknown_options := [
        text for text in arguments if text.startswith("-") and len(text.split()) == 1
    ]:
        raise InputError(f"No such option: {unknown_options[0]}. See rollscope sql --help.")
    if not paths:
        raise InputError('Give a run and a query, as in: rollscope sql runs/NAME "FROM signals".')
    run_directories = list(dict.fromkeys(Run(path).path.resolve() for path in paths))
    result = console.run_query(run_directories, query, seconds=timeout)
    if output == "json":
        print(formats.to_json(result))
    elif output == "csv":
        text = formats.to_csv(result)
        print(printable(text.replace("\r\n", "\n")) if sys.stdout.isatty() else text, end="")
    else:
        terminal.print_table(result)
