"""Keeping the secrets of `key=value` arguments out of files, links and command lines."""

import json
from collections.abc import Iterable

from rollscope import InputError
from rollscope.secrets import REDACTED, SECRETS_VARIABLE, redact_text, redact_tree
from trainer.config import parse_overrides


def redact_setting(argument: str) -> str:
    """Redact the whole value of `argument` if any part is secret, so the user resupplies it all."""
    key, equals, _ = argument.partition("=")
    if not equals or key.startswith("-"):
        return argument
    try:
        parsed = parse_overrides([argument])
    except InputError:
        parsed = {key: argument.partition("=")[2]}
    holds_secret = (
        json.dumps(redact_tree(parsed)) != json.dumps(parsed) or redact_text(argument) != argument
    )
    return f"{key}={REDACTED}" if holds_secret else argument


def select_secret_settings(arguments: Iterable[str]) -> list[str]:
    return [argument for argument in arguments if redact_setting(argument) != argument]


def build_secret_environment(arguments: Iterable[str]) -> dict[str, str]:
    """Return the variable that carries the secret `arguments`.

    Other users can read argv, but not the environment.
    """
    return {SECRETS_VARIABLE: json.dumps(select_secret_settings(arguments))}


def list_redacted_keys(arguments: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(a.partition("=")[0] for a in arguments if a.endswith(f"={REDACTED}")))


def reject_varying_secrets(arguments: Iterable[str]) -> None:
    """Reject secrets in `arguments` that vary by run, since those appear in names and verdicts."""
    if secrets := select_secret_settings(arguments):
        raise InputError(
            f"{secrets[0].partition('=')[0]} holds a secret, which cannot differ between runs. "
            "Give it once, for every run."
        )
