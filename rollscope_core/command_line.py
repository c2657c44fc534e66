"""Running a function as a command, for `rollscope` and `python -m trainer.run` alike."""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand

from rollscope import InputError
from rollscope_core.formatting import printable

RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")]
ERROR_VARIABLE = "ROLLSCOPE_ERROR_FILE"
"""The environment variable that names the file from which a parent process reads the error."""
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
TrustCode = Annotated[
    bool,
    typer.Option(
        "--trust-code",
        help="Execute the custom code or command of a run from someone else, without confirmation.",
    ),
]
ServerPort = Annotated[
    int, typer.Option(min=0, max=65_535, help="The port to listen on. 0 selects a free port.")
]
_TYPE_METAVARS = {"int": "N", "float": "NUMBER", "str": "TEXT", "path": "PATH"}


def create_app(**settings: Any) -> typer.Typer:
    return typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **settings
    )


def invoke_command(
    function: Callable[..., None], name: str, arguments: Sequence[str] | None, **settings: Any
) -> int:
    """Run `function` as `rollscope NAME` and return the exit code. `settings` are Typer's."""
    app, arguments = create_app(), list(sys.argv[1:] if arguments is None else arguments)
    app.command(cls=PlainHelpCommand, **settings)(function)
    try:
        app(arguments, prog_name=f"rollscope {name}", obj=arguments)
    except SystemExit as system_exit:
        return system_exit.code if isinstance(system_exit.code, int) else 1
    except InputError as error:
        print_error(error)
        return 2
    return 0


def print_error(error: object) -> None:
    message = printable(str(error))
    print(f"error: {message}", file=sys.stderr)
    if file := os.environ.get(ERROR_VARIABLE):
        with contextlib.suppress(OSError):
            Path(file).write_text(message, encoding="utf-8")


class PlainHelpCommand(TyperCommand):
    """A command whose `--help` has untruncated summaries and no Python type names."""

    def get_short_help_str(self, limit: int = 45) -> str:
        return " ".join(inspect.cleandoc(self.help or "").partition("\n\n")[0].split())

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *map(_format_argument_usage, self._list_arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, rows in self.list_help_sections(ctx).items():
            with formatter.section(title):
                formatter.write_dl(rows)

    def list_help_sections(self, ctx: Any) -> dict[str, list[tuple[str, str]]]:
        """Return the name and description of each argument and option, by section title."""
        arguments = [
            (_format_argument_name(argument), argument.help or "")
            for argument in self._list_arguments()
        ]
        options = [
            record
            for option in self.get_params(ctx)
            if not isinstance(option, TyperArgument) and (record := option.get_help_record(ctx))
        ]
        sections = {"Arguments": arguments, "Options": options}
        return {
            title: [(_replace_type_names(name), text) for name, text in rows]
            for title, rows in sections.items()
            if rows
        }

    def _list_arguments(self) -> list[TyperArgument]:
        return [parameter for parameter in self.params if isinstance(parameter, TyperArgument)]


def _format_argument_name(argument: TyperArgument) -> str:
    name = argument.metavar or str(argument.name).upper()
    return f"{name}..." if argument.nargs == -1 and "..." not in name else name


def _format_argument_usage(argument: TyperArgument) -> str:
    return (
        _format_argument_name(argument)
        if argument.required
        else f"[{_format_argument_name(argument)}]"
    )


def _replace_type_names(name: str) -> str:
    for type_name, metavar in _TYPE_METAVARS.items():
        name = name.replace(f"<{type_name} range>", metavar).replace(f"<{type_name}>", metavar)
    return name
