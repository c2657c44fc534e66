"""Responses at two steps, side by side."""

import streamlit as st

from diagnosis.findings import Diagnosis
from store.catalog import CatalogEntry
from store.read import queries
from store.read.queries import Row
from workbench.analysis import rollout_search
from workbench.render import heatmap
from workbench.render.formats import format_number
from workbench.render.markup import Node, tag, with_link
from workbench.ui import data, elements, plots, query_params
from workbench.ui.step_picker import get_selected_step, select_menu_steps

_ROWS = 8


def show_panel(run: CatalogEntry, result: Diagnosis) -> None:
    steps = data.read_cached(run, queries.read_overview).training_steps
    if not steps:
        elements.show_note("This run has recorded no rollouts.")
        return
    top_finding = result.worst
    steps_before_onset = [step for step in steps if top_finding and step < top_finding.onset_step]
    defaults = {
        "before": (steps_before_onset or steps[:1])[-1],
        "after": top_finding.last_step if top_finding else steps[-1],
    }
    for column, (name, default) in zip(st.columns(2, gap="medium"), defaults.items(), strict=True):
        step = get_selected_step(steps, plots.find_nearest(steps, default), name)
        with column:
            options = select_menu_steps(steps, step)
            widget_arguments = query_params.bind_value(name, step)
            st.selectbox(
                name.title(), options, format_func="step {}".format, width=160, **widget_arguments
            )
            rows = data.read_cached(run, rollout_search.read_distinct_responses, step, False, _ROWS)
            elements.show_clickable(build_response_table(rows, run.key), f"texts-{name}")


def build_response_table(rollouts: list[Row], run_key: str) -> Node:
    rows = []
    for rollout in rollouts:
        prompt = tag(
            "span.prompt", heatmap.show_whitespace(rollout["prompt"]) if rollout["prompt"] else ""
        )
        row = tag(
            "tr",
            tag("td.text", prompt, heatmap.show_whitespace(rollout["response"])),
            tag("td.num", format_number(rollout["copies"])),
            elements.build_number_cell(rollout["reward"]),
        )
        link_params = {"run": run_key, "step": rollout["step"], "rollout": rollout["rollout_id"]}
        rows.append(with_link(row, "trajectories", **link_params))
    return elements.build_table(["Prompt and response", ">Count", ">Reward"], rows)
