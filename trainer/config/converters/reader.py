"""Access to an external config's values, tracking how each key is converted."""

import json
import math
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rollscope import InputError
from trainer.config.interpolation import ABSENT, InterpolationResolver, UnresolvedError
from trainer.config.notes import ConfigNote
from trainer.config.trees import Tree, is_within, list_leaf_keys

_PLACEHOLDER = re.compile(r"path[_/-]to|^<.*>$|^/?your[_/-]|^null$", re.IGNORECASE)
_LOCAL = re.compile(r"^[/.~]|/.*/|\\|\.(jsonl?|parquet|[ct]sv|txt|gz)$")


class ExternalConfigReader:
    def __init__(self, format_name: str, tree: Tree, overrides: dict[str, Any]) -> None:
        self.format_name, self.tree, self.overrides = format_name, tree, overrides
        self.settings: dict[str, Any] = {}
        self.origins: dict[str, tuple[str, ...]] = {}
        self.notes: list[ConfigNote] = []
        self.errors: list[str] = []
        self.unhandled_keys = dict.fromkeys(list_leaf_keys(tree))
        """Source keys that have not been handled yet, in the file's order."""
        self.unrecognized_keys: set[str] = set()
        """Source keys that were reported only as part of a whole section."""
        self.defaults: dict[str, Any] = {}
        self._file_resolver = InterpolationResolver(tree)

    def has_key(self, key: str) -> bool:
        """Return whether the file sets `key`, even to null."""
        try:
            return self._file_resolver.resolve_key(key) is not ABSENT
        except UnresolvedError:
            return True

    def get_value(self, key: str) -> Any:
        value = InterpolationResolver(self.tree, self.defaults).resolve_key(key)
        return None if value is ABSENT else value

    def get_value_or_none(self, key: str) -> Any:
        """Like `get_value`, but return None if the value cannot be resolved."""
        try:
            return self.get_value(key)
        except UnresolvedError:
            return None

    def get_required(self, key: str) -> Any:
        if (value := self.get_value(key)) is None:
            raise InputError(f"{key} is not set. Add it to the file, or pass {key}=VALUE.")
        return value

    def get_float(self, key: str) -> float:
        value = self.get_required(key)
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"{key}={format_value(value)} is not a finite number. Correct it.")
        return number

    def get_int(self, key: str, minimum: int = 1) -> int:
        number = self.get_float(key)
        if number != int(number) or number < minimum:
            raise InputError(f"{key}={number:g} must be a whole number from {minimum}. Correct it.")
        return int(number)

    def get_bool(self, key: str) -> bool:
        value = self.get_value(key)
        if value not in (True, False, None):
            raise InputError(f"{key}={format_value(value)} must be true or false. Correct it.")
        return bool(value)

    def map_choice(self, key: str, options: Mapping[Any, Any], *rollscope_keys: str) -> Any:
        """Map the value of `key` through `options`.

        An unsupported value is an error, unless the user overrides one of `rollscope_keys`.
        """
        value = self.get_value(key)
        name = value.lower() if isinstance(value, str) else value
        if not isinstance(name, list | dict) and name in options:
            return options[name]
        listing = ", ".join(format_value(option) for option in options)
        self.reject_key(
            key, f"this has no equivalent in Rollscope. Use one of: {listing}", *rollscope_keys
        )
        return next(iter(options.values()))

    def get_setting(self, key: str) -> Any:
        return self.overrides.get(key, self.settings.get(key))

    def is_overridden(self, *rollscope_keys: str) -> bool:
        return any(key in self.overrides for key in rollscope_keys)

    def copy_setting(
        self, source_key: str, rollscope_key: str, convert: Callable[[str], Any] | None = None
    ) -> None:
        """Set `rollscope_key` to `convert(source_key)`, which is not called if it is overridden."""
        self.set_values(
            {
                rollscope_key: None
                if self.is_overridden(rollscope_key)
                else (convert or self.get_value)(source_key)
            },
            source_key,
        )

    def copy_settings(self, table: Mapping[str, str], under: str = "") -> None:
        for source_key, rollscope_key in table.items():
            self.copy_setting(under + source_key, rollscope_key)

    def copy_present_settings(self, table: Mapping[str, str]) -> None:
        """Copy only the keys of `table` that the file sets."""
        self.copy_settings(
            {
                source_key: rollscope_key
                for source_key, rollscope_key in table.items()
                if self.has_key(source_key)
            }
        )

    def copy_choice(self, source_key: str, rollscope_key: str, options: Mapping[Any, Any]) -> None:
        self.copy_setting(source_key, rollscope_key, lambda key: self.map_choice(key, options))

    def set_values(self, values: Mapping[str, Any], *source_keys: str) -> None:
        """Set `values` as derived from `source_keys`, or from upstream's code if there are none."""
        applied_values = {
            key: value for key, value in values.items() if not self.is_overridden(key)
        }
        if not applied_values:
            self.skip_keys(f"replaced by your {', '.join(values)}", *source_keys)
            return
        self.settings |= applied_values
        self.origins |= dict.fromkeys(applied_values, source_keys)
        source_text = (
            ", ".join(map(self.describe_key, source_keys)) or f"no key in {self.format_name}"
        )
        target_text = ", ".join(
            f"{key}={format_value(value)}" for key, value in applied_values.items()
        )
        self.notes.append(ConfigNote("mapped", f"{source_text} -> {target_text}"))

    def describe_key(self, key: str) -> str:
        """Return `key=value` for a note; mark `key` and its interpolation sources as handled."""
        references = InterpolationResolver(self.tree, self.defaults)
        self.mark_handled(key)
        try:
            value = references.resolve_key(key)
        except UnresolvedError:
            return key
        aliases = [
            alias for alias in dict.fromkeys(references.followed) if alias in self.unhandled_keys
        ]
        self.unhandled_keys = {leaf: None for leaf in self.unhandled_keys if leaf not in aliases}
        origin = f" (from {', '.join(aliases)})" if aliases and not isinstance(value, dict) else ""
        origin = origin if self.has_key(key) else " (default)"
        return f"{key}={format_value(None if value is ABSENT else value)}{origin}"

    def mark_handled(self, *keys: str) -> None:
        """Mark `keys`, their descendants and their interpolated ancestors as handled."""
        under = tuple(key + "." for key in keys)
        above = {key.rsplit(".", up)[0] for key in keys for up in range(key.count(".") + 1)}
        self.unhandled_keys = {
            k: None for k in self.unhandled_keys if k not in above and not k.startswith(under)
        }

    def skip_keys(self, reason: str, *patterns: str) -> None:
        """Report unhandled keys that match `patterns`, without values, which may be secrets."""
        names: list[str] = []
        for pattern in patterns:
            depth = pattern.count(".") + 1
            heads = dict.fromkeys(".".join(leaf.split(".")[:depth]) for leaf in self.unhandled_keys)
            matching_keys = [head for head in heads if fnmatchcase(head, pattern)]
            names += map(self._format_unhandled_section, matching_keys)
            self.mark_handled(*matching_keys)
        if names:
            self.notes.append(ConfigNote("not applied", f"{', '.join(names)}: {reason}."))

    def _format_unhandled_section(self, head: str) -> str:
        if head in self.unhandled_keys:
            return head
        inside = [leaf for leaf in list_leaf_keys(self.tree) if is_within(leaf, head)]
        self.unrecognized_keys.update(leaf for leaf in inside if leaf in self.unhandled_keys)
        return (
            f"{head}.*"
            if all(leaf in self.unhandled_keys for leaf in inside)
            else f"the rest of {head}"
        )

    def skip_key_table(self, table: Mapping[str, str]) -> None:
        for reason, patterns in table.items():
            self.skip_keys(reason, *patterns.split())

    def note_difference(self, text: str, *source_keys: str) -> None:
        subject = ", ".join(map(self.describe_key, source_keys))
        self.notes.append(ConfigNote("differs", f"{subject}: {text}" if subject else text))

    def note_missing(self, text: str, *supplied_by: str) -> None:
        if not any(self.overrides.get(key) is not None for key in supplied_by):
            self.notes.append(ConfigNote("missing", text))

    def reject_key(self, key: str, reason: str, *unless: str) -> None:
        """Record an error for `key`, unless the user overrides one of `unless`."""
        if self.is_overridden(*unless):
            self.skip_keys(f"replaced by your {', '.join(filter(self.is_overridden, unless))}", key)
        else:
            self.errors.append(f"{self.describe_key(key)}: {reason}.")

    def require_disabled(self, table: Mapping[str, tuple[Any, str]]) -> None:
        """Reject each unsupported feature of `table` that is not set to its disabling value."""
        for key, (neutral, feature) in table.items():
            value = self.get_value(key)
            if value is not None and value != neutral and (value or neutral):
                fix = f"'~{key}'" if isinstance(value, dict) else f"{key}={format_value(neutral)}"
                self.reject_key(
                    key, f"{feature} is not implemented. To train without it, pass {fix}"
                )
        self.skip_keys("at the default value, which has no effect", *table)

    def build_error(self, *extra_errors: str) -> InputError:
        reasons = dict.fromkeys([*self.errors, *extra_errors])
        listing = "".join(f"\n- {reason}" for reason in reasons)
        return InputError(f"This {self.format_name} config cannot run as written:{listing}")


def format_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{...}"
    if isinstance(value, float):
        return f"{value:.12g}"
    text = value if isinstance(value, str) and value else json.dumps(value, default=str)
    return text if len(text) <= 200 else text[:200] + "..."


def read_model(reader: ExternalConfigReader, key: str) -> None:
    if not reader.is_overridden("model.name") and not reader.get_value(key):
        reader.reject_key(key, "the model path is empty. Pass model.name=NAME")
        return
    reader.copy_setting(key, "model.name")
    note_if_absent(reader, "model.name", "model")


def read_tokenizer(reader: ExternalConfigReader, key: str, model_key: str) -> None:
    """Convert the tokenizer `key`, which is dropped if the user overrides the model."""
    model = reader.get_value_or_none(model_key)
    if reader.get_setting("model.name") != model or reader.get_value_or_none(key) in (
        model,
        None,
        "",
    ):
        reader.set_values({"model.tokenizer": None}, key)
    else:
        reader.copy_setting(key, "model.tokenizer")
        note_if_absent(reader, "model.tokenizer", "tokenizer")


def read_critic_model(reader: ExternalConfigReader, key: str, model_key: str) -> None:
    critic = str(reader.get_value_or_none(key) or "")
    policy = str(reader.get_value_or_none(model_key) or "")
    is_base = Path(policy).name.lower().startswith(Path(critic).name.lower())
    if critic in (policy, "") or (is_base and reader.get_setting("model.name") != policy):
        reader.set_values({"critic.model": None}, key)
    else:
        reader.copy_setting(key, "critic.model")
        note_if_absent(reader, "critic.model", "critic model")


def is_absent(name: str) -> bool:
    """Return whether `name` is a placeholder or a missing local path. Hub names are not checked."""
    try:
        return bool(_PLACEHOLDER.search(name) or _LOCAL.search(name)) and not (
            Path(name).expanduser().exists()
        )
    except (OSError, RuntimeError):
        return True


def note_if_absent(reader: ExternalConfigReader, rollscope_key: str, description: str) -> None:
    name = reader.settings.get(rollscope_key)
    if isinstance(name, str) and is_absent(name):
        reader.note_missing(
            f"The {description} '{name}' is a placeholder or does not exist. Set {rollscope_key}.",
            rollscope_key,
        )


def read_labels(reader: ExternalConfigReader, names: dict[str, str]) -> None:
    """Convert the W&B `names`. An unresolvable one is dropped, since it affects no result."""
    for source_key, rollscope_key in names.items():
        if reader.has_key(source_key) and (value := reader.get_value_or_none(source_key)):
            reader.set_values({rollscope_key: str(value)}, source_key)


def enable_offline_wandb(reader: ExternalConfigReader, key: str) -> None:
    reader.set_values({"wandb.mode": "offline"}, key)
    if not reader.is_overridden("wandb.mode"):
        reader.note_difference(
            "W&B logs stay on this machine. Set wandb.mode=online to upload them."
        )


def note_engine_choice(reader: ExternalConfigReader, extra_text: str = "") -> None:
    """Note the inference engine. vLLM is optional, so a file alone never enables it."""
    if reader.get_setting("sampling.backend") != "vllm":
        extra_text = " Pass sampling.backend=vllm for vLLM with the settings above." + extra_text
        reader.note_difference(f"Transformers generates the rollouts.{extra_text}")
    elif extra_text:
        reader.note_difference(extra_text.strip())
