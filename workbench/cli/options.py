"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

DirectoriesArgument = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="DIR",
        help=(
            "Run directories, or directories that contain runs [default: runs/ and the sample "
            "runs]."
        ),
    ),
]
PortOption = Annotated[
    int,
    typer.Option(
        min=1,
        max=65_535,
        help="The port to listen on. If it is in use, the next free port is taken.",
    ),
]
BrowserOption = Annotated[bool, typer.Option(help="Open the workbench in a browser.")]
StopOption = Annotated[
    Literal["never", "warning", "critical"],
    typer.Option(help="Stop training at a checkpoint on a finding of at least this severity."),
]
DeviceOption = Annotated[str, typer.Option(help="The encoder's device: cpu, cuda or cuda:N.")]
