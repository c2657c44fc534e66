"""Discovery of the files in a directory that make up one run."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rollscope import InputError, run_directory
from rollscope_core.formatting import format_list
from workbench.importers import format_detection

TRAINER_STATE = "trainer_state.json"
_DEPTH, _MAX_ENTRIES = 4, 100_000
_ERRORS = r".*\.err"
_TABLES = r".*\.(csv|tsv|jsonl|parquet)"
# In order of priority. Metrics come from the first kind present, as the others would repeat them.
_METRICS = (
    r".*\.wandb",
    r"logging\.jsonl|trainer_log\.jsonl",
    re.escape(TRAINER_STATE),
    r".*tfevents.*",
    r"wandb-history\.jsonl",
    r".*\.(log|out)",
    _ERRORS,
    _TABLES,
)
_ROLLOUTS = r"\d+\.jsonl|completions.*\.(parquet|jsonl|table\.json)|rollouts?\.jsonl"
_CONFIGS = r"config\.yaml|args\.json"
_NOT_LOGS = r"debug(-internal|-core)?\.log"
_NUMBERED_DUMP = r"\d+\.jsonl"
_TRACE_SIDE_FILE = re.compile(r"(?:^|/)traces/(?:annotations/|live/|[^/]*index[^/]*$)")
"""The auxiliary files that prime-rl writes beside its episode stream."""
_MAX_LISTED_FILES = 4


@dataclass(frozen=True)
class RunFiles:
    metrics: list[Path]
    others: list[Path]
    """The config, the error stream and the rollout dumps."""
    other_logs: list[Path]
    """Other logs of the same kind as those already selected."""
    notes: list[str] = field(default_factory=list)

    @property
    def files(self) -> list[Path]:
        return [*self.metrics, *self.others]


def discover_files(path: Path, selected: Sequence[Path] = ()) -> RunFiles:
    """Return the files of the run at `path`.

    `selected` are metric files that are already being followed.
    """
    if path.name == run_directory.LOG and run_directory.is_run(path.parent):
        raise InputError(f"{path} belongs to a Rollscope run. Name its directory, {path.parent}.")
    if not path.is_dir():
        return RunFiles([path], [], [])
    if run_directory.is_run(path):
        raise InputError(f"{path} is a Rollscope run already. Open it with rollscope ui {path}.")
    files = _list_files(path)
    rollouts = [file for file in files if holds_rollouts(file)]
    other_files = sorted(set(files) - set(rollouts), key=_get_natural_key)
    kinds = (
        kind
        for kind in _METRICS
        if any(_matches_name(file, kind) for file in selected or other_files)
    )
    kind = next(kinds, None)
    candidates = [file for file in other_files if kind and _matches_name(file, kind)]
    metrics = _select_single_run(candidates) or list(selected)
    if selected and len(metrics) == 1 and metrics[0].name != TRAINER_STATE:
        metrics = list(selected)
    if not metrics:  # prime-rl has a log for each process, and one table for all of them.
        metrics = _select_single_run(
            [file for file in other_files if _matches_name(file, r"metrics\.jsonl")]
        )
    if candidates and not metrics:
        raise InputError(
            f"{path} holds {len(candidates)} logs, which may be of several runs: "
            f"{_format_names(candidates, path)}. Name one, or name the parts of one run "
            "in their order."
        )
    if not (metrics or rollouts) and (
        runs := [f.parent for f in files if f.name == run_directory.STORE]
    ):
        raise InputError(
            f"{path} is a directory of Rollscope runs. Name one, such as {runs[0]}, or "
            f"run `rollscope ui {path}` to see them all."
        )
    configs = [file for file in files if metrics and _matches_name(file, _CONFIGS)][-1:]
    error_streams = {file.with_suffix(".err") for file in metrics}.difference(metrics)
    others = [*configs, *(file for file in files if file in error_streams), *rollouts]
    other_logs = [file for file in candidates if file not in metrics and file.name != TRAINER_STATE]
    unread = [file for file in other_files if _matches_name(file, _TABLES) and file not in metrics]
    notes = (
        [f"Not read: {_format_names(unread, path)}. Name a file to read it too."] if unread else []
    )
    return RunFiles(metrics, others, other_logs, notes)


def _list_files(directory: Path) -> list[Path]:
    """Numbered dumps do not count towards the limit, since AReaL writes one for each prompt."""
    files, other_count = set[Path](), 0
    for file in _walk_files(directory, _DEPTH):
        other_count += not _matches_name(file, _NUMBERED_DUMP)
        if other_count > _MAX_ENTRIES:
            raise InputError(f"{directory} holds over {_MAX_ENTRIES:,} files. Name the log itself.")
        if not (_matches_name(file, _NOT_LOGS) or _TRACE_SIDE_FILE.search(file.as_posix())):
            files.add(file)
    duplicates = {file.with_name(f"{file.name}.zst") for file in files}
    # prime-rl writes the traces that it trained on a second time.
    duplicates |= {f.parents[1] / "effective" / f.name for f in files if f.parent.name == "all"}
    return sorted(files - duplicates, key=_get_natural_key)


def get_read_order(file: Path) -> int:
    """Return the read order of `file`: config before logs, and rollouts after the last restart."""
    if file.suffix in (".yaml", ".yml") or file.name == "args.json":
        return 0
    return 3 if holds_rollouts(file) else 1 + is_error_stream(file)


def holds_rollouts(file: Path) -> bool:
    """Return whether `file` is a rollout dump, by its name or else by its first record."""
    if _matches_name(file, _ROLLOUTS):
        return True
    return _matches_name(file, _TABLES) and format_detection.holds_scored_rollouts(file)


def is_error_stream(file: Path) -> bool:
    """Slurm can keep a job's stderr apart, and with it the traceback."""
    return _matches_name(file, _ERRORS)


def _get_natural_key(path: Path) -> list[tuple[int, str]]:
    """Return a natural sort key, so that step 10 follows step 9."""
    return [(int(n or 0), text) for n, text in re.findall(r"([0-9]{1,18})|([^0-9]+)", str(path))]


def _select_single_run(files: list[Path]) -> list[Path]:
    """Return the `files` that make up one run, or none if they may be of several runs."""
    checkpoints = all(file.name == TRAINER_STATE for file in files)
    directories = {
        file.parent.parent if checkpoints and "checkpoint" in file.parent.name else file.parent
        for file in files
    }
    if checkpoints and len(directories) == 1:
        return [max(files, key=lambda file: (file.parent in directories, _get_natural_key(file)))]
    return (
        files if len(files) == 1 or (len(directories) == 1 and "tfevents" in files[0].name) else []
    )


def _format_names(files: list[Path], directory: Path) -> str:
    return format_list([str(file.relative_to(directory)) for file in files], _MAX_LISTED_FILES)


def _matches_name(file: Path, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, file.name.lower().removesuffix(".gz").removesuffix(".zst")))


def _walk_files(directory: Path, depth: int) -> Iterator[Path]:
    """Yield the files below `directory`, and only the store of a Rollscope run.

    Links to directories are skipped, since W&B's `latest-run` would count a run twice.
    """
    if run_directory.is_run(directory):
        yield directory / run_directory.STORE
        return
    try:
        children = list(directory.iterdir())
    except OSError:
        return
    for child in children:
        if child.is_file():
            yield child
        elif depth and not child.is_symlink() and (child.name[0] != "." or child.name == ".hydra"):
            yield from _walk_files(child, depth - 1)
