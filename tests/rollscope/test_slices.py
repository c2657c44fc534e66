"""Dataset columns and slices, through `Recorder`."""

import json

import numpy as np
import pytest

from rollscope import InputError, Recorder
from rollscope.dataset_rows import MAX_SLICES, encode_json, get_slice
from store import Run


def make_rollouts(task, rewards, length=4, prompt="p", **metadata):
    fields = {"prompt": prompt, "response": "r", "length": length}
    return [fields | {"reward": r, "metadata": {"task": task, **metadata}} for r in rewards]


def read_slice_signals(path, step=1):
    rows = Run(path).rows("FROM slice_signals WHERE step = ?", [step])
    return {(row["slice"], row["name"]): row["value"] for row in rows}


def test_slice_signals_match_hand_computed_values(tmp_path):
    rollouts = make_rollouts("math", [1, 0, 0, 0], 10) + make_rollouts("code", [1, 1], 30)
    with Recorder(tmp_path) as recorder:
        recorder.log_step(1, rollouts=rollouts, eval_rollouts=make_rollouts("aime", [1, 0]))
    signals = read_slice_signals(tmp_path)
    expected = {
        ("math", "reward"): 0.25,
        ("code", "reward"): 1.0,
        ("math", "zero_advantage_fraction"): 0.0,
        ("code", "zero_advantage_fraction"): 1.0,
        ("code", "response_length"): 30.0,
        ("math", "batch_fraction"): 4 / 6,
        ("math", "token_fraction"): 0.4,
        ("aime", "eval_reward"): 0.5,
    }
    assert {key: signals[key] for key in expected} == expected
    assert ("aime", "reward") not in signals
    assert ("math", "time_fraction") not in signals
    assert Run(tmp_path).signals()["reward"].tolist() == [0.5]


def test_row_is_stored_once_across_steps_and_resumes(tmp_path):
    rollouts = make_rollouts("math", [1, 0], level=3)
    with Recorder(tmp_path) as recorder:
        recorder.log_step(1, rollouts=rollouts)
        recorder.log_step(2, rollouts=rollouts)
    with Recorder(tmp_path, resume_step=2) as recorder:
        recorder.log_step(3, rollouts=rollouts)
        assert len(Run(tmp_path).rows("FROM dataset_rows")) == 1
    run = Run(tmp_path)
    assert len(run.rows("FROM raw.dataset_rows")) == 1
    metadata = [json.loads(row["metadata"]) for row in run.rows("SELECT metadata FROM groups")]
    assert metadata == [{"task": "math", "level": 3}] * 3


@pytest.mark.parametrize(
    ("metadata", "slice_by", "expected"),
    [
        ({"task": "a", "data_source": "b"}, None, "b"),
        ({"task": "Write a function that " + "x" * 80, "domain": "code"}, None, "code"),
        ({"task": "Add 3 and 4.", "env": "sums"}, None, "sums"),
        ({"data_source": "x" * 90}, None, "x" * 90),
        ({"task": np.int64(3)}, None, "3"),
        ({"task": ""}, None, None),
        ({"task": "a", "info": {"hard": True}}, "info.hard", "true"),
        ({"task": "a"}, "level", None),
    ],
)
def test_slice_column_selection(metadata, slice_by, expected):
    assert get_slice(metadata, slice_by) == expected


def test_binary_and_large_values_are_described_and_credentials_redacted():
    row = {
        "image": {"bytes": b"\x89PNG", "path": None},
        "tests": "x" * 70_000,
        "pixels": np.zeros((2, 3), np.uint8),
        "scores": np.array([1.5, np.nan]),
        "tool": {"api_key": "abc123"},
        "secret": "zebra",
    }
    stored = json.loads(encode_json(row))
    assert stored["image"]["bytes"].startswith("<bytes 4 sha256:")
    assert stored["tests"].startswith("<text 70000 sha256:")
    assert stored["pixels"].startswith("<ndarray 2x3 sha256:")
    assert stored["scores"] == [1.5, None]
    assert (stored["tool"], stored["secret"]) == ({"api_key": "[hidden]"}, "zebra")


def test_secret_from_the_environment_is_redacted_in_metadata(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "k3y-9f8e7d6c5b")
    with Recorder(tmp_path) as recorder:
        recorder.log_step(1, rollouts=make_rollouts("a", [1], url="http://j/k3y-9f8e7d6c5b"))
    (row,) = Run(tmp_path).rows("SELECT metadata->>'url' AS url FROM groups")
    assert row["url"] == "http://j/[hidden]"


def test_column_named_by_a_key_setting_is_not_redacted(tmp_path, monkeypatch):
    monkeypatch.setattr("rollscope.secrets._registered_secrets", set())
    with Recorder(tmp_path, {"teacher_key": "data_source"}) as recorder:
        recorder.log_step(1, rollouts=make_rollouts("a", [1], data_source="b"))
    assert Run(tmp_path).rows("SELECT metadata->>'data_source' AS s FROM groups") == [{"s": "b"}]


def test_task_without_a_reward_is_no_reward_error(tmp_path):
    rollouts = make_rollouts("math", [1, 0]) + make_rollouts("chat", [None, None])
    with Recorder(tmp_path) as recorder:
        recorder.log_step(1, rollouts=rollouts)
    assert Run(tmp_path).signals()["reward_error_fraction"].tolist() == [0.0]


def test_missing_slice_column_warns_with_the_columns(tmp_path, capsys):
    with Recorder(tmp_path, slice_by="level") as recorder:
        recorder.log_step(1, rollouts=make_rollouts("math", [1]))
    assert "no column 'level' to slice by. Its columns are: task." in capsys.readouterr().err


def test_too_many_slices_warn_once_and_keep_the_rows(tmp_path, capsys):
    rollouts = [r for index in range(MAX_SLICES + 1) for r in make_rollouts(f"t{index}", [1])]
    with Recorder(tmp_path) as recorder:
        recorder.log_step(1, rollouts=rollouts)
        recorder.log_step(2, rollouts=rollouts[:1])
    assert capsys.readouterr().err.count("at most 1,000 slices") == 1
    assert not read_slice_signals(tmp_path)
    assert len(Run(tmp_path).rows("FROM dataset_rows")) == MAX_SLICES + 1


def test_metadata_must_be_a_dictionary(tmp_path):
    with Recorder(tmp_path) as recorder, pytest.raises(InputError, match="`metadata` must be"):
        recorder.log_step(1, rollouts=[{"response": "r", "metadata": "math"}])
