"""Migrating a stored config to the current `config_version`."""

from collections.abc import Mapping
from typing import Any

_VERSION_1_DEFAULTS = {
    "checkpoint.every_seconds": None,
    "checkpoint.thin_to": None,
    "model.gradient_checkpointing": False,
}
"""Version 1 defaults of the settings whose defaults have since changed."""


def migrate_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the dotted `settings` in version 2. A config without a version is already current."""
    if settings.get("config_version") == 1:
        return {**_VERSION_1_DEFAULTS, **settings, "config_version": 2}
    return dict(settings)
