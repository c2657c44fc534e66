"""Fields for common config keys, and a text area for any other. The URL prefills them."""

import shlex
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import streamlit as st

from trainer.config import find_setting_field
from workbench.jobs.secret_settings import redact_setting
from workbench.render.formats import format_setting
from workbench.render.markup import tag
from workbench.ui import elements, query_params

COMMON_KEYS = {
    "fork": (
        *("steps", "seed", "optimizer.lr", "optimizer.max_grad_norm"),
        *("kl.coef", "kl.estimator", "loss.clip", "filter.strategy"),
        *("batch.groups", "batch.group_size", "batch.minibatch_size", "batch.epochs"),
        *("sampling.temperature", "sampling.top_k", "sampling.top_p", "sampling.max_new_tokens"),
        *("loss.entropy_coef", "loss.value_coef", "checkpoint.every_steps", "eval.every_steps"),
    ),
    "resume": ("steps", "checkpoint.every_steps", "eval.every_steps", "batch.micro_tokens"),
}
_WIDE_KEYS = ("model.name", "data.path")
COMMON_KEYS["new"] = (*_WIDE_KEYS, *COMMON_KEYS["fork"])


def edit_settings(
    form: str, keys: Sequence[str], base: Mapping[str, Any], suggested: Mapping[str, Any]
) -> list[str]:
    """Return `key=value` overrides for the values that differ from `base`. A new `form` key resets
    them.

    The widgets hold the values, since a click on Launch can arrive before the URL is updated.
    """
    prefilled_lines = [line for line in query_params.get_text("set").splitlines() if line.strip()]
    prefilled_values = {
        key: value for key, _, value in (line.partition("=") for line in prefilled_lines)
    }
    arguments, url_overrides = [], []
    grid = st.grid(4, min_column_width=150)
    for key in keys:
        default = format_setting(suggested.get(key, base[key]))
        with grid.cell(column_span=2 if key in _WIDE_KEYS else 1):
            value = _edit_field(
                f"{form}:{key}:{default}", key, prefilled_values.get(key, default), base[key]
            )
        if value != format_setting(base[key]):
            arguments.append(f"{key}={value}")
        if value != default:
            url_overrides.append(f"{key}={value}")
    with st.container(key="other-settings"):
        text = st.text_area(
            "Other settings",
            "\n".join(line for line in prefilled_lines if line.partition("=")[0] not in keys),
            key=f"{form}:other",
            placeholder="key=value, one per line",
            height=90,
        )
    other_overrides = [argument for line in text.splitlines() for argument in _split_settings(line)]
    # Secrets stay out of the URL, which is shared and stored in the browser's history.
    query_params.update_params(
        set="\n".join(
            line for line in url_overrides + other_overrides if redact_setting(line) == line
        )
    )
    return arguments + other_overrides


def show_changes_table(changed: Mapping[str, Sequence[Any]]) -> None:
    rows = []
    for key, (old, new) in changed.items():
        old_cell = tag("td.muted", format_setting(old))
        new_cell = tag("td", tag("b", format_setting(new)))
        rows.append(tag("tr", tag("td", tag("code", key)), old_cell, new_cell))
    unchanged_note = tag("span.muted", "No overrides.")
    elements.show_html(
        elements.build_table(["Changed setting", "Old value", "New value"], rows)
        if rows
        else unchanged_note
    )


def _edit_field(widget: str, key: str, value: str, original: Any) -> str:
    if not (field := find_setting_field(key)):  # A recorded trainer's key.
        return st.text_input(
            key.removeprefix("actor_rollout_ref."), value, key=widget
        ).strip() or format_setting(original)
    if typing.get_origin(field.annotation) is typing.Literal:
        options = list(dict.fromkeys([*typing.get_args(field.annotation), value]))
        return st.selectbox(key, options, options.index(value), key=widget, help=field.description)
    entered_text = st.text_input(key, value, key=widget, help=field.description)
    return entered_text.strip() or format_setting(original)


def _split_settings(line: str) -> list[str]:
    """Split `line` into settings: one, unless it holds several pasted from a command line."""
    line = line.strip()
    if not line or line.startswith("#"):
        return []
    try:
        arguments = shlex.split(line)
    except ValueError:
        return [line]
    has_multiple_settings = len(arguments) > 1 and all(
        find_setting_field(argument.partition("=")[0]) for argument in arguments
    )
    return arguments if has_multiple_settings else [line]
