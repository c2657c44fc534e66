"""The episodes that the verifiers library writes, alone or under prime-rl."""

import re
from typing import Any

from rollscope.field_parser import is_conversation
from workbench.importers.dump_episodes import Fields, convert_completion

_FINISH_REASONS = {
    **dict.fromkeys(("max_turns", "max_turns_reached"), "max_turns"),
    **dict.fromkeys(("max_output_tokens", "max_turn_tokens"), "length"),
    **dict.fromkeys(("max_input_tokens", "max_total_tokens"), "context_overflow"),
    **dict.fromkeys(("prompt_too_long", "compaction_failed"), "context_overflow"),
}
"""By `stop_condition`."""
_ERROR_FINISH_REASONS = {
    "Timeout": "timeout",
    "OverlongPrompt": "context_overflow",
    "ToolParse|EmptyModelResponse": "stop",  # The policy caused these.
    "Model|Provider": "server_error",
}
"""By a pattern in the names of an error's types. Any other error is the environment's."""
_STATISTIC = re.compile(r"num_turns|\w+_(?:calls|ms)|example_id|reward")
_PROMPT_FIELDS = ("prompt", "system_prompt")


def convert_result(fields: Fields) -> Fields:
    """Convert a line of `results.jsonl`, the format before verifiers had traces."""
    completion, error = fields["completion"], fields.get("error") or ""
    if isinstance(error, dict):
        error = error.get("error_chain_str") or error["error"]
    if is_conversation(completion):
        rollout = convert_completion(completion, bool(fields.get("tool_defs")))
    else:
        rollout = {"response": completion or ""}
    if "ToolParse" in error:
        _mark_malformed(rollout)
    metadata = {name: fields.get(name) for name in ("task", "env_name", "answer", "info")}
    metadata = {name: value for name, value in metadata.items() if value and value != "default"}
    timing, condition = fields.get("timing") or fields, fields.get("stop_condition")
    return rollout | {
        "prompt": fields["prompt"] or "",
        "group_id": f"{metadata.get('env_name', metadata.get('task'))}/{fields['example_id']}",
        "row_index": fields["example_id"],
        "metadata": metadata,
        "answer": metadata.get("answer"),
        "reward": fields["reward"],
        "components": {
            name: value
            for name, value in (fields.get("metrics") or fields).items()
            if isinstance(value, float) and not _STATISTIC.fullmatch(name)
        },
        "finish_reason": _get_finish_reason(condition, error, bool(fields.get("is_truncated"))),
        "length": int((fields.get("token_usage") or {}).get("output_tokens", 0)) or None,
        "generation_seconds": _get_stage_seconds(timing, "generation"),
        "reward_seconds": _get_stage_seconds(timing, "scoring"),
    }


def convert_episode(fields: Fields) -> Fields:
    """Convert an episode, or a lone trace. Its `step`, if any, is the one that dispatched it."""
    traces: list[Fields] = fields.get("traces", [fields]) or [fields | {"nodes": []}]
    trace = next((trace for trace in traces if trace.get("rewards")), traces[0])
    info = trace.get("info") or {}
    work = (fields.get("run") or {}).get("work") or {}
    rewards = {name: reward for name, reward in (trace.get("rewards") or {}).items() if reward}
    components = {
        name: (reward.get("score") or 0) * (1 if reward.get("weight") is None else reward["weight"])
        for name, reward in rewards.items()
    }
    row = (fields.get("task") or trace.get("task") or {}).get("data") or {}
    environment = fields.get("env") or {}
    return (
        _convert_nodes(trace)
        | _get_ending(fields, trace)
        | _get_times(trace.get("timing") or {})
        | {
            "step": (info.get("dispatch") or work or info.get("arrival") or {}).get("step"),
            "split": info.get("kind", work.get("type")),
            "group_id": (fields.get("group") or {}).get("id"),
            "slice": environment.get("name") or environment.get("id") or None,
            "metadata": {name: value for name, value in row.items() if name not in _PROMPT_FIELDS},
            "row_index": row.get("idx"),
            "answer": row.get("answer"),
            "reward": sum(components.values()) if components else None,
            "components": components,
        }
    )


def _convert_nodes(trace: Fields) -> Fields:
    """An assistant message that was not sampled is context, such as a rewritten history."""
    nodes = trace["nodes"]
    sampled_indexes = [index for index, node in enumerate(nodes) if node.get("sampled")]
    start = sampled_indexes[0] if sampled_indexes else len(nodes)
    messages = [
        node["message"]
        if node.get("sampled") or node["message"]["role"] != "assistant"
        else node["message"] | {"role": "user"}
        for node in nodes[start:]
    ]
    has_tools = bool(trace.get("tools")) or any(node.get("tools") for node in nodes)
    rollout = convert_completion(messages, has_tools)
    seconds = {call.get("node"): _get_duration(call.get("time")) for call in trace.get("calls", ())}
    for turn, index in zip(rollout.get("turns", ()), sampled_indexes, strict=False):
        turn["seconds"] = seconds.get(index)
    if trace.get("stop_condition") == "format_violation":
        _mark_malformed(rollout)
    return rollout | {
        "prompt": [node["message"] for node in nodes[:start]] or "",
        "length": sum(sum(node.get("mask") or ()) for node in nodes) or None,
    }


def _get_ending(episode: Fields, trace: Fields) -> Fields:
    """A record that is `ok` may still list the errors of its earlier attempts."""
    records = [record for record in (trace, episode) if not record.get("ok")]
    error = next((record["errors"][-1] for record in records if record.get("errors")), {})
    condition = trace.get("stop_condition") or ("timeout" if episode.get("is_timeout") else None)
    calls = [call for call in trace.get("calls", ()) if not call.get("error")]
    is_truncated = bool(calls) and calls[-1].get("finish_reason") == "length"
    if error.get("stage") == "scoring" or condition == "scoring_timeout":
        return {"reward_error": f"{error['type']}: {error['message']}" if error else condition}
    return {"finish_reason": _get_finish_reason(condition, error.get("type", ""), is_truncated)}


def _get_finish_reason(condition: str | None, error_types: str, is_truncated: bool) -> str | None:
    if "timeout" in (condition or ""):
        return "timeout"
    if error_types:
        reasons = (r for p, r in _ERROR_FINISH_REASONS.items() if re.search(p, error_types))
        return next(reasons, "environment_error")
    if condition in _FINISH_REASONS:
        return _FINISH_REASONS[condition]
    return "length" if is_truncated else "stop" if condition else None


def _mark_malformed(rollout: Fields) -> None:
    turns = rollout.setdefault("turns", [{"action": rollout.get("response")}])
    turns[-1]["outcome"] = "malformed"


def _get_times(timing: Fields) -> Fields:
    agent = timing.get("agent") or {}
    return {
        "generation_seconds": _get_duration(agent.get("model")),
        "tool_seconds": _get_duration(agent.get("harness")),
        "reward_seconds": _get_duration(timing.get("scoring")),
    }


def _get_stage_seconds(timing: Fields, stage: str) -> float | None:
    milliseconds = timing.get(f"{stage}_ms")
    return _get_duration(timing.get(stage)) if milliseconds is None else milliseconds / 1000


def _get_duration(span: Any) -> float | None:
    """Return None for a `span` that was not measured, whose fields are 0."""
    if not isinstance(span, dict):
        return None
    return span.get("duration") or (span["end"] - span["start"] if span.get("end") else None)
