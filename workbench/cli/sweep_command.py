"""The `sweep` command."""

from pathlib import Path
from typing import Annotated

import typer

from rollscope import InputError, run_directory
from rollscope_core.command_line import TrustCode
from store import Run
from trainer.config import require_train_extra
from workbench.cli.job_runner import (
    GpusOption,
    JobsOption,
    OutputOption,
    SlurmOption,
    parse_resources,
    print_progress,
    run_job_set,
)
from workbench.jobs import job_set, launch, launch_specs
from workbench.jobs import sweep as sweeps
from workbench.jobs.backends import get_backend
from workbench.jobs.secret_settings import select_secret_settings
from workbench.render.formats import format_count
from workbench.server.workspace import RUNS


def main(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE [KEY=VALUE]...",
            help="A recipe, a config file or a run to fork; then overrides for every run.",
        ),
    ],
    grid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="AXIS",
            help=(
                "One axis of the grid: key=a,b, or 'k=1 j=2 | k=3' for keys that vary together; "
                "repeatable."
            ),
        ),
    ] = None,
    seeds: Annotated[
        str, typer.Option(help="The seeds to train each point on, such as 0-9 or 1,4,7.")
    ] = "",
    step: Annotated[
        int | None,
        typer.Option(
            min=0, help="If SOURCE is a run, fork from its last checkpoint at or before this step."
        ),
    ] = None,
    out: OutputOption = None,
    jobs: JobsOption = None,
    gpus: GpusOption = None,
    slurm: SlurmOption = None,
    trust_code: TrustCode = False,
) -> None:
    """Train every point of a hyperparameter grid on every seed."""
    source, *shared_overrides = arguments
    run = Run(source) if run_directory.is_run(Path(source)) else None
    backend = get_backend(run) if run else None
    if backend:
        backend.require_trainer("a sweep")
        template = backend.create_fork_template(step)
    elif step is not None:
        raise InputError(f"--step needs a run to fork, but {source} is not a run. Omit --step.")
    else:
        template = launch_specs.create_new_run_template(source)
        require_train_extra("A sweep")
    sweep_jobs = sweeps.expand_grid(
        template, shared_overrides, grid or [], sweeps.parse_seeds(seeds)
    )
    code = sweeps.list_sweep_code(template, sweep_jobs)
    job_arguments = [a for job in sweep_jobs for a in job.arguments]
    is_trusted = bool(backend and backend.confirm_job_code(code, job_arguments, trust_code))
    out = out or RUNS / launch.generate_unique_name(RUNS, f"{template.name_stem}-sweep")
    job_set.create_job_set(out, sweep_jobs, parse_resources(jobs, gpus, slurm), code=code)
    print_progress(
        f"{format_count(len(sweep_jobs), 'run')}, in {out}. Monitor with: rollscope ui {out}"
    )
    run_job_set(out, False, select_secret_settings(shared_overrides), is_trusted)
