"""Agent episodes in rollout dumps. The records follow each writer's source."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.workbench.importers import logs
from workbench.importers import verifiers_traces

CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": "[2, 2]"}}
PROMPT = [{"role": "user", "content": "2+2?"}]
COMPLETION = [
    {"role": "assistant", "content": "", "reasoning_content": "Add.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Error: the request timed out"},
    {"role": "assistant", "content": "5"},
]
MESSAGES = PROMPT + COMPLETION
RESULT = {"example_id": 3, "prompt": PROMPT, "reward": 0.0, "task": "sums", "answer": "4"}
RESULT |= {"completion": [COMPLETION[0] | {"tool_calls": [json.dumps(CALL)]}, *COMPLETION[1:]]}
RESULT |= {"timing": {"generation_ms": 1500.0}, "metrics": {"match": 0.0, "num_turns": 2.0}}
TRACE = {
    "id": "t",
    "nodes": [{"message": m, "sampled": m["role"] == "assistant"} for m in MESSAGES],
    "calls": [{"node": 3, "time": {"start": 10.0, "end": 12.0}}],
    "rewards": {"match": {"score": 0.0, "weight": 1.0}},
    "task": {"data": {"idx": 3, "prompt": "2+2?", "answer": "4"}},
    "timing": {"agent": {"model": {"duration": 1.5}}, "scoring": {"start": 0.0, "end": 0.0}},
}
MILES = {"sample_index": 0, "group_index": 0, "status": "completed", "reward": 0}
MILES |= {"prompt": "<user>2+2?", "messages": MESSAGES}
ART = {"group_index": 0, "trajectory_index": 0, "reward": 0.0, "metadata": '{"task": "sums"}'}
ART["messages"] = [
    {"role": m["role"], "content": m["content"], "tool_call_id": m.get("tool_call_id")}
    | {"tool_calls": json.dumps([CALL]) if "tool_calls" in m else None}
    | {"trainable": m["role"] == "assistant"}
    for m in MESSAGES
]
CHOICES = [
    {"message": m, "finish_reason": "stop"} if m["role"] == "assistant" else m for m in MESSAGES
]


@pytest.mark.parametrize(
    ("name", "record", "reasoning", "slice_name"),
    [
        ("1.jsonl", {"messages": MESSAGES, "reward": 0, "env": "sums"}, "Add.", "sums"),
        ("1.jsonl", {"prompt": PROMPT, "completion": COMPLETION, "reward": 0}, "Add.", None),
        ("trajectory/1.jsonl", MILES, "Add.", None),
        ("trajectories/train/0001.parquet", ART, None, "sums"),
        (
            "trajectories/train/0001.parquet",
            ART | {"trajectory_json": json.dumps({"messages_and_choices": CHOICES})},
            "Add.",
            "sums",
        ),
        ("results.jsonl", RESULT, "Add.", "sums"),
        ("traces.jsonl", {"id": "e", "env": {"id": "sums"}, "traces": [TRACE]}, "Add.", "sums"),
        ("rollouts/step_1/train/all/traces.jsonl", TRACE, "Add.", None),
    ],
)
def test_each_layout_gives_turns_and_calls(imported, tmp_path, name, record, reasoning, slice_name):
    path = tmp_path / "job" / name
    path.parent.mkdir(parents=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist([record]), path)
    else:
        path.write_text(logs.format_jsonl([record]))
    run = imported([tmp_path / "job"])
    (row,) = run.rows("""
        SELECT step, prompt, response, slice, failure, name, arguments, error_kind
        FROM rollouts JOIN tool_calls USING (step, rollout_id)""")

    response = "\n".join(filter(None, [reasoning, "add([2, 2])", "5"]))
    assert [*row.values()] == [
        1,
        "2+2?",
        response,
        slice_name,
        "timeout",
        "add",
        "[2, 2]",
        "timeout",
    ]
    assert (run.curve("turns"), run.curve("reward")) == ({1: 2}, {1: 0})


def test_tool_calls_fall_to_zero_when_the_model_stops_calling(imported):
    rows = [
        {"step": 1, "messages": MESSAGES, "reward": 0},
        {"step": 2, "messages": [*PROMPT, COMPLETION[-1]], "reward": 0},
    ]

    assert imported(logs.format_jsonl(rows), "rollouts.jsonl").curve("tool_calls") == {1: 1, 2: 0}


def test_outputs_of_one_verl_episode_are_one_rollout(imported):
    rows = [
        {"input": prompt, "output": output, "score": score, "uid": uid}
        for uid, prompt, output, score in (
            ("u_0_0", "2+2?", "5", 1.0),
            ("u_0_1", "2+2?5Again.", "4", 1.0),
            *[("u_1_0", "2+2?", "3", 0.25)] * 2,  # A repeated uid is not a further output.
        )
    ]
    run = imported(logs.format_jsonl(rows), "1.jsonl")
    turns = run.rows("SELECT action, observation FROM turns WHERE rollout_id = 0 ORDER BY turn")

    assert run.curve("reward") == {1: 0.5} and run.rows("SELECT size FROM groups") == [{"size": 3}]
    assert [tuple(turn.values()) for turn in turns] == [("5", "Again."), ("4", None)]


def test_branches_of_one_miles_sample_are_one_rollout(imported):
    branch = [*MESSAGES[:-1], {"role": "assistant", "content": "4"}]
    run = imported(logs.format_jsonl([MILES, MILES | {"messages": branch}]), "1.jsonl")

    assert run.rows("SELECT response FROM rollouts") == [{"response": "Add.\nadd([2, 2])\n5\n4"}]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ({"stop_condition": "agent_completed", "ok": True, "errors": [{"type": "X"}]}, "stop"),
        ({"stop_condition": "max_turns"}, "max_turns"),
        ({"stop_condition": "agent_timeout"}, "timeout"),
        ({"stop_condition": "max_total_tokens"}, "context_overflow"),
        ({"stop_condition": "user_closed", "calls": [{"finish_reason": "length"}]}, "length"),
        ({"errors": [{"type": "ProviderError"}]}, "server_error"),
        ({"errors": [{"type": "SandboxError"}]}, "environment_error"),
        ({}, None),
    ],
)
def test_finish_reason_of_a_trace(ending, expected):
    assert verifiers_traces.convert_episode(TRACE | ending)["finish_reason"] == expected


def test_times_and_grader_errors_of_traces():
    error = {"type": "TaskError", "message": "no judge", "stage": "scoring"}
    rollout = verifiers_traces.convert_episode(TRACE | {"errors": [error]})
    result = verifiers_traces.convert_result(RESULT | {"error": {"error": "ModelError"}})

    assert rollout["reward_error"] == "TaskError: no judge"
    assert [turn["seconds"] for turn in rollout["turns"]] == [None, 2]
    assert (rollout["generation_seconds"], rollout["reward_seconds"]) == (1.5, None)
    assert (result["finish_reason"], result["generation_seconds"]) == ("server_error", 1.5)
    assert result["components"] == {"match": 0}
