"""Training on a weighted mixture of datasets."""

import json
from collections import Counter

import pytest

from rollscope import InputError
from rollscope_core.command_line import invoke_command
from store import Run
from tests.trainer_harness import assert_same_tensors, load_tensors, read_history
from trainer.config import build_config, diff_configs, parse_overrides, resolve_resume
from trainer.config.code_trust import sign_code
from trainer.datafiles import DatasetRow
from trainer.replay.runner import run_replay
from trainer.rollouts.mixture import DataSource, PromptOrder
from trainer.rollouts.prompts import PromptDataset
from trainer.run import main
from workbench.cli import prompts_command

MIXTURE = """
steps: 4
model: {{name: pocket}}
batch: {{groups: 4, group_size: 2}}
sampling: {{max_new_tokens: 4}}
advantage: {{baseline: batch}}
checkpoint: {{every_steps: 2}}
eval: {{every_steps: 2}}
mixture:
  reviews: {{weight: 2, task: {{name: pocket-reviews}}, data: {{holdout: 2}}}}
  lengths:
    task: {{name: null}}
    data: {{path: {directory}/rows.jsonl, eval_path: {directory}/rows.jsonl}}
    reward: {{function: "{directory}/task.py:score_length"}}
  counter: {{task: {{name: "{directory}/task.py:Counter"}}, data: {{holdout: 1}}}}
"""
TASK = """
def score_length(response, row):
    return 100.0 * row["level"] + len(response)


class Counter:
    def reset(self, seed):
        self.count = 0
        return "count"

    def step(self, action):
        self.count += 1
        return "more", -1.0, self.count == 2
"""


@pytest.fixture(scope="module")
def mixture_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixture")
    rows = [{"question": f"max {level} =", "level": level} for level in (1, 2, 3)]
    (directory / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (directory / "task.py").write_text(TASK)
    (directory / "mixture.yaml").write_text(MIXTURE.format(directory=directory))
    assert main([str(directory / "mixture.yaml"), "--out", str(directory / "run")]) == 0
    return Run(directory / "run")


def test_each_dataset_has_its_weight_reward_and_validation_set(mixture_run):
    rows = mixture_run.rows("FROM slice_signals WHERE step = 4")
    signals = {(row["slice"], row["name"]): row["value"] for row in rows}
    names = ("reviews", "lengths", "counter")
    assert [signals[name, "batch_fraction"] for name in names] == [0.5, 0.25, 0.25]
    assert [signals[name, "eval_reward_count"] for name in names] == [2, 3, 1]
    assert abs(signals["reviews", "reward"]) <= 1 and signals["lengths", "reward"] >= 100
    assert (signals["counter", "reward"], signals["counter", "turns"]) == (-2, 2)


def test_groups_keep_their_dataset_rows(mixture_run):
    rows = mixture_run.rows(
        "SELECT DISTINCT row_index, d.prompt, d.metadata FROM groups JOIN dataset_rows d "
        "USING (row_id) WHERE slice = 'lengths' ORDER BY row_index"
    )
    assert [json.loads(row["prompt"]) | json.loads(row["metadata"]) for row in rows] == [
        {"question": f"max {row['row_index'] + 1} =", "level": row["row_index"] + 1} for row in rows
    ]
    assert len(rows) == 3


def test_resume_is_bit_for_bit(mixture_run, tmp_path):
    config, path = mixture_run.path.with_name("mixture.yaml"), tmp_path / "run"
    assert main([str(config), "steps=2", "--out", str(path)]) == 0
    assert main(["--resume", str(path), "steps=4"]) == 0
    assert read_history(Run(path)) == read_history(mixture_run)
    assert_same_tensors(load_tensors(Run(path)), load_tensors(mixture_run))


def test_fork_changes_a_weight_and_inherits_slice_signals(mixture_run, tmp_path):
    arguments = ["--fork", str(mixture_run.path), "--step", "2", "--out", str(tmp_path / "fork")]
    assert main([*arguments, "mixture.reviews.weight=0"]) == 0
    fork = Run(tmp_path / "fork")
    assert fork.info().changes == {"mixture.reviews.weight": [2.0, 0.0]}
    assert fork.rows(
        "SELECT step, inherited FROM slice_signals WHERE slice = 'reviews' AND name = 'reward' "
        "ORDER BY step"
    ) == [{"step": 1, "inherited": True}, {"step": 2, "inherited": True}]


def test_order_has_the_weights_proportions_and_visits_every_row():
    config = build_config({"batch.groups": 10})
    sources = [
        DataSource(name, weight, config, None, PromptDataset(rows, []))
        for name, weight in (("a", 0.7), ("b", 0.2), ("c", 0.1), ("d", 0))
        if (rows := [DatasetRow(f"{name}{index}", None, {}) for index in range(13)])
    ]
    order = PromptOrder(sources, config)
    prompts = [order[position].prompt for position in range(10_200)]
    for start in (0, 50, 10_070, 10_100):
        assert Counter(p[0] for p in prompts[start : start + 10]) == {"a": 7, "b": 2, "c": 1}
    assert len(set([p for p in prompts if p[0] == "c"][:13])) == 13


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("mixture.a.optimizer.lr=1", "not a setting of a mixture"),
        ("mixture.a.data.holdout=-1", "mixture.a.data.holdout"),
        ("mixture.a.weight=-1", "mixture.a.weight"),
        ("mixture.b.weight=2", "mixture.b sets no task, data or reward"),
        ("mixture.a.weight=0", "every weight in the mixture is 0"),
    ],
)
def test_invalid_mixture_names_the_key(argument, message):
    with pytest.raises(InputError, match=message):
        build_config({"mixture.a.task.name": "math"}, parse_overrides([argument]))


def test_new_dataset_is_a_change_that_a_resume_refuses():
    stored = build_config({"mixture.a.task.options.largest": 5})
    assert stored.dataset_configs["a"].task.options == {"largest": 5}
    added = {"mixture.b.task.name": "math"}
    assert "mixture.b.task.name" in diff_configs(stored, build_config(stored.to_dict(), added))
    with pytest.raises(InputError, match=r"cannot change .*mixture\.b"):
        resolve_resume(stored.to_dict(), added)


def test_signature_covers_a_datasets_code():
    configs = [build_config({"mixture.a.reward.function": name}) for name in ("m:f", "m:g")]
    assert configs[0].named_code == ["m:f"]
    assert len({sign_code(config.to_dict(), None) for config in configs}) == 2


@pytest.mark.parametrize(
    ("column", "message"), [("topic", "no column 'topic'"), ("id", "1,001 distinct values")]
)
def test_unusable_slice_column_is_refused(tmp_path, capsys, column, message):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": "a", "id": i}) for i in range(1001)))
    arguments = ["pocket-grpo", f"data.path={path}", "data.holdout=0", "--slice-by", column]
    assert main([*arguments, "--out", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err


def test_replay_contributions_by_slice_sum_to_one(mixture_run):
    result = run_replay(mixture_run, 3)
    assert {item.slice: item.rollouts for item in result.slices} == {
        "reviews": 4,
        "lengths": 2,
        "counter": 2,
    }
    assert sum(item.share for item in result.slices) == pytest.approx(1, abs=1e-4)
    assert json.loads(result.model_dump_json())["slices"][0]["slice"] == result.slices[0].slice


def test_exported_prompts_train_unchanged_with_their_slice(mixture_run, tmp_path):
    out, reward = tmp_path / "rows.parquet", mixture_run.path.with_name("task.py:score_length")
    arguments = [str(mixture_run.path), "--slice", "lengths", "--out", str(out)]
    assert invoke_command(prompts_command.main, "prompts", arguments) == 0
    settings = f"steps=1 warmup.steps=0 data.holdout=0 data.path={out} reward.function={reward}"
    assert main(["pocket-grpo", *settings.split(), "--out", str(tmp_path / "run")]) == 0
    assert Run(tmp_path / "run").rows(
        "SELECT DISTINCT slice, prompt, floor(reward / 100) AS level FROM rollouts ORDER BY level"
    ) == [{"slice": "lengths", "prompt": f"max {n} =", "level": n} for n in (1, 2, 3)]
