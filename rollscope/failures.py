"""Why a rollout failed, and whether the policy or the infrastructure caused it."""

import re

from rollscope.records import Rollout, ToolCall

POLICY_FAILURES = ("wrong_answer", "malformed_call", "turn_limit", "truncation")
INFRASTRUCTURE_FAILURES = ("timeout", "tool_error", "grader_error", "server_error")
CALL_ERROR_KINDS = ("timeout", "tool_error", "malformed_call", "unknown_tool")
CORRECTNESS_COMPONENT = re.compile(
    r"^(?!.*(?:format|syntax|tool|call))(?:.*[_/])?"
    r"(?:acc|accuracy|correct|correctness|exact_match|em)(?:$|[_/])",
    re.I,
)
"""Matches the name of a reward component that says whether the answer is correct."""

_ERROR_PATTERNS = {
    "unknown_tool": re.compile(
        r"tool \S+ not found|unknown (?:tool|function)|there is no tool|no such tool", re.I
    ),
    "malformed_call": re.compile(
        r"unexpected keyword argument|missing \d+ required|invalid (?:json|arguments)"
        r"|argument after \*\*|unsupported tool call type",
        re.I,
    ),
    "timeout": re.compile(r"time-?out|timed out|deadline.exceeded", re.I),
}
FAILURES_BY_FINISH_REASON = {
    "timeout": "timeout",
    "server_error": "server_error",
    "environment_error": "tool_error",
    "max_turns": "turn_limit",
    "length": "truncation",
    "context_overflow": "truncation",
}


def get_error_kind(call: ToolCall) -> str | None:
    """Return the `error_kind` of `call`, inferred from its `error` if the trainer gave none."""
    if call.error_kind or call.error is None:
        return call.error_kind
    error = call.error
    return next((kind for kind, p in _ERROR_PATTERNS.items() if p.search(error)), "tool_error")


def is_timeout(error: BaseException) -> bool:
    """Return whether the message or a class of `error`, such as `ReadTimeout`, names a timeout."""
    texts = (str(error), *(base.__name__ for base in type(error).__mro__))
    return any(map(_ERROR_PATTERNS["timeout"].search, texts))


def describe_exception(error: BaseException) -> str:
    """Return the class and the message of `error`. Many timeouts have no message."""
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def has_timeout(rollout: Rollout) -> bool:
    """Return whether `rollout`, or any of its tool calls, timed out."""
    return rollout.finish_reason == "timeout" or any(
        get_error_kind(call) == "timeout" for call in rollout.calls
    )


def classify_failure(rollout: Rollout, has_reference: bool) -> str | None:
    """Return the failure of `rollout`, or None if no failure is evident.

    An infrastructure failure takes priority, since the reward then does not measure the policy.
    A failed call counts unless a later call of the same tool succeeded.
    """
    ending = FAILURES_BY_FINISH_REASON.get(rollout.finish_reason or "")
    last_errors = {call.name: get_error_kind(call) for call in rollout.calls}.values()
    for failure in INFRASTRUCTURE_FAILURES:
        if failure == ending or failure in last_errors:
            return failure
    if rollout.reward_error or (rollout.reward is not None and rollout.finite_reward is None):
        return "grader_error"
    is_correct = _is_correct(rollout, has_reference)
    if is_correct:
        return None
    last_action = next((t for t in reversed(rollout.turns) if _is_attempt(t.outcome)), None)
    if last_action and (
        last_action.outcome == "malformed" or any(map(get_error_kind, last_action.calls))
    ):
        return "malformed_call"
    return ending or ("wrong_answer" if is_correct is False else None)


def get_failure_source(failure: str | None) -> str | None:
    return failure and ("policy" if failure in POLICY_FAILURES else "infrastructure")


def _is_attempt(outcome: str | None) -> bool:
    return outcome in ("malformed", "tool", "tool_error", "search", "step")


def _is_correct(rollout: Rollout, has_reference: bool) -> bool | None:
    """Return None if the reward does not tell, since a positive reward may be partial credit."""
    for name, value in rollout.reward_components.items():
        if CORRECTNESS_COMPONENT.search(name) and value == value:
            return value > 0
    if (reward := rollout.reward) is None:
        return None
    is_wrong = reward <= 0 if has_reference else rollout.is_episode and reward == 0
    return False if is_wrong else None
