"""KL from the reference model, by role over the run, and by token within one step."""

from typing import cast

import pandas as pd
import streamlit as st

from diagnosis.analyses.kl import KlPart, kl_parts
from diagnosis.evidence import Evidence
from diagnosis.findings import Diagnosis
from rollscope.records import GENERATED, PADDING
from store import Run
from store.catalog import CatalogEntry
from store.read import queries, recomputed_signals
from workbench.render import chart_sql, evidence_charts, heatmap
from workbench.render.formats import format_number
from workbench.render.markup import Node, tag, with_link
from workbench.ui import data, elements, plots, query_params

_ESTIMATORS = {"kl": "k1", "kl_k2": "k2", "kl_k3": "k3"}
_STEPS_AROUND, _ROWS = 100, 6


def show_panel(run: CatalogEntry, _: Diagnosis) -> None:
    signals = data.read_cached(run, queries.read_overview).signals
    caveats = data.read_cached(run, recomputed_signals.read_caveats)
    if "kl" not in signals and not caveats:
        elements.show_note("This run has no per-response KL.")
        return
    kl = signals.get("kl", pd.Series(dtype=float)).dropna()
    requested_step = query_params.get_integer("step")
    kl_since_fork = kl.loc[(run.info.fork_step or 0) + 1 :] if run.info else kl
    extreme_step = (
        kl_since_fork.index.to_numpy()[
            kl_since_fork.argmin() if kl_since_fork.min() < -1 else kl_since_fork.argmax()
        ]
        if len(kl_since_fork)
        else 0
    )
    step = (
        int(extreme_step or max(caveats, default=0)) if requested_step is None else requested_step
    )
    roles = data.read_cached(
        run, _read_contributions, "role", step - _STEPS_AROUND, step + _STEPS_AROUND
    )
    left, right = st.columns(2, gap="medium")
    with left:
        sql = elements.build_sql_link(run.key, chart_sql.build_curves_query(list(_ESTIMATORS)))
        elements.show_html(
            elements.build_heading(
                "KL estimators", "Nats per response. Only k1 can be negative.", sql
            )
        )
        curves = {title: signals[name] for name, title in _ESTIMATORS.items() if name in signals}
        plots.show_plot(evidence_charts.plot_signed_lines(curves), "kl", "estimators")
    if roles.empty:
        elements.show_note("No tokens are recorded near this step, so the KL cannot be attributed.")
        return
    with right:
        query = chart_sql.build_kl_by_role_query(step - _STEPS_AROUND, step + _STEPS_AROUND)
        caption = "Nats per response. Click a step for its breakdown."
        if caveats:
            caption = f"Approximate, except right after a checkpoint. {caption}"
        elements.show_html(
            elements.build_heading(
                "KL (k1) by token role", caption, elements.build_sql_link(run.key, query)
            )
        )
        contributions = roles.pivot_table(index="step", columns="part", values="kl", fill_value=0.0)
        plots.show_plot(
            evidence_charts.plot_stacked(contributions, [GENERATED, PADDING]), "kl", "roles"
        )
    steps = sorted(set(roles["step"]))
    plots.on_click("kl", lambda _, x: query_params.update_params(step=plots.find_nearest(steps, x)))
    step = plots.find_nearest(steps, step)
    total = (
        f"KL {format_number(float(kl.get(step, float('nan'))))} nats. The contributions "
        "below sum to it."
    )
    elements.show_html(elements.build_heading(f"Step {step}", caveats.get(step, total)))
    for column, by in zip(st.columns(3), ("token", "position", "rollout"), strict=True):
        with column:
            contributions = data.read_cached(run, _read_contributions, cast(KlPart, by), step, step)
            elements.show_clickable(_build_top_table(contributions, by, run.key, step), f"kl-{by}")


def _read_contributions(run: Run, by: KlPart, first: int, last: int) -> pd.DataFrame:
    with run.snapshot():
        return kl_parts(Evidence(run), by, first, last)


def _build_top_table(contributions: pd.DataFrame, by: str, run_key: str, step: int) -> Node:
    ranked_rows = contributions.sort_values("kl", key=abs, ascending=False).to_dict("records")
    rows = []
    for entry in ranked_rows[:_ROWS]:
        name = (
            tag("code", heatmap.show_whitespace(entry["part"]))
            if by == "token"
            else str(entry["part"])
        )
        cells = _build_row(tag("span.link", name) if by == "rollout" else name, [entry], by)
        link_params = {"run": run_key, "step": step, "rollout": entry["part"], "colour": "kl"}
        rows.append(with_link(cells, "trajectories", **link_params) if by == "rollout" else cells)
    if remaining := ranked_rows[_ROWS:]:
        rows.append(_build_row(tag("span.muted", f"{len(remaining):,} others"), remaining, by))
    columns = [by.capitalize(), *([">KL"] if by == "rollout" else []), ">Contribution", ">Tokens"]
    return elements.build_table(columns, rows, "tight")


def _build_row(name: Node | str, contributions: list[dict], by: str) -> Node:
    contribution, tokens = (
        sum(entry[column] for entry in contributions) for column in ("kl", "tokens")
    )
    rollout_kl = contribution * contributions[0]["responses"] if len(contributions) == 1 else None
    return tag(
        "tr",
        tag("td", name),
        elements.build_number_cell(rollout_kl) if by == "rollout" else None,
        elements.build_number_cell(contribution),
        elements.build_number_cell(tokens, "{:,}".format),
    )
