"""Parsing `key=value` overrides for a recorded run's trainer."""

from collections.abc import Sequence
from typing import Any

from rollscope import InputError
from trainer.config import parse_value
from workbench.jobs.secret_settings import select_secret_settings


def parse_settings(arguments: Sequence[str]) -> dict[str, Any]:
    """Parse `arguments` into a dictionary. Hydra's `+` prefix for a new key is kept."""
    if secrets := select_secret_settings(arguments):
        name = secrets[0].partition("=")[0]
        raise InputError(f"{name} holds a secret, which a fork would store. Export it instead.")
    settings = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not (key and equals):
            raise InputError(f"'{argument}' is not a setting. Write key=value.")
        value = parse_value(key, text)
        is_yaml_boolean_word = isinstance(value, bool) and text.lower() not in ("true", "false")
        settings[key] = (
            text if is_yaml_boolean_word else value
        )  # YAML would read save_strategy=no as false.
    return settings
