"""A timeline of a step's slowest rollouts by turn, with links to their trajectories."""

from collections.abc import Iterator

from store.read.queries import Row
from workbench.render.charts import PHASE_COLORS
from workbench.render.formats import format_latency, format_number
from workbench.render.heatmap import show_whitespace
from workbench.render.markup import Node, tag, with_link
from workbench.ui import elements
from workbench.ui.time_breakdown import build_swatch

_FAILED, _FAILED_CALL = "turn with a failed search", "failed call"
_COLORS = {name: PHASE_COLORS[name] for name in ("generation", "retrieval", "reward")}
_COLORS["tools"] = PHASE_COLORS["retrieval"]
_COLORS[_FAILED] = _COLORS[_FAILED_CALL] = PHASE_COLORS["discarded"]


def build_timeline(rollouts: list[Row], run: str, step: int) -> Node:
    longest, median = rollouts[0]["seconds"] or 1.0, rollouts[0]["median_seconds"]
    has_queue_times = any(rollout["queue_seconds"] is not None for rollout in rollouts)
    rows = []
    for rollout in rollouts:
        link_params = {"run": run, "step": step, "rollout": rollout["rollout_id"]}
        spans = [
            with_link(
                _build_span(kind, seconds, turn, longest), "trajectories", **link_params, turn=turn
            )
            for kind, seconds, turn in _iterate_spans(rollout)
        ]
        median_marker = tag("span.median", style=f"left: {median / longest:.2%}")
        reason = rollout["drop_reason"]
        row = tag(
            "tr",
            tag(
                "td.num.link", str(rollout["rollout_id"]), title=show_whitespace(rollout["prompt"])
            ),
            tag("td.track", tag(".bar", spans, median_marker)),
            elements.build_number_cell(rollout["seconds"], format_latency),
            elements.build_number_cell(rollout["queue_seconds"], format_latency)
            if has_queue_times
            else None,
            tag("td.num", format_number(rollout["response_tokens"])),
            tag(
                "td.nowrap.narrow",
                f"{rollout['finish_reason']} ",
                elements.build_badge("dropped", f"dropped: {reason}") if reason else None,
            ),
        )
        rows.append(with_link(row, "trajectories", **link_params))
    kinds = {kind for rollout in rollouts for kind, _, _ in _iterate_spans(rollout)}
    keys = [
        tag("span", build_swatch(color), kind) for kind, color in _COLORS.items() if kind in kinds
    ]
    columns = [">Rollout", f"Timeline (0 to {format_latency(longest)})", ">Time"]
    columns += (
        [">Queued", ">Tokens", "Finish reason, filter"]
        if has_queue_times
        else [">Tokens", "Finish reason, filter"]
    )
    return tag(
        "",
        tag(".legend", keys, tag("span", f"dashed line: step median, {format_latency(median)}")),
        elements.build_table(columns, rows, "tight"),
    )


def _iterate_spans(rollout: Row) -> Iterator[tuple[str, float, int | None]]:
    for turn in rollout["turns"]:
        seconds = turn["seconds"] or 0.0
        if turn["outcome"] in ("timeout", "server_error"):
            # A failed query returns no passage, so its latency is not stored separately.
            yield _FAILED, seconds, turn["turn"]
            continue
        tools = min(turn["tool_seconds"] or 0.0, seconds)
        yield "generation", seconds - tools, turn["turn"]
        if tools and turn["outcome"] in ("tool_error", "environment_error"):
            yield _FAILED_CALL, tools, turn["turn"]
        elif tools:
            yield "retrieval" if turn["searched"] else "tools", tools, turn["turn"]
    if rollout["reward_seconds"]:
        yield "reward", rollout["reward_seconds"], None


def _build_span(kind: str, seconds: float, turn: int | None, longest: float) -> Node:
    prefix = "" if turn is None else f"Turn {turn}: "
    return tag(
        "span",
        style=f"width: {seconds / longest:.2%}; background: {_COLORS[kind]}",
        title=f"{prefix}{kind}, {format_latency(seconds)}",
        tabindex=-1,
    )
