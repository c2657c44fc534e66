"""Dotted keys: listing, parsing `key=value`, applying, validating and comparing."""

import contextlib
import copy
import difflib
import json
import re
import types
import typing
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from rollscope import InputError
from rollscope.secrets import redact_tree
from rollscope.trees import flatten_tree
from rollscope_core.mixture_keys import get_base_key, split_mixture_key
from trainer.config.file_parser import parse_text
from trainer.config.migrations import migrate_config
from trainer.config.mixture_settings import OVERRIDABLE_KEYS, MixtureEntry
from trainer.config.schema import RunConfig

_OPEN_SECTION = "task.options"


@cache
def get_setting_fields() -> dict[str, FieldInfo]:
    """Return every setting's field by dotted key, in schema order."""

    def iterate_fields(model: type[BaseModel], prefix: str) -> Iterable[tuple[str, FieldInfo]]:
        for name, field in model.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
                yield from iterate_fields(field.annotation, f"{prefix}{name}.")
            elif name != "mixture":
                yield prefix + name, field

    return dict(iterate_fields(RunConfig, ""))


def find_setting_field(key: str) -> FieldInfo | None:
    """Return the field of `key`, which may belong to a dataset of the mixture."""
    prefix, base_key = split_mixture_key(key)
    if prefix and base_key == "weight":
        return MixtureEntry.model_fields["weight"]
    return (
        None if prefix and base_key not in OVERRIDABLE_KEYS else get_setting_fields().get(base_key)
    )


def is_setting(key: str) -> bool:
    return bool(find_setting_field(key)) or get_base_key(key).startswith(_OPEN_SECTION + ".")


def flatten_config(nested: Mapping[str, Any]) -> dict[str, Any]:
    names = mixture if isinstance(mixture := nested.get("mixture"), Mapping) else ()
    prefixes = ["", *(f"mixture.{name}." for name in names)]
    return flatten_tree(nested, opaque_keys={prefix + _OPEN_SECTION for prefix in prefixes})


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Read `key=value` arguments. Values are YAML, except that text settings stay text."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        key = key.strip()
        if not equals or not key:
            raise InputError(f"'{argument}' is not a setting. Write key=value, as in steps=20.")
        if not is_setting(key):
            raise InputError(format_unknown_key_message(key))
        overrides[key] = parse_value(key, text)
    return overrides


def parse_value(key: str, text: str) -> Any:
    if text.strip() in ("null", "None", "~"):
        return None
    field = find_setting_field(key)
    if field and _takes_text(field.annotation):
        return text
    if not text.strip():
        raise InputError(f"{key} has no value. Write {key}=VALUE, or {key}=null to unset it.")
    if field and typing.get_origin(field.annotation) is tuple and not text.lstrip().startswith("["):
        return [text]
    for number_type in (int, float):  # YAML 1.1 would read 010 as octal, and 1e-5 as text.
        with contextlib.suppress(ValueError):
            return number_type(text)
    try:
        return parse_text(text)
    except (yaml.YAMLError, RecursionError, ValueError, LookupError, AttributeError) as error:
        raise InputError(
            f"{key}: cannot read the value {text[:80]!r}. Check its brackets and quotes."
        ) from error


def format_override(key: str, value: Any) -> str:
    """Return the argument that `parse_overrides` parses as `key` with `value`."""
    return f"{key}={value if isinstance(value, str) else json.dumps(value)}"


def _takes_text(annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_takes_text(argument) for argument in arguments)
    if origin is typing.Annotated:
        return _takes_text(arguments[0])
    return annotation is str or origin is typing.Literal


def build_config(base: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """Validate `base`, whose keys may be nested or dotted, with the overrides on top."""
    nested: dict[str, Any] = {}
    overrides = overrides or {}
    # Otherwise the base's steps would take precedence.
    if overrides.get("data.epochs") is not None:
        overrides = {"steps": None, **overrides}
    base = migrate_config(flatten_config(base))
    for key, value in [*base.items(), *overrides.items()]:
        if not is_setting(key):
            if value is None and (
                key == "mixture" or _list_section_keys(key)
            ):  # A section heading with nothing under it.
                continue
            raise InputError(format_unknown_key_message(key))
        prefix, base_key = split_mixture_key(key)
        is_option = base_key.startswith(_OPEN_SECTION)
        *sections, name = key.split(".", prefix.count(".") + 2 if is_option else -1)
        node = nested
        for section in sections:
            if not isinstance(node.get(section), dict):
                node[section] = {}
            node = node[section]
        node[name] = copy.deepcopy(value)
    try:
        return RunConfig.model_validate(nested)
    except ValidationError as error:
        raise InputError(_format_validation_error(error)) from error


def format_unknown_key_message(key: str) -> str:
    if key.partition(".")[0] == "mixture":
        return (
            f"'{key}' is not a setting of a mixture. Write mixture.NAME.KEY, where NAME has no "
            f"dot, and KEY is weight or one of: {', '.join(OVERRIDABLE_KEYS)}."
        )
    if section_keys := _list_section_keys(key):
        return f"'{key}' is a section, not a setting. Set one of: {', '.join(section_keys)}."
    key_as_lr = key.lower().replace("learning_rate", "lr")
    same_name = [
        candidate
        for candidate in get_setting_fields()
        if candidate.endswith("." + key_as_lr.split(".")[-1])
    ]
    close = (
        difflib.get_close_matches(key_as_lr, get_setting_fields(), n=1, cutoff=0.75)
        or same_name[:3]
    )
    hint = f"Did you mean {' or '.join(close)}?" if close else "docs/config.md lists every setting."
    return f"Unknown setting '{key}'. {hint}"


def _list_section_keys(section: str) -> list[str]:
    return [key for key in get_setting_fields() if key.startswith(section + ".")]


def _format_validation_error(error: ValidationError) -> str:
    lines = []
    for problem in error.errors():
        key = ".".join(segment for segment in problem["loc"] if isinstance(segment, str))
        message = problem["msg"].removeprefix("Value error, ")
        if is_setting(key) or key.startswith("mixture."):
            message = message.replace("Input should", "the value should")
            message = f"{key}={str(problem['input'])[:80]}: {message}"
            if re.search(r"[,;][\w.]+=", str(problem["input"])):
                message += ". Separate settings with spaces"
        lines.append(message + ".")
    return "\n".join(lines)


def diff_configs(old: RunConfig, new: RunConfig) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each setting that differs.

    Secrets are redacted first, as in a stored config, so providing one again is not a change.
    """
    before, after = flatten_config(old.to_dict()), flatten_config(new.to_dict())
    pairs = {
        key: (redact_tree(before.get(key), key), redact_tree(after.get(key), key))
        for key in before | after
        if before.get(key) != after.get(key)
    }
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
