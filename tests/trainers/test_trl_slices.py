"""Dataset rows and slices of real TRL runs."""

import json
import sys
from pathlib import Path

import datasets
import pandas as pd
import pytest
from PIL import Image

from diagnosis import diagnose
from rollscope.hooks.validation_sets import assign_set_slices
from rollscope.trl import RollscopeCallback
from store import Run
from tests import commands
from tests.trainers.scripts.train_trl_tasks import TASK_LETTERS, build_rows
from tests.workbench.importers.test_callback import _create_trainer, _get_logged

SCRIPT = Path(__file__).parent / "scripts" / "train_trl_tasks.py"
TORCHRUN = "-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port=29643"
ROWS = [
    {"prompt": prompt, "task": f"task_{index % 2}", "answer": prompt[0], "tags": [index]}
    for index, prompt in enumerate(["b", "abc", "cc", "hg", "d", "ee", "fa", "gggg"])
]


def read_groups(run, table="groups"):
    return run.rows(
        f"SELECT g.slice, g.row_index, g.answer, r.prompt, r.metadata FROM {table} g "
        "JOIN dataset_rows r USING (row_id)"
    )


def decode_row(group):
    return json.loads(group["prompt"]) | json.loads(group["metadata"])


def read_slice_signal(run, name):
    rows = run.rows("SELECT step, slice, value FROM slice_signals WHERE name = ?", [name])
    signals = {(row["step"], row["slice"]): row["value"] for row in rows}
    assert len(signals) == len(rows)
    return signals


def record_training(trainer, directory, **options):
    trainer.add_callback(RollscopeCallback(trainer, directory / "run", **options))
    trainer.train()
    run = Run(directory / "run")
    assert not run.rows("FROM events WHERE kind IN ('gap', 'warning')")
    return run


@pytest.mark.parametrize(
    ("environment", "arguments"),
    [
        (None, [SCRIPT]),
        (None, [*TORCHRUN.split(), SCRIPT]),
        ("trl-0.24", [SCRIPT]),
    ],
    ids=["installed", "torchrun", "trl-0.24"],
)
def test_slice_rewards_equal_the_completions_dump(
    tiny_model, tmp_path, get_trainer_python, environment, arguments
):
    python = get_trainer_python(environment) if environment else sys.executable
    # With two processes, the second of the three groups is split between them.
    settings = ("per_device_train_batch_size=6",) if len(arguments) > 1 else ()
    command = (python, *arguments, tiny_model, "trl", 'eval_strategy="no"', *settings)
    process = commands.run_record("run", *command, cwd=tmp_path)
    assert process.returncode == 0, process.stderr[-3000:]
    run, rows = Run(tmp_path / "run"), build_rows()
    groups = read_groups(run)

    assert len(groups) == len(run.table("groups")) == (12 if settings else 24)
    assert all(decode_row(group) == rows[group["row_index"]] for group in groups)
    assert all(group["slice"] == rows[group["row_index"]]["task"] for group in groups)
    assert set(read_slice_signal(run, "reward_error_fraction").values()) == {0}
    assert not diagnose(run).problems
    if environment:  # It writes no dump.
        return
    dump = pd.concat(map(pd.read_parquet, tmp_path.glob("trl/completions/*.parquet")))
    dump["task"] = dump["prompt"].str[-1].map({v: k for k, v in TASK_LETTERS.items()})
    dump["reward"] = dump[["count_a", "count_b", "brevity"]].sum(axis=1)
    expected = dump.groupby(["step", "task"])["reward"].mean().to_dict()
    assert read_slice_signal(run, "reward") == pytest.approx(expected)


def test_fork_and_resume_keep_the_slice_column(tiny_model, tmp_path):
    command = ("--", sys.executable, SCRIPT, tiny_model, "trl")
    commands.run_rollscope("record", "--out=run", "--slice-by=level", *command, cwd=tmp_path)
    commands.run_rollscope("fork", "run", "--step=2", "--out=child", cwd=tmp_path)

    for name in ("run", "child"):
        groups = read_groups(Run(tmp_path / name))
        assert {group["slice"] for group in groups} == {"level_0", "level_1"}
        assert all(decode_row(group) == build_rows()[group["row_index"]] for group in groups)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "is_iterable", "remove_unused_columns"),
    [("GRPO", False, False), ("RLOO", False, True), ("GRPO", True, True)],
)
def test_rows_are_stored_as_the_dataset_has_them(
    tiny_model, tmp_path, kind, is_iterable, remove_unused_columns
):
    trainer = _create_trainer(
        tiny_model,
        tmp_path,
        kind,
        remove_unused_columns=remove_unused_columns,
        accelerator_config={"dispatch_batches": False},
    )
    image = Image.new("RGB", (3, 2))
    dataset = datasets.Dataset.from_list([row | {"figure": image} for row in ROWS])
    trainer.train_dataset = dataset.to_iterable_dataset() if is_iterable else dataset
    received_columns = set()

    def modify_rows(completions, **columns):
        received_columns.update(columns)
        for tags in columns.get("tags", ()):
            tags.append(-1)
        return [0.0] * len(completions)

    trainer.reward_funcs[1] = modify_rows
    groups = read_groups(record_training(trainer, tmp_path, slice_by="answer"))

    assert len(groups) == 4 and not any("rollscope" in name for name in received_columns)
    assert ("task" in received_columns) != remove_unused_columns
    for group in groups:
        row = decode_row(group)
        assert row.pop("figure").startswith("<image 3x2 sha256:")
        assert group["row_index"] == (None if is_iterable else ROWS.index(row)) and row in ROWS
        assert group["slice"] == group["answer"] == row["answer"]


@pytest.mark.slow
def test_each_evaluation_dataset_has_its_own_slice(tiny_model, tmp_path):
    trainer = _create_trainer(tiny_model, tmp_path, max_steps=1, per_device_eval_batch_size=8)
    trainer.args.eval_strategy, trainer.args.eval_steps = "steps", 1
    dataset = datasets.Dataset.from_list(ROWS)
    trainer.eval_dataset = {
        "easy": dataset.select([0, 2]),
        "hard": dataset.select([4, 6]),
        "other": dataset.select([1, 3]).remove_columns("task"),
    }
    run = record_training(trainer, tmp_path)
    slices = {"easy": "easy/task_0", "hard": "hard/task_0", "other": "other"}
    expected = {
        (1, slice_name): _get_logged(trainer, f"eval_{name}_reward")[1]
        for name, slice_name in slices.items()
    }

    assert read_slice_signal(run, "eval_reward") == pytest.approx(expected)
    assert len(run.rows("FROM signals WHERE name = 'eval_reward'")) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tasks_by_set", "expected"),
    [
        ({"a": ["math", "code"], "b": ["chat"]}, ["math", "code", "chat"]),
        ({"a": ["math"], "math": [None]}, ["a/math", "math"]),
        ({"": ["math", None]}, ["math", ""]),
    ],
)
def test_slices_of_validation_sets(tasks_by_set, expected):
    sets = {
        name: [{"metadata": {"task": t}} for t in tasks] for name, tasks in tasks_by_set.items()
    }

    assert [rollout["slice"] for rollout in assign_set_slices(sets, None)] == expected
