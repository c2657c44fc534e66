"""Run metadata: events, imports, config and environment."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import streamlit as st

from rollscope.secrets import redact_tree
from rollscope_core.formatting import printable
from store import RunInfo
from store.read.queries import Row, RunOverview
from trainer.config import find_setting_field, flatten_config
from workbench.render.formats import format_number, format_setting
from workbench.render.markup import Node, tag
from workbench.ui import elements


def show_events(outline: RunOverview) -> None:
    columns = ["Time (UTC)", ">Attempt", ">Step", "Event", "Message"]
    elements.show_html(
        elements.build_table(columns, [_build_event_row(event) for event in outline.events])
    )


def show_imports(import_records: list[Row]) -> None:
    rows = [
        tag(
            "tr",
            tag("td", tag("code", printable(record["path"] or ""))),
            tag("td.nowrap", record["format"]),
            tag("td.nowrap", record["framework"]),
            elements.build_number_cell(record["bytes_read"]),
            tag("td", _build_details(record["details"])),
        )
        for record in import_records
    ]
    columns = ["File", "Format", "Framework", ">Bytes read", "Import details"]
    elements.show_html(elements.build_table(columns, rows))


def _build_details(details: Any) -> list[Node]:
    values = flatten_config(details) if isinstance(details, dict) else {"details": details}
    return [
        tag(
            ".sub.clamp",
            printable(f"{key}: {format_setting(value)}"),
            title=format_setting(value)[:2000],
        )
        for key, value in values.items()
        if value not in (None, "", [], {})
    ]


def _build_event_row(event: Row) -> Node:
    details = event["details"]
    location = f"rank {event['rank']}, in {event['phase']}" if event["phase"] else None
    extra = "\n".join(f"{key}: {format_setting(value)}" for key, value in details.items())
    return tag(
        "tr",
        tag("td.num.muted", f"{event['time']:%Y-%m-%d %H:%M:%S}" if event["time"] else ""),
        tag("td.num", format_number(event["attempt"])),
        tag("td.num", format_number(event["step"])),
        tag("td.narrow", elements.build_badge(event["kind"])),
        tag(
            "td",
            printable(event["message"] or ""),
            tag(".sub", location) if location else None,
            tag("pre", printable(extra)) if extra else None,
        ),
    )


def show_config(nested: Mapping[str, Any], changes: Mapping[str, list[Any]]) -> None:
    """Show every setting with its description, and the previous value of each in `changes`."""
    sections: dict[str, list[Node]] = defaultdict(list)
    for key, value in flatten_config(nested).items():
        section, dot, name = key.partition(".")
        description = field.description if (field := find_setting_field(key)) else None
        previous = f"{format_setting(changes[key][0])} → " if key in changes else ""
        pair = _build_pair(
            name or key, previous + format_setting(value), description, changed=bool(previous)
        )
        sections[section if dot else "run"].append(pair)
    elements.show_html(
        _build_sections(sections) if sections else tag("span.muted", "No config is stored.")
    )
    if sections:
        text = json.dumps(redact_tree(dict(nested)), indent=2)
        st.download_button("Download as JSON", text, "config.json", on_click="ignore", size="small")


def show_environment(outline: RunOverview, info: RunInfo) -> None:
    identity = {"run_id": info.run_id, "name": info.name, "source": info.source}
    for attempt in reversed(outline.attempts):
        groups: dict[str, Mapping[str, Any]] = {"run": identity}
        groups |= {name: attempt[name] for name in ("hardware", "versions", "git", "launch")}
        sections = {
            name: [
                _build_pair(key, format_setting(value))
                for key, value in flatten_config(values).items()
            ]
            for name, values in groups.items()
            if values
        }
        caption = f"after step {attempt['start_step']}, {attempt['started_at']:%Y-%m-%d %H:%M} UTC"
        elements.show_html(
            elements.build_heading(f"Attempt {attempt['attempt']}", caption),
            _build_sections(sections),
        )


def _build_pair(
    name: str, value: str, description: str | None = None, changed: bool = False
) -> Node:
    spec = ".pair.changed" if changed else ".pair"
    return tag(spec, tag("span", name), tag("span", value), title=description)


def _build_sections(sections: Mapping[str, list[Node]]) -> Node:
    return tag(".columns", [tag(".section", tag("b", n), pairs) for n, pairs in sections.items()])
