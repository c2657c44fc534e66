"""Agent episodes and their failures, through `Recorder`."""

import pytest

from rollscope import InputError, Recorder
from rollscope.episodes import detect_error
from rollscope.failures import get_error_kind
from rollscope.rollout_parser import parse_rollout
from store import Run


def record_rollouts(path, *rollouts):
    with Recorder(path) as recorder:
        recorder.log_step(1, rollouts=[{"prompt": "p"} | rollout for rollout in rollouts])
    return Run(path)


def make_call_turn(name="search", **fields):
    return {"action": "call", "tool_calls": [{"name": name, "result": "text", **fields}]}


def test_chat_messages_become_turns_and_calls(tmp_path):
    calls = [
        {"id": key, "function": {"name": "add", "arguments": {"a": value}}}
        for key, value in (("x", 1), ("y", 2))
    ]
    messages = [
        {"role": "assistant", "content": "", "reasoning_content": "hmm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "y", "content": "{'error': 'timed out'}"},
        {"role": "tool", "tool_call_id": "x", "content": "TOOL-OUTPUT"},
        {"role": "assistant", "content": [{"type": "text", "text": "It is 3."}]},
    ]
    run = record_rollouts(tmp_path, {"response": messages, "reward": 0})
    assert run.rows("SELECT arguments, error, error_kind FROM tool_calls ORDER BY call_index") == [
        {"arguments": '{"a": 1}', "error": None, "error_kind": None},
        {"arguments": '{"a": 2}', "error": "timed out", "error_kind": "timeout"},
    ]
    first, last = run.rows("FROM turns ORDER BY turn")
    assert (first["reasoning"], first["outcome"], last["action"]) == (
        "hmm",
        "tool_error",
        "It is 3.",
    )
    assert "TOOL-OUTPUT" in first["observation"]
    assert "TOOL-OUTPUT" not in run.rows("FROM rollouts")[0]["response"]


def test_observation_tokens_split_the_turns_and_are_not_generated(tmp_path):
    roles = ["generated", "generated", "observation", "generated"]
    run = record_rollouts(tmp_path, {"tokens": list("abcd"), "roles": roles, "reward": 1})
    assert run.rows("SELECT action, observation FROM turns ORDER BY turn") == [
        {"action": "ab", "observation": "c"},
        {"action": "d", "observation": None},
    ]
    assert run.table("tokens")["turn"].tolist() == [0, 0, 0, 1]
    assert run.signals()["response_length"].tolist() == [3]


def test_failure_classification(tmp_path):
    cases = [
        ({"turns": [make_call_turn(error="TimeoutError")]}, "timeout", "infrastructure"),
        ({"turns": [make_call_turn(error="HTTP 503")]}, "tool_error", "infrastructure"),
        ({"turns": [{"action": "a", "outcome": "timeout"}]}, "timeout", "infrastructure"),
        ({"finish_reason": "timeout"}, "timeout", "infrastructure"),
        ({"reward_error": "KeyError"}, "grader_error", "infrastructure"),
        ({"reward": float("nan")}, "grader_error", "infrastructure"),
        ({"turns": [make_call_turn(error="Tool x not found.")]}, "malformed_call", "policy"),
        ({"finish_reason": "max_turns"}, "turn_limit", "policy"),
        ({"finish_reason": "length"}, "truncation", "policy"),
        ({"turns": [make_call_turn(error="timeout"), make_call_turn()]}, "wrong_answer", "policy"),
        ({"reward": 0.2, "components": {"accuracy": 0, "format": 1}}, "wrong_answer", "policy"),
        ({"reward": 1}, None, None),
        ({"reward": -3}, None, None),
    ]
    defaults = {"turns": [{"action": "a"}], "reward": 0}
    run = record_rollouts(tmp_path, *(defaults | fields for fields, *_ in cases))
    rows = run.rows("SELECT failure, failure_source FROM rollouts ORDER BY rollout_id")
    assert [tuple(row.values()) for row in rows] == [case[1:] for case in cases]


def test_episode_signals_count_calls_by_tool(tmp_path):
    run = record_rollouts(
        tmp_path,
        {"turns": [make_call_turn(error="timed out", seconds=3), make_call_turn(seconds=1)]},
        {"turns": [make_call_turn("python", error="timed out"), {"action": "done"}]},
        {"turns": [make_call_turn("pyhton", error="Tool pyhton not found.")]},
        {"turns": [{"action": "done"}]},
    )
    signals = {name: series.iloc[0] for name, series in run.signals().items()}
    expected = {
        "turns": 1.5,
        "tool_calls": 1.0,
        "tool_error_fraction": 0.75,
        "timeout_fraction": 0.5,
        "infrastructure_failure_fraction": 0.25,
        "tool/search/calls": 2,
        "tool/search/timeouts": 1,
        "tool/search/call_seconds": 2.0,
        "tool/(unknown)/errors": 1,
    }
    assert {name: signals[name] for name in expected} == expected


@pytest.mark.parametrize("result", ["The request timeout is 30 s.", "Errors are rare.", "42"])
def test_ordinary_tool_output_is_no_error(result):
    assert detect_error(result) is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"turns": 3}, "`turns` must be a list"),
        ({"turns": [{"text": "a"}]}, "`text` is not a turn field"),
        ({"turns": [make_call_turn(error_kind="slow")]}, "`error_kind` must be one of"),
        ({"turns": [{"action": "a"}] * 2, "token_ids": [1, 2]}, "cannot be assigned to its 2"),
    ],
)
def test_invalid_turns_are_refused(fields, message):
    with pytest.raises(InputError, match=message):
        parse_rollout(fields, 0)


ANTHROPIC = [
    {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}],
    },
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "1", "content": "Timed out", "is_error": True}
        ],
    },
    {"role": "assistant", "content": [{"type": "text", "text": "Done"}]},
]
RESPONSES_API = [
    {"type": "reasoning", "summary": [{"text": "Hmm"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"a": 1}'},
    {"type": "function_call_output", "call_id": "1", "output": "Error: Timed out"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done"}]},
]
TAGGED = [
    {"role": "assistant", "content": '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'},
    {"role": "user", "content": "<tool_response>\nError: Timed out\n</tool_response>"},
    {"role": "assistant", "content": "Done"},
]


@pytest.mark.parametrize("messages", [ANTHROPIC, RESPONSES_API, TAGGED])
def test_other_message_formats_give_the_same_episode(messages):
    (rollout,) = parse_rollout({"response": messages}, 0)[1].rollouts
    assert [(c.name, c.arguments, get_error_kind(c)) for c in rollout.calls] == [
        ("f", '{"a": 1}', "timeout")
    ]
    assert (len(rollout.turns), rollout.turns[1].action) == (2, "Done")
    assert "Timed out" not in rollout.response
