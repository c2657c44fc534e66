"""Components shared by the pages. They avoid Streamlit's alerts, which parse Markdown."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import streamlit as st
from streamlit.components.v2 import component
from streamlit.delta_generator import DeltaGenerator

from rollscope_core.formatting import printable
from workbench.render.formats import format_number, format_setting
from workbench.render.markup import Child, Node, build_download_button, tag, to_html
from workbench.ui import query_params
from workbench.ui.error_text import replace_flags

_COLUMN_TOOLTIPS = {
    "Reward": "The task reward, before scaling and the KL penalty.",
    "KL": (
        "Estimated KL divergence from the reference model, in nats: logp_old - logp_ref, summed "
        "over trained tokens."
    ),
    "Contribution": "KL divided by the step's response count. The column sums to the step's KL.",
    "Advantage": (
        "Mean advantage of the trained tokens. The update raises the probability of those above 0."
    ),
    "Fraction": "Fraction of the total. The column sums to 100%.",
    "Gradient": "Contribution to the update's gradient, by projection. The column sums to 100%.",
    "Queued": "Time spent waiting to start or to be trained on.",
    "Count": "Number of rollouts in the step with this exact response.",
    "Worst finding": "The root cause of the most severe finding.",
}
_SECONDS_COLUMNS = ("Time", "Per step", "Queued")
_OPERATIONAL_SECTIONS = ("seed", "steps", "checkpoint", "eval", "guards", "gradients", "wandb")
_STATUS_STYLES = {
    **dict.fromkeys(("critical", "failed", "killed", "launch failed", "unreadable"), "bad"),
    **dict.fromkeys(("exception", "missing", "timeout", "server_error"), "bad"),
    **dict.fromkeys(("tool_error", "environment_error"), "bad"),
    **dict.fromkeys(("warning", "dropped", "malformed", "context_overflow", "max_turns"), "warn"),
    **dict.fromkeys(("running", "starting"), "live"),
    **dict.fromkeys(("passed", "kept", "gold"), "good"),
    **dict.fromkeys(("info", "search", "tool", "step"), "info"),
}


def show_html(*children: Child) -> None:
    st.html(to_html(tag(".rs", *children)))


def show_note(text: str) -> None:
    show_html(tag("span.muted", text))


def create_row(**options: Any) -> DeltaGenerator:
    return st.container(horizontal=True, vertical_alignment="center", **options)


def mount_script(name: str, key: str | None = None, data: Any = None, **callbacks: Any) -> None:
    """Mount `name`.js as a component, with its session state at `key` or `script-name`."""
    # Registration is per server, not per import, and is idempotent.
    mount = component(name, js=_read_script(name), isolate_styles=False)
    mount(key=key or f"script-{name}", data=data or {}, **callbacks)


@cache
def _read_script(name: str) -> str:
    return Path(__file__).with_name(f"{name}.js").read_text(encoding="utf-8")


def show_clickable(node: Node, key: str, height: str | None = None) -> None:
    """Render `node`, and handle clicks on the elements marked by `markup.with_link`."""

    def handle_click() -> None:
        if click_target := st.session_state[key].get("go"):
            target = json.loads(click_target)
            if target["page"]:
                query_params.navigate_to(target["page"], **target["params"])
            else:
                query_params.update_params(**target["params"])

    mount_script("clickable", key, {"tree": node, "height": height}, on_go_change=handle_click)


def build_sql_link(runs: str | list[str], sql: str) -> Node:
    """Return a link that opens `sql` and its result in a new tab."""
    url = "sql?" + urlencode({"run": runs, "query": sql}, doseq=True)
    return tag("a.sql", "SQL", href=url, target="_blank", title=sql)


def build_number_cell(
    value: float | None, as_text: Callable[[float | None], str] = format_number
) -> Node:
    """Return a cell that displays `value` rounded and exports it at full precision."""
    return tag("td.num", as_text(value), data_value=value)


def get_status_style(status: str) -> str:
    return _STATUS_STYLES.get(status, "plain")


def build_badge(status: str, text: str | None = None) -> Node:
    return tag(f"span.pill.{get_status_style(status)}", text or status)


def show_notice(kind: str, text: str, title: str | None = None) -> None:
    build_heading = tag("b", title) if title else None
    show_html(
        tag(
            f".notice.{get_status_style(kind)}",
            build_heading,
            tag("span", printable(text)),
            role="status",
        )
    )


def show_error(error: Exception | str, title: str | None = None) -> None:
    """Show `error` in a notice that stays in the viewport while its container does."""
    build_heading = tag("b", title) if title else None
    message = tag("span", printable(replace_flags(str(error))))
    show_html(tag(".notice.bad.pinned", build_heading, message, role="status"))


def show_empty_state(title: str, text: str, command: str | None = None) -> None:
    show_html(
        tag(".empty", tag("b", title), tag("p", text), tag("code", command) if command else None)
    )


def build_heading(text: str, caption: str | None = None, sql: Node | None = None) -> Node:
    return tag(".heading", tag("b", text), sql, tag("span.muted", caption) if caption else None)


def build_metric_row(items: Iterable[tuple[str, str, str | None]]) -> Node:
    """Return a row of labeled values, one for each (name, value, tooltip) in `items`."""
    cells = [
        tag("", tag("small", name), tag("b", value), title=tooltip)
        for name, value, tooltip in items
    ]
    return tag(".figures", cells)


def build_table(
    columns: Iterable[str], rows: list[Node], spec: str = "", downloadable: bool = True
) -> Node:
    """Return a table. A column name that starts with `>` is right-aligned."""
    header_cells = [
        tag(
            "th.num" if column != name else "th",
            name,
            title=_COLUMN_TOOLTIPS.get(name),
            data_value=f"{name} (s)" if name in _SECONDS_COLUMNS else None,
        )
        for column in columns
        for name in [column.removeprefix(">")]
    ]
    if downloadable:
        header_cells[-1].children.append(build_download_button())
    return tag(f"table.{spec}", tag("thead", tag("tr", header_cells)), tag("tbody", rows))


def build_difference_chips(pairs: Mapping[str, tuple[Any, Any]]) -> list[Node]:
    return [
        tag(
            "code.chip",
            f"{key}: ",
            tag("span.muted", f"{format_setting(old)} → "),
            format_setting(new),
        )
        for key, (old, new) in pairs.items()
    ]


def build_change_chips(differences: Mapping[str, Any], limit: int = 4) -> list[Node]:
    """Return a chip for each (old, new) setting in `differences`, operational ones last."""
    keys = sorted(differences, key=lambda key: key.partition(".")[0] in _OPERATIONAL_SECTIONS)
    chips = [
        tag("code.chip", f"{key}={format_setting(new)}", title=f"was {format_setting(old)}")
        for key in keys
        for old, new in [differences[key]]
    ]
    if hidden_keys := keys[limit:]:
        return [
            *chips[:limit],
            tag("span.muted", f"+{len(hidden_keys)} more", title=", ".join(hidden_keys)),
        ]
    return chips
