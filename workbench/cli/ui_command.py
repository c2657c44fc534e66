"""The `ui` command."""

from typing import Annotated

import typer

from workbench.cli.options import BrowserOption, DirectoriesArgument, PortOption
from workbench.server import launcher, workspace


def main(
    directories: DirectoriesArgument = None,
    port: PortOption = launcher.DEFAULT_PORT,
    address: Annotated[
        str, typer.Option(help="The address to listen on. Every client needs the access token.")
    ] = launcher.LOOPBACK,
    browser: BrowserOption = True,
) -> None:
    """Open the workbench in a browser."""
    workspace.check_directories(directories or [])
    raise typer.Exit(launcher.serve_workbench(directories or [], port, address, browser=browser))
