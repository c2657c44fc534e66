"""Dataset columns and slices of rollout dumps."""

import json

import pytest

from rollscope import InputError, dataset_rows
from rollscope.metric_mapping.definitions import load_built_in_mappings
from rollscope.metric_mapping.mapper import MetricMapper
from rollscope.records import StepRecord
from rollscope.rollout_parser import parse_rollout
from tests.workbench.importers import logs
from workbench.importers.dump_signals import DumpSignals

ROWS = [
    {"step": 1, "prompt": prompt, "response": "x", "reward": reward, "acc": reward}
    | {"data_source": source, "level": level, "solution": "7", "info": {"topic": topic}}
    | {"request_id": f"{prompt}{reward}", "extracted": f"guess {reward}"}
    for prompt, source, level, topic, rewards in (
        ("a", "math", 1, "sums", (0.0, 1.0)),
        ("b", "code", 2, "sums", (1.0, 1.0)),
    )
    for reward in rewards
]


def _read_slice_signal(run, name):
    rows = run.rows("FROM slice_signals WHERE name = ? ORDER BY slice, step", [name])
    return [(row["slice"], row["step"], row["value"]) for row in rows]


def test_dataset_columns_are_kept_without_rewards_or_volatile_columns(imported):
    run = imported(logs.format_jsonl(ROWS), "rollouts.jsonl")
    (group,) = run.rows("SELECT metadata, answer FROM groups WHERE slice = 'code'")

    assert json.loads(group["metadata"]) == {
        "solution": "7",
        "data_source": "code",
        "level": 2,
        "info": {"topic": "sums"},
    }
    assert run.rows("SELECT DISTINCT name FROM reward_components") == [{"name": "acc"}]
    assert _read_slice_signal(run, "reward") == [("code", 1, 1), ("math", 1, 0.5)]
    assert "2 slices in the rollouts: code" in run.notes and "group: extracted" in run.notes


def test_slice_by_selects_a_column_or_fails_with_the_cause(imported, monkeypatch):
    def import_rows(**options):
        return imported(logs.format_jsonl(ROWS), "rollouts.jsonl", **options)

    assert _read_slice_signal(import_rows(slice_by="info.topic"), "reward") == [("sums", 1, 0.75)]
    with pytest.raises(InputError, match=r"no column 'lvl'.* data_source, extracted, info, level"):
        import_rows(slice_by="lvl")
    monkeypatch.setattr(dataset_rows, "MAX_SLICES", 1)
    with pytest.raises(InputError, match="'level' has over 1 distinct values"):
        import_rows(slice_by="level")
    run = import_rows()
    assert "No slices were kept" in run.notes and not run.rows("FROM slice_signals")


def test_columns_that_share_a_name_with_a_rollout_field(imported):
    row = {"step": 1, "prompt": "a", "response": "x", "reward": 1, "turns": 3, "metadata": "easy"}
    others = {"turns": [1, 2], "slice": 0.5, "row_index": "first", "tool_seconds": "slow"}
    run = imported(logs.format_jsonl([row, row | others | {"prompt": "b"}]), "rollouts.jsonl")
    groups = run.rows("SELECT slice, metadata FROM groups ORDER BY group_id")

    assert "Skipped" not in run.notes and run.curve("reward/turns") == {1: 3}
    assert [group["slice"] for group in groups] == [None, None]
    assert json.loads(groups[0]["metadata"]) == {"metadata": "easy"}


def test_csv_columns_give_slices(imported):
    table = 'step,prompt,response,reward,Data Source,metadata\n1,a,x,1,math,"{""level"": 2}"\n'
    (group,) = imported(table, "rollouts.csv").rows("SELECT slice, metadata FROM groups")

    assert (group["slice"], json.loads(group["metadata"])["level"]) == ("math", 2)


def test_reward_that_does_not_apply_to_a_task_is_not_an_error(imported, tmp_path):
    rows = [
        {"step": 1, "prompt": task, "completion": "x", "task": task, "math": math, "code": code}
        for task, math, code in (("c", None, 1.0), ("m", 1.0, None), ("chat", None, None))
    ]
    (tmp_path / "completions.jsonl").write_text(logs.format_jsonl(rows))
    (tmp_path / "config.yaml").write_text("reward_weights: [2, 0.5]")
    run = imported([tmp_path / "config.yaml", tmp_path / "completions.jsonl"])

    assert _read_slice_signal(run, "reward") == [("c", 1, 0.5), ("m", 1, 2)]
    assert run.curve("reward_error_fraction") == {1: 0}


def test_logged_slice_signal_replaces_the_computed_one(imported, tmp_path):
    logged = {"val-core/math/reward/mean@1": 0.125}
    (tmp_path / "train.log").write_text(logs.make_verl_log([1], **logged))
    (tmp_path / "validation.jsonl").write_text(logs.format_jsonl(ROWS))
    run = imported([tmp_path / "train.log", tmp_path / "validation.jsonl"])

    assert _read_slice_signal(run, "eval_reward") == [("code", 1, 1), ("math", 1, 0.125)]
    assert "1 slice in the metric names: math" in run.notes


def _compute_validation(dump_signals, step, rewards):
    groups = [
        parse_rollout({"response": "x", "slice": name, "reward": reward}, 0)[1]
        for name, reward in rewards.items()
    ]
    record = StepRecord(step, eval_groups=groups)
    dump_signals.add_computed(record, True, True, MetricMapper(load_built_in_mappings()["verl"]))
    return record


def test_metric_that_arrives_after_its_dump_is_not_stored_twice():
    dump_signals = DumpSignals()
    _compute_validation(dump_signals, 1, {"math": 1})
    slices = {"math": {"eval_reward": 1.0}, "code": {"eval_reward": 0.0}}
    record = StepRecord(1, signals={"eval_reward": 0.5, "lr": 1.0}, slice_signals=slices)
    dump_signals.remove_duplicates(record)

    assert record.signals == {"lr": 1}
    assert record.slice_signals == {"math": {}, "code": {"eval_reward": 0}}


def test_computed_validation_reward_ignores_which_sets_were_evaluated():
    dump_signals, evaluations = DumpSignals(), [{"easy": 1, "hard": 0}, {"easy": 1}, {"hard": 0}]
    records = [_compute_validation(dump_signals, *pair) for pair in enumerate(evaluations)]

    assert [record.signals["eval_reward"] for record in records] == [0.5] * 3


def test_integer_column_that_is_constant_in_each_group_stays_in_the_row(imported):
    rows = [
        {"step": 1, "prompt": "a", "response": "x", "reward": reward, "retries": reward}
        | {"task_id": 7, "seed": 100, "stars": 3, "is_hard": True}
        for reward in (0, 1)
    ]
    run = imported(logs.format_jsonl(rows), "rollouts.jsonl")
    (group,) = run.rows("SELECT metadata FROM groups")

    assert json.loads(group["metadata"]) == {"task_id": 7, "seed": 100, "stars": 3, "is_hard": True}
    assert not run.rows("FROM reward_components WHERE name IN ('task_id', 'seed')")
