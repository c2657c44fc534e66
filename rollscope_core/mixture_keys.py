"""Config keys of a mixture, such as `mixture.math.data.path`, which overrides `data.path`."""

import re

_PREFIX = re.compile(r"mixture\.[^.]+\.")


def split_mixture_key(key: str) -> tuple[str, str]:
    """Return the `mixture.NAME.` prefix of `key`, which may be empty, and the rest."""
    match = _PREFIX.match(key)
    return (match[0], key[match.end() :]) if match else ("", key)


def get_base_key(key: str) -> str:
    """Return the run-wide setting that `key` overrides for one dataset, or else `key`."""
    return split_mixture_key(key)[1]
