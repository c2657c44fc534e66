"""The `train` command. It imports torch only after validating its input."""

import contextlib
import gc
import json
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from rollscope import InputError
from rollscope.errors import is_disk_full
from rollscope.secrets import redact_text, register_config_secrets
from rollscope_core import command_line
from trainer.config import (
    DEFAULT_RECIPE,
    ConfigNote,
    find_missing_files,
    list_recipe_names,
    require_train_extra,
)
from trainer.launch_spec import (
    LaunchSpec,
    attach_trusted_code,
    build_fork_spec,
    build_new_run_spec,
    build_resume_spec,
    reserve_output_directory,
    resume_if_requeued,
)
from trainer.runtime import launcher
from trainer.runtime.shutdown_grace import extend_shutdown_timeout

_EXIT_TIMEOUT_SECONDS = 10.0
_SECRETS_VARIABLE = "ROLLSCOPE_SECRET_SETTINGS"
ConfigAndSettings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="CONFIG KEY=VALUE",
        help=(
            f"A recipe [default: {DEFAULT_RECIPE}], or a YAML config of Rollscope, trlX, "
            "AReaL or RAGEN; then config overrides."
        ),
    ),
]


def run_train_command(
    context: typer.Context,
    arguments: ConfigAndSettings = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="A new directory for the run [default: in runs/]."),
    ] = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Validate and print the resolved config, without training."),
    ] = False,
    resume: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Resume this run in place from its last checkpoint."),
    ] = None,
    fork: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Start a new run from a checkpoint of this run."),
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(help="With --fork: start from the last checkpoint at or before this step."),
    ] = None,
    exact: Annotated[
        bool,
        typer.Option(
            "--exact",
            help=(
                "With --fork: start exactly at --step, by replaying the updates since the "
                "checkpoint."
            ),
        ),
    ] = False,
    processes: Annotated[
        str | None,
        typer.Option(
            metavar="N",
            help=(
                "Number of local processes, or `recorded` for the run's own process count and GPUs."
            ),
        ),
    ] = None,
    slice_by: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The dataset column of the slice: `data.slice_by`."),
    ] = None,
    trust_code: command_line.TrustCode = False,
) -> None:
    """Train a language model with PPO or GRPO, and record every rollout and update."""
    source, settings = split_config([*(arguments or []), *_read_secret_overrides()])
    if slice_by:
        settings.append(f"data.slice_by={slice_by}")
    if (step is not None or exact) and not fork:
        raise InputError("--step picks the checkpoint of a --fork. For the length, set steps=N.")
    if source and (resume or fork):
        raise InputError(f"A resume or fork has its run's config. Replace '{source}' by key=value.")
    if resume and (out or fork):
        raise InputError("--resume continues in place. To continue elsewhere, use --fork alone.")
    if resume:
        spec = build_resume_spec(resume, settings)
    else:
        spec = (
            build_fork_spec(fork, step, settings, out, exact)
            if fork
            else build_new_run_spec(source, settings, out)
        )
    register_config_secrets(spec.config.to_dict())
    if not check:
        require_train_extra()
        spec = resume_if_requeued(
            attach_trusted_code(spec, settings, trust_code), has_explicit_output=out is not None
        )
    process_count = launcher.resolve_process_count(processes, spec.previous_launch)
    if processes == launcher.RECORDED:
        launcher.reuse_gpus(spec.previous_launch)
    if process_count > 1 and not check:
        output_arguments = [] if resume or out else ["--out", str(spec.out)]
        relaunch_arguments = [*context.obj, *output_arguments, "--trust-code"]
        launcher.relaunch_distributed(
            process_count, spec.previous_launch, "trainer.run", relaunch_arguments
        )
    if processes is None:
        spec.notes.extend(launcher.get_process_count_notes(spec))
    missing_file_notes = find_missing_files(spec.config) if check else []
    if not spec.is_external:
        _reject_missing_settings(missing_file_notes)
    if os.environ.get("RANK", "0") == "0":
        _print_notes(spec.notes + missing_file_notes)
    if check:
        print(json.dumps(spec.config.to_dict(), indent=2))
    else:
        raise typer.Exit(_start_training(spec))


def split_config(arguments: list[str]) -> tuple[str | None, list[str]]:
    """Split `arguments` into the config source, if the first is one, and the overrides."""
    if arguments and ("=" not in arguments[0] or os.path.isfile(arguments[0])):  # noqa: PTH113
        return arguments[0], arguments[1:]
    return None, arguments


def _read_secret_overrides() -> list[str]:
    """Read secret overrides from the environment, which other users cannot see, unlike argv."""
    try:
        settings = json.loads(os.environ.get(_SECRETS_VARIABLE) or "[]")
    except ValueError:
        settings = None
    if not isinstance(settings, list) or not all(isinstance(s, str) and "=" in s for s in settings):
        raise InputError(f'Write {_SECRETS_VARIABLE} as a JSON list, such as ["key=value"].')
    return settings


def _print_notes(notes: list[ConfigNote]) -> None:
    try:
        for note in notes:
            print(redact_text(str(note)), file=sys.stderr)
    except BrokenPipeError:  # Training continues if the reader of stderr has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _reject_missing_settings(notes: list[ConfigNote]) -> None:
    if missing := [note.text for note in notes if note.kind == "missing"]:
        raise InputError("The config cannot train as it is. " + " ".join(missing))


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _start_training(spec: LaunchSpec) -> int:
    _reject_missing_settings(spec.notes)
    reserve_output_directory(spec)
    has_finished = spec.resumed_run and spec.resumed_run.info().status == "finished"
    if has_finished and spec.start_step == spec.config.steps:
        print(f"{spec.out} has finished at step {spec.start_step}. To train further, add steps=N.")
        return 0

    with _pause_garbage_collection():  # Collection would take a quarter of torch's import time.
        from trainer.loop import run_training

    return 0 if run_training(spec) else 1


def _format_epilog() -> str:
    recipes = [name for name in list_recipe_names() if not name.startswith("incident-")]
    return (
        f"Recipes: {', '.join(recipes)}. The fault-injection recipes, named incident-*, are "
        "listed in docs/incidents.md. --check prints every setting."
    )


def main(arguments: Sequence[str] | None = None) -> int:
    help_names = {"help_option_names": ["-h", "--help"]}
    try:
        exit_code = command_line.invoke_command(
            run_train_command,
            "train",
            arguments,
            epilog=_format_epilog(),
            context_settings=help_names,
        )
    except FloatingPointError as error:
        command_line.print_error(error)
        return 1
    except OSError as error:
        if not is_disk_full(error):
            raise
        advice = "Free some space, then use --resume, or start again if no run was made."
        command_line.print_error(f"The disk is full, or a quota is used up. {advice}")
        return 1
    if exit_code == 130:
        print("Interrupted.", file=sys.stderr)
    return exit_code


def run_and_exit(arguments: Sequence[str] | None = None) -> NoReturn:
    extend_shutdown_timeout()
    try:
        exit_code = main(arguments)
    # Redacted, since a launched run's output is stored in its directory.
    except Exception as error:
        print(redact_text(traceback.format_exc()), end="", file=sys.stderr)
        command_line.print_error(f"{type(error).__name__}: {error}")
        exit_code = 1
    # Python would wait forever for the thread of a hung reward function.
    if exit_code not in (0, 2):
        timer = threading.Timer(_EXIT_TIMEOUT_SECONDS, os._exit, [exit_code])
        timer.daemon = True
        timer.start()
    sys.exit(exit_code)


if __name__ == "__main__":
    run_and_exit()
