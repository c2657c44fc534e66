"""An agent episode by turn: each action, and the result of each query or tool call."""

import itertools
from collections.abc import Callable

import streamlit as st

from rollscope.records import OBSERVATION
from rollscope_core.formatting import printable
from store.read.queries import RolloutDetail, Row
from workbench.render.formats import format_latency, format_number
from workbench.render.markup import Node, tag, with_link
from workbench.ui import elements, query_params

_MAX_TURN_BUTTONS = 6
_PASSAGE_CHARACTERS = 2000
_ALL_TURNS = "all"


def is_episode(detail: RolloutDetail) -> bool:
    """Return whether the rollout has several turns or an environment outcome."""
    plain = (None, "stop", "length")
    return (
        bool(detail.rollout["is_episode"])
        or len(detail.turns) > 1
        or any(turn["outcome"] not in plain for turn in detail.turns)
    )


def select_turn(detail: RolloutDetail) -> int | None:
    """Show the turn selector, and return the selected turn, or None for all turns."""
    turns = [turn["turn"] for turn in detail.turns]
    requested_turn = query_params.get_integer("turn")
    options = [_ALL_TURNS, *turns]
    index = options.index(requested_turn) if requested_turn in turns else 0
    widget_options = {
        "format_func": lambda turn: "All turns" if turn == _ALL_TURNS else f"Turn {turn}",
        "label_visibility": "collapsed",
        **query_params.bind_value("turn", options[index], "position"),
    }
    with elements.create_row(gap="xsmall"):
        if len(turns) <= _MAX_TURN_BUTTONS:
            st.segmented_control("Turn", options, required=True, size="small", **widget_options)
        else:
            st.selectbox("Turn", options, width=140, **widget_options)
        for label, shortcut, target_index in (
            ("Previous turn", "H", index - 1),
            ("Next turn", "L", index + 1),
        ):
            st.button(
                label,
                size="small",
                shortcut=shortcut,
                key=f"turn-{label.split()[0].lower()}",
                disabled=not 0 <= target_index < len(options),
                on_click=query_params.update_params,
                kwargs={"turn": options[target_index % len(options)], "position": None},
            )
    return requested_turn if index else None


def build_turn_block(
    detail: RolloutDetail,
    turn: Row,
    tokens: list[Row],
    render_tokens: Callable[[list[Row]], list[Node]],
    show_passage_text: bool,
) -> Node:
    """Return the turn's action, its tool calls and passages, and its observation tokens."""
    action_nodes = render_tokens([token for token in tokens if token["role"] != OBSERVATION])
    observation_nodes = render_tokens([token for token in tokens if token["role"] == OBSERVATION])
    unsent_note = None
    if turn["outcome"] == "context_overflow" and not observation_nodes:
        unsent_note = tag(
            ".sub", "The observation exceeded the context length, so the model did not receive it."
        )
    elif tokens and turn["observation"] and turn is detail.turns[-1] and not observation_nodes:
        unsent_note = tag(
            ".sub",
            "Not sent to the model, because the episode had ended: ",
            _truncate_text(turn["observation"]),
        )
    return tag(
        "",
        _build_turn_heading(detail, turn),
        tag(".text.lines.prompt", printable(turn["reasoning"]))
        if turn["reasoning"] and not tokens
        else None,
        tag(".text.lines", action_nodes if tokens else printable(turn["action"] or "")),
        _build_search_tables(detail, turn, show_passage_text),
        _build_tool_calls(detail, turn),
        tag(
            ".text.lines",
            observation_nodes
            if tokens
            else tag("span.observed", printable(turn["observation"] or "")),
        ),
        unsent_note,
    )


def _build_turn_heading(detail: RolloutDetail, turn: Row) -> Node:
    turn_tokens = (token for token in detail.tokens if token["turn"] == turn["turn"])
    version = next((token["policy_version"] for token in turn_tokens), None)
    labels = [] if turn["seconds"] is None else [format_latency(turn["seconds"])]
    labels += [] if version is None else [f"policy version {version}"]
    labels += [f"reward {format_number(turn['reward'])}"] if turn["reward"] else []
    outcome = turn["outcome"] or "unknown"
    heading = tag(
        ".line.turn",
        tag("b", f"Turn {turn['turn']}"),
        elements.build_badge(outcome),
        tag("span.push.muted", " · ".join(labels)),
    )
    return with_link(heading, turn=turn["turn"], position=None)


def _build_search_tables(detail: RolloutDetail, turn: Row, show_passage_text: bool) -> list[Node]:
    """Return each query of `turn` with its ranked passages."""
    retrievals = [row for row in detail.retrievals if row["turn"] == turn["turn"]]
    tables = []
    for query, group in itertools.groupby(retrievals, lambda row: row["query"]):
        # A repeated query in one turn returns the same passages twice.
        passages = list({row["rank"]: row for row in group}.values())
        title = tag(
            ".line",
            tag("span.muted", "query"),
            tag("code", printable(query or "")),
            tag("span.push.muted", format_latency(passages[0]["seconds"])),
        )
        rows = [_build_passage_row(row, show_passage_text) for row in passages]
        tables.append(tag(".search", title, tag("table.tight", tag("tbody", rows))))
    return tables


def _build_tool_calls(detail: RolloutDetail, turn: Row) -> list[Node]:
    """Return the tool calls of `turn`, except searches that are shown with their passages."""
    has_retrievals = any(row["turn"] == turn["turn"] for row in detail.retrievals)
    return [
        tag(
            ".search",
            tag(
                ".line",
                tag("span.muted", "call"),
                tag("b", printable(call["name"] or "")),
                tag("code", _truncate_text(call["arguments"])) if call["arguments"] else None,
                elements.build_badge("failed") if call["error"] else None,
                tag("span.muted", call["error_kind"]) if call["error_kind"] else None,
                tag("span.push.muted", format_latency(call["seconds"])),
            ),
            tag(".sub", _truncate_text(call["error"])) if call["error"] else None,
        )
        for call in detail.calls
        if call["turn"] == turn["turn"] and (call["error"] or not has_retrievals)
    ]


def _truncate_text(text: str) -> str:
    return printable(text[:_PASSAGE_CHARACTERS]) + ("…" if len(text) > _PASSAGE_CHARACTERS else "")


def _build_passage_row(row: Row, show_passage_text: bool) -> Node:
    text = _truncate_text(row["text"] or "")
    return tag(
        "tr.gold" if row["gold"] else "tr",
        tag("td.num.muted", format_number(row["rank"])),
        tag(
            "td",
            tag("b", printable(row["title"] or row["passage_id"] or "")),
            " ",
            elements.build_badge("gold", "★ gold") if row["gold"] else None,
            tag(".sub", text) if show_passage_text else None,
            title=printable(f"Passage {row['passage_id']}")
            + ("" if show_passage_text else f": {text}"),
        ),
        tag(
            "td.num",
            format_number(row["score"], 4),
            title="The retriever's score.",
            data_value=row["score"],
        ),
    )
