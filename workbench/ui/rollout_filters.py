"""Rollout filters, and a chart of their matches across the run."""

import streamlit as st

from rollscope.failures import INFRASTRUCTURE_FAILURES, POLICY_FAILURES
from store.catalog import CatalogEntry
from store.read.queries import RolloutFilter
from workbench.analysis import rollout_search
from workbench.analysis.rollout_search import RolloutSearch
from workbench.render import charts
from workbench.ui import data, elements, plots, query_params, slice_filter

SELECTION_PARAMS = ("rollout", "turn", "position")
FILTER_PARAMS = ("show", "find", "ended", "failure", "lowest", "highest")
_ORDERS = {
    "group": "By group",
    "kl-low": "Lowest KL",
    "kl-high": "Highest KL",
    "reward-low": "Lowest reward",
    "reward-high": "Highest reward",
    "advantage-low": "Lowest advantage",
    "advantage-high": "Highest advantage",
    "sampler-gap": "Largest mismatch",
    "longest": "Longest",
}
_FAILURES = {"": "Any, or none"} | {
    name: name for name in ("infrastructure", *INFRASTRUCTURE_FAILURES, "policy", *POLICY_FAILURES)
}
_KEPT_OPTIONS = {"all": "Kept and dropped", "kept": "Kept only", "dropped": "Dropped only"}


def show_filters(
    run: CatalogEntry, evaluation: bool, step: int | None, prompt: str | None
) -> RolloutSearch:
    order = query_params.show_select(
        "Order", "order", _ORDERS, *SELECTION_PARAMS, label_visibility="collapsed", width=175
    )
    search_text = query_params.show_search_box(
        "Search", "find", *SELECTION_PARAMS, placeholder="Search the text", width=190
    )
    table = RolloutSearch(RolloutFilter(evaluation)).table
    reasons = data.read_cached(run, rollout_search.list_finish_reasons, table)
    active = sum(
        query_params.get_text(name) not in ("", "all") for name in FILTER_PARAMS if name != "find"
    )
    label = f"Filters: {active}" if active else "Filters"
    with st.popover(label, icon=":material/filter_list:", key="filters"):
        show = (
            "all"
            if evaluation
            else query_params.show_select("Show", "show", _KEPT_OPTIONS, *SELECTION_PARAMS)
        )
        reason_options = {"": "Any"} | {name: name for name in reasons}
        finish_reason = query_params.show_select(
            "Finish reason", "ended", reason_options, *SELECTION_PARAMS
        )
        failure = query_params.show_select("Failure", "failure", _FAILURES, *SELECTION_PARAMS)
        lowest = _show_reward_bound("Reward at least", "lowest")
        highest = _show_reward_bound("Reward at most", "highest")
    kept_filter = None if show == "all" else show == "kept"
    scope = RolloutFilter(evaluation, step, prompt, kept_filter, search_text, order)
    return RolloutSearch(scope, finish_reason or None, lowest, highest, failure or None)


def _show_reward_bound(label: str, name: str) -> float | None:
    value = query_params.get_float(name)
    st.number_input(
        label, value=None, format="%g", **query_params.bind_value(name, value, *SELECTION_PARAMS)
    )
    return value


def show_run_matches(run: CatalogEntry, search: RolloutSearch) -> bool:
    """Plot the match count at every step, and return whether there are any matches."""
    run_search, step = search.expand_to_run(), search.scope.step
    if step is None or not run_search.build_conditions():
        return False
    counts = data.read_cached(run, rollout_search.count_matches_by_step, run_search)
    steps: list[int] = counts.loc[counts > 0].index.tolist()

    def open_step(target_step: int | None) -> None:
        query_params.update_params(step=target_step, **dict.fromkeys(SELECTION_PARAMS))

    caption = f"{counts.sum():,}, in {len(steps):,} of {len(counts):,} steps"
    previous_step = max((other for other in steps if other < step), default=None)
    next_step = min((other for other in steps if other > step), default=None)
    with elements.create_row(gap="xsmall"):
        sql = slice_filter.build_sql_link(
            run.key, run.selection, search.table, run_search.build_counts_query()
        )
        elements.show_html(elements.build_heading("Matches across the run", caption, sql))
        for label, target in (("Earlier match", previous_step), ("Later match", next_step)):
            st.button(
                label, size="small", disabled=target is None, on_click=open_step, args=[target]
            )
        st.button(
            "Clear",
            size="small",
            on_click=query_params.update_params,
            kwargs=dict.fromkeys(FILTER_PARAMS),
        )
    if steps:
        plots.show_plot(charts.plot_counts(counts, step), "matches")
        plots.on_click("matches", lambda _, x: open_step(plots.find_nearest(steps, x)))
    return bool(steps)
