"""From a recipe name or a config file, plus `key=value` arguments, to a valid config."""

import difflib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from rollscope import InputError
from rollscope_core.mixture_keys import get_base_key
from trainer.config.converters.formats import convert_external_config, detect_config_format
from trainer.config.file_parser import read_config
from trainer.config.interpolation import InterpolationResolver, UnresolvedError
from trainer.config.notes import ConfigNote, ResolvedConfig
from trainer.config.overrides import flatten_config, get_setting_fields, parse_overrides
from trainer.config.schema import RunConfig
from trainer.config.trees import Tree, merge_trees, nest_under_key
from trainer.config.validation import (
    build_modified_config,
    build_new_config,
    collect_config_warnings,
)

DEFAULT_RECIPE = "sentiment-ppo"
_RECIPES = Path(__file__).parent.parent / "recipes"
# In these, a `${...}` that names no setting is the user's own text.
_FREE_TEXT = ("data.template", "data.system_prompt", "task.options")
_REWARD_KEYS = ("task.name", "reward.function", "reward.model")


def list_recipe_names() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.yaml"))


def resolve_config(source: str | None, arguments: Sequence[str] = ()) -> ResolvedConfig:
    """Load a recipe or a Rollscope, trlX, AReaL or RAGEN config, and apply `arguments`."""
    try:
        path = _find_config_path(source or DEFAULT_RECIPE)
        tree, notes = read_config(path), []
        if isinstance(tree.get("defaults"), list):
            from trainer.config.composition import compose_config  # Hydra is slow to import.

            tree, notes = compose_config(path)
    except OSError as error:
        raise InputError(f"Cannot read the config: {error.strerror}. Check its path.") from error
    if not tree:
        raise InputError(
            f"{path} holds no settings. Add some, or name a recipe. {_format_recipe_list()}"
        )
    if config_format := detect_config_format(tree):
        config, translation_notes = convert_external_config(config_format, tree, arguments)
        notes += translation_notes
    else:
        _check_native_format(tree, path)
        explicit_keys = () if path.parent == _RECIPES else flatten_config(tree)
        config, default_notes = _build_native_config(
            _merge_with_recipe(tree), parse_overrides(arguments), explicit_keys
        )
        notes += default_notes
    name = Path(path.name.removesuffix(".gz")).stem
    return ResolvedConfig(
        config, notes + collect_config_warnings(config), name, is_external=config_format is not None
    )


def _find_config_path(source: str) -> Path:
    if source in list_recipe_names():
        return _RECIPES / f"{source}.yaml"
    path = Path(source).expanduser()
    if path.exists():
        return path
    raise InputError(f"'{source}' is neither a recipe nor a file. {_suggest_recipe(source)}")


def _suggest_recipe(name: str) -> str:
    close = difflib.get_close_matches(name, list_recipe_names(), n=1)
    return f"Did you mean {close[0]}?" if close else _format_recipe_list()


def _format_recipe_list() -> str:
    return f"Recipes: {', '.join(list_recipe_names())}."


def _check_native_format(tree: Tree, path: Path) -> None:
    unknown_keys = [key for key in tree if key != "recipe" and key not in RunConfig.model_fields]
    if len(unknown_keys) > max(2, len(tree) / 2):
        raise InputError(
            f"{path} is not a training config of Rollscope, trlX, AReaL or RAGEN: its keys "
            f"include {', '.join(unknown_keys[:5])}. Check the path and the indentation."
        )


def _merge_with_recipe(tree: Tree) -> Tree:
    # A section heading with nothing under it must not erase the recipe's section.
    sections = RunConfig.model_fields.keys() - get_setting_fields().keys()
    file_settings = {
        key: value for key, value in tree.items() if value is not None or key not in sections
    }
    if (name := file_settings.pop("recipe", None)) is None:
        return file_settings
    if name not in list_recipe_names():
        raise InputError(f"recipe: '{name}' is not a recipe. {_suggest_recipe(str(name))}")
    return merge_trees(_merge_with_recipe(read_config(_RECIPES / f"{name}.yaml")), file_settings)


def _build_native_config(
    tree: Tree, overrides: dict[str, Any], explicit_keys: Collection[str]
) -> tuple[RunConfig, list[ConfigNote]]:
    """Build a native config. Interpolations can refer to `overrides` and to defaults too."""
    visible = merge_trees(RunConfig().to_dict(), tree)
    for key, value in overrides.items():
        visible = merge_trees(visible, nest_under_key(key, value))
    references = InterpolationResolver(visible)
    values = {}
    for key, raw in flatten_config(tree).items():
        try:
            values[key] = references.expand_value(raw, key)
        except UnresolvedError:
            if get_base_key(key) not in _FREE_TEXT and key not in overrides:
                raise
            values[key] = raw
    if "config_version" in values:
        return build_modified_config(values, overrides)
    config, notes = build_new_config(values, overrides, explicit_keys)
    provided_keys = values.keys() | overrides.keys()
    for name, dataset_config in config.dataset_configs.items():
        reward_keys = (config.get_dataset_key(name, key) for key in _REWARD_KEYS)
        if dataset_config.data.path and provided_keys.isdisjoint(reward_keys):
            prefix = f"mixture.{name}." if name else ""
            text = (
                f"The config sets {config.get_dataset_key(name, 'data.path')}, but no reward. Set "
                f"{prefix}reward.function, or {prefix}task.name to sentiment, math, search or "
                "your own."
            )
            notes.append(ConfigNote("missing", text))
    return config, notes
