"""Adapters for reward functions with TRL's or verl's signature."""

import numbers
from collections.abc import Mapping
from typing import Any

from rollscope.rollout_parser import DATASET_ANSWER_COLUMNS
from trainer.tasks.reward_input import RewardInput

_REFERENCE_COLUMNS = (*DATASET_ANSWER_COLUMNS, "label")
_REPLY_ROLES: dict[str | None, str] = {"tool": "tool", "tool_error": "tool", "step": "user"}
"""The chat role of the reply, by turn outcome."""


def build_trl_arguments(samples: list[RewardInput]) -> dict[str, Any]:
    """TRL passes the prompts, the completions and a list for each column of the dataset.

    Prompts and completions are messages if the data is conversational, and otherwise text.
    """
    columns = {name: [sample.answer for sample in samples] for name in _REFERENCE_COLUMNS}
    columns |= {name: [sample.row.get(name) for sample in samples] for name in samples[0].row}
    return {name: column for name, column in columns.items() if name != "prompt"} | {
        "prompts": [sample.messages or sample.prompt for sample in samples],
        "completions": [_format_completion(sample) for sample in samples],
        "environments": [sample.environment for sample in samples],
    }


def _format_completion(sample: RewardInput) -> str | list[dict[str, str]]:
    if sample.messages is None:
        return sample.response
    if not any(turn.outcome in _REPLY_ROLES for turn in sample.episode):
        return [{"role": "assistant", "content": sample.response}]
    messages = []
    for turn in sample.episode:
        messages.append({"role": "assistant", "content": turn.action})
        if turn is not sample.episode[-1]:
            role = _REPLY_ROLES.get(turn.outcome, "user")
            messages.append({"role": role, "content": turn.observation or ""})
    return messages


def build_verl_arguments(sample: RewardInput) -> dict[str, Any]:
    return {
        "data_source": sample.row.get("data_source"),
        "solution_str": sample.response,
        "ground_truth": sample.answer,
        "extra_info": sample.row.get("extra_info") or {},
    }


def convert_verl_result(result: Any) -> Any:
    """Convert a verl reward dictionary: `score` becomes `reward`, and text values are dropped."""
    if not isinstance(result, Mapping):
        return result
    components = {name: value for name, value in result.items() if isinstance(value, numbers.Real)}
    return {"reward" if name == "score" else name: value for name, value in components.items()}
