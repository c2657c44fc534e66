"""One rollout in full, with all recorded values of the selected token."""

import math

import streamlit as st

from rollscope_core.formatting import printable
from store.read.queries import RolloutDetail, Row
from store.schema.views import VIEWS
from workbench.render import chart_sql, charts, heatmap
from workbench.render.formats import ABSENT, format_number
from workbench.render.markup import Node, tag, with_link
from workbench.ui import elements, episode, plots, query_params

WINDOW_TOKENS = 65_536
"""Maximum number of tokens in one view."""
_MAX_EAGER_TOKENS, _BLOCK_TOKENS = 1500, 400
"""Above `_MAX_EAGER_TOKENS`, only the blocks near the viewport are rendered as tokens."""
_PROMPT_CHARACTERS = 20_000
_ROLLOUT_COLUMNS = (
    *("reward", "score", "advantage", "kl", "kl_k3", "sampler_gap", "entropy"),
    *("response_tokens", "trained_tokens", "policy_version"),
)
_TOKEN_COLUMNS = (
    *("kl", "logp_sampler", "logp_old", "logp_ref", "entropy", "advantage", "value"),
    *("value_target", "kl_penalty", "token_id"),
)
_TOKEN_CONTEXT = ("turn", "policy_version", "sampler_temperature", "trainer_temperature")


def show_detail(
    detail: RolloutDetail, scale: heatmap.ColorScale, evaluation: bool, run_key: str
) -> None:
    if detail.caveat:
        elements.show_notice("info", detail.caveat)
    is_episode = episode.is_episode(detail)
    turn = episode.select_turn(detail) if is_episode else None
    tokens = _filter_turn(detail.tokens, turn)
    # The view scrolls to the selected token, and an episode should open at its question.
    first_turn = _filter_turn(tokens, tokens[0]["turn"]) if tokens else []
    token = _select_token(tokens, first_turn, scale)
    height = "max(19rem, 100vh - 24rem)" if is_episode else "max(19rem, 100vh - 38rem)"
    elements.show_clickable(_build_text(detail, turn, token, scale), "tokens", height=height)
    rollout = detail.rollout
    if rollout["reward_error"]:
        failure_source = "A search" if rollout["drop_reason"] == "tool_error" else "The reward"
        if rollout["finish_reason"] == "environment_error":
            failure_source = "The environment"
        elements.show_notice("warning", rollout["reward_error"], f"{failure_source} failed")
    components = [
        (
            f"reward: {component['name']}",
            format_number(component["value"], 4),
            "A reward component.",
        )
        for component in detail.components
    ]
    values = _format_columns("rollouts", rollout, _ROLLOUT_COLUMNS)
    elements.show_html(
        elements.build_metric_row(values + _build_context_metrics(detail, evaluation) + components)
    )
    if token is None:
        elements.show_note("This rollout was recorded without its tokens.")
        return
    with st.container(border=True, gap="xsmall", key="token-numbers"):
        sql = chart_sql.build_tokens_query(evaluation, rollout["step"], rollout["rollout_id"])
        elements.show_html(_build_token_card(token, elements.build_sql_link(run_key, sql)))
        figure = charts.plot_log_probabilities(tokens, token["position"])
        if figure.data:
            plots.show_plot(figure, "logp")
    positions = [other["position"] for other in tokens]
    plots.on_click(
        "logp", lambda _, x: query_params.update_params(position=plots.find_nearest(positions, x))
    )


def _select_token(
    tokens: list[Row], first_turn: list[Row], scale: heatmap.ColorScale
) -> Row | None:
    """Return the token in the URL, else the first search match, else the trained token of
    `first_turn` with the largest magnitude.
    """

    def get_magnitude(token: Row) -> tuple[bool, float]:
        value = scale.metric.get_value(token) or 0.0
        return bool(token["trained"]), math.inf if math.isnan(value) else abs(value)

    position = query_params.get_integer("position")
    requested = (token for token in tokens if token["position"] == position)
    matches = (token for token in tokens if token.get("found"))
    return (
        next(requested, None)
        or next(matches, None)
        or max(first_turn, key=get_magnitude, default=None)
    )


def _build_text(
    detail: RolloutDetail, turn: int | None, selected: Row | None, scale: heatmap.ColorScale
) -> Node:
    tokens, prompt = _filter_turn(detail.tokens, turn), detail.rollout["prompt"] or ""
    first = tokens.index(selected) // WINDOW_TOKENS * WINDOW_TOKENS if selected else 0
    window = tokens[first : first + WINDOW_TOKENS]
    remaining_count = len(tokens) - first - WINDOW_TOKENS

    def build_jump_link(text: str, index: int) -> Node:
        return with_link(tag("span.link", text), position=tokens[index]["position"])

    def render_tokens(tokens_to_render: list[Row]) -> list[Node]:
        if len(window) <= _MAX_EAGER_TOKENS:
            return _build_token_nodes(tokens_to_render, scale, selected)
        return [
            tag(".block", _build_token_nodes(block, scale, selected))
            if any(token is selected for token in block)
            else heatmap.build_lazy_block(block, scale)
            for block in _split_blocks(tokens_to_render)
        ]

    if len(prompt) > _PROMPT_CHARACTERS:
        prompt = "…" + prompt[-_PROMPT_CHARACTERS:]
    before = tag("span.prompt", printable(prompt))
    if first:
        before = build_jump_link(f"← {first:,} earlier tokens ", first - 1)
    after = (
        build_jump_link(f" {remaining_count:,} more tokens →", first + WINDOW_TOKENS)
        if remaining_count > 0
        else None
    )
    if not episode.is_episode(detail):
        body = render_tokens(window) or printable(detail.rollout["response"] or "")
        return tag(".text.large", before, body, after, style="padding: 3px")
    blocks = [
        episode.build_turn_block(
            detail, row, _filter_turn(window, row["turn"]), render_tokens, turn is not None
        )
        for row in _filter_turn(detail.turns, turn)
        if _filter_turn(window, row["turn"]) or not _filter_turn(tokens, row["turn"])
    ]
    return tag("", tag(".text", before), blocks, after, style="padding: 3px")


def _build_token_nodes(
    tokens: list[Row], scale: heatmap.ColorScale, selected: Row | None
) -> list[Node]:
    return [
        with_link(
            heatmap.build_token_node(token, scale, token is selected), position=token["position"]
        )
        for token in tokens
    ]


def _split_blocks(tokens: list[Row]) -> list[list[Row]]:
    """Split `tokens` into blocks, at newlines where possible, since a block ends a line."""
    blocks: list[list[Row]] = [[]]
    for token in tokens:
        blocks[-1].append(token)
        if len(blocks[-1]) >= (
            _BLOCK_TOKENS // 2 if "\n" in (token["text"] or "") else _BLOCK_TOKENS
        ):
            blocks.append([])
    return [block for block in blocks if block]


def _filter_turn(rows: list[Row], turn: int | None) -> list[Row]:
    return rows if turn is None else [row for row in rows if row["turn"] == turn]


def _build_context_metrics(
    detail: RolloutDetail, evaluation: bool
) -> list[tuple[str, str, str | None]]:
    rollout, metrics = detail.rollout, []
    if not evaluation and rollout["policy_version"] is not None:
        lag = rollout["step"] - 1 - rollout["policy_version"]
        metrics.append(
            (
                "staleness",
                str(lag),
                "Policy lag: steps between the weights that sampled it and the trainer's.",
            )
        )
    if labeled_retrievals := [row for row in detail.retrievals if row["gold"] is not None]:
        gold = len({row["passage_id"] for row in labeled_retrievals if row["gold"]})
        metrics.append(("gold hits", str(gold), "Distinct gold passages retrieved."))
    return metrics + (
        [("ground truth", detail.answer, "The reference answer.")] if detail.answer else []
    )


def _build_token_card(token: Row, sql: Node) -> Node:
    trained = "trained" if token["trained"] else "not trained"
    title = tag(
        ".line",
        tag("b", f"Token {token['position']}"),
        tag("code.text", heatmap.show_whitespace(token["text"])),
        elements.build_badge("plain" if token["role"] == "generated" else "warning", token["role"]),
        elements.build_badge("plain", trained),
        elements.build_badge("plain", "■ stop token") if token["stop"] else None,
        sql,
    )
    context = ", ".join(
        f"{name} {value}" for name, value, _ in _format_columns("tokens", token) if value != ABSENT
    )
    return tag(
        "",
        title,
        elements.build_metric_row(_format_columns("tokens", token, _TOKEN_COLUMNS)),
        tag(".sub", context),
    )


def _format_columns(
    view: str, row: Row, columns: tuple[str, ...] = _TOKEN_CONTEXT
) -> list[tuple[str, str, str | None]]:
    """Return (SQL column name, value, column comment) for each of `columns`."""
    comments = {column.name: column.comment for column in VIEWS[view].table.columns}
    return [(name, format_number(row[name], 4), comments[name]) for name in columns]
