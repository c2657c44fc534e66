"""The rollouts and tokens of a replayed update, by contribution to the gradient."""

import streamlit as st

from rollscope.records import GENERATED, OBSERVATION
from store.read.queries import Row
from store.replays import Replay, RolloutContribution
from workbench.jobs import replay_job
from workbench.render import heatmap
from workbench.render.markup import Node, tag, with_link
from workbench.ui import elements, query_params

_CONTRIBUTION = heatmap.TokenMetric(
    "Contribution", "share", 0, "Fraction of the update's gradient, by projection."
)
_MAX_ROLLOUTS, _MAX_TOKENS = 40, 160


def show_attribution(result: Replay, run_key: str, stopped_ids: set[int]) -> None:
    """Show `result`. `stopped_ids` are the rollouts that ended with a stop token."""
    headline, *details = replay_job.summarize_replay(result)
    is_reproduced = replay_job.matches_recorded_norm(result)
    elements.show_notice("info" if is_reproduced else "warning", " ".join(details), headline)
    _show_slices(result, run_key)
    excluded_ids = result.without.rollout_ids if result.without else []
    with (
        st.form("without", border=False),
        st.container(horizontal=True, vertical_alignment="bottom"),
    ):
        ids = [rollout.rollout_id for rollout in result.rollouts]
        selected_ids = st.multiselect(
            "Exclude rollouts", ids, excluded_ids, format_func="rollout {}".format
        )
        if st.form_submit_button("Recompute without them"):
            query_params.update_params(
                without=[str(rollout_id) for rollout_id in sorted(selected_ids)]
            )
            st.rerun()
    displayed_rollouts = result.rollouts[:_MAX_ROLLOUTS]
    tokens = {
        r.rollout_id: _select_tokens(r, r.rollout_id in stopped_ids) for r in displayed_rollouts
    }
    # Scale to the maximum, not a percentile, so that outliers stand out.
    largest = max(
        (abs(contribution) for r in displayed_rollouts for contribution in r.token_shares),
        default=0.0,
    )
    scale = heatmap.ColorScale(_CONTRIBUTION, largest or None)
    rows = [
        _build_row(r, tokens[r.rollout_id], scale, run_key, result.step) for r in displayed_rollouts
    ]
    caption = (
        "Contributions sum to 100%. A negative one opposes the total gradient. Click a token to "
        "open it."
    )
    if len(result.rollouts) > len(displayed_rollouts):
        caption += f" These are the first {len(displayed_rollouts)} of {len(result.rollouts)}."
    elements.show_html(
        elements.build_heading("Rollouts by gradient contribution", caption),
        heatmap.build_legend(scale),
    )
    elements.show_clickable(
        elements.build_table((">Rollout", ">Gradient", ">Reward", "Tokens"), rows), "shares"
    )


def _show_slices(result: Replay, run_key: str) -> None:
    if len(slices := result.slices) < 2:
        return
    rows = [
        with_link(
            tag(
                "tr",
                tag("td", tag("span.link", item.slice or "no slice")),
                elements.build_number_cell(item.rollouts),
                tag("td.num", tag("b", f"{item.share:.1%}"), data_value=item.share),
            ),
            "trajectories",
            run=run_key,
            step=result.step,
            slice=item.slice,
        )
        for item in slices
    ]
    elements.show_html(elements.build_heading("Slices by gradient contribution"))
    table = elements.build_table(("Slice", ">Rollouts", ">Gradient"), rows)
    with st.container(width=520):
        elements.show_clickable(table, "slice-shares", height="16rem" if rows[8:] else None)


def _select_tokens(rollout: RolloutContribution, stopped: bool) -> list[Row]:
    """Return the tokens around the one with the largest contribution."""
    values = rollout.token_shares or [None] * len(rollout.token_texts)
    columns = zip(rollout.token_texts, rollout.token_roles, values, strict=True)
    tokens = [
        {"position": position, "text": text, "role": role, "trained": True, "share": contribution}
        for position, (text, role, contribution) in enumerate(columns)
        if role != OBSERVATION
    ]
    if stopped and (generated := [token for token in tokens if token["role"] == GENERATED]):
        generated[-1]["stop"] = True
    peak = max(range(len(tokens)), key=lambda i: abs(tokens[i]["share"] or 0), default=0)
    first = max(0, min(peak - _MAX_TOKENS // 2, len(tokens) - _MAX_TOKENS))
    return tokens[first : first + _MAX_TOKENS]


def _build_row(
    rollout: RolloutContribution,
    tokens: list[Row],
    scale: heatmap.ColorScale,
    run_key: str,
    step: int,
) -> Node:
    link_params = {"run": run_key, "step": step, "rollout": rollout.rollout_id}
    contribution = "" if rollout.share is None else f"{rollout.share:.1%}"
    nodes = [
        with_link(
            heatmap.build_token_node(t, scale, brief=True),
            "trajectories",
            position=t["position"],
            **link_params,
        )
        for t in tokens
    ]
    return tag(
        "tr",
        tag(
            "td.num",
            with_link(tag("span.link", str(rollout.rollout_id)), "trajectories", **link_params),
        ),
        tag(
            "td.num",
            tag("b", contribution)
            if rollout.finite
            else elements.build_badge("failed", "not finite"),
            data_value=rollout.share,
        ),
        elements.build_number_cell(rollout.reward),
        tag(
            "td",
            tag(
                ".text",
                elements.build_badge("info", rollout.slice) if rollout.slice else None,
                nodes,
            ),
        ),
    )
