"""The `fork` command."""

from pathlib import Path
from typing import Annotated

import typer

from rollscope_core.command_line import RunPath, TrustCode
from store import Run
from workbench.cli.options import StopOption
from workbench.jobs.backends import ForkRequest, get_backend


def main(
    path: RunPath,
    settings: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="KEY=VALUE",
            help="Config overrides, in the keys of the trainer that produced the run.",
        ),
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="Start from the last checkpoint at or before this step [default: the latest].",
        ),
    ] = None,
    until: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Stop after this step. A recorded run keeps its original learning rate schedule.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="RUN2", help="A new directory for the fork [default: in runs/]."),
    ] = None,
    stop_on: StopOption = "never",
    trust_code: TrustCode = False,
) -> None:
    """Start a new run from a checkpoint of RUN, with config overrides. RUN is not changed."""
    request = ForkRequest(settings or [], step, until, out, stop_on, trust_code)
    raise typer.Exit(get_backend(Run(path)).run_fork(request))
