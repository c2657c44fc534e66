"""Conversion of rows to rollouts: verl's dumps, TRL's completions tables, and generic JSONL."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rollscope_core.readers.rows import TableRow
from workbench.importers import dump_layouts
from workbench.importers.dump_columns import ColumnParser, has_response, rename_fields
from workbench.importers.dump_episodes import EPISODE_KEY, Fields, merge_outputs
from workbench.importers.items import ImportedFile, ImportedRollout
from workbench.importers.number_parsing import CellParser, parse_step

_VERL_PADDING = re.compile(r"pad[0-9a-f]{32}(?:_\d+_\d+)?")
"""The `uid` of the synthetic rows with which verl fills a batch."""
_EVALUATION_DIRECTORY = re.compile(r"(val|validation|eval|evaluation)(?![a-z])", re.I)
_TRAINING_DIRECTORY = re.compile("train|rollout", re.I)
_STEP_IN_NAME = re.compile(r"(?:[a-z]+[-_=])*[a-z]*(\d{1,12})(?:\..*)?", re.I)
_STEP_DIRECTORY = re.compile(r"(?:^|/)(evals/)?step_(\d{1,12})/(eval/)?(?:[^/]+/){0,2}[^/]+$")
"""prime-rl keeps each step's traces in a directory."""
_VERL_KEY = re.compile(r"(.*)_(\d{1,9})_(\d{1,9})", re.S)
"""verl 0.9 ends a `uid` with the numbers of the rollout and of its output."""


def is_rollout(fields: Fields) -> bool:
    renamed_fields = rename_fields(dump_layouts.convert_layout(fields))
    return "prompt" in renamed_fields and has_response(renamed_fields)


def is_scored_rollout(fields: Fields, file: Path) -> bool:
    renamed_fields = rename_fields(dump_layouts.convert_layout(fields))
    has_step = "step" in renamed_fields or bool(_STEP_IN_NAME.fullmatch(file.name))
    return (
        is_rollout(fields)
        and has_step
        and not renamed_fields.keys().isdisjoint(("reward", "advantage"))
    )


def _is_verl_record(fields: Fields) -> bool:
    return fields.keys() >= {"input", "output", "score"}


def _is_verl_validation(fields: Fields, step: int) -> bool:
    """verl trains from step 1, and only its validation repeats the score as `reward`."""
    return _is_verl_record(fields) and (
        step == 0 or fields.get("reward", "absent") == fields["score"]
    )


def parse_rollouts(
    rows: Iterable[TableRow], input_file: ImportedFile, cells: CellParser | None
) -> Iterator[ImportedRollout]:
    """Yield the rollouts of `rows`. Older verl releases have the step only in the file name."""
    path = input_file.path.absolute()
    name_match = _STEP_IN_NAME.fullmatch(path.name)
    directory_match = _STEP_DIRECTORY.search(path.as_posix())
    path_step = name_match[1] if name_match else directory_match and directory_match[2]
    # AReaL's directories are by version.
    directory_name = path.parent.parent.name if path.parent.name.isdigit() else path.parent.name
    is_validation = any(map(_EVALUATION_DIRECTORY.match, (directory_name, path.name)))
    is_validation |= bool(directory_match and (directory_match[1] or directory_match[3]))
    kind = input_file.format.removesuffix("-rollouts")
    is_typed = input_file.format == "parquet"
    columns = ColumnParser(cells, input_file.options.slice_by)
    for location, fields in merge_outputs(_iterate_records(rows, input_file)):
        renamed_fields = rename_fields(fields)
        renamed_fields.pop(EPISODE_KEY, None)
        is_asynchronous = bool(renamed_fields.pop(dump_layouts.ASYNCHRONOUS, False))
        split = renamed_fields.pop("split", None) if is_asynchronous else None
        trl = "completion" in map(str.lower, fields)
        input_file.format = "trl-completions" if trl else f"{kind}-rollouts"
        raw_step = renamed_fields.pop("step", None)
        if raw_step is None:
            raw_step = path_step
        if raw_step is None and is_asynchronous:
            raw_step, input_file.notes["step"] = 1, "Episodes without a step are stored as step 1."
        if (step := parse_step(raw_step)) is None:
            input_file.report_skipped("rollouts with no step", location)
            continue
        evaluation = (
            is_validation
            or split == "eval"
            or (
                not _TRAINING_DIRECTORY.search(directory_name) and _is_verl_validation(fields, step)
            )
        )
        rollout = columns.build_rollout(fields, renamed_fields, f"{input_file.path}, {location}")
        needs_total = trl and rollout.get("reward") is None
        if needs_total and is_typed and isinstance(rollout["components"], dict):
            _move_integer_columns(rollout, fields)
        if isinstance(renamed_fields.get("prompt"), list):
            input_file.notes["prompts"] = (
                "The prompts are chat messages, and are stored without their template."
            )
        if evaluation:
            sign = "their file or directory name" if is_validation else "their trainer's fields"
            input_file.notes["evaluation"] = (
                f"Some rollouts are classified as validation, by {sign}."
            )
        yield ImportedRollout(
            step,
            rollout,
            location,
            evaluation,
            needs_total=needs_total,
            asynchronous=is_asynchronous,
        )


def _iterate_records(
    rows: Iterable[TableRow], input_file: ImportedFile
) -> Iterator[tuple[str, Fields]]:
    """Yield each record of `rows` in the standard layout, with its location."""
    episode_count, next_uid = 0, None
    for location, row in dump_layouts.align_areal_groups(rows, input_file.path):
        for fields in _split_records(row):
            uid = fields.get("uid")
            if not (_is_verl_record(fields) and isinstance(uid, str)):
                yield location, fields
            elif _VERL_PADDING.fullmatch(uid):
                input_file.report_skipped("rows with which verl pads a batch", location)
            elif match := _VERL_KEY.fullmatch(uid):
                episode_count += uid != next_uid
                next_uid = f"{match[1]}_{match[2]}_{int(match[3]) + 1}"
                yield location, fields | {"uid": match[1], EPISODE_KEY: episode_count}
            else:
                yield location, fields


def _move_integer_columns(rollout: Fields, fields: Fields) -> None:
    """TRL writes rewards as floats, so an integer or Boolean beside them is from `log_extra`."""
    components = rollout["components"]
    integers = {name: fields[name] for name in components if isinstance(fields.get(name), int)}
    if any(components[name] is not None for name in components.keys() - integers.keys()):
        rollout["components"] = {n: value for n, value in components.items() if n not in integers}
        rollout["metadata"] |= integers


def _split_records(fields: Fields) -> Iterator[Fields]:
    """ms-swift writes a step to a line, with a list in each field."""
    if not isinstance(fields.get("step"), list):
        yield dump_layouts.convert_layout(fields)
        return
    columns = {name: values for name, values in fields.items() if isinstance(values, list)}
    for row in zip(*columns.values(), strict=False):
        yield dict(zip(columns, row, strict=True))
