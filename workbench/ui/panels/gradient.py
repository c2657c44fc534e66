"""Gradient norm by layer and by loss term."""

import re

import pandas as pd
import streamlit as st

from diagnosis.analyses.gradient import suggested_clip
from diagnosis.evidence import Evidence
from diagnosis.findings import Diagnosis
from store import Run
from store.catalog import CatalogEntry
from workbench.render import chart_sql, evidence_charts
from workbench.render.formats import format_number
from workbench.ui import data, elements, plots, query_params

_MAX_COLUMNS = 300
_NORMS = """
    WITH sized AS (SELECT (max(step) - min(step)) // ? + 1 AS stretch FROM grad_norms)
    SELECT kind, if(model = 'policy', name, model || ' ' || name) AS part,
           if(kind = 'layer', step // stretch * stretch, step) AS step, max(grad_norm) AS norm
    FROM grad_norms, sized GROUP BY 1, 2, 3 ORDER BY 3"""


def show_panel(run: CatalogEntry, result: Diagnosis) -> None:
    onsets = (f.onset_step for f in result.problems if f.rule == "gradient-blowup")
    norms, clip = data.read_cached(run, _read_norms, next(onsets, None))
    layers, terms = (norms.loc[norms["kind"] == kind] for kind in ("layer", "term"))
    if layers.empty:
        elements.show_note("This run has no gradient norms by layer.")
        return
    left, right = st.columns(2, gap="medium")
    with left:
        _show_heading(
            run, "layer", "Gradient norm by layer", "Maximum per step. Click a step to replay it."
        )
        cells = layers.pivot_table(index="part", columns="step", values="norm", dropna=False)
        cells = cells.loc[sorted(cells.index, key=_get_sort_key)]
        figure = evidence_charts.plot_heatmap(cells, list(cells.index), "log10 norm", log=True)
        plots.show_plot(figure, "gradient", "layers")
    with right:
        _show_heading(
            run,
            "term",
            "Gradient norm by loss term",
            "After weighting. Measured at spikes and at intervals.",
        )
        curves = {
            str(name): term_norms.set_index("step")["norm"]
            for name, term_norms in terms.groupby("part")
        }
        if curves:
            plots.show_plot(evidence_charts.plot_lines(curves, log=True), "gradient", "terms")
        else:
            elements.show_note(
                "No loss-term norms are recorded yet. Replay an update to compute them."
            )
    plots.on_click(
        "gradient",
        lambda _, x: query_params.navigate_to("replay", run=run.key, step=max(1, round(x))),
    )
    if clip:
        advice = (
            f"Gradient clipping at {format_number(clip)} would not affect this run's normal "
            "updates."
        )
        elements.show_note(advice)


def _show_heading(run: CatalogEntry, kind: str, title: str, caption: str) -> None:
    sql = elements.build_sql_link(run.key, chart_sql.build_grad_norms_query(kind))
    elements.show_html(elements.build_heading(title, caption, sql))


def _read_norms(run: Run, onset: int | None) -> tuple[pd.DataFrame, float | None]:
    with run.snapshot():
        return run.query(_NORMS, [_MAX_COLUMNS]), suggested_clip(Evidence(run), onset)


def _get_sort_key(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(4), name)
