"""The trust check for the code and servers that a native run's config names."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rollscope.secrets import redact_tree
from rollscope_core.mixture_keys import get_base_key
from rollscope_core.trust import compute_signature, require_trust, verify_signature
from store import Run
from trainer.config.overrides import flatten_config

_SIGNED_KEYS = (
    "task.name",
    "task.options",
    "reward.function",
    "eval.reward",
    "retrieval.url",
    "vllm.urls",
)
_SIGNED_IF_SET = ("loss.function", "task.tools")
"""Signed only when set, so that signatures made before these keys existed still verify."""


def confirm_code(
    run: Run, code: Sequence[str], overrides: Sequence[str], trusted: bool = False
) -> bool:
    """Raise InputError unless each name in `code` may be imported.

    A name needs no confirmation if it appears in `overrides` or the run is signed by this user.
    Returns whether the run's stored code directory and snapshots may be imported from.
    """
    if is_signed_by_user(run):
        return True
    values = {
        argument.partition("=")[2].strip("'\"") for text in overrides for argument in text.split()
    }
    values |= {text.partition("=")[2] for text in overrides}
    values |= {item.strip("[]'\" ") for value in values for item in value.split(",")}
    unconfirmed_code = [name for name in code if name not in values]
    launch = get_last_launch(run)
    locations = [repr(launch["code_directory"])] if launch.get("code_directory") else []
    if launch.get("code_snapshots"):
        locations.append(f"its snapshot in {run.path / 'code'}")
    require_trust(unconfirmed_code, "run", trusted, " or ".join(locations))
    return bool(unconfirmed_code)


def is_signed_by_user(run: Run) -> bool:
    """Return whether this user signed the code and servers that the run's config now names."""
    launch = get_last_launch(run)
    code = launch.get("code_directory"), launch.get("code_snapshots")
    signature = launch.get("code_signature")
    return bool(signature) and verify_signature(_build_payload(run.info().config, *code), signature)


def sign_code(
    config: Mapping[str, Any], directory: str | None, snapshot_ids: Mapping[str, str] | None = None
) -> str | None:
    """Sign the code's names, arguments, directory and snapshots, and the servers' addresses."""
    return compute_signature(_build_payload(config, directory, snapshot_ids))


def _build_payload(
    config: Mapping[str, Any], directory: str | None, snapshot_ids: Mapping[str, str] | None
) -> str:
    """Return the signed text. Any change to it invalidates the signatures of stored runs."""
    flat = flatten_config(config)
    keys = (*_SIGNED_KEYS, *(key for key in _SIGNED_IF_SET if flat.get(key)))
    mixture_keys = (key for key in flat if key.startswith("mixture."))
    keys += tuple(key for key in mixture_keys if get_base_key(key) in _SIGNED_KEYS + _SIGNED_IF_SET)
    signed_settings = {key: redact_tree(flat.get(key), key) for key in keys}
    if snapshot_ids:
        signed_settings["code_snapshots"] = snapshot_ids
    return json.dumps([signed_settings, redact_tree(directory)], sort_keys=True)


def get_last_launch(run: Run) -> dict[str, Any]:
    rows = run.rows("SELECT launch FROM attempts ORDER BY attempt DESC LIMIT 1")
    return json.loads(rows[0]["launch"] or "{}")
