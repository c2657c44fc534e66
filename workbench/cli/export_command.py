"""The `export` command."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from rollscope import InputError
from rollscope_core.command_line import RunPath
from store import Run
from trainer.checkpoints import manifest
from trainer.checkpoints.export import write_model
from trainer.config import require_train_extra


def main(
    path: RunPath,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="A new or empty directory for the model.")
    ],
    step: Annotated[
        int | None,
        typer.Option(
            min=0, help="Export the last checkpoint at or before this step [default: the latest]."
        ),
    ] = None,
) -> None:
    """Export a checkpoint's policy as a model that from_pretrained loads."""
    require_train_extra("Exporting")
    run = Run(path)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty directory. Choose another --out.")
    step, checkpoint, corruption_warnings = manifest.find_valid_checkpoint(run, step)
    for warning in corruption_warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if checkpoint is None:
        steps = ", ".join(map(str, run.checkpoints())) or "none"
        raise InputError(f"{run.path} has no such checkpoint to export. Its checkpoints: {steps}.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent) as temporary_directory:
            write_model(run, checkpoint, Path(temporary_directory, "model"))
            Path(temporary_directory, "model").replace(out)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from error
    print(f"Wrote the policy of step {step} to {out}.")
