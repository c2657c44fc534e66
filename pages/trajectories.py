"""The rollouts of one step, or of one prompt across training, down to their turns and tokens."""

from dataclasses import replace

import streamlit as st

from rollscope.records import OBSERVATION
from store import Run, RunInfo
from store.catalog import CatalogEntry
from store.read import queries
from store.read.queries import RolloutFilter, Row
from workbench.analysis import rollout_search
from workbench.analysis.rollout_search import RolloutSearch
from workbench.render import charts, heatmap
from workbench.render.formats import format_count
from workbench.render.markup import Node, tag
from workbench.ui import (
    data,
    elements,
    finding_card,
    header,
    plots,
    query_params,
    rollout_filters,
    slice_filter,
)
from workbench.ui.rollout_detail import show_detail
from workbench.ui.rollout_filters import FILTER_PARAMS, SELECTION_PARAMS
from workbench.ui.rollout_list import RolloutListing, build_failure_badge, build_rollout_table
from workbench.ui.step_picker import get_selected_step, show_step_picker

PAGE_SIZE = 64
_SPLITS = {"train": "Training", "eval": "Validation"}


def main() -> None:
    run, info = header.open_run(filter_slices=True)
    outline = data.read_cached(run, queries.read_overview)
    if not (outline.training_steps or outline.eval_steps):
        _show_no_rollouts(info)
        return
    if rule := query_params.get_text("finding"):
        finding_card.show_finding_banner(run, rule)
    search = _show_controls(run, info, outline)
    rollouts = data.read_cached(run, queries.list_rollouts, search.scope)
    if search.refines_scope:
        matching = data.read_cached(run, rollout_search.find_matching_ids, search)
        rollouts = [rollout for rollout in rollouts if rollout["rollout_id"] in matching]
    has_other_matches = rollout_filters.show_run_matches(run, search)
    if not rollouts:
        advice = (
            "Go to another step, or clear the filters."
            if has_other_matches
            else "Clear the filters."
        )
        elements.show_empty_state(
            "No rollout matches here" if has_other_matches else "No rollout matches", advice
        )
        return
    ids = [rollout["rollout_id"] for rollout in rollouts]
    requested = query_params.get_integer("rollout")
    if requested is not None and requested not in ids:
        elements.show_notice(
            "info", f"Rollout {requested} does not match the filters. Showing the first match."
        )
    index = ids.index(requested) if requested in ids else 0
    _show_rollouts(run, search, rollouts, index)


def _show_no_rollouts(info: RunInfo) -> None:
    if info.source == "rollscope":
        elements.show_empty_state(
            "No rollouts yet", "They appear once the run has finished a step."
        )
    else:
        text = (
            f"The {info.source} log has metrics only. Import its rollout dumps together "
            "with the log."
        )
        elements.show_empty_state("No rollouts", text, "rollscope import LOG DUMPS --out RUN")


def _show_controls(run: CatalogEntry, info: RunInfo, outline: queries.RunOverview) -> RolloutSearch:
    available = {"train": outline.training_steps, "eval": outline.eval_steps}
    splits = {split: title for split, title in _SPLITS.items() if available[split]}
    split = query_params.get_choice("split", splits)
    prompt = query_params.get_text("prompt") or None
    steps, requested = available[split], query_params.get_integer("step")
    step = get_selected_step(steps)
    with elements.create_row():
        if "eval" in splits:
            query_params.show_segments("Rollouts of", "split", splits, "prompt", *SELECTION_PARAMS)
        if prompt:
            _show_back_button(step)
        else:
            show_step_picker(steps, step, *SELECTION_PARAMS)
        search = rollout_filters.show_filters(
            run, split == "eval", None if prompt else step, prompt
        )
    if requested is not None and requested != step and not prompt:
        inheritance_note = f" Steps up to {info.fork_step} are in the parent, {info.parent_name}."
        explanation = inheritance_note if info.fork_step and requested <= info.fork_step else ""
        absent = f"This run has no {_SPLITS[split].lower()} rollouts at step {requested}"
        elements.show_notice("info", f"{absent}; these are from step {step}.{explanation}")
    else:
        query_params.update_params(step=step)
    return search


def _show_back_button(step: int) -> None:
    back = f"Back to step {step}"
    st.button(
        back,
        icon=":material/arrow_back:",
        on_click=query_params.update_params,
        kwargs={"prompt": None},
    )
    elements.show_html(elements.build_heading("One prompt across training"))


def _show_rollouts(
    run: CatalogEntry, search: RolloutSearch, rollouts: list[Row], index: int
) -> None:
    scope, sql = (
        search.scope,
        slice_filter.build_sql_link(
            run.key, run.selection, search.table, search.build_rollouts_query()
        ),
    )
    first, selected = index // PAGE_SIZE * PAGE_SIZE, rollouts[index]
    page = rollouts[first : first + PAGE_SIZE]
    rollout_keys = tuple((rollout["step"], rollout["rollout_id"]) for rollout in page)
    tokens = data.read_cached(run, queries.read_previews, scope.evaluation, rollout_keys)
    tokens = {
        key: rollout_search.mark_matches(rollout_tokens, scope.search)
        for key, rollout_tokens in tokens.items()
    }
    if detail := data.read_cached(
        run, queries.read_rollout_detail, scope.evaluation, *rollout_keys[index - first]
    ):
        detail = replace(detail, tokens=rollout_search.mark_matches(detail.tokens, scope.search))
    keys_without_tokens = tuple(pair for pair in rollout_keys if not tokens.get(pair[1]))
    text_previews = (
        data.read_cached(run, rollout_search.read_text_previews, search.table, keys_without_tokens)
        if keys_without_tokens
        else {}
    )
    visible_tokens = [token for rollout in tokens.values() for token in rollout]
    has_observations = any(token["role"] == OBSERVATION for token in visible_tokens)
    left, right = st.columns([11, 10] if has_observations else [13, 8], gap="medium")
    with left:
        scale = _select_color_scale(visible_tokens, has_observations)
        if scope.prompt_id:
            _show_prompt_chart(rollouts, sql)
        by_group, across_steps = scope.order == "group", scope.step is None
        table = build_rollout_table(
            RolloutListing(
                page, tokens, scale, selected["rollout_id"], by_group, across_steps, text_previews
            )
        )
        elements.show_clickable(table, "rollouts", height="max(20rem, 100vh - 18rem)")
        _show_pagination(run, search, rollouts, first, sql)
    with right:
        if detail:
            _show_rollout_header(detail.rollout, scope, rollouts, index)
            show_detail(detail, scale, scope.evaluation, run.key)


def _select_color_scale(tokens: list[Row], observations: bool) -> heatmap.ColorScale:
    scales = {name: heatmap.fit_scale(m, tokens) for name, m in heatmap.TOKEN_METRICS.items()}
    measured_first = sorted(scales, key=lambda name: scales[name].limit is None)
    titles = {name: heatmap.TOKEN_METRICS[name].title for name in measured_first}
    if not tokens:
        return scales[query_params.get_choice("colour", titles)]
    with elements.create_row():
        metric_name = query_params.show_segments("Color tokens by", "colour", titles, size="small")
        elements.show_html(heatmap.build_legend(scales[metric_name], observations))
    return scales[metric_name]


def _select_rollout(rollout: Row) -> None:
    query_params.update_params(
        step=rollout["step"], rollout=rollout["rollout_id"], turn=None, position=None
    )


def _show_prompt_chart(rollouts: list[Row], sql: Node | None) -> None:
    first_by_step = {rollout["step"]: rollout for rollout in reversed(rollouts)}
    if len(first_by_step) == 1:
        message = (
            "This prompt was sampled in one step only. Validation prompts recur at every "
            "evaluation."
        )
        elements.show_notice("info", message)
        return
    elements.show_html(elements.build_heading("Reward by step", f"{len(first_by_step)} steps", sql))
    plots.show_plot(charts.plot_prompt_rewards(rollouts), "prompt")
    plots.on_click(
        "prompt", lambda _, x: _select_rollout(first_by_step[plots.find_nearest(first_by_step, x)])
    )


def _show_pagination(
    run: CatalogEntry, search: RolloutSearch, rollouts: list[Row], first: int, sql: Node | None
) -> None:
    total, dropped_count = len(rollouts), sum(bool(rollout["drop_reason"]) for rollout in rollouts)
    groups = len({rollout["group_id"] for rollout in rollouts})
    counts = (
        f"{format_count(total, 'rollout')} in {format_count(groups, 'group')}, "
        f"{dropped_count:,} dropped"
    )
    logged_drop_counts = data.read_cached(run, queries.read_overview).signals.get(
        "dropped_groups", {}
    )
    unstored_count = (
        0
        if dropped_count or search.scope.evaluation
        else logged_drop_counts.get(search.scope.step, 0)
    )
    if unstored_count > 0 and not data.read_cached(run, queries.has_dropped_rollouts):
        counts = counts.removesuffix("0 dropped")
        counts += (
            f"and {format_count(int(unstored_count), 'dropped group')} that the trainer "
            "counted but did not dump"
        )
    with elements.create_row():
        elements.show_html(tag(".line", tag("span.muted", counts), sql))
        st.download_button(
            "CSV",
            lambda: rollout_search.export_csv(Run(run.path, selection=run.selection), search),
            "rollouts.csv",
            "text/csv",
            type="tertiary",
            icon=":material/download:",
            on_click="ignore",
            key="save-rollouts",
        )
        if total > PAGE_SIZE:
            key = query_params.bind_value("page", first // PAGE_SIZE + 1)["key"]
            st.pagination(
                -(-total // PAGE_SIZE),
                key=key,
                width=300,
                on_change=lambda: _select_rollout(
                    rollouts[(st.session_state[key] - 1) * PAGE_SIZE]
                ),
            )


def _show_rollout_header(
    rollout: Row, scope: RolloutFilter, rollouts: list[Row], index: int
) -> None:
    status = (
        elements.build_badge("plain", "validation")
        if scope.evaluation
        else elements.build_badge("kept")
    )
    if rollout["drop_reason"]:
        status = elements.build_badge("dropped", f"dropped: {rollout['drop_reason']}")
    location = f"step {rollout['step']}, group {rollout['group_id']}"
    reason = rollout["finish_reason"]
    subtitle = tag(".sub", location, f", finish reason: {reason}" if reason else None)
    with elements.create_row(gap="xsmall"):
        elements.show_html(
            tag(
                ".line",
                tag("b", f"Rollout {rollout['rollout_id']}"),
                status,
                build_failure_badge(rollout),
            ),
            subtitle,
        )
        if not scope.prompt_id:
            target = {"prompt": rollout["prompt_id"], "rollout": rollout["rollout_id"]}
            target |= dict.fromkeys(("order", *FILTER_PARAMS))
            st.button(
                "Prompt history", size="small", on_click=query_params.update_params, kwargs=target
            )
        for label, shortcut, target_index in (
            ("Previous", "K", index - 1),
            ("Next", "J", index + 1),
        ):
            st.button(
                label,
                size="small",
                shortcut=shortcut,
                disabled=not 0 <= target_index < len(rollouts),
                on_click=_select_rollout,
                args=[rollouts[target_index % len(rollouts)]],
            )


main()
