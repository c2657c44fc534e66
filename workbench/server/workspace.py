"""Which directories the workbench reads, and where it puts new runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rollscope import InputError, run_directory

_PACKAGE = Path(__file__).resolve().parents[1]
_BUNDLED = _PACKAGE / "sample_runs"
SAMPLES = _BUNDLED if _BUNDLED.is_dir() else _PACKAGE.parent / "sample_runs"
RUNS = Path("runs")


@dataclass(frozen=True)
class Workspace:
    directories: tuple[Path, ...]
    output: Path
    """The directory for new runs. It is one of `directories`, so that they are listed."""


def open_workspace(directories: Sequence[str | Path] = ()) -> Workspace:
    paths = [Path(path).expanduser().absolute() for path in directories or (RUNS, SAMPLES)]
    paths = [path.parent if path.name == run_directory.STORE else path for path in paths]
    output_candidates = (
        path for path in paths if not run_directory.is_run(path) and not is_sample(path)
    )
    output = next(output_candidates, RUNS.absolute())
    return Workspace(tuple(dict.fromkeys([*paths, output])), output)


def check_directories(directories: Sequence[Path]) -> None:
    for path in directories:
        if not path.expanduser().is_dir() and not (
            path.name == run_directory.STORE and path.is_file()
        ):
            problem = "is not a directory" if path.exists() else "does not exist"
            raise InputError(
                f"{path} {problem}. Pass a run directory, or a directory that contains runs."
            )


def is_sample(path: Path) -> bool:
    return path.resolve().is_relative_to(SAMPLES.resolve())
