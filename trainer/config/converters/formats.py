"""Conversion of an external config: detect its format, apply overrides and report every key."""

import difflib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rollscope import InputError
from rollscope_core.formatting import format_list
from trainer.config.converters import areal, areal_keys, areal_legacy, ragen, ragen_keys, trlx
from trainer.config.converters.reader import ExternalConfigReader
from trainer.config.interpolation import InterpolationResolver
from trainer.config.notes import ConfigNote
from trainer.config.overrides import format_unknown_key_message, is_setting, parse_overrides
from trainer.config.schema import RunConfig
from trainer.config.trees import (
    Tree,
    expand_dotted_keys,
    is_within,
    list_leaf_keys,
    merge_trees,
    nest_under_key,
    remove_key,
)
from trainer.config.validation import build_modified_config

_LIMIT_KEYS = 3000
_ORDER = ("note", "mapped", "not applied", "differs", "missing")


class ConfigFormat(NamedTuple):
    name: str
    convert: Callable[[ExternalConfigReader], None]
    algorithm_sections: tuple[str, ...]
    """Key prefixes under which an unknown key is an error rather than a note."""


def detect_config_format(tree: Tree) -> ConfigFormat | None:
    """Return the external format of `tree`, or None for Rollscope's."""
    if tree.keys() & {"es_manager", "agent_proxy", "custom_envs"}:
        return ConfigFormat("RAGEN", ragen.convert_config, ragen_keys.ALGORITHM_SECTIONS)
    if "actor_rollout_ref" in tree:
        raise InputError(
            "This is a verl config with no RAGEN environment (es_manager). Pass RAGEN's entry "
            "file, such as _9_search.yaml, or start from a recipe."
        )
    if "tune_config" in tree:
        raise InputError("This is a trlX sweep, not a run. Pass the config that it varies.")
    if ("method" in tree and "train" in tree) or "model.model_path" in list_leaf_keys(tree):
        return ConfigFormat("trlX", trlx.convert_config, trlx.ALGORITHM_SECTIONS)
    if {"ppo", "actor"} <= tree.keys():
        return ConfigFormat("AReaL", areal_legacy.convert_config, areal_legacy.ALGORITHM_SECTIONS)
    if tree.keys() & {"gconfig", "allocation_mode", "trial_name", "train_dataset", "actor"}:
        return ConfigFormat("AReaL", areal.convert_config, areal_keys.ALGORITHM_SECTIONS)
    return None


def convert_external_config(
    config_format: ConfigFormat, tree: Tree, arguments: Sequence[str]
) -> tuple[RunConfig, list[ConfigNote]]:
    tree, overrides, added_keys = apply_arguments(tree, arguments)
    reader = ExternalConfigReader(config_format.name, tree, overrides)
    if len(reader.unhandled_keys) > _LIMIT_KEYS:
        raise InputError(f"The config holds more than {_LIMIT_KEYS:,} keys. Delete unused ones.")
    try:
        config_format.convert(reader)
    except InputError as error:
        raise reader.build_error(str(error)) from error
    return _finish_conversion(reader, config_format.algorithm_sections, added_keys)


def apply_arguments(tree: Tree, arguments: Sequence[str]) -> tuple[Tree, dict[str, Any], list[str]]:
    """Return the modified tree, the Rollscope overrides, and keys added without `+`."""
    native_arguments, added_keys = [], []
    for argument in arguments:
        key = argument.partition("=")[0].strip().lstrip("+~")
        present = any(is_within(leaf, key) for leaf in list_leaf_keys(tree))
        if argument.startswith("~"):
            if not present:
                raise InputError(f"'{argument}' removes a key that is not set. Check the name.")
            tree = remove_key(tree, key)
        elif is_setting(key) or "=" not in argument or not key:
            native_arguments.append(argument.lstrip("+"))
        else:
            value = _parse_value(argument)
            tree = merge_trees(_materialize_section(tree, key), nest_under_key(key, value))
            if not present and not argument.startswith("+"):
                added_keys.append(key)
    return tree, parse_overrides(native_arguments), added_keys


def _parse_value(argument: str) -> Any:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    key, _, text = argument.partition("=")
    if len(argument) > 10_000 or key.count(".") > 20 or text.count("[") + text.count("{") > 40:
        raise InputError(
            f"The argument for {key[:60]} is too long or too deep. Put it in the file."
        )
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException as error:
        if text.lstrip()[:1] not in ("[", "{", "'", '"'):
            return text  # Hydra's grammar rejects accents and `=` in an unquoted path.
        raise InputError(f"{key}: cannot read the value. Check its brackets and quotes.") from error
    if override.is_sweep_override():
        raise InputError(f"{key} is given several values. Give one, or write a list as [a,b].")
    value = override.value()
    return expand_dotted_keys(value) if isinstance(value, dict) else value


def _materialize_section(tree: Tree, key: str) -> Tree:
    """Copy a section that is a reference, so that changing one key keeps the others."""
    node, key_segments = tree, key.split(".")
    for depth, name in enumerate(key_segments[:-1], 1):
        node = node.get(name)
        section = ".".join(key_segments[:depth])
        if isinstance(node, str) and node.startswith("${"):
            return merge_trees(
                tree, nest_under_key(section, InterpolationResolver(tree).resolve_key(section))
            )
        if not isinstance(node, dict):
            break
    return tree


def _finish_conversion(
    reader: ExternalConfigReader, algorithm_sections: tuple[str, ...], added: list[str]
) -> tuple[RunConfig, list[ConfigNote]]:
    for key in added:
        _check_spelling(reader, key)
    if unknown := [key for key in reader.unhandled_keys if key.startswith(algorithm_sections)]:
        reader.errors.append(
            f"{_format_key_list(unknown)}: unknown, in a section that defines the "
            "algorithm. Correct the spelling; or, to train without a key, delete it or "
            f"pass '~{unknown[0]}'."
        )
    if reader.errors:
        raise reader.build_error()
    if reader.unhandled_keys:
        text = (
            f"{_format_key_list(list(reader.unhandled_keys))}: not known here, and outside "
            "the algorithm's sections."
        )
        reader.notes.append(ConfigNote("not applied", text))
    try:
        config, notes = build_modified_config(
            _apply_default_save_interval(reader), reader.overrides
        )
    except InputError as error:
        lines = [_append_source_keys(line, reader) for line in str(error).splitlines()]
        raise reader.build_error(*lines) from error
    return config, sorted(reader.notes + notes, key=lambda note: _ORDER.index(note.kind))


def _apply_default_save_interval(reader: ExternalConfigReader) -> dict[str, Any]:
    """Return the settings, with the default save interval if the file never saves."""
    interval_keys = [f"checkpoint.every_{unit}" for unit in ("steps", "epochs", "seconds")]
    if any(reader.get_setting(interval_key) for interval_key in interval_keys):
        return reader.settings
    return {key: value for key, value in reader.settings.items() if key not in interval_keys}


def _check_spelling(reader: ExternalConfigReader, key: str) -> None:
    """Raise if `key`, which an argument added without `+`, is unknown to `reader`."""
    section, _, name = key.rpartition(".")
    known_keys = {
        other.rpartition(".") for other in (*list_leaf_keys(reader.tree), *reader.defaults)
    }
    section_keys = [other for parent, _, other in known_keys if parent == section and other != name]
    close = difflib.get_close_matches(name, section_keys, n=1, cutoff=0.85)
    if any(is_within(leaf, key) for leaf in reader.unhandled_keys) or (
        close and key in reader.unrecognized_keys
    ):
        suggested_key = f"{section}.{close[0]}".lstrip(".") if close else None
        message = (
            f"Unknown setting '{key}'. Did you mean {suggested_key}?" if suggested_key else None
        )
        raise InputError(
            f"{message or format_unknown_key_message(key)} To add a key to the "
            f"{reader.format_name} file, write +{key}=VALUE."
        )


def _format_key_list(keys: list[str]) -> str:
    return format_list(keys, 60)


def _append_source_keys(line: str, reader: ExternalConfigReader) -> str:
    rollscope_key = re.split(r"[= ]", line, maxsplit=1)[0]
    source_keys = reader.origins.get(rollscope_key)
    return f"{line} It comes from {', '.join(source_keys)}." if source_keys else line
