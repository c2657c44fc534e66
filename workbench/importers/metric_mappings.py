"""The built-in and user-defined metric mappings, and detection of the one that fits a log."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import platformdirs
import yaml
from pydantic import TypeAdapter, ValidationError

from rollscope import InputError
from rollscope.metric_mapping import name_inference
from rollscope.metric_mapping.definitions import (
    GENERIC,
    MetricMapping,
    compile_pattern,
    expand_shorthands,
    load_built_in_mappings,
    register_mapping,
)
from rollscope.signals.definitions import SIGNALS, is_signal
from rollscope_core.readers.text import read_text

_LIMIT_BYTES = 2**20


def get_saved_maps_directory() -> Path:
    return platformdirs.user_config_path("rollscope") / "maps"


def list_saved_maps() -> list[Path]:
    return sorted(get_saved_maps_directory().glob("*.yaml"))


class MappingRegistry:
    def __init__(self, extra: Sequence[Path] = ()) -> None:
        self.by_name = dict(load_built_in_mappings())
        """Includes every user mapping. `resolve_mapping` applies only those that fit a log."""
        self._saved = {path: _load_and_register(self.by_name, path) for path in list_saved_maps()}
        self._extra = tables = [_load_and_register(self.by_name, path) for path in extra]
        self.update_axes = tuple({d.update_axis for d in self.by_name.values() if d.update_axis})
        sources = (
            s
            for table in tables
            for signal_sources in table.signals.values()
            for s in signal_sources or []
        )
        self.requested_names = list(dict.fromkeys(source.name for source in sources))
        """The metrics that the `extra` tables name."""
        self._known = re.compile(
            "|".join(
                compile_pattern(source.name, tuple(mapping.prefixes)).pattern
                for mapping in self.by_name.values()
                for signal, sources in mapping.signals.items()
                for source in sources or []
                if not signal.startswith("eval_")
            ),
            re.I,
        )
        user_tables = (*self._saved.values(), *tables)
        self._user_names = [name for table in user_tables for name in _list_source_names(table)]
        self.is_known = lru_cache(maxsize=2**14)(self._is_signal)
        """Whether some trainer logs a training signal under this name."""

    def _is_signal(self, name: str) -> bool:
        return bool(
            self._known.fullmatch(name)
            or name_inference.infer_signals([name]).keys() - {"eval_reward"}
        )

    def is_user_mapped(self, names: Collection[str]) -> bool:
        """Whether one of the user's tables names one of these metrics."""
        return any(
            self.by_name[GENERIC].match_names(pattern, names) for pattern in self._user_names
        )

    def get_mapping(self, name: str) -> MetricMapping:
        if name.lower() not in self.by_name:
            raise InputError(
                f"'{name}' is not a known trainer. Use one of: {', '.join(self.by_name)}."
            )
        return self.by_name[name.lower()]

    def resolve_mapping(
        self, trainer: str, names: Collection[str]
    ) -> tuple[MetricMapping, list[Path]]:
        """Return the trainer's table for a log with these metrics, and the saved tables in it."""
        trainer_table, trainer = self.get_mapping(trainer), trainer.lower()
        mappings, applied_tables = dict(load_built_in_mappings()), []
        for path, table in self._saved.items():
            if table.name:
                register_mapping(mappings, table)
                applied_tables += (
                    [path] if table.name.lower() in (trainer, trainer_table.extends) else []
                )
            elif scoped_table := _scope_table(table, trainer_table, names):
                register_mapping(mappings, scoped_table)
                patterns = [*_list_source_names(scoped_table), *scoped_table.ignore]
                applied_tables += (
                    [path] if any(trainer_table.match_names(p, names) for p in patterns) else []
                )
        for table in self._extra:
            register_mapping(mappings, table)
        return mappings[trainer], applied_tables

    def detect_mapping(
        self, names: Collection[str], keys: Collection[str] = (), text: str = ""
    ) -> MetricMapping:
        """Detect the trainer from metric `names`, then config `keys`, then traceback `text`."""

        def score_mapping(mapping: MetricMapping) -> tuple[float, int, int]:
            marker_count = sum(bool(mapping.match_names(mark, names)) for mark in mapping.marks)
            # A single common name, such as epoch, does not identify a trainer.
            is_distinctive = marker_count > 1 or any(
                "/" in m and mapping.match_names(m, names) for m in mapping.marks
            )
            return (
                mapping.weight * marker_count * is_distinctive,
                sum(bool(mapping.match_names(mark, keys)) for mark in mapping.config_marks),
                sum(bool(re.search(mark, text)) for mark in mapping.text_marks) * (not names),
            )

        return max(
            self.by_name.values(), key=score_mapping
        )  # Ties go to the first: generic, or a base.


def _list_source_names(table: MetricMapping) -> list[str]:
    return [source.name for sources in table.signals.values() for source in sources or []]


def _scope_table(
    table: MetricMapping, trainer: MetricMapping, names: Collection[str]
) -> MetricMapping | None:
    """Return the part of a saved table that applies to a log.

    A table without a scope may remove a signal's source only if the log has all of its
    replacements; or, if it names none, only from the log of an unknown trainer.
    """
    if table.trainer or table.requires:
        is_same_trainer = table.trainer in (None, trainer.name)
        has_metrics = all(trainer.match_names(name, names) for name in table.requires)
        return table if is_same_trainer and has_metrics else None
    present = [bool(trainer.match_names(name, names)) for name in _list_source_names(table)]
    if all(present) and (present or trainer.name == GENERIC):
        return table
    signals = {signal: sources for signal, sources in table.signals.items() if sources}
    return replace(table, ignore=(), signals=signals)


def _load_and_register(mappings: dict[str, MetricMapping], path: Path) -> MetricMapping:
    mapping = _read_mapping(path)
    if mapping.extends and mapping.extends not in mappings:
        raise InputError(f"{path}: `extends` must be one of {', '.join(mappings)}.")
    register_mapping(mappings, mapping)
    return mapping


def _read_mapping(path: Path) -> MetricMapping:
    advice = "docs/importing.md shows the format of a metric mapping."
    try:
        tree = expand_shorthands(yaml.safe_load(read_text(path, limit_bytes=_LIMIT_BYTES)))
        mapping = TypeAdapter(MetricMapping).validate_python(tree)
        for pattern in (*mapping.components, *mapping.text_marks, mapping.slice_pattern or ""):
            re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"{path}: {error.pattern!r} is not a valid regular expression ({error})."
        ) from error
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"])) or "the top level"
        raise InputError(f"{path}, at {location}: {first['msg']}. {advice}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML ({str(error)[:200]}). {advice}") from error
    if mapping.name == "rollscope":
        raise InputError(f"{path}: the name rollscope is reserved. Choose another.")
    if unknown := [name for name in (*mapping.signals, *mapping.slices) if not is_signal(name)]:
        raise InputError(
            f"{path}: '{unknown[0]}' is not a signal. Use one of: {', '.join(SIGNALS)}."
        )
    for source in (source for sources in mapping.slices.values() for source in sources or []):
        if source.name.count("{slice}") != 1:
            raise InputError(f"{path}: '{source.name}' under `slices` must have {{slice}} once.")
    return mapping
