"""Rollouts as rows of colored tokens."""

import itertools
from dataclasses import dataclass

from rollscope.records import OBSERVATION
from store.read.queries import Row
from workbench.render import heatmap
from workbench.render.formats import format_count, format_fixed
from workbench.render.markup import Node, tag, with_link
from workbench.ui import elements


@dataclass(frozen=True)
class RolloutListing:
    rollouts: list[Row]
    tokens: dict[int, list[Row]]
    scale: heatmap.ColorScale
    selected: int
    by_group: bool
    across_steps: bool
    text_previews: dict[int, str]
    """The start of each response that was recorded without tokens."""


def build_rollout_table(listing: RolloutListing) -> Node:
    rows = []
    for _, members in itertools.groupby(listing.rollouts, lambda rollout: rollout["group_id"]):
        group = list(members)
        has_group_row = listing.by_group and (group[0]["group_size"] or 0) > 1
        rows += [_build_group_row(group[0], listing.across_steps)] if has_group_row else []
        rows += [_build_row(rollout, listing, has_group_row) for rollout in group]
    first = ">Step" if listing.across_steps else ">Rollout"
    columns = [first, "Prompt and response", ">Reward", ">KL", ">Advantage"]
    # The table has only the start of each response.
    return elements.build_table(columns, rows, downloadable=False)


def _build_prompt(rollout: Row) -> Node:
    text = heatmap.show_whitespace(rollout["prompt"]) if rollout["prompt"] else ""
    return tag("span.prompt", "…" if rollout["prompt_cut"] else "", text)


def _build_drop_badge(reason: str | None) -> Node | None:
    return elements.build_badge("dropped", f"dropped: {reason}") if reason else None


def build_failure_badge(rollout: Row) -> Node | None:
    if not rollout["failure"]:
        return None
    status = "failed" if rollout["failure_source"] == "infrastructure" else "plain"
    return elements.build_badge(status, f"{rollout['failure_source']}: {rollout['failure']}")


def _build_slice_badge(rollout: Row) -> Node | None:
    return elements.build_badge("info", rollout["slice"]) if rollout["slice"] else None


def _build_group_row(rollout: Row, across_steps: bool) -> Node:
    rewards = f"reward {format_fixed(rollout['group_mean'])} ± {format_fixed(rollout['group_std'])}"
    name = f"Step {rollout['step']}" if across_steps else f"Group {rollout['group_id']}"
    line = tag(
        ".line",
        tag("b", name),
        _build_slice_badge(rollout),
        tag("span.text", _build_prompt(rollout)),
        _build_drop_badge(rollout["group_drop_reason"]),
        tag("span.push.muted", rewards),
    )
    return tag("tr.group", tag("td", line, colspan=5))


def _build_row(rollout: Row, listing: RolloutListing, has_group_row: bool) -> Node:
    link_params = {"step": rollout["step"], "rollout": rollout["rollout_id"]}
    tokens = listing.tokens.get(rollout["rollout_id"], [])
    hidden_count = (rollout["response_tokens"] or 0) - sum(token["span"] for token in tokens)
    text = tag(
        "td.text",
        None if has_group_row else [_build_slice_badge(rollout), _build_prompt(rollout)],
        [_build_token(token, listing.scale, link_params) for token in tokens],
        None
        if tokens
        else heatmap.show_whitespace(listing.text_previews.get(rollout["rollout_id"])),
        tag("span.muted", f" +{format_count(hidden_count, 'token')}")
        if tokens and hidden_count > 0
        else None,
        " ",
        build_failure_badge(rollout) if rollout["failure_source"] == "infrastructure" else None,
        None
        if has_group_row and rollout["group_drop_reason"]
        else _build_drop_badge(rollout["drop_reason"]),
    )
    row = tag(
        "tr.selected" if rollout["rollout_id"] == listing.selected else "tr",
        tag("td.num.muted", str(link_params["step" if listing.across_steps else "rollout"])),
        text,
        [
            elements.build_number_cell(rollout[column], format_fixed)
            for column in ("reward", "kl", "advantage")
        ],
    )
    return with_link(row, **link_params, turn=None, position=None)


def _build_token(token: Row, scale: heatmap.ColorScale, link_params: Row) -> Node:
    if token["role"] == OBSERVATION:
        return with_link(
            heatmap.build_observation_node(token), **link_params, turn=token["turn"], position=None
        )
    node = heatmap.build_token_node(token, scale, brief=True)
    return with_link(node, **link_params, turn=None, position=token["position"])
