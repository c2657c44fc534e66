"""Conversion of table rows to items: wide or long metrics, W&B exports, or rollouts."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from rollscope import InputError
from rollscope_core.readers.rows import TableRow
from workbench.importers import samples
from workbench.importers.items import MAX_NAME, ImportedFile, Item, ScalarRecord, flatten_untrusted
from workbench.importers.number_parsing import CellParser, is_blank, parse_number, parse_step

# A tracker counts its own calls, so a trainer's step wins. Some trainers have two axes.
_TRAINER_AXES = (
    *("global_step/max_steps", "train/global_step", "eval/global_step"),
    *("train/step", "rollout/step", "eval/step"),
)
_AXES = (
    *("global_step", "step", "_step", "current_steps", "training/global_step", "train_step"),
    *("training_step", "steps", "iteration", "iter", "system/step", "system/global_step"),
)
_NO_METRICS = {"step", "global_step", "global_step/max_steps", "wall_time", "", "unnamed:_0"}
_NAME_COLUMNS = ("name", "metric", "tag", "key")
_RUN_COLUMNS = ("run", "run_name", "run_id", "dir_name", "seed")
_WRAPPERS = ("data/", "metrics/")
_EXPORTED = re.compile(r"(.+) - (\S[^ ]*?)(__MIN|__MAX)?")
_LOOKAHEAD = 200
_SORTED_VALUES = 1_000_000


def normalize_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def is_step_name(name: str) -> bool:
    return normalize_name(name) in (*_TRAINER_AXES, *_AXES)


def get_record_step(fields: dict[str, Any]) -> int | None:
    """Return the step of a standalone record."""
    names = {normalize_name(name): name for name in fields}
    return next(
        (parse_step(fields[names[a]]) for a in (*_TRAINER_AXES, *_AXES) if a in names), None
    )


class TableReader:
    """Reads `rows`, which yields only new rows on each iteration.

    With `cells`, values are spreadsheet text.
    """

    def __init__(
        self,
        input_file: ImportedFile,
        rows: Iterable[TableRow],
        *,
        cells: bool = False,
        grows: bool = False,
    ) -> None:
        self._input_file, self.rows, self._has_cells, self._grows = input_file, rows, cells, grows
        self._cells: CellParser | None = None
        self._layout: _TableLayout | None = None
        self.continues = False
        """The layout is inferred from the first rows, so a short table is reread as it grows."""

    def read(self) -> Iterator[Item]:
        rows: Iterator[TableRow] = iter(self.rows)
        if not self.continues:
            first = list(islice(rows, _LOOKAHEAD))
            self._choose_layout(first)
            rows = chain(first, rows)
        if self._layout is None:
            yield from samples.parse_rollouts(rows, self._input_file, self._cells)
        else:
            yield from _sort_by_step(
                filter(None, map(self._layout.parse_row, rows)), self._layout.long
            )

    def _choose_layout(self, first: list[TableRow]) -> None:
        self.continues = self._grows and len(first) == _LOOKAHEAD
        if self._has_cells:
            texts = (value for row in first for value in row.fields.values())
            self._cells = CellParser(texts, self._input_file.options.decimal)
        if not (first and samples.is_rollout(first[0].fields)):
            self._layout = _TableLayout(
                [_flatten_record(row.fields) for row in first], self._input_file, self._cells
            )


def _sort_by_step(records: Iterator[ScalarRecord], long: bool) -> Iterator[ScalarRecord]:
    early, size = [], 0
    for scalars in records:
        early.append(scalars)
        if (size := size + len(scalars.values)) > _SORTED_VALUES:
            break
    else:
        # No step repeats, so the table is sorted by another column and has no restart.
        keys = [(s.step or 0, long and tuple(s.values)) for s in early]
        if len(set(keys)) == len(keys) and all(s.step is not None for s in early):
            early.sort(key=lambda scalars: scalars.step or 0)
    yield from chain(early, records)


def _flatten_record(fields: dict[str, Any]) -> dict[str, Any]:
    """verl's file logger puts the metrics under `data`."""
    nested = [f"{name}/" for name, value in fields.items() if isinstance(value, dict)]
    if not nested:
        return fields
    wrapper = next((prefix for prefix in _WRAPPERS if prefix in nested), "")
    return {
        name.removeprefix(wrapper): value for name, value in flatten_untrusted(fields, "/").items()
    }


class _TableLayout:
    def __init__(
        self, first: list[dict[str, Any]], input_file: ImportedFile, cells: CellParser | None
    ) -> None:
        self._input_file, self._cells = input_file, cells
        names = {normalize_name(name): name for fields in first for name in fields}
        self._axes = [names[axis] for axis in _TRAINER_AXES if axis in names]
        self._axes = self._axes or [names[axis] for axis in _AXES if axis in names][:1]
        self._name = next((names[name] for name in _NAME_COLUMNS if name in names), None)
        self._value, self._single = names.get("value"), set(names) == {"wall_time", "step", "value"}
        self.long = bool(self._value and self._name)
        self._run = next((names[name] for name in _RUN_COLUMNS if name in names), None)
        if self._run and self._axes and len(first) > 1:
            counts = [
                len({str(fields.get(n)) for fields in first}) for n in (self._run, self._axes[0])
            ]
            self._run = None if min(counts) == len(first) else self._run  # A seed for each step.
        self._selected_run = input_file.options.select
        self._renamed = self._map_exported_names(list(names.values()))

    def parse_row(self, row: TableRow) -> ScalarRecord | None:
        fields, location = _flatten_record(row.fields), row.location
        if not self._is_selected(fields, location):
            return None
        raw_step = next(
            (fields[axis] for axis in self._axes if not is_blank(fields.get(axis))), None
        )
        step = parse_step(
            self._parse_number(raw_step, location) if self._cells and raw_step else raw_step
        )
        step = parse_step(raw_step) if step is None else step
        if step is None and (raw_step is not None or (self._axes and self._cells)):
            self._input_file.report_skipped("rows without an integer step", location)
            return None
        if self.long:
            fields = {str(fields.get(self._name or "")).strip(): fields.get(self._value or "")}
        values = {}
        for name, value in fields.items():
            if name not in self._renamed:
                self._renamed[name] = self._get_metric_name(name)
            if (metric_name := self._renamed[name]) and not is_blank(value):
                if (parsed := self._parse_number(value, location)) is None:
                    self._input_file.report_skipped(
                        f"non-numeric values of {metric_name}", location
                    )
                else:
                    values[metric_name] = parsed
        return (
            ScalarRecord(step, values, loose=step is None and bool(self._axes)) if values else None
        )

    def _parse_number(self, value: Any, location: str) -> float | None:
        if self._cells:
            return self._cells.parse_cell(value, f"{self._input_file.path}, {location}")
        return parse_number(value)

    def _get_metric_name(self, name: str) -> str | None:
        if self._single and name == self._value:
            # TensorBoard's download names the metric only in the file's name.
            stem = self._input_file.path.name.partition(".csv")[0].rpartition("-tag-")[2]
            spellings = [stem.replace("_", "/", 1), stem.replace("_", "/"), stem]
            return next(filter(self._input_file.options.mappings.is_known, spellings), stem)
        hidden = normalize_name(name) in _NO_METRICS or name.startswith("_") or name == self._run
        return None if hidden else name[:MAX_NAME].encode(errors="replace").decode()

    def _map_exported_names(self, names: list[str]) -> dict[str, str | None]:
        """A W&B chart's export has columns such as `run-7 - train/loss__MAX`."""
        others = [name for name in names if name not in self._axes]
        matches = [_EXPORTED.fullmatch(name[: 4 * MAX_NAME]) for name in others]
        if not (valid_matches := list(filter(None, matches))) or len(valid_matches) < len(others):
            return {}
        self._input_file.format = "wandb-csv"
        runs = list(dict.fromkeys(match[1] for match in valid_matches))
        requested = self._input_file.options.select or (runs[0] if len(runs) == 1 else None)
        if requested not in runs:
            raise InputError(
                f"{self._input_file.path} holds these runs: {', '.join(runs[:20])}. "
                "Choose one with --select NAME."
            )
        selected_matches = (m for m in valid_matches if m[1] == requested and not m[3])
        return dict.fromkeys(others) | {m[0]: self._get_metric_name(m[2]) for m in selected_matches}

    def _is_selected(self, fields: dict[str, Any], location: str) -> bool:
        if self._run is None or is_blank(fields.get(self._run)):
            return True
        run = str(fields[self._run]).strip()
        self._selected_run = self._selected_run or run
        if run != self._selected_run and not self._input_file.options.select:
            raise InputError(
                f"{self._input_file.path}, {location}: the column {self._run} names several runs "
                f"({self._selected_run[:60]} and {run[:60]} so far). Choose one with --select NAME."
            )
        return run == self._selected_run
