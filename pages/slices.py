"""Each task's rewards, lengths and share of the batch, worst first."""

from dataclasses import replace

import streamlit as st

from diagnosis.analyses.slices import SliceSummary
from rollscope.signals.definitions import SIGNALS
from store.catalog import CatalogEntry
from store.read import queries, slices
from store.read.slice_views import SliceSelection
from workbench.render import slice_view
from workbench.render.markup import Node, tag, with_link
from workbench.ui import data, elements, header, plots, query_params

_PAGE_SIZE = 25
_METHOD = (
    "Values are means over the last fifth of the steps. An arrow marks a significant change from "
    "the first fifth, or a significant fall from the best. Click a slice to open its rollouts."
)


def main() -> None:
    run, _ = header.open_run(live=False)
    with elements.create_row():
        title = st.container()
        columns = data.read_cached(run, slices.list_columns)
        if requested := query_params.get_text("by"):
            columns = list(dict.fromkeys([*columns, requested]))
        titles = {"": "Recorded slice"} | {name: name for name in columns}
        column = (
            query_params.show_select("Group by", "by", titles, "page", width=240)
            if columns
            else None
        )
    if column:
        data.read_cached(run, slices.list_slices, column)  # It rejects an unusable column.
    report = data.get_slice_report(replace(run, selection=SliceSelection(column=column)))
    if not report.slices:
        _show_no_slices(run, bool(columns))
        return
    with title:
        style = "bad" if report.regressing else "plain"
        headline, *details = slice_view.summarize_report(report)
        elements.show_html(
            tag(f".headline.{style}", headline), [tag("p.lead", line) for line in details]
        )
    page_count = -(-len(report.slices) // _PAGE_SIZE)
    page = min(query_params.get_integer("page") or 1, page_count)
    summaries = report.slices[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE]
    table = slice_view.build_slice_table(
        report, summaries, lambda row, summary: _add_links(row, summary, run, column)
    )
    elements.show_clickable(tag("", table, tag(".sub", _METHOD)), "slices")
    if page_count > 1:
        st.pagination(page_count, **query_params.bind_value("page", page))
    _show_curves(summaries)


def _show_no_slices(run: CatalogEntry, has_columns: bool) -> None:
    text = (
        "A slice is a task, data source or environment. It comes from a dataset column such as "
        "data_source or task, or from the column that --slice-by names."
    )
    events = data.read_cached(run, queries.read_overview).events
    overflow = next((e["message"] for e in events if e["details"].get("code") == "slices"), None)
    advice = " Choose a column to group by." if has_columns else ""
    elements.show_empty_state("This run has no slices", (overflow or text) + advice)


def _add_links(row: Node, summary: SliceSummary, run: CatalogEntry, column: str | None) -> Node:
    params = {"run": run.key, "slice": summary.slice, "by": column}
    links = [
        with_link(tag("span.link", title), page, **params)
        for page, title in (("overview", "Curves"), ("prompts", "Prompts"))
    ]
    row.children.append(tag("td.num", links[0], " · ", links[1]))
    split = "eval" if summary.leading_signal == "eval_reward" else None
    return with_link(row, "trajectories", split=split, **params)


def _show_curves(summaries: list[SliceSummary]) -> None:
    names = [n for n in ("reward", "eval_reward") if any(n in s.curves for s in summaries)]
    for name, container in zip(names, st.columns(len(names) or 1), strict=False):
        measured = [summary for summary in summaries if name in summary.curves]
        count = slice_view.PLOTTED_SLICES
        caption = f"the first {count} slices" if len(measured) > count else None
        with container.container(border=True, gap=None):
            elements.show_html(elements.build_heading(SIGNALS[name].title, caption))
            plots.show_plot(slice_view.plot_slices(measured, name, 260), "slices", name)


main()
