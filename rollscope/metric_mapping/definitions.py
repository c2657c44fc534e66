"""The schema of a trainer's metric mapping. The built-in mappings are in `maps/`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import yaml

from rollscope.signals.definitions import SIGNALS

GENERIC = "generic"
_MAPS = Path(__file__).with_name("maps")
_NAME_LISTS = {
    *("also", "when_any", "plus", "minus", "may_include", "parts"),
    *("prefixes", "marks", "config_marks", "text_marks", "components", "ignore", "requires"),
}


class _Strict:
    # The importer validates users' mappings.
    __pydantic_config__: ClassVar = {"extra": "forbid"}


@dataclass(frozen=True)
class SourceSetting(_Strict):
    """A trainer's name for one Rollscope setting."""

    name: str
    also: Sequence[str] = ()
    """Settings that would override it, and so get the same value."""
    needs: dict[str, Any] = field(default_factory=dict)
    """Settings without which it has no effect."""
    when_any: Sequence[str] = ()
    """Settings or metrics, of which one must be enabled or logged for this entry to apply."""
    whole: bool = False
    """An older name that newer releases accept and ignore, so only a complete config selects it."""


@dataclass(frozen=True)
class SignalSource(_Strict):
    """A signal is (name + plus - minus) ** power * times * scale, of the same step's metrics."""

    name: str
    plus: Sequence[str] = ()
    minus: Sequence[str] = ()
    may_include: Sequence[str] = ()
    """Timings that some releases include in this one. Each is subtracted where it is included."""
    parts: Sequence[str] = ()
    """Timings that this one always includes, and that do not overlap."""
    times: str | None = None
    power: float = 1
    scale: float = 1
    when: str | None = None
    unless: str | None = None
    beside: str | None = None
    """A source that an earlier signal must be bound to for this entry to apply."""
    unless_zero: bool = False
    summed: bool = False
    """Whether the matching metrics are summed instead of averaged."""
    never: Sequence[str] = ()
    """Metrics that it must not match."""
    implies: dict[str, Any] = field(default_factory=dict)
    """The Rollscope settings to assume if the log has no config."""
    settings: dict[str, list[SourceSetting]] = field(default_factory=dict)


@dataclass(frozen=True)
class Condition(_Strict):
    """A variant of a trainer that logs another quantity under the same metric name."""

    config: Sequence[dict[str, Any]] = ()
    """The condition holds if the config has all values of one entry. An absent key is null."""
    negative: str | None = None
    """A metric that also satisfies the condition if it has a negative value."""


@dataclass(frozen=True)
class MetricMapping(_Strict):
    name: str | None = None
    """If None, the mapping applies to every trainer."""
    extends: str | None = None
    trainer: str | None = None
    """A saved mapping applies only to this trainer's logs."""
    requires: Sequence[str] = ()
    """A saved mapping applies only to logs that have all of these metrics."""
    conditions: dict[str, Condition] = field(default_factory=dict)
    """Named conditions, which a source's `when` and `unless` can use instead of a metric."""
    prefixes: Sequence[str] = ()
    marks: Sequence[str] = ()
    config_marks: Sequence[str] = ()
    text_marks: Sequence[str] = ()
    weight: float = 1
    update_axis: str | None = None
    """The prefix of metrics that are indexed by optimizer step instead of by batch."""
    components: Sequence[str] = ()
    ignore: Sequence[str] = ()
    """Metrics that map to no signal, unless this mapping names them itself."""
    signals: dict[str, list[SignalSource] | None] = field(default_factory=dict)
    slices: dict[str, list[SignalSource] | None] = field(default_factory=dict)
    """Signals by slice. A source has `{slice}` in `name`, and may use `plus`, `scale`, `never`."""
    slice_pattern: str | None = None
    """A regular expression that a slice's name must match. By default, one path segment."""
    settings: dict[str, list[SourceSetting]] = field(default_factory=dict)
    values: dict[str, dict[Any, Any]] = field(default_factory=dict)
    """For each Rollscope setting, the trainer's spelling of each value."""

    def match_names(self, pattern: str, names: Iterable[str]) -> list[str]:
        """Return the `names` matching `pattern`: `*` is one path segment and `**` any number."""
        return list(filter(compile_pattern(pattern, tuple(self.prefixes)).fullmatch, names))

    def merge_over(self, base: "MetricMapping") -> "MetricMapping":
        """Return this mapping merged over `base`.

        Its sources come first, and a null drops the base's.
        """
        inherited = {
            signal: sources and [replace(s, never=(*s.never, *self.ignore)) for s in sources]
            for signal, sources in base.signals.items()
        }
        signals = inherited | {
            signal: sources and [*sources, *(inherited.get(signal) or [])]
            for signal, sources in self.signals.items()
        }
        slices = base.slices | {
            signal: sources and [*sources, *(base.slices.get(signal) or [])]
            for signal, sources in self.slices.items()
        }
        concatenated_fields = (
            "prefixes",
            "marks",
            "config_marks",
            "text_marks",
            "components",
            "ignore",
        )
        update: dict[str, Any] = {
            name: (*getattr(self, name), *getattr(base, name)) for name in concatenated_fields
        }
        update |= {
            name: getattr(base, name) | getattr(self, name)
            for name in ("settings", "values", "conditions")
        }
        update |= {"name": self.name or base.name, "signals": signals, "slices": slices}
        update |= {"slice_pattern": self.slice_pattern or base.slice_pattern}
        update |= {"update_axis": self.update_axis or base.update_axis}
        return replace(self, **update, weight=max(self.weight, base.weight))


def expand_shorthands(tree: Any) -> Any:
    """Expand the YAML shorthands in `tree`: a single item for a list, and a name for an entry."""
    if not isinstance(tree, dict):
        return tree
    tree = {
        key: _wrap_in_list(value) if key in _NAME_LISTS else value for key, value in tree.items()
    }
    for key in ("signals", "slices", "settings"):
        if isinstance(tree.get(key), dict):
            tree[key] = {name: _expand_entries(value) for name, value in tree[key].items()}
    return tree


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def _expand_entries(value: Any) -> Any:
    if not isinstance(value := _wrap_in_list(value), list):
        return value
    return [
        expand_shorthands({"name": entry} if isinstance(entry, str) else entry) for entry in value
    ]


def register_mapping(mappings: dict[str, MetricMapping], mapping: MetricMapping) -> None:
    if mapping.name is None:
        mappings |= {name: mapping.merge_over(base) for name, base in mappings.items()}
    else:
        base = mappings.get(mapping.extends or mapping.name.lower())
        mappings[mapping.name.lower()] = mapping.merge_over(base) if base else mapping


@cache
def load_built_in_mappings() -> dict[str, MetricMapping]:
    mappings: dict[str, MetricMapping] = {}
    bases = [_MAPS / f"{name}.yaml" for name in (GENERIC, "verl", "trl")]
    for path in dict.fromkeys([*bases, *sorted(_MAPS.glob("*.yaml"))]):
        register_mapping(
            mappings, _build_mapping(expand_shorthands(yaml.safe_load(path.read_bytes())))
        )
        if path.stem == GENERIC:
            register_mapping(
                mappings, MetricMapping(signals={name: [SignalSource(name)] for name in SIGNALS})
            )
    return mappings


def _build_mapping(tree: dict[str, Any]) -> MetricMapping:
    def parse_settings(node: dict[str, Any]) -> dict[str, Any]:
        spellings = node.get("settings", {}).items()
        return node | {
            "settings": {key: [SourceSetting(**s) for s in options] for key, options in spellings}
        }

    tables = {
        key: {
            name: sources and [SignalSource(**parse_settings(source)) for source in sources]
            for name, sources in tree.get(key, {}).items()
        }
        for key in ("signals", "slices")
    }
    conditions = {name: Condition(**entry) for name, entry in tree.get("conditions", {}).items()}
    return MetricMapping(**parse_settings(tree | tables | {"conditions": conditions}))


@cache
def compile_pattern(pattern: str, prefixes: tuple[str, ...]) -> re.Pattern[str]:
    """Compile `pattern`. Exports write `_` for `/`, but `actor/*` must not match `actor_loss`."""
    accepts_underscore = not re.fullmatch(r"[^/]+/\*+", pattern)
    body = re.escape(pattern).replace(r"\ ", "_").replace("_", "[_ ]")
    body = body.replace("/", "(?: ?/ ?|_)" if accepts_underscore else " ?/ ?")
    body = body.replace(r"\*\*", ".*").replace(r"\*", "[^/]*")
    return re.compile(f"(?:{'|'.join(map(re.escape, prefixes))})?{body}", re.I)


@cache
def compile_slice_pattern(
    pattern: str, prefixes: tuple[str, ...], has_slash: bool
) -> re.Pattern[str]:
    """Compile `pattern` with a group for `{slice}`.

    Only a name without a slash may have `_` for `/`, or `x/format_reward` would be the reward of
    a slice `x/format`.
    """
    text = compile_pattern(pattern, prefixes).pattern.replace(r"\{slice\}", "(?P<slice>.+)")
    return re.compile(text.replace("(?: ?/ ?|_)", " ?/ ?") if has_slash else text, re.I)
