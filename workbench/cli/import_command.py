"""The `import` command, and the temporary import by which other commands accept a log."""

import contextlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from tqdm import tqdm

from rollscope import InputError, run_directory
from rollscope_core.formatting import printable
from store import Run, catalog

if TYPE_CHECKING:
    from workbench.importers.import_report import ImportSummary
    from workbench.importers.items import ImportOptions

InputPaths = Annotated[
    list[Path],
    typer.Argument(
        metavar="PATH...", help="A run directory, a training log, or - for standard input."
    ),
]
MappingFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--map",
        metavar="FILE",
        help="A file that maps your metric names to Rollscope's signals; repeatable.",
    ),
]
FrameworkOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The framework that wrote the log, such as trl or verl [default: detected].",
    ),
]
SelectOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The run to read, if a table contains several.")
]
DecimalOption = Annotated[
    str | None,
    typer.Option(metavar="MARK", help="A table's decimal separator (. or ,), if it is ambiguous."),
]
SliceByOption = Annotated[
    str | None,
    typer.Option(
        metavar="COLUMN",
        help="The column of the rollout dumps that names each row's task [default: data_source, "
        "task, environment or a similar column].",
    ),
]


def main(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...", help="Logs, rollout dumps, directories, or a W&B run path."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="RUN", help="A new directory for the run.")],
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep reading as the files grow.")
    ] = False,
    every: Annotated[
        float, typer.Option(min=0.05, max=3600, help="Polling interval of --follow, in seconds.")
    ] = 2,
    maps: MappingFiles = None,
    framework: FrameworkOption = None,
    select: SelectOption = None,
    decimal: DecimalOption = None,
    slice_by: SliceByOption = None,
    replace_import: Annotated[
        bool, typer.Option("--replace", help="Replace an earlier import at --out.")
    ] = False,
) -> None:
    """Create a run from another trainer's logs and rollout dumps."""
    from workbench.importers.pipeline import follow_run

    options = build_import_options(maps, framework, select, decimal, slice_by)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that cleanup runs.
    if follow and replace_import:
        raise InputError("--replace cannot be combined with --follow. Choose a new --out.")
    if follow:
        _print_status(f"Following {', '.join(map(str, paths))}. Ctrl-C ends it, and keeps the run.")
        summary = follow_run(paths, out, options, every, _print_status)
    else:
        summary = _import_with_progress(paths, out, options, replace_import)
    print(printable(str(summary)))
    if summary.signals:
        pairs = (f"{source} -> {name}" for name, source in summary.signals.items())
        print(printable(f"Metric mapping: {'; '.join(pairs)}"))
    print(printable(f"Next: rollscope diagnose {out}, or rollscope ui {out}"))


def build_import_options(
    maps: Sequence[Path] | None = None,
    framework: str | None = None,
    select: str | None = None,
    decimal: str | None = None,
    slice_by: str | None = None,
) -> "ImportOptions":
    from workbench.importers.items import ImportOptions
    from workbench.importers.metric_mappings import MappingRegistry

    if decimal not in (None, ",", "."):
        raise InputError(f"'{decimal}' is not a decimal separator. Use --decimal , or --decimal .")
    return ImportOptions(
        MappingRegistry(maps or ()), framework, select, decimal=decimal, slice_by=slice_by
    )


@contextlib.contextmanager
def open_run_or_log(
    paths: Sequence[Path],
    maps: Sequence[Path] | None = None,
    framework: str | None = None,
    select: str | None = None,
    decimal: str | None = None,
    slice_by: str | None = None,
    brief: bool = False,
) -> Iterator[Run]:
    """Yield the run at `paths`, or import them as one run into a temporary directory."""
    paths = [path.expanduser() for path in paths]
    path = paths[0]
    if (
        path.name == run_directory.STORE
        or run_directory.is_run(path)
        or (path / catalog.LAUNCH_RECORD).exists()
    ):
        if len(paths) > 1:
            raise InputError(f"{path} is a run directory. Pass it alone, or pass only logs.")
        if slice_by:
            raise InputError(f"--slice-by applies when a log is imported, and {path} is a run.")
        yield Run(path)
        return
    with tempfile.TemporaryDirectory(prefix="rollscope-") as temporary_directory:
        out = Path(temporary_directory) / (path.absolute().name.strip("-") or "log")
        summary = _import_with_progress(
            paths, out, build_import_options(maps, framework, select, decimal, slice_by)
        )
        _print_status(f"{path}: {summary.headline}" if brief else f"{summary}\n")
        yield Run(out)


def _import_with_progress(
    paths: Sequence[Path], out: Path, options: "ImportOptions", replace_import: bool = False
) -> "ImportSummary":
    from workbench.importers import file_discovery
    from workbench.importers.import_report import METRIC_NAMES_VARIABLE, NotATrainingLogError
    from workbench.importers.pipeline import import_run

    if Path("-") in paths and sys.stdin.isatty():
        _print_status("Paste the log, then press Ctrl-D on an empty line.")
    files = [
        file
        for path in paths
        for file in file_discovery.discover_files(path).files
        if file.is_file()
    ]
    size = sum(file.stat().st_size for file in files)
    refresh_seconds = 0.1 if sys.stderr.isatty() else 5
    bar_options = {"unit": "B", "unit_scale": True, "leave": False, "mininterval": refresh_seconds}
    with tqdm(desc="Reading", total=size, delay=1, **bar_options) as bar:
        try:
            return import_run(paths, out, replace(options, progress=bar.update), replace_import)
        except NotATrainingLogError as error:
            if names_path := os.environ.get(METRIC_NAMES_VARIABLE):
                Path(names_path).write_text(json.dumps(error.metric_names))
            raise


def _print_status(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
