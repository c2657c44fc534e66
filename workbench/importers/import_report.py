"""The report of an import: what it read, skipped and assumed, or why it failed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollscope import InputError, run_directory
from rollscope.dataset_rows import describe_slice_overflow
from rollscope.metric_mapping.definitions import GENERIC
from rollscope.spool.encoding import encode_rows
from rollscope_core.formatting import format_list
from workbench.importers.items import ImportedFile
from workbench.importers.run_builder import RunBuilder
from workbench.render.formats import format_count

_RL_SIGNALS = {"reward", "policy_loss", "clip_fraction", "kl", "kl_token"}
_MAX_NOTES, _MAX_LISTED_NAMES = 20, 8
METRIC_NAMES_VARIABLE = "ROLLSCOPE_METRIC_NAMES_FILE"
"""The file in which a refused import lists the log's unknown names, for the Import page."""


class NotATrainingLogError(InputError):
    """`metric_names` are the unknown names in the log, which a mapping could identify."""

    def __init__(self, message: str, metric_names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.metric_names = list(dict.fromkeys(metric_names))


@dataclass(frozen=True)
class ImportSummary:
    headline: str
    notes: list[str]
    signals: dict[str, str]
    """The source metric of each signal."""

    def __str__(self) -> str:
        return "\n".join([self.headline, *(f"- {note}" for note in self.notes)])


def build_summary(builder: RunBuilder) -> ImportSummary:
    input_files = builder.input_files
    mapper, formats = builder.mapper, ", ".join(dict.fromkeys(r.format for r in input_files))
    steps = f" ({min(builder.steps)} to {max(builder.steps)})" if builder.steps else ""
    headline = (
        f"Read {mapper.mapping.name} ({formats}): "
        f"{format_count(len(builder.steps), 'step')}{steps}, "
    )
    headline += (
        f"{format_count(len(builder.history.names), 'metric')}, {len(mapper.sources)} of them "
        "mapped to signals"
    )
    headline += f", {format_count(builder.samples.count, 'rollout')}." if builder.samples else "."
    file_notes = dict.fromkeys(
        note for input_file in input_files for note in _list_file_notes(input_file)
    )
    notes = [
        *list_assumptions(builder),
        *builder.restarts[:_MAX_NOTES],
        *list(file_notes)[:_MAX_NOTES],
    ]
    return ImportSummary(headline, notes, mapper.sources)


def list_assumptions(builder: RunBuilder) -> Iterator[str]:
    history, sources, dialect = builder.history, builder.mapper.sources, builder.mapper.mapping
    yield from builder.notes
    yield from _list_slice_notes(builder)
    if len(lengths := builder.runs.lengths) > 1:
        sizes = ", ".join(map(str, lengths[:20]))
        selected_run_number = builder.runs.chosen or len(lengths)
        yield (
            f"The log contains {len(lengths)} runs, of {sizes} steps. This is number "
            f"{selected_run_number}. To import another, give its number, as in --select "
            f"'#{2 if selected_run_number == 1 else 1}'."
        )
    if history.counted:
        yield "The records have no step numbers, so they are counted from 1."
    if (axis := builder.update_axis) and (axis.updates_per_batch or 1) > 1:
        yield (
            f"{axis.prefix}* counts optimizer steps, {axis.updates_per_batch} per batch. Signals "
            "are by batch, with the largest gradient norm and the mean of other metrics."
        )
    for path in builder.saved_mappings:
        yield (
            f"The saved mapping {path} was applied. To stop that, delete the file, or remove it on "
            "the Import page."
        )
    if inferred_signals := builder.mapper.inferred:
        pairs = ", ".join(f"{name} is {signal}" for signal, name in inferred_signals.items())
        yield f"Inferred from metric names: {pairs}. If that is wrong, map them with --map."
    if "kl" in sources and "kl" not in inferred_signals and dialect.name == GENERIC:
        yield (
            "kl is interpreted as k1 summed over each response. If it is a token mean, name it "
            "kl_token."
        )
    for name in builder.options.mappings.requested_names:
        if history.begun and not dialect.match_names(name, history.names):
            yield f"Your metric mapping names {name}, but the log has no such metric."
    if history.begun and not builder.samples and _RL_SIGNALS.isdisjoint(sources):
        yield (
            "No reward was found, so this may not be reinforcement learning. If it is, name the "
            "reward's metric with --map."
        )


def describe_missing_slices(builder: RunBuilder) -> str | None:
    """Return a message if `--slice-by` selected no slice."""
    if builder.options.slice_by and not builder.samples:
        return "--slice-by names a column of the rollout dumps, but no rollouts were found."
    return builder.samples.dataset.describe_missing_slices()


def _list_slice_notes(builder: RunBuilder) -> Iterator[str]:
    dataset = builder.samples.dataset
    for names, origin in ((dataset.slices, "rollouts"), (builder.logged_slices, "metric names")):
        if names:
            listed_names = format_list(sorted(names), _MAX_LISTED_NAMES)
            yield f"Found {format_count(len(names), 'slice')} in the {origin}: {listed_names}."
    if not dataset.has_slices:
        yield f"No slices were kept. {describe_slice_overflow(None)} Name it with --slice-by."
    if dataset.varying_columns:
        listed_names = format_list(sorted(dataset.varying_columns), _MAX_LISTED_NAMES)
        yield f"Not stored as dataset columns, since they differ within a group: {listed_names}."


def record_imports(builder: RunBuilder) -> None:
    """Add a row to `imports` for each file that is new, or has new skipped records."""
    writer, rows = builder.writer, []
    for index, input_file in enumerate(builder.input_files):
        state = {*input_file.skipped, *(() if index else builder.mapper.sources)}
        if builder.recorded.get(input_file.path) == state:
            continue
        builder.recorded[input_file.path] = state
        skipped_items = [
            {"what": what, "count": count, "first": input_file.first_locations[what]}
            for what, count in input_file.skipped.items()
        ]
        details: dict[str, Any] = {
            "skipped": skipped_items,
            "notes": list(input_file.notes.values()),
        }
        if not index:  # The first file's row also holds the run-level report.
            details["signals"] = builder.mapper.sources
            details["notes"] += list_assumptions(builder)
        name = builder.restore_names(str(input_file.path)).encode(errors="replace").decode()
        rows.append(vars(input_file) | {"path": name, "details": details})
    if writer and rows:
        table = encode_rows(
            "imports", rows, framework=builder.mapper.mapping.name, attempt=writer.attempt
        )
        writer.commit_rows({"imports": table})


def check_one_trainer(builder: RunBuilder) -> None:
    """Raise `InputError` if the files were written by different trainers."""
    files = {}
    if not builder.options.framework:
        for input_file in (file for file in builder.input_files if file.names):
            dialect = builder.options.mappings.detect_mapping(input_file.names)
            if GENERIC not in (dialect.name, dialect.extends):
                files.setdefault(
                    (dialect.extends or dialect.name or "").removesuffix("-ppo"), input_file
                )
    if len(files) > 1:
        (first_trainer, first), (second_trainer, second), *_ = files.items()
        raise InputError(
            f"{first.path} was written by {first_trainer} and {second.path} by "
            f"{second_trainer}, so they are not one run. Import each separately."
        )


def build_not_a_log_error(paths: Sequence[Path], builder: RunBuilder) -> NotATrainingLogError:
    input_files = builder.input_files
    skipped_items = [what for input_file in input_files for what in input_file.skipped]
    unknown = [name for input_file in input_files for name in input_file.unknown_names]
    if names := builder.history.names:
        reason = f"it has no step column and no known metric, only {', '.join(names[:5])}"
    elif names := unknown:
        reason = f"it has too few known metrics, among {', '.join(names[:5])}"
    elif input_files and all(input_file.format == "config" for input_file in input_files):
        reason = "it holds settings, and no metrics"
    elif skipped_items:
        reason = f"nothing was left after skipping {skipped_items[0]}"
    else:
        selected = input_files and input_files[0].options.select
        reason = "no metrics or rollouts were found" + (f" for '{selected}'" if selected else "")
    no_run = f"has no {run_directory.STORE}, and " if len(paths) == 1 and paths[0].is_dir() else ""
    mapping = " If those are its metrics, map them to signals with --map." if names else ""
    return NotATrainingLogError(
        f"{', '.join(map(str, paths[:3]))} {no_run}is not a training log: {reason}. "
        "Give a trainer's console output, its TensorBoard or W&B files, or a table of "
        f"metrics by step.{mapping}",
        names,
    )


def _list_file_notes(input_file: ImportedFile) -> Iterator[str]:
    yield from input_file.notes.values()
    for what, count in input_file.skipped.items():
        first = f"{input_file.path.name}, {input_file.first_locations[what]}"
        yield f"Skipped {what}: {count:,}, first in {first}."
