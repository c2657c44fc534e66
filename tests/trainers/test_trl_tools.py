"""Episodes of real TRL runs, in which a tiny model calls tools that fail on a schedule."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest

from store import Run
from tests import commands

SCRIPT = Path(__file__).parent / "scripts" / "train_trl_tools.py"


@pytest.fixture
def train(agent_model, tmp_path):
    def record_training(*settings):
        command = (sys.executable, SCRIPT, agent_model, "trl", *settings)
        process = commands.run_record("run", *command, cwd=tmp_path)
        assert process.returncode == 0, process.stderr[-3000:]
        run = Run(tmp_path / "run")
        assert not run.rows("FROM events WHERE kind = 'gap'")
        return run

    return record_training


def check_calls_and_tokens(run):
    """Compare with the tools' own log and with TRL's metrics."""
    lines = (run.path.parent / "calls.jsonl").read_text().splitlines()
    expected = Counter((call["name"], call["fault"]) for call in map(json.loads, lines))
    calls = run.rows(
        "SELECT name, error_kind FROM tool_calls "
        "WHERE coalesce(error_kind, '') NOT IN ('unknown_tool', 'malformed_call')"
    )
    signals, metrics = run.signals(), run.read_series("metrics")

    assert expected["add", "timeout"] and expected["multiply", "timeout"]
    assert Counter((call["name"], call["error_kind"]) for call in calls) == expected
    assert signals["tool/add/timeouts"].sum() == expected["add", "timeout"]
    for signal, metric in (
        ("tool_calls", "tools/call_frequency"),
        ("tool_error_fraction", "tools/failure_frequency"),
        ("response_length", "completions/mean_length"),
    ):
        assert list(signals[signal]) == pytest.approx(list(metrics[metric]))
    check_observations(run)


def check_observations(run):
    """Tool output has the role `observation`. The model may also imitate it in its own text."""
    rollouts = run.rows(
        "SELECT rollout_id, any_value(response) AS response, "
        "string_agg(text, '' ORDER BY position) FILTER (role = 'generated') AS generated, "
        "string_agg(text, '' ORDER BY position) FILTER (role = 'observation') AS observed "
        "FROM tokens JOIN rollouts USING (step, rollout_id) GROUP BY rollout_id"
    )
    observed = {rollout["rollout_id"]: rollout["observed"] for rollout in rollouts}
    turns = run.rows("FROM turns WHERE observation <> ''")

    assert turns and not run.rows("FROM tokens WHERE role = 'observation' AND trained")
    for turn in turns:
        assert all(line in observed[turn["rollout_id"]] for line in turn["observation"].split("\n"))
    for rollout in rollouts:
        for marker in ("tool_response", "error"):
            assert rollout["response"].count(marker) <= rollout["generated"].count(marker)


@pytest.mark.parametrize("settings", [(), ("environment=true",)], ids=["tools", "environment"])
def test_turns_calls_and_endings(train, settings):
    run = train(*settings)
    rollouts, turns = run.table("rollouts"), run.table("turns")

    check_calls_and_tokens(run)
    assert set(rollouts["finish_reason"]) == {"stop", "max_turns"}
    assert {"timeout", "malformed_call", "turn_limit"} <= set(rollouts["failure"])
    assert set(rollouts["slice"]) == {"addition", "product"}
    assert turns["reasoning"].value_counts().index[0] == "I need the tool."
    assert list(turns["outcome"] == "malformed") == list(
        turns["action"].str.contains("<tool_call>")
    )
    assert (turns["seconds"] > 0).all()
    timeouts = run.table("tool_calls", name="multiply", error_kind="timeout")
    assert (timeouts["seconds"] >= 0.02).all()


def test_recording_does_not_change_the_weights(train, agent_model, tmp_path):
    train()
    commands.run(sys.executable, SCRIPT, agent_model, "plain", cwd=tmp_path).check_returncode()
    recorded, plain = (tmp_path / n / "checkpoint-4/model.safetensors" for n in ("trl", "plain"))

    assert recorded.read_bytes() == plain.read_bytes()


@pytest.mark.parametrize(("limit", "finish_reason"), [(34, "length"), (46, "context_overflow")])
def test_token_limit_keeps_removed_calls_and_masked_observations(train, limit, finish_reason):
    """The second call takes about the tokens 27 to 43, and its result the next ten."""
    run = train(f"max_completion_length={limit}", "mask_truncated_completions=true")

    check_calls_and_tokens(run)
    assert finish_reason in set(run.table("rollouts")["finish_reason"])
