"""The signals of agent episodes: turns, tool calls and failures."""

from collections import defaultdict

from rollscope import failures
from rollscope.records import Rollout, ToolCall

UNKNOWN_TOOL = "(unknown)"
"""Replaces the name of a tool that does not exist, since a model can invent any number of them."""


def compute_episode_signals(rollouts: list[Rollout]) -> dict[str, float | None]:
    """Return the episode signals of `rollouts`. Without an episode, only failures give any."""
    has_episodes = any(rollout.is_episode for rollout in rollouts)
    if not has_episodes and not any(
        r.finish_reason in ("timeout", "server_error") for r in rollouts
    ):
        return {}
    causes = [failures.classify_failure(rollout, False) for rollout in rollouts]
    calls = [call for rollout in rollouts for call in rollout.calls]
    totals = {
        "timeout_fraction": sum(map(failures.has_timeout, rollouts)),
        "infrastructure_failure_fraction": sum(
            cause in failures.INFRASTRUCTURE_FAILURES for cause in causes
        ),
    }
    if has_episodes:
        totals |= {
            "turns": sum(len(rollout.turns) or 1 for rollout in rollouts),
            "tool_calls": len(calls),
            "turn_limit_fraction": sum(r.finish_reason == "max_turns" for r in rollouts),
        }
    signals: dict[str, float | None] = {name: n / len(rollouts) for name, n in totals.items()}
    if calls:
        signals["tool_error_fraction"] = sum(call.error is not None for call in calls) / len(calls)
    return signals | _compute_tool_signals(calls)


def _compute_tool_signals(calls: list[ToolCall]) -> dict[str, float | None]:
    calls_by_tool: defaultdict[str, list[ToolCall]] = defaultdict(list)
    for call in calls:
        is_unknown = not call.name or failures.get_error_kind(call) == "unknown_tool"
        calls_by_tool[UNKNOWN_TOOL if is_unknown else call.name].append(call)
    signals: dict[str, float | None] = {}
    for name, tool_calls in calls_by_tool.items():
        seconds = [call.seconds for call in tool_calls if call.seconds is not None]
        kinds = [failures.get_error_kind(call) for call in tool_calls]
        signals |= {
            f"tool/{name}/calls": len(tool_calls),
            f"tool/{name}/errors": len(kinds) - kinds.count(None),
            f"tool/{name}/timeouts": kinds.count("timeout"),
            f"tool/{name}/call_seconds": sum(seconds) / len(seconds) if seconds else None,
        }
    return signals
