"""A read-only SQL console over one run or several."""

import math
import time
from decimal import Decimal
from pathlib import Path
from typing import Any

import pandas as pd
import streamlit as st

from rollscope import InputError
from rollscope_core.formatting import printable
from store.read.revision import compute_revision
from store.schema.views import VIEWS
from store.sql import console
from workbench.render import formats
from workbench.render.markup import tag
from workbench.ui import data, elements, header, query_params

MAX_ROWS, MAX_BYTES = 10_000, 32 * 2**20
TIMEOUT_SECONDS = 10.0
_LAST_URL_STATE = "sql-link"


def main() -> None:
    left, right = st.columns([13, 5], gap="medium")
    with right:
        _show_schema()
    with left:
        if not (run_directories := data.list_run_directories()):
            header.show_no_runs()
            return
        keys, sql = _show_editor(run_directories)
        if not keys:
            elements.show_empty_state("No run is selected", "Select one, or several to compare.")
        elif sql.strip():
            paths = tuple(str(run_directories[key]) for key in keys)
            try:
                _show_result(
                    *_run_query(paths, sql, [compute_revision(Path(path)) for path in paths])
                )
            except InputError as error:
                elements.show_html(tag(".notice.bad", tag("pre", printable(str(error)))))


def _show_editor(run_directories: dict[str, Path]) -> tuple[list[str], str]:
    def load_example() -> None:
        has_multiple_runs = len(st.session_state["sql-runs"]) > 1
        st.session_state["sql"] = console.get_examples(has_multiple_runs)[
            st.session_state["example"]
        ]
        st.session_state["example"] = None

    requested = {
        key: data.resolve_run_key(key, run_directories) for key in query_params.get_list("run")
    }
    if unknown := [key for key, resolved_key in requested.items() if resolved_key is None]:
        elements.show_notice("warning", f"Run '{unknown[0]}' was not found.")
    selected = [
        key for key in requested.values() or [header.get_current_key(run_directories)] if key
    ]
    url_state = query_params.get_list("run"), query_params.get_text("query")
    if (
        st.session_state.get(_LAST_URL_STATE, url_state) != url_state
    ):  # The user navigated back or forward.
        st.session_state.pop("sql-runs", None)
        st.session_state.pop("sql", None)
    has_multiple_runs = len(st.session_state.setdefault("sql-runs", selected)) > 1
    st.session_state.setdefault(
        "sql", query_params.get_text("query") or next(iter(console.EXAMPLES.values()))
    )
    for name, example in console.get_examples(not has_multiple_runs).items():
        if st.session_state["sql"] == example:
            st.session_state["sql"] = console.get_examples(has_multiple_runs)[name]
    runs, examples = st.columns([3, 2])
    keys = runs.multiselect(
        "Runs",
        list(run_directories),
        key="sql-runs",
        help="With several, every table gains `run_id` and `run_name`.",
    )
    examples.selectbox(
        "Examples",
        list(console.EXAMPLES),
        index=None,
        key="example",
        placeholder="Load an example",
        on_change=load_example,
    )
    sql = st.text_area("Query", key="sql", height=190, label_visibility="collapsed")
    with elements.create_row():
        st.button("Run", type="primary", icon=":material/play_arrow:")
        limits = (
            f"or Ctrl+Enter. DuckDB SQL, read-only, up to {TIMEOUT_SECONDS:g} s and "
            f"{MAX_ROWS:,} rows."
        )
        elements.show_note(limits)
    query_params.update_params(run=keys, query=sql)
    st.session_state[_LAST_URL_STATE] = keys, sql
    elements.mount_script("current_download", data={"query": sql})
    return keys, sql


@st.cache_resource(max_entries=4, show_spinner="Running the query")
def _run_query(
    paths: tuple[str, ...], sql: str, revisions: object
) -> tuple[console.QueryResult, float]:
    started = time.perf_counter()
    result = console.run_query(
        [Path(path) for path in paths], sql, MAX_ROWS, TIMEOUT_SECONDS, MAX_BYTES
    )
    return result, time.perf_counter() - started


def _show_result(result: console.QueryResult, seconds: float) -> None:
    count = f"{formats.format_count(len(result.rows), 'row')} in {seconds:.2f} s."
    if result.truncated:
        count = f"The first {count} There are more: rollscope sql prints them all."
    # The table's own toolbar opens above its right corner, so the button goes on the left.
    with elements.create_row():
        st.download_button(
            "Download CSV",
            formats.to_csv(result),
            "query.csv",
            "text/csv",
            key="save-query",
            icon=":material/download:",
            on_click="ignore",
            size="small",
        )
        elements.show_note(count)
    columns = {
        name: _build_column([r[i] for r in result.rows]) for i, name in enumerate(result.columns)
    }
    digits = st.column_config.NumberColumn(format="%.6g")  # By default, six decimal places.
    st.dataframe(
        pd.DataFrame(columns),
        hide_index=True,
        placeholder="NULL",
        row_height=28,
        column_config={
            name: digits for name, column in columns.items() if column.dtype == "Float64"
        },
    )


def _build_column(values: list[Any]) -> Any:
    """Return a numeric array, or strings if a NaN would otherwise display as NULL."""
    present = [value for value in values if value is not None]
    if present and all(type(value) is int and abs(value) < 2**53 for value in present):
        return pd.array(values, "Int64")
    if present and all(type(v) in (float, Decimal) and math.isfinite(v) for v in present):
        return pd.array([None if value is None else float(value) for value in values], "Float64")
    return pd.array(
        [None if value is None else formats.format_cell(value) for value in values], "string"
    )


def _strip_backticks(comment: str) -> str:
    return comment.replace("`", "")


def _show_schema() -> None:
    tables = [
        tag(
            "details",
            tag(
                "summary",
                tag("b", name),
                " ",
                tag("span.sub", _strip_backticks(view.table.comment)),
            ),
            [
                tag(
                    ".sub",
                    tag("code", column.name),
                    f" {column.type.lower()}. {_strip_backticks(column.comment)}",
                )
                for column in view.table.columns
            ],
        )
        for name, view in VIEWS.items()
    ]
    elements.show_clickable(
        tag("", elements.build_heading("Tables"), tables), "schema", "calc(100vh - 8rem)"
    )


main()
