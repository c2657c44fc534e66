"""The text of a turn: `<think>...</think><answer>search[query] || finish[answer]</answer>`."""

import re
from typing import Literal, NamedTuple

from trainer.config.rollout_settings import SearchSettings

ANSWER_END_TAG = "</answer>"
_AFTER_THOUGHT = re.compile(r"</think>\s*<answer>")
_CALL = re.compile(r"(search|finish)\[(.*)\]", re.IGNORECASE | re.DOTALL)


class SearchAction(NamedTuple):
    kind: Literal["search", "finish"]
    text: str


def get_prefill(settings: SearchSettings) -> str:
    """Return the text that is prefilled at the start of each turn."""
    return "<think>" if settings.think else "<answer>"


def parse_actions(turn: str, settings: SearchSettings) -> list[SearchAction]:
    """Return the actions in `turn`, up to the first `finish`, or an empty list if malformed."""
    if settings.think:
        opening_match = _AFTER_THOUGHT.search(turn)
        turn = turn[opening_match.end() :] if opening_match else ""
    body, end_tag, _ = turn.partition(ANSWER_END_TAG)
    action_texts = [
        action_text.strip()
        for action_text in body.split(settings.action_separator)
        if action_text.strip()
    ]
    if not end_tag:
        return []
    actions = []
    for action_text in action_texts[: settings.max_actions_per_turn]:
        call = _CALL.fullmatch(action_text)
        if not call or call[1].lower() == "finish":
            return [*actions, SearchAction("finish", call[2].strip() if call else action_text)]
        if query := call[2].strip():
            actions.append(SearchAction("search", query))
    return actions


def format_action(action: SearchAction, settings: SearchSettings) -> str:
    thought = "I must search." if action.kind == "search" else "I can answer."
    prefix = f"{thought}</think><answer>" if settings.think else ""
    # After a space, a name has the tokens that it has in a passage, and is easier to copy.
    return f"{prefix}{action.kind}[ {action.text}]{ANSWER_END_TAG}"


def build_instructions(settings: SearchSettings) -> str:
    """Return the prompt template for models without a warmup."""
    thought = "<think>your reasoning</think>" if settings.think else ""
    multi_action_text = (
        f" Up to {settings.max_actions_per_turn} actions fit a turn, with "
        f"{settings.action_separator} between them."
    )
    return (
        f"Answer the question in at most {settings.max_turns} turns. Each turn is "
        f"{thought}<answer>ACTION</answer>. The action search[query] returns passages, and "
        "finish[answer] gives your final answer, in a few words."
        f"{multi_action_text if settings.max_actions_per_turn > 1 else ''}\nQuestion: {{prompt}}\n"
    )
