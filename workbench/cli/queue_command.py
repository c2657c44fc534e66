"""The `queue` command."""

from pathlib import Path
from typing import Annotated

import typer

from rollscope_core.command_line import TrustCode
from store.sql.console import QueryResult
from trainer.config import require_train_extra
from workbench.cli import terminal
from workbench.cli.job_runner import (
    SecretsArgument,
    VerdictJsonOption,
    run_job_set,
)
from workbench.experiments import design as designs
from workbench.jobs import code_trust, job_set, queue


def main(
    path: Annotated[
        Path, typer.Argument(metavar="DIR", help="The directory of a sweep or experiment.")
    ],
    secrets: SecretsArgument = None,
    add_seeds: Annotated[
        int | None,
        typer.Option(min=1, max=1000, help="Extend an experiment by this many seeds."),
    ] = None,
    trust_code: TrustCode = False,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Stop the running jobs at a checkpoint.")
    ] = False,
    status: Annotated[
        bool, typer.Option("--status", help="List the state of each job, and start none.")
    ] = False,
    as_json: VerdictJsonOption = False,
) -> None:
    """Resume, inspect or cancel a sweep or experiment."""
    if cancel:
        queue.cancel_queue(path)
    elif status:
        names = (job.name for job in job_set.read_job_set(path).jobs)
        rows = [
            (name, *(value or "" for value in job_set.get_job_state(path / name))) for name in names
        ]
        terminal.print_table(QueryResult(["run", "state", "reason"], rows))
    else:
        manifest, secrets = job_set.read_job_set(path), secrets or []
        if not manifest.is_recorded:
            require_train_extra("The queue")
        pending_jobs = (
            [job.name for job in manifest.jobs] if add_seeds else queue.list_unfinished_jobs(path)
        )
        is_trusted = bool(pending_jobs) and code_trust.confirm_job_set(
            path, pending_jobs, trust_code
        )
        if add_seeds:
            queue.insert_secrets(manifest, secrets)
            designs.add_seeds(path, add_seeds)
        run_job_set(path, as_json, secrets, is_trusted)
