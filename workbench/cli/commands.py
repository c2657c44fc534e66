"""The table of commands. A command's module is imported only when that command runs."""

import pkgutil
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperGroup

from rollscope import InputError
from rollscope_core import command_line


class CommandEntry(NamedTuple):
    summary: str
    location: str | None = None
    """`module:function`, for a command that is not `main` in `workbench.cli.<name>_command`."""


COMMAND_GROUPS = {
    "Browse runs": {
        "ui": CommandEntry("Open the workbench in a browser."),
        "demo": CommandEntry("Start a short training run and open the workbench on it."),
        "runs": CommandEntry("List runs, with each fork under its parent."),
        "slices": CommandEntry("List each task's rewards and trends, worst first."),
        "prompts": CommandEntry("List each prompt's pass rate, or export prompts as a dataset."),
        "sql": CommandEntry("Query runs with read-only SQL."),
    },
    "Record or import external training": {
        "record": CommandEntry("Run a training command (TRL, verl, ...) and record it."),
        "import": CommandEntry("Create a run from another trainer's logs."),
    },
    "Diagnose": {
        "diagnose": CommandEntry("Diagnose a run or a training log."),
        "report": CommandEntry("Write an HTML or Markdown report on a run or log."),
        "watch": CommandEntry("Monitor a live run and send alerts on its findings."),
        "replay": CommandEntry("Attribute an update's gradient to rollouts and tokens."),
        "rescore": CommandEntry("Score recorded rollouts with another reward function."),
        "similar": CommandEntry("Find the responses most similar to a given one."),
    },
    "Test a fix": {
        "fork": CommandEntry("Start a new run from a checkpoint, with overrides."),
        "experiment": CommandEntry("Test fixes against a control on paired seeds."),
        "verdict": CommandEntry("Compare existing runs with and without a fix."),
        "sweep": CommandEntry("Train a hyperparameter grid on several seeds."),
        "queue": CommandEntry("Resume, inspect or cancel a sweep or experiment."),
    },
    "Train with the built-in trainer": {
        "train": CommandEntry(
            "Train with PPO or GRPO; resume or fork a run.", "trainer.run:run_train_command"
        ),
        "plan": CommandEntry("Estimate a run's GPU memory and disk usage."),
        "export": CommandEntry("Export a checkpoint as a transformers model."),
        "serve-vllm": CommandEntry(
            "Start a vLLM server for rollout generation.",
            "trainer.inference.vllm.serve_command:serve_vllm",
        ),
        "index": CommandEntry("Embed a corpus into a FAISS index."),
        "serve-retrieval": CommandEntry("Serve a FAISS index over HTTP."),
    },
}
COMMANDS = {name: entry for group in COMMAND_GROUPS.values() for name, entry in group.items()}


def load_command(name: str) -> Callable[..., None]:
    """Import and return the function that implements the command `name`."""
    location = COMMANDS[name].location or f"{__package__}.{name.replace('-', '_')}_command:main"
    return pkgutil.resolve_name(location)


def main() -> None:
    name, *arguments = sys.argv[1:] or [""]
    if name not in COMMANDS:
        return _list_commands()
    function = load_command(name)
    module = sys.modules[function.__module__]
    if name == "train":  # It has its own exit codes and shutdown handling.
        module.run_and_exit(arguments)
    # A query may start with a `--` comment, which must not be parsed as an option.
    settings = {"ignore_unknown_options": name == "sql"}
    try:
        if name == "verdict":
            arguments = module.repeat_flags(arguments)
        sys.exit(command_line.invoke_command(function, name, arguments, context_settings=settings))
    except (InputError, OSError) as error:
        command_line.print_error(error)
        sys.exit(2)


class _GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for title, group in COMMAND_GROUPS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(name.ljust(width), entry.summary) for name, entry in group.items()]
                )


def _list_commands() -> None:
    """Handle `--help`, `--version` or an unknown command."""
    app = command_line.create_app(
        cls=_GroupedCommands, no_args_is_help=True, invoke_without_command=True
    )
    for name, entry in COMMANDS.items():
        app.command(name, cls=command_line.PlainHelpCommand, help=entry.summary)(lambda: None)

    @app.callback()
    def handle_options(
        version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
    ) -> None:
        """A debugger for RL training of language models."""
        if not version:
            raise typer.BadParameter("name the command first, as in: rollscope diagnose RUN.")
        print(f"rollscope {metadata.version('rollscope')}")

    app(prog_name="rollscope")
