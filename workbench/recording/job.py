"""The process that forks or resumes a recorded run, with the native trainer's arguments."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rollscope_core import command_line
from store import Run
from workbench.recording import fork_launcher
from workbench.recording.settings import parse_settings


def run_recorded_job(
    settings: Annotated[list[str] | None, typer.Argument()] = None,
    fork: Path | None = None,
    resume: Path | None = None,
    step: int | None = None,
    until: int | None = None,
    out: Path = Path(),
    guards: bool = True,
    trust_code: command_line.TrustCode = False,
    recorded: bool = True,
) -> None:
    stop_on = "never" if guards else None
    if fork:
        overrides = parse_settings(settings or [])
        options = {"until": until, "trusted": trust_code, "stop_on": stop_on}
        raise typer.Exit(fork_launcher.fork_run(Run(fork), step, overrides, out, **options))
    raise typer.Exit(fork_launcher.resume_run(Run(resume or out), trust_code, stop_on))


if __name__ == "__main__":
    sys.exit(command_line.invoke_command(run_recorded_job, "fork", None))
