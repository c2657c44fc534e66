"""Options and output shared by the `experiment`, `sweep` and `queue` commands."""

import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from rollscope import InputError
from rollscope_core.formatting import printable
from store.sql.console import QueryResult
from workbench.cli import terminal
from workbench.experiments import design as designs
from workbench.experiments import verdicts
from workbench.jobs import job_set, queue
from workbench.jobs.job_set import Resources

OutputOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A new directory for the runs [default: in runs/]."),
]


JobsOption = Annotated[
    int | None,
    typer.Option(min=1, help="Number of concurrent runs [default: 1, or one for each --gpus]."),
]


GpusOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="IDS", help="CUDA_VISIBLE_DEVICES of one concurrent run, such as 0,1; repeatable."
    ),
]


SlurmOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="Submit the runs to Slurm with this sbatch option, such as partition=gpu; repeatable.",
    ),
]


VerdictJsonOption = Annotated[
    bool, typer.Option("--json", help="Print an experiment's verdict as JSON.")
]


SecretsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="KEY=VALUE",
        help="Values of the secret settings, which are redacted in stored configs.",
    ),
]


def parse_resources(jobs: int | None, gpus: list[str] | None, slurm: list[str] | None) -> Resources:
    if malformed_options := [option for option in slurm or () if "=" not in option]:
        raise InputError(f"'{malformed_options[0]}' is not an sbatch option. Write partition=gpu.")
    if gpus and slurm:
        raise InputError("Slurm assigns the GPUs. Replace --gpus by --slurm gpus=N.")
    options = dict(option.lstrip("-").split("=", 1) for option in slurm) if slurm else None
    return Resources(concurrency=jobs or len(gpus or "1"), gpus=gpus or [], slurm=options)


def run_job_set(path: Path, as_json: bool, secrets: list[str], trusted: bool) -> None:
    try:
        counts = Counter(queue.run_queue(path, print_progress, secrets, trusted).values())
    except KeyboardInterrupt:
        queue.cancel_queue(path)
        print_progress(f"Running jobs stop at a checkpoint. Continue with: rollscope queue {path}")
        raise typer.Exit(130) from None
    print_progress(", ".join(f"{count} {state}" for state, count in counts.items()) + ".")
    if not ((path / verdicts.FILE).exists() and set(counts) <= {*job_set.TERMINAL_STATES}):
        print_progress(f"To compare the runs, open Experiments in: rollscope ui {path}")
        raise typer.Exit(int(set(counts) != {"done"}))
    verdict = verdicts.ExperimentVerdict.load_json(path / verdicts.FILE)
    if not verdict.control.runs:
        raise InputError(f"No control could be run. {verdict.notes[-1]}")
    if as_json:
        print(verdict.model_dump_json(indent=2))
        return
    arm_rows = [("control", "", verdict.control)]
    arm_rows += [
        (designs.format_overrides(arm.overrides), arm.verdict, arm) for arm in verdict.arms
    ]
    rows = [
        (
            name,
            decision,
            f"{summary.failures} of {summary.runs}",
            *map(verdicts.format_interval, (summary.held_out_reward, summary.held_out_gain)),
        )
        for name, decision, summary in arm_rows
    ]
    print(f"A run fails if {printable(verdict.measure)}. Intervals are 95%.")
    terminal.print_table(
        QueryResult(["arm", "verdict", "failed", "validation reward", "gain"], rows)
    )
    for arm in verdict.arms:
        lines = [
            f"{designs.format_overrides(arm.overrides)}: {arm.verdict}. {arm.reason}",
            *arm.checks,
        ]
        print("\n" + printable("\n  ".join(lines)))
    for note in verdict.notes:
        print(printable(f"note: {note}"))
    if extra_seed_count := max(arm.more_seeds or 0 for arm in verdict.arms):
        print(
            printable(
                f"To add seeds: rollscope queue {shlex.quote(str(path))} --add-seeds "
                f"{extra_seed_count}"
            )
        )


def print_progress(text: str) -> None:
    print(printable(text), file=sys.stderr)
