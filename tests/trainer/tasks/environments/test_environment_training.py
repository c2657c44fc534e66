"""Training in users' environments, with the real trainer."""

import json
from functools import partial

import pytest

from store import Run
from tests.trainer.tasks.environments import example_environments
from tests.trainer_harness import (
    GRPO,
    ROOT,
    assert_same_tensors,
    load_tensors,
    read_column,
    read_history,
)
from tests.workbench.page_driver import get_text, visit_page
from trainer.config.code_trust import sign_code
from trainer.run import main

WORLDS = example_environments.__name__
LETTER = f"task.name={WORLDS}:Letter task.max_turns=3 sampling.max_new_tokens=2 {GRPO}"
ADDRESS = "server.address"
EXAMPLE = ROOT / "examples" / "calculator.yaml"


@pytest.mark.slow
def test_environment_trains_and_resumes_exactly(train, monkeypatch):
    monkeypatch.setattr(example_environments, "closed", [])
    settings = f"{LETTER} batch.group_size=8 checkpoint.every_steps=18"
    run = train(f"{settings} steps=20")
    assert (
        len(example_environments.closed) == 20 * 32 + 3
    )  # With the first instance, and two trials.
    rewards = run.signals()["reward"]
    assert rewards.iloc[-5:].mean() > rewards.iloc[:5].mean() + 0.4
    assert set(read_column(run, "SELECT prompt FROM groups")) == {"a>", "b>", "c>"}
    failed_rows = run.rows(
        "SELECT DISTINCT kept, reward, finish_reason, error FROM rollouts "
        "JOIN tool_calls USING (step, rollout_id) WHERE error NOT NULL"
    )
    assert [tuple(row.values())[:3] for row in failed_rows] == [(False, None, "environment_error")]
    assert (
        "ConnectionError: the simulator is down (example_environments.py" in failed_rows[0]["error"]
    )
    child = train.fork_run(run, 18)
    assert read_history(child, after=18) == read_history(run, after=18)
    assert_same_tensors(load_tensors(child), load_tensors(run))


def test_tools_require_trust_and_preserve_other_signatures(train, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(train.directory / "author"))
    run = train(f"steps=1 task.tools=[{WORLDS}:add] data.template={{prompt}}.")
    config = run.info().config
    without = config | {"task": config["task"] | {"tools": []}}
    released_config = config | {"task": {"name": config["task"]["name"], "options": {}}}
    assert sign_code(config, "/x") != sign_code(without, "/x") == sign_code(released_config, "/x")
    monkeypatch.setenv("XDG_STATE_HOME", str(train.directory / "reader"))
    explicit_arguments = f"steps=2 task.name={config['task']['name']}"
    train.resume_run(run, explicit_arguments, exit_code=2)
    assert f"names '{WORLDS}:add'" in capsys.readouterr().err
    assert (
        train.resume_run(run, f"{explicit_arguments} task.tools=[{WORLDS}:add]").info().last_step
        == 2
    )


@pytest.mark.slow
def test_calculator_example_trains_replays_and_displays_turns(tmp_path, monkeypatch, request):
    import streamlit as st

    from trainer.replay.runner import run_replay

    monkeypatch.chdir(ROOT)
    small = "model.name=pocket model.train_layers=null sampling.max_new_tokens=100 steps=2"
    small += " warmup.steps=150 warmup.lr=0.012 eval.before_training=false data.holdout=0"
    small += " advantage.baseline=none advantage.std=none reward.bias=1"
    assert main([str(EXAMPLE), *small.split(), "--out", str(tmp_path / "run")]) == 0
    run = Run(tmp_path / "run")
    calls = run.rows("FROM tool_calls WHERE error IS NULL AND turn = 0")
    assert calls
    for made in calls:
        arguments = json.loads(made["arguments"])
        assert arguments["op"] != "*" or made["result"] == f"= {arguments['a'] * arguments['b']}"
    assert read_column(
        run, "SELECT count(*) FROM tokens WHERE role = 'observation' AND trained"
    ) == [0]
    replay_result = run_replay(run, 2)
    assert replay_result.grad_norm == pytest.approx(replay_result.recorded_grad_norm, rel=1e-3)
    assert replay_result.grad_norm > 0

    monkeypatch.setattr("sys.argv", ["app.py", str(tmp_path)])
    request.addfinalizer(partial(st.config.set_option, ADDRESS, st.get_option(ADDRESS)))
    st.config.set_option(ADDRESS, "127.0.0.1")
    made = calls[0]
    page = get_text(
        visit_page("trajectories", run="run", step=made["step"], rollout=made["rollout_id"])
    )
    assert f"call calculate {made['arguments']}" in page and "Turn 1" in page
