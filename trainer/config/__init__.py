"""Run configuration. Imports no torch, so the workbench and `--check` can use it."""

from trainer.config.code_trust import confirm_code, get_last_launch, is_signed_by_user
from trainer.config.file_parser import read_yaml
from trainer.config.loader import DEFAULT_RECIPE, list_recipe_names, resolve_config
from trainer.config.notes import ConfigNote, ResolvedConfig, find_missing_files
from trainer.config.overrides import (
    build_config,
    diff_configs,
    find_setting_field,
    flatten_config,
    format_override,
    get_setting_fields,
    parse_overrides,
    parse_value,
)
from trainer.config.resume_overrides import has_compatible_weights, resolve_fork, resolve_resume
from trainer.config.schema import RunConfig
from trainer.config.train_extra import require_train_extra

__all__ = [
    "DEFAULT_RECIPE",
    "ConfigNote",
    "ResolvedConfig",
    "RunConfig",
    "build_config",
    "confirm_code",
    "diff_configs",
    "find_missing_files",
    "find_setting_field",
    "flatten_config",
    "format_override",
    "get_last_launch",
    "get_setting_fields",
    "has_compatible_weights",
    "is_signed_by_user",
    "list_recipe_names",
    "parse_overrides",
    "parse_value",
    "read_yaml",
    "require_train_extra",
    "resolve_config",
    "resolve_fork",
    "resolve_resume",
]
