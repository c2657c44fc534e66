"""Views of one slice, and regrouping by another dataset column."""

import numpy as np
import pytest

from rollscope import InputError, Recorder
from store import Run
from store.read import slices

TASKS = ("math", "code", "it's; --", None)


def make_rollout(rng, task, prompt):
    size = int(rng.integers(1, 6))
    rollout = {
        "prompt": f"{task} {prompt}",
        "metadata": {"task": task, "info": {"copy": task, "hard": prompt % 2 == 0}},
        "reward": rng.choice([0, 1, 0.5, np.nan], p=[0.4, 0.4, 0.1, 0.1]),
        "components": {"format": rng.random(), str(task): rng.random()},
        "finish_reason": rng.choice(["stop", "length", "max_turns", "timeout"]),
        "kept": bool(rng.random() < 0.8),
        "policy_version": 0,
        "generation_seconds": rng.random(),
        "tokens": ["x"] * size,
        "importance_weight": rng.integers(2, size=size),
    }
    for name in ("logp_sampler", "logp_old", "logp_ref", "entropy", "advantage"):
        rollout[name] = -rng.random(size)
    if task == "code":
        errors = [None, "timed out", "Tool run not found", "HTTP 500"]
        calls = [{"name": "run", "error": errors[rng.integers(4)], "seconds": rng.random()}]
        rollout["turns"] = [{"action": "a", "tool_calls": calls * int(rng.integers(3))}]
    return rollout


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("slices") / "run"
    with Recorder(path) as recorder:
        for step in (1, 2, 3):
            rollouts, eval_rollouts = (
                [make_rollout(rng, t, p) for t in TASKS for p in range(3) for _ in range(3)]
                for _ in range(2)
            )
            recorder.log_step(step, {"loss": 1}, rollouts=rollouts, eval_rollouts=eval_rollouts)
    return Run(path)


def read_slice_signals(run):
    return {(r["step"], r["slice"], r["name"]): r["value"] for r in run.rows("FROM slice_signals")}


def test_regrouping_by_a_copy_of_the_slice_gives_the_recorded_signals(run):
    recorded = read_slice_signals(run)
    assert len({name for *_, name in recorded}) > 35
    regrouped = read_slice_signals(slices.select_slice(run, None, "info.copy"))
    assert regrouped == pytest.approx(recorded, rel=1e-9, abs=1e-12)


def test_selected_slice_has_only_its_rows_and_signals(run):
    selected = slices.select_slice(run, TASKS[2], None)
    rollouts = selected.table("rollouts")
    assert set(rollouts["slice"]) == set(selected.table("eval_groups")["slice"]) == {TASKS[2]}
    assert set(selected.table("tokens")["rollout_id"]) == set(rollouts["rollout_id"])
    expected = rollouts.groupby("step")["reward"].mean()
    assert selected.signals()["reward"].tolist() == pytest.approx(expected.tolist())
    assert "loss" not in selected.signals() and selected.table("metrics").empty


def test_rollouts_without_a_slice_have_signals_of_their_own(run):
    selected = slices.select_slice(run, "(no slice)", None)
    assert selected.signals()["batch_fraction"].tolist() == [0.25] * 3
    assert selected.rows("SELECT DISTINCT slice FROM rollouts") == [{"slice": None}]


def test_slice_of_a_nested_boolean_column(run):
    assert slices.list_columns(run) == ["info.copy", "info.hard", "task"]
    selected = slices.select_slice(run, "false", "info.hard")
    assert set(selected.table("rollouts")["prompt"]) == {f"{task} 1" for task in TASKS}
    assert selected.signals()["batch_fraction"].tolist() == [1 / 3] * 3


def test_unknown_slice_or_column_lists_the_choices(run):
    with pytest.raises(InputError, match=r"no slice 'maths'. Choose one of: .*code, "):
        slices.select_slice(run, "maths", None)
    with pytest.raises(InputError, match=r"no column 'level'.*info\.hard"):
        slices.select_slice(run, None, "level")


def test_column_with_too_many_values_is_refused(tmp_path):
    rollouts = [{"prompt": str(i), "response": "", "metadata": {"id": i}} for i in range(1200)]
    with Recorder(tmp_path) as recorder:
        recorder.log_step(1, rollouts=rollouts)
    with pytest.raises(InputError, match="'id' has 1,200 distinct values"):
        slices.select_slice(Run(tmp_path), None, "id")
