"""A user's overrides of which metric is which signal, as a metric mapping."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from rollscope import InputError
from workbench.importers.metric_mappings import get_saved_maps_directory

CORRECTABLE = (
    *("reward", "eval_reward", "kl_token", "kl", "grad_norm", "entropy", "response_length"),
    *("truncated_fraction", "zero_advantage_fraction", "group_reward_std", "loss", "step_seconds"),
)


def as_map(read: Mapping[str, str], chosen: Mapping[str, str | None], earlier_map: str = "") -> str:
    """Return `earlier_map`, which gave `read`, plus the changes from `read` to `chosen`."""
    changed_sources = {signal: name for signal, name in chosen.items() if name != read.get(signal)}
    if not changed_sources:
        return earlier_map
    previous_mapping = yaml.safe_load(earlier_map) or {"signals": {}, "ignore": []}
    replaced_names = [
        name for signal in changed_sources if signal in read for name in read[signal].split(", ")
    ]
    signals = {
        signal: name
        for signal, name in (previous_mapping["signals"] | changed_sources).items()
        if name
    }
    reassigned_names = [name for name in changed_sources.values() if name in read.values()]
    ignored_names = list(
        dict.fromkeys([*previous_mapping["ignore"], *replaced_names, *reassigned_names])
    )
    return _dump_table({"signals": signals, "ignore": ignored_names})


def scope_map(text: str, trainer: str | None, metric_names: Sequence[str]) -> str:
    """Restrict a map to the logs of `trainer` that have the metrics which it chooses.

    A map that only removes signals is restricted to logs that have all of `metric_names`.
    """
    table = yaml.safe_load(text)
    required = list(dict.fromkeys(table["signals"].values() or metric_names))
    return _dump_table({"trainer": trainer, "requires": required} | table)


def save_mapping(text: str, name: str) -> Path:
    """Save the mapping `text` for later imports without overwriting a file; return its path."""
    directory = get_saved_maps_directory()
    paths = (directory / f"{name}{f'-{n}' if n > 1 else ''}.yaml" for n in range(1, 1000))
    path = next(path for path in paths if not path.exists())
    try:
        directory.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Download the map.") from error
    return path


def _dump_table(table: Mapping[str, object]) -> str:
    return yaml.safe_dump(table, allow_unicode=True, sort_keys=False)
