"""The items that readers produce, and the state of each input file."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from rollscope.trees import flatten_tree
from rollscope_core.readers.lines import InputFile
from workbench.importers.metric_mappings import MappingRegistry

MAX_STEP = 2**40
MAX_NAME = 200
_DEPTH = 12
_MAX_KEYS = 10_000
_MAX_REASONS = 30


class ScalarRecord(NamedTuple):
    step: int | None
    """None for the next record of a log that has no step numbers."""
    values: dict[str, float]
    loose: bool = False
    """Whether the record lacks a step while others have one, and so belongs to the latest step."""


class LogMessage(NamedTuple):
    kind: str
    text: str
    step: int | None = None
    details: dict[str, Any] | None = None
    signals: Mapping[str, float] = {}


class ConfigItem(NamedTuple):
    settings: dict[str, Any]
    """Flat, under the trainer's dotted keys."""


class ImportedRollout(NamedTuple):
    step: int
    rollout: dict[str, Any]
    """The rollout, in the format that `rollscope.Recorder` accepts."""
    location: str
    evaluation: bool = False
    rewritten: bool = False
    """Whether it is the first rollout of a dump that was rewritten."""
    printed: bool = False
    """Whether it is one of a few that a log prints, and so is not representative of its step."""
    needs_total: bool = False
    """Whether the table lacks a total reward, so that `components` are candidate terms of one."""
    asynchronous: bool = False
    """Whether the dump interleaves steps, so that an earlier step does not indicate a resume."""


class DumpRestart(NamedTuple):
    """A restart, which supersedes its split's rollouts before `position` from `step` onward."""

    evaluation: bool
    position: int
    step: int


Item = ScalarRecord | LogMessage | ConfigItem | ImportedRollout


class ItemReader(Protocol):
    """A reader of one file in one format."""

    @property
    def continues(self) -> bool:
        """Whether another `read` would give just what has been appended since."""
        ...

    def read(self) -> Iterator[Item]: ...


@dataclass(frozen=True)
class ImportOptions:
    mappings: MappingRegistry = field(default_factory=MappingRegistry)
    framework: str | None = None
    select: str | None = None
    """The name of the run to import, from a table of several."""
    appended: int | None = None
    """The number of the run to import, from 1, if several were appended to one file."""
    decimal: str | None = None
    slice_by: str | None = None
    """The column of the rollout dumps that holds the slice."""
    has_slices: bool = True
    """False if an earlier pass found too many values in the default slice column."""
    dump_restarts: tuple[DumpRestart, ...] = ()
    """The resumes that an earlier pass found in the rollout dumps."""
    progress: Callable[[int], object] = lambda count: None
    """Gets the bytes read since its last call."""


@dataclass
class ImportedFile(InputFile):
    """An input file, and its row of `imports`. Damaged content is skipped and counted."""

    options: ImportOptions = field(default_factory=ImportOptions)
    errors: str = "replace"
    format: str = "unknown"
    bytes_read: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    first_locations: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    """By topic, so that a later note replaces an earlier one."""
    first_step: int | None = None
    """The progress bar's position at the first record without a step number."""
    stride: int | None = None
    """The bar's increment between such records, or 0 if it varied."""
    unknown_names: list[str] = field(default_factory=list)
    """The names in the first line that has a step and values, but too few known metrics."""
    names: set[str] = field(default_factory=set)
    """The metric names in its first records."""

    def report_skipped(self, reason: str, location: str) -> None:
        if reason not in self.skipped and len(self.skipped) >= _MAX_REASONS:
            reason = "others"
        self.skipped[reason] += 1
        self.first_locations.setdefault(reason, location)

    def report_progress(self, position: int) -> None:
        self.options.progress(max(0, position - self.bytes_read))
        self.bytes_read = max(position, self.bytes_read)


def flatten_untrusted(tree: Mapping[Any, Any], separator: str) -> dict[str, Any]:
    """Flatten `tree` within limits on its depth and size."""
    return flatten_tree(tree, separator, max_depth=_DEPTH, max_keys=_MAX_KEYS)


def as_config(tree: Mapping[Any, Any]) -> ConfigItem:
    """Return `tree` as a flat `Config`, without W&B's `_wandb` and {"value": ...} wrappers."""

    def to_plain(value: Any, depth: int = 1) -> Any:
        if isinstance(value, list | tuple):
            return [to_plain(item, depth - 1) for item in value[:100]] if depth else "[...]"
        if isinstance(value, int) and value.bit_length() > 64:
            return None
        if value is None or isinstance(value, int | float):
            return value
        return "{...}" if isinstance(value, dict) else str(value)[:1000]

    def unwrap_value(value: Any) -> Any:
        is_wrapped = (
            isinstance(value, dict) and "value" in value and set(value) <= {"value", "desc"}
        )
        return value["value"] if is_wrapped else value

    settings = {key: unwrap_value(value) for key, value in tree.items() if key != "_wandb"}
    return ConfigItem(
        {key[:MAX_NAME]: to_plain(value) for key, value in flatten_untrusted(settings, ".").items()}
    )
