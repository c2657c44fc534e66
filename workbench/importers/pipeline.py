"""The import pipeline, run once or continuously while the files grow."""

import contextlib
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from time import monotonic, sleep

import numpy as np

from rollscope import InputError, run_directory
from rollscope.records import GAP, Event
from rollscope.spool.heartbeat import FOLLOWING
from rollscope.spool.writer import check_unused
from store import Run, catalog
from workbench.importers import archives, file_discovery, import_report
from workbench.importers.followed_file import FollowedFile
from workbench.importers.format_detection import open_reader
from workbench.importers.import_report import ImportSummary
from workbench.importers.items import ImportedFile, ImportOptions
from workbench.importers.process_liveness import TrainerLiveness
from workbench.importers.run_builder import RunBuilder, apply_aliases
from workbench.jobs import launch

STANDARD_INPUT = Path("-")
_FINAL_OUTPUT_SECONDS = 2.0
"""A final validation may be logged after the line that ends training."""


def import_run(
    paths: Sequence[Path], out: Path, options: ImportOptions, replace_import: bool = False
) -> ImportSummary:
    """Import `paths` into `out` atomically.

    `replace_import` allows overwriting an earlier import.
    """
    replaces = replace_import and run_directory.is_run(out)
    if replaces:
        _check_replaceable(out)
    else:
        check_unused(out, resumable=False)
    if options.appended is None and (number := re.fullmatch(r"#(\d{1,4})", options.select or "")):
        options = replace(options, select=None, appended=int(number[1]))
    with (
        _create_parents(out),
        tempfile.TemporaryDirectory(None, ".importing-", out.absolute().parent) as directory,
    ):
        aliases: dict[str, str] = {}
        with _extract_inputs(paths, Path(directory) / "unpacked", aliases) as inputs:
            if built := _find_archived_run(paths, inputs):
                summary = ImportSummary(f"Unpacked the Rollscope run in {paths[0]}.", [], {})
            else:
                builder = _build_run(inputs, Path(directory), out.absolute().name, options, aliases)
                built, summary = builder.path, import_report.build_summary(builder)
        if replaces:
            shutil.move(out, Path(directory) / "replaced")
        out.mkdir(exist_ok=True)
        for file in built.iterdir():
            shutil.move(file, out)
    return summary


def _build_run(
    inputs: Sequence[Path],
    directory: Path,
    name: str,
    options: ImportOptions,
    aliases: dict[str, str],
) -> RunBuilder:
    """Makes a second pass if the first shows that some of what it wrote is superseded."""
    builder = RunBuilder(Path(tempfile.mkdtemp(dir=directory)) / "run", name, options)
    builder.aliases = aliases
    with builder:
        run_files = [file_discovery.discover_files(path) for path in inputs]
        for file in sorted(
            {f: None for files in run_files for f in files.files}, key=file_discovery.get_read_order
        ):
            input_file = builder.add_input_file(file)
            if reader := open_reader(input_file):
                for item in reader.read():
                    builder.add_item(item, input_file)
        builder.notes += [note for files in run_files for note in files.notes]
        _finish_import(builder, inputs)
        if message := import_report.describe_missing_slices(builder):
            raise InputError(message)
    if options.appended is None and builder.runs.preferred < len(builder.runs.lengths):
        options = replace(options, appended=builder.runs.preferred)
    elif builder.dump_restarts and not options.dump_restarts:
        options = replace(options, dump_restarts=tuple(builder.dump_restarts))
    elif options.has_slices and not builder.samples.dataset.has_slices:
        options = replace(options, has_slices=False)
    else:
        return builder
    shutil.rmtree(builder.path)
    return _build_run(inputs, directory, name, options, aliases)


def _check_replaceable(out: Path) -> None:
    run = Run(out)
    is_recorded = run.info().recorded or run.rows("SELECT 1 FROM events WHERE kind = 'command'")
    if is_recorded or run.get_heartbeat() or not run.rows("SELECT 1 FROM imports LIMIT 1"):
        raise InputError(f"{out} is not a completed import, so it cannot be replaced.")


def _find_archived_run(paths: Sequence[Path], inputs: Sequence[Path]) -> Path | None:
    """Return the Rollscope run in a lone archive, if it holds one."""
    if len(paths) > 1 or inputs[0] == paths[0]:
        return None
    root = inputs[0].parent if inputs[0].name == run_directory.STORE else inputs[0]
    runs = [run for run in catalog.find([root]).values() if run_directory.is_run(run)]
    if len(runs) > 1:
        raise InputError(f"{root} holds {len(runs)} Rollscope runs. Name one, such as {runs[0]}.")
    return runs[0] if runs else None


def follow_run(
    paths: Sequence[Path],
    out: Path,
    options: ImportOptions,
    every: float,
    report: Callable[[str], None],
) -> ImportSummary:
    """Import `paths` as they grow, until training ends, the trainer dies, or the user stops it."""
    check_unused(out, resumable=False)
    if STANDARD_INPUT in paths:
        raise InputError(
            "Standard input cannot be followed. Redirect it to a file, and follow that."
        )
    if packed := next(filter(archives.split_member_path, paths), None):
        raise InputError(f"{packed} is an archive, which does not grow. Import it as it is.")
    builder = RunBuilder(out, out.absolute().name, options)
    follower = _Follower(paths, builder, report)
    with _create_parents(out), _claim_run(out), builder:
        with contextlib.suppress(KeyboardInterrupt):
            while not follower.poll_files(started := monotonic()):
                sleep(max(every, min(monotonic() - started, 60)))
        follower.finish_following(monotonic())
        _finish_import(builder, paths, interrupted=not (builder.finished or builder.history.closed))
    return import_report.build_summary(builder)


class _Follower:
    def __init__(
        self, paths: Sequence[Path], builder: RunBuilder, report: Callable[[str], None]
    ) -> None:
        self._builder, self._report, self._liveness = builder, report, TrainerLiveness()
        self._run_files = dict.fromkeys(paths, file_discovery.RunFiles([], [], []))
        self._files: dict[Path, FollowedFile] = {}
        self._warned: set[str] = set()
        self._progress: object = None
        self._died = False
        self._replacement: tuple[Path, int] | None = None
        """A file that was rewritten, and the last step before that."""

    def poll_files(self, now: float) -> bool:
        """Read new items, and return whether following has ended."""
        builder = self._builder
        self._add_files()
        for file in sorted(
            self._files.values(), key=lambda file: file_discovery.get_read_order(file.original_path)
        ):
            latest = builder.history.latest
            for item in file.read_new_items(now):
                builder.add_item(item, file.input_file)
            if file.replaced and file.input_file.names:
                self._replacement = self._replacement or (file.original_path, latest)
        builder.flush(now=now)
        self._report_lost_steps()
        for problem in filter(None, (file.problem for file in self._files.values())):
            if not builder.writer:
                raise InputError(problem)
            self._warn_once(problem)
        if builder.samples and (message := import_report.describe_missing_slices(builder)):
            self._warn_once(message)
        for file in self._files.values():
            if (
                file.missing_error
                and file.original_path.name != file_discovery.TRAINER_STATE
                and file.input_file.names
            ):
                self._warn_once(f"{file.missing_error} Following resumes if it reappears.")
        if (
            builder.writer
            and (progress := (len(builder.steps), builder.history.latest)) != self._progress
        ):
            self._progress = progress
            self._liveness.record_step(now, builder.longest_step, self._list_logs())
            builder.writer.set_phase(max(builder.steps, default=0) + 1, FOLLOWING)
            import_report.record_imports(builder)
            self._report(import_report.build_summary(builder).headline)
        idle_seconds = now - max((file.changed_at for file in self._files.values()), default=now)
        if builder.error and self._liveness.has_died(
            builder.error, idle_seconds, now, self._list_logs()
        ):
            self._died = True
        is_finished = (
            builder.finished or builder.history.closed
        ) and idle_seconds > _FINAL_OUTPUT_SECONDS
        return self._died or is_finished or bool(builder.writer and builder.writer.stop_requested)

    def finish_following(self, now: float) -> None:
        builder = self._builder
        for file in self._files.values():
            for item in file.verify_content(now):
                builder.add_item(item, file.input_file)
            if file.problem:
                builder.add_event(GAP, file.problem)
            elif now - file.changed_at > _FINAL_OUTPUT_SECONDS:
                file.input_file.growing = False
                for item in file.read_remainder():
                    builder.add_item(item, file.input_file)
        builder.flush()
        self._report_lost_steps()
        if builder.error and not (
            self._died or self._liveness.is_probably_dead(builder.error, self._list_logs())
        ):
            builder.downgrade_error()

    def _add_files(self) -> None:
        for path, before in self._run_files.items():
            if before.files and not path.is_dir():
                continue
            if not before.files and not path.exists():
                open_reader(
                    ImportedFile(path, options=self._builder.options)
                )  # Raises, unless it is a W&B run.
            # Once a log has given steps, another that appears beside it is not of this run.
            selected_files = before.metrics if self._builder.history.begun else []
            self._run_files[path] = run_files = file_discovery.discover_files(path, selected_files)
            known_paths = {file.locate_file() for file in self._files.values()}
            for file in (file for file in run_files.files if file not in known_paths):
                # Each new checkpoint holds the whole history again.
                key = path if file.name == file_discovery.TRAINER_STATE else file
                if key.suffix == ".zst":  # prime-rl compresses a chunk once it is full.
                    key = key.with_suffix("")
                if key not in self._files:
                    self._files[key] = FollowedFile(
                        self._builder.add_input_file(file, growing=True)
                    )
                elif key != file:
                    self._files[key].original_path = self._files[key].input_file.path = file
            for other_log in (file for file in run_files.other_logs if file not in known_paths):
                self._warn_once(
                    f"{other_log} has appeared, and is not followed. Name it to follow it."
                )
            if not selected_files:
                for passed_over in set(before.metrics) - set(run_files.metrics):
                    self._files.pop(passed_over, None)

    def _report_lost_steps(self) -> None:
        """Record a gap for steps that were written and lost just before a file was replaced."""
        if not self._replacement or max(self._builder.steps, default=0) <= self._replacement[1]:
            return
        (path, latest), self._replacement = self._replacement, None
        steps = np.array(sorted(self._builder.steps))
        stride = np.diff(steps[steps <= latest]).max(initial=0) or np.inf
        for last, next_step in pairwise(steps):
            if last >= latest and next_step - last > stride:
                text = f"{path} was replaced, and nothing was read between steps {last} and"
                self._builder.add_event(GAP, f"{text} {next_step}.", int(last) + 1)

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._builder.add_event("warning", text)
            self._report(text)

    def _list_logs(self) -> list[Path]:
        logs = (f for f in self._files.values() if f.input_file.format in ("console", "wandb"))
        return [path for log in logs for path in (log.input_file.path, log.original_path)]


def _finish_import(builder: RunBuilder, paths: Sequence[Path], interrupted: bool = False) -> None:
    builder.flush()
    if not builder.writer:
        raise import_report.build_not_a_log_error(paths, builder)
    import_report.check_one_trainer(builder)
    import_report.record_imports(builder)
    last = max(builder.steps, default=0)
    finish_event = Event("finish", "Read to the end of the log.", last)
    if interrupted:
        message = "Following was stopped before the log reported the end of training."
        finish_event = Event("stop", message, last, details={"reason": "request"})
    builder.writer.commit_event(builder.error or finish_event)


@contextlib.contextmanager
def _create_parents(out: Path) -> Iterator[None]:
    """Create the parents of `out`, and remove those that are empty on exit."""
    created = [
        parent for parent in (out.absolute(), *out.absolute().parents) if not parent.exists()
    ]
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        problem = error.strerror or error
        raise InputError(f"Cannot write {out}: {problem}. Choose another directory.") from error
    finally:
        for parent in created:
            with contextlib.suppress(OSError):
                parent.rmdir()


@contextlib.contextmanager
def _claim_run(out: Path) -> Iterator[None]:
    """List `out` in the workbench, so that it can be stopped before the log has a step."""
    launch.register_follower(out)
    try:
        yield
    finally:
        for file in out.glob(f"{catalog.LAUNCH_RECORD}*"):
            file.unlink(missing_ok=True)


@contextlib.contextmanager
def _extract_inputs(
    paths: Sequence[Path], root: Path, aliases: dict[str, str]
) -> Iterator[list[Path]]:
    """Yield `paths` with archives extracted into `directory`.

    `aliases` maps them back for messages.
    """
    inputs = list(paths)
    for index, path in enumerate(paths):
        if path == STANDARD_INPUT:
            inputs[index] = root / str(index) / "stdin"
            inputs[index].parent.mkdir(parents=True)
            with inputs[index].open("wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
            aliases[str(inputs[index])] = "Standard input"
        elif member := archives.split_member_path(path):
            archive, inner_path = member
            directory = (root / str(index) / archive.name).absolute()
            archives.extract_archive(archive, directory)
            inputs[index], aliases[str(directory)] = directory / inner_path, str(archive)
    try:
        yield inputs
    except InputError as error:
        error.args = (apply_aliases(str(error), aliases),)
        raise
