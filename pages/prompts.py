"""Each prompt's pass rate over training, and the selected rows as a dataset."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import pandas as pd
import streamlit as st

from diagnosis.analyses import prompts
from store import Run
from store.catalog import CatalogEntry
from store.read import queries
from workbench.analysis import prompt_selection
from workbench.analysis.dataset_export import read_dataset_rows
from workbench.analysis.prompt_selection import SUSPECT_LABEL
from workbench.render import heatmap
from workbench.render.formats import ABSENT, format_count
from workbench.render.markup import Node, tag, with_link
from workbench.ui import data, elements, header, query_params, slice_filter

_PAGE_SIZE, _PROMPT_CHARACTERS = 50, 240
_SPLITS = {"train": "Training", "eval": "Validation"}


def main() -> None:
    run, _ = header.open_run(live=False, filter_slices=True)
    outline = data.read_cached(run, queries.read_overview)
    available = {"train": outline.training_steps, "eval": outline.eval_steps}
    if not (splits := {name: title for name, title in _SPLITS.items() if available[name]}):
        text = "Import the run's rollout dumps with its log, or record the run."
        elements.show_empty_state("This run has no prompts", text)
        return
    evaluation = query_params.get_choice("split", splits) == "eval"
    arguments = evaluation, query_params.get_float("pass")
    table = data.read_cached(run, prompts.compute_pass_rates, *arguments)
    counts = table.prompts["category"].value_counts()
    titles = {"all": f"All {len(table.prompts):,}"}
    titles |= {name: f"{_get_title(name)} {counts[name]:,}" for name in prompts.CATEGORIES}
    with elements.create_row():
        if len(splits) > 1:
            query_params.show_segments("Prompts of", "split", splits, "page")
        category = query_params.show_segments(
            "Category", "category", titles | {SUSPECT_LABEL: "Suspect labels"}, "page"
        )
        with st.popover("Filters", icon=":material/filter_list:", key="filters"):
            low = _edit_number("Pass rate at least", "min", 0.0, 1.0)
            high = _edit_number("Pass rate at most", "max", 0.0, 1.0)
            _edit_number("Lowest passing reward", "pass")
    suspects = None
    if category == SUSPECT_LABEL:
        suspects = data.read_cached(run, _find_suspect_labels, *arguments)
    categories = [] if category == "all" else [category]
    selected = prompt_selection.select_prompts(table, categories, low, high, suspects)
    meaning = prompt_selection.CATEGORY_MEANINGS.get(category, "")
    elements.show_note(f"{meaning} {prompt_selection.describe_criteria(table.criteria)}")
    if selected.empty:
        elements.show_empty_state(
            "No prompt matches", "Choose another category, or clear the filters."
        )
        return
    _show_prompts(run, selected, evaluation)


def _find_suspect_labels(run: Run, evaluation: bool, pass_reward: float | None) -> pd.DataFrame:
    return prompts.find_suspect_labels(
        run, prompts.compute_pass_rates(run, evaluation, pass_reward)
    )


def _get_title(category: str) -> str:
    return category.replace("-", " ").capitalize()


def _edit_number(label: str, name: str, *bounds: float) -> float | None:
    value = query_params.get_float(name)
    if value is not None and bounds:
        value = min(max(value, bounds[0]), bounds[1])
    st.number_input(
        label, *bounds, value=None, format="%g", **query_params.bind_value(name, value, "page")
    )
    return value


def _show_prompts(run: CatalogEntry, selected: pd.DataFrame, evaluation: bool) -> None:
    page_count = -(-len(selected) // _PAGE_SIZE)
    page = min(query_params.get_integer("page") or 1, page_count)
    visible = selected.iloc[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE]
    visible = prompts.add_prompt_text(data.open_run(run), visible, evaluation, _PROMPT_CHARACTERS)
    has_slices = bool(visible["slice"].notna().any())
    columns = ["Prompt", *(["Slice"] if has_slices else []), "Category"]
    columns += [">Pass rate", ">Early", ">Late", ">Rollouts", ">Last step"]
    link_params = {"run": run.key, "split": "eval" if evaluation else None}
    link_params |= slice_filter.get_link_params(run)
    rows = [
        with_link(
            _build_row(row, has_slices), "trajectories", prompt=row["prompt_id"], **link_params
        )
        for row in prompt_selection.to_records(visible)
    ]
    table = elements.build_table(columns, rows, "prompts", downloadable=False)
    elements.show_clickable(table, "prompts", height="max(20rem, 100vh - 19rem)")
    with elements.create_row():
        elements.show_note(f"{format_count(len(selected), 'prompt')}. Click one for its rollouts.")
        if st.button("Export as a dataset", icon=":material/download:", key="export-prompts"):
            dataset = read_dataset_rows(data.open_run(run), selected.index.tolist(), evaluation)
            label = f"Download {format_count(dataset.row_count, 'row')} as JSONL"
            st.download_button(
                label, dataset.format_jsonl(), "prompts.jsonl", type="primary", on_click="ignore"
            )
            for note in dataset.notes:
                elements.show_notice("warning", note)
        if page_count > 1:
            st.pagination(page_count, width=300, **query_params.bind_value("page", page))


def _build_row(row: Mapping[Hashable, Any], has_slices: bool) -> Node:
    def format_rate(value: float | None) -> str:
        return ABSENT if value is None or math.isnan(value) else f"{value:.0%}"

    details = [] if row["answer"] is None else [f"Reference: {row['answer'][:200]}"]
    if row.get("agreed_answer"):
        details.append(
            f"{row['agreement']:.0%} of its later rollouts answer {row['agreed_answer']}"
        )
    text = tag(".text", heatmap.show_whitespace(row["prompt"] or ""))
    style = {"forgotten": "failed", "learned": "passed"}.get(row["category"], "plain")
    return tag(
        "tr",
        tag("td", text, tag(".sub", " · ".join(details)) if details else None),
        tag("td.nowrap.narrow", row["slice"] or ABSENT) if has_slices else None,
        tag("td.narrow", elements.build_badge(style, _get_title(row["category"]).lower())),
        [
            elements.build_number_cell(row[name], format_rate)
            for name in ("pass_rate", "early_pass_rate", "late_pass_rate")
        ],
        [elements.build_number_cell(row[name]) for name in ("rollouts", "last_step")],
    )


main()
