"""The `demo` command."""

from typing import Annotated
from urllib.parse import urlencode

import typer

from store import catalog
from trainer.config import require_train_extra
from workbench.cli.options import BrowserOption, PortOption
from workbench.server import launcher, workspace


def main(
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE", help="Config overrides for the demo run."),
    ] = None,
    port: PortOption = launcher.DEFAULT_PORT,
    browser: BrowserOption = True,
) -> None:
    """Start a short training run and open the workbench on it."""
    require_train_extra("The demo")
    from workbench.cli.demo import start_demo

    demo_workspace = workspace.open_workspace()
    run = start_demo(demo_workspace.output, overrides or [])
    keys = [key for key, path in catalog.find(demo_workspace.directories).items() if path == run]
    view = f"overview?{urlencode({'run': keys[0]})}" if keys else ""
    raise typer.Exit(launcher.serve_workbench([], port, view=view, browser=browser))
