"""The `experiment` command."""

from pathlib import Path
from typing import Annotated

import typer

from rollscope import InputError
from rollscope_core.command_line import TrustCode
from store import Run
from workbench.cli.job_runner import (
    GpusOption,
    JobsOption,
    OutputOption,
    SecretsArgument,
    SlurmOption,
    VerdictJsonOption,
    parse_resources,
    print_progress,
    run_job_set,
)
from workbench.experiments import design as designs
from workbench.jobs import launch, launch_specs
from workbench.jobs.backends import get_backend
from workbench.jobs.secret_settings import select_secret_settings
from workbench.server.workspace import RUNS


def main(
    path: Annotated[
        Path, typer.Argument(metavar="RUN", help="The run whose problem the fixes should solve.")
    ],
    secrets: SecretsArgument = None,
    arm_texts: Annotated[
        list[str] | None,
        typer.Option(
            "--try",
            metavar='"KEY=VALUE ..."',
            help=(
                "The overrides of one treatment arm; repeatable [default: the first suggested fix]."
            ),
        ),
    ] = None,
    seeds: Annotated[
        int, typer.Option(min=1, max=1000, help="Number of seeds for each arm and the control.")
    ] = designs.DEFAULT_SEEDS,
    finding: Annotated[
        str | None,
        typer.Option(
            metavar="RULE",
            help="The finding whose recurrence counts as a failure [default: the top finding].",
        ),
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(
            min=0,
            help=(
                "Fork from the last checkpoint at or before this step [default: the last one "
                "before the onset]."
            ),
        ),
    ] = None,
    until: Annotated[
        int | None,
        typer.Option(min=1, help="Train each arm up to this step [default: the run's last step]."),
    ] = None,
    out: OutputOption = None,
    jobs: JobsOption = None,
    gpus: GpusOption = None,
    slurm: SlurmOption = None,
    trust_code: TrustCode = False,
    as_json: VerdictJsonOption = False,
) -> None:
    """Fork a run with and without each fix, on paired seeds, and compare the results."""
    run, secrets = Run(path), secrets or []
    if non_secrets := [text for text in secrets if not select_secret_settings([text])]:
        raise InputError(
            f"'{non_secrets[0]}' is not a secret setting. To test it, pass --try "
            f'"{non_secrets[0]}".'
        )
    arms = [designs.parse_arm(text, run) for text in arm_texts or []]
    design = designs.plan_experiment(run, arms, seeds, finding, step, until, secrets)
    is_trusted = get_backend(run).confirm_job_code(design.code, arm_texts or [], trust_code)
    out = out or RUNS / launch.generate_unique_name(RUNS, f"{run.path.name}-experiment")
    designs.create_experiment(out, run, design, parse_resources(jobs, gpus, slurm), secrets)
    run_count = seeds * (len(design.arms) + 1)
    print_progress(
        f"{run_count} runs from step {design.start_step} to {design.last_step}, in {out}."
    )
    print_progress(f"A run fails if {design.measure.format_condition()}.")
    print_progress(launch_specs.describe_cost(run, design.start_step, design.last_step, run_count))
    for note in design.notes:
        print_progress(f"note: {note}")
    for warning in design.list_warnings():
        print_progress(f"warning: {warning}")
    run_job_set(out, as_json, secrets, is_trusted)
