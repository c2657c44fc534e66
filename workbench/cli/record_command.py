"""The `record` command."""

import contextlib
import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from rollscope import InputError, run_directory
from rollscope.errors import is_disk_full
from rollscope.hooks.hook_config import HookConfig
from rollscope.secrets import find_command_secrets, register_secrets
from store import Run
from workbench.cli.options import StopOption
from workbench.recording import command as commands
from workbench.recording import output_lock, user_code
from workbench.recording.supervisor import print_status, supervise_command
from workbench.recording.user_code import Invocation


def main(
    argv: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The training command, unchanged.")
    ],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run directory to record into.")],
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help=(
                "Append to the existing run, although the command differs or the run has finished."
            ),
        ),
    ] = False,
    stop_on: StopOption = "never",
    slice_by: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help=(
                "The dataset column that names each row's task [default: data_source, task, "
                "environment or a similar column]."
            ),
        ),
    ] = None,
) -> None:
    """Run a training command (TRL, verl, ...) and record it. Exits with the command's exit code."""
    out, command = out.expanduser().absolute(), commands.create_command(argv)
    register_secrets(find_command_secrets(argv))
    invocation = Invocation(argv, None, os.environ)
    hook_config = HookConfig(str(out), launch_rank=output_lock.get_launch_rank(argv))
    try:
        with contextlib.ExitStack() as stack:
            lock_fds = []
            if not hook_config.launch_rank:  # In a multi-node job, only rank 0 locks the run.
                lock_fds.append(stack.enter_context(output_lock.lock_output(out)))
                hook_config.unfinished_attempt = output_lock.prepare_output(out, command, resume)
            command.slice_by = slice_by or _get_recorded_slice_column(out)
            command.code_snapshot = _save_code(out, invocation)
            command.save_environment()
            hook_config.launch = command.to_signed_metadata(out)
            if hook_config.launch_rank:
                print_status(
                    f"This is rank {hook_config.launch_rank} of a job, whose rank 0 "
                    f"records to {out}."
                )
            else:
                print_status(f"Recording to {out}. Watch it with: rollscope ui {out}")
            exit_code = supervise_command(invocation, hook_config, stop_on, lock_fds=lock_fds)
    except OSError as error:
        if not is_disk_full(error):
            raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another.") from error
        print_status(
            f"Cannot write to {out}: {error.strerror}. The command runs without being recorded."
        )
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec keeps that.
        os.execv(command.program, argv)
    if not hook_config.launch_rank:
        _report_result(hook_config)
    raise typer.Exit(exit_code)


def _get_recorded_slice_column(out: Path) -> str | None:
    """Return the `--slice-by` of the run that `out` already holds, if any."""
    previous = commands.get_recorded_command(Run(out)) if run_directory.is_run(out) else None
    return previous.slice_by if previous else None


def _save_code(out: Path, invocation: Invocation) -> str | None:
    """Save a code snapshot and return its id. On failure, warn and return None."""
    try:
        if run_directory.is_run(out):
            snapshot = user_code.capture_current_code(Run(out), invocation)
        else:
            snapshot = user_code.capture_code(invocation.argv, Path.cwd(), os.environ, out)
        snapshot.save_to_run(out)
    except Exception as error:
        print_status(
            f"warning: the code was not saved, so a fork will run its later version: {error!r}"
        )
        return None
    return snapshot.id


def _report_result(hook_config: HookConfig) -> None:
    """Never raises, since the exit code must be the command's."""
    try:
        if run_directory.is_run(Path(hook_config.run)):
            print_status(commands.summarize_recording(Path(hook_config.run)))
        else:
            print_status(
                "The command showed no training step, so there is only its output: "
                f"{hook_config.log_path}"
            )
    except (InputError, OSError) as error:
        print_status(str(error))
