"""Reward hacking evidence: validation metrics, reward components and top responses."""

import streamlit as st

from diagnosis.findings import Diagnosis
from store.catalog import CatalogEntry
from store.read import queries
from workbench.analysis import rollout_search
from workbench.render import chart_sql, evidence_charts
from workbench.ui import curves, data, elements, plots, query_params
from workbench.ui.panels import responses
from workbench.ui.step_picker import get_selected_step

_ROWS = 8


def show_panel(run: CatalogEntry, _: Diagnosis) -> None:
    outline = data.read_cached(run, queries.read_overview)
    if "reward" not in outline.signals:
        elements.show_note("This run has recorded no reward.")
        return
    component_names = [name for name in outline.signals if name.startswith("reward/")]
    panels = {
        "Training and validation reward": (
            "A widening gap indicates overfitting to the prompts or the grader.",
            ["reward", "eval_reward", "eval_exact_match"],
        ),
        "Reward components": ("A component that rises alone may be exploited.", component_names),
        "Response length": (
            "In tokens. Growth with the reward may indicate a length bias.",
            ["response_length"],
        ),
    }
    visible_panels = [
        (title, caption, panel_series)
        for title, (caption, names) in panels.items()
        if (
            panel_series := {
                name: outline.signals[name] for name in names if name in outline.signals
            }
        )
    ]
    for index, column in enumerate(st.columns(len(visible_panels), gap="medium")):
        title, caption, panel_series = visible_panels[index]
        with column:
            sql = elements.build_sql_link(run.key, chart_sql.build_curves_query(list(panel_series)))
            elements.show_html(elements.build_heading(title, caption, sql))
            titled = {
                curves.describe_signal(name).title: series for name, series in panel_series.items()
            }
            plots.show_plot(evidence_charts.plot_lines(titled), "reward", str(index))
    if steps := outline.training_steps:
        plots.on_click(
            "reward", lambda _, x: query_params.update_params(step=plots.find_nearest(steps, x))
        )
        step = get_selected_step(steps)
        caption = "Click a curve to select another step."
        elements.show_html(
            elements.build_heading(f"Highest-reward responses at step {step}", caption)
        )
        best_responses = data.read_cached(
            run, rollout_search.read_distinct_responses, step, True, _ROWS
        )
        elements.show_clickable(
            responses.build_response_table(best_responses, run.key), "best-rewarded"
        )
