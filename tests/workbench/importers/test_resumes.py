"""Resumed runs, logs of different runs, dynamic sampling, and slime's two step axes."""

import random

import pytest

from rollscope import InputError
from store import Run
from tests.workbench.importers import logs
from workbench.cli.import_command import build_import_options
from workbench.importers import sample_buffer
from workbench.importers.pipeline import import_run


def make_rollouts(steps, attempt, prompt="q"):
    return [
        {"step": step, "prompt": f"{prompt}{index // 2}", "response": attempt, "reward": index % 2}
        for step in steps
        for index in range(4)
    ]


def write_dumps(directory, steps, attempt, prompt="q"):
    directory.mkdir(parents=True)
    for step in steps:
        (directory / f"{step}.jsonl").write_text(
            logs.format_jsonl(make_rollouts([step], attempt, prompt))
        )
    return directory


def read_responses(run, table="rollouts"):
    query = f"SELECT step, string_agg(response, '' ORDER BY response) AS text FROM {table}"
    return {row["step"]: row["text"] for row in run.rows(f"{query} GROUP BY step")}


@pytest.mark.parametrize("first_repeated", [3, 4])
@pytest.mark.parametrize("chunk_bytes", [20_000, 2**26])
def test_resumed_dumps_supersede_earlier_ones(
    imported, tmp_path, monkeypatch, first_repeated, chunk_bytes
):
    monkeypatch.setattr(sample_buffer, "_CHUNK_BYTES", chunk_bytes)
    resumed = range(first_repeated, 6)
    (tmp_path / "a.log").write_text(logs.make_verl_log(range(1, 5)))
    (tmp_path / "b.log").write_text(logs.make_verl_log(resumed))
    dumps = [
        write_dumps(tmp_path / "a", range(1, 5), "a"),
        write_dumps(tmp_path / "b", resumed, "b"),
    ]
    run = imported([tmp_path / "a.log", tmp_path / "b.log", *dumps])

    assert read_responses(run) == {s: "bbbb" if s in resumed else "aaaa" for s in range(1, 6)}
    assert list(run.curve("grad_norm")) == [1, 2, 3, 4, 5]


def test_dump_file_that_resume_appends_to(imported):
    rows = make_rollouts([1, 2, 3, 4], "a") + make_rollouts([3], "b", prompt="other")

    assert read_responses(imported(logs.format_jsonl(rows), "rollouts.jsonl")) == {
        1: "aaaa",
        2: "aaaa",
        3: "bbbb",
    }


def test_dumps_that_the_resume_has_not_overwritten_yet_are_superseded(imported, tmp_path):
    (tmp_path / "a.log").write_text(logs.make_verl_log([1, 2, 3, 4, 2]).replace("1.0200", "1.5", 1))
    run = imported([tmp_path / "a.log", write_dumps(tmp_path / "dumps", range(1, 5), "a")])

    assert sorted(read_responses(run)) == [1, 2]


def test_shards_and_unsorted_tables_lose_no_rollout(imported, tmp_path):
    shards = [write_dumps(tmp_path / name, [1, 2, 3], name, prompt=name) for name in "ab"]
    rows = make_rollouts([1, 2, 3], "a")
    random.Random(0).shuffle(rows)

    assert set(read_responses(imported(shards)).values()) == {"aaaabbbb"}
    assert set(read_responses(imported(logs.format_jsonl(rows), "rollouts.jsonl")).values()) == {
        "aaaa"
    }


def format_config(model):
    return f"{ {'actor_rollout_ref': {'model': {'path': model}, 'rollout': {'n': 4}}} }\n"


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (
            logs.make_verl_log(range(1, 9)),
            logs.make_verl_log(range(1, 7), actor__entropy=2.0),
            "step 1",
        ),
        (logs.make_trl_log(range(1, 9)), logs.make_trl_log(range(1, 7), kl=0.5), "epoch 0.001"),
        (
            format_config("Qwen/Qwen3-4B") + logs.make_verl_log(range(1, 9)),
            format_config("google/gemma-3-1b") + logs.make_verl_log(range(5, 12)),
            "gemma",
        ),
    ],
    ids=["steps", "epochs", "models"],
)
def test_unrelated_logs_are_refused(imported, tmp_path, first, second, reason):
    (tmp_path / "a.log").write_text(first)
    (tmp_path / "b.log").write_text(second)

    with pytest.raises(InputError, match=f"b.log does not continue the run in .*{reason}"):
        imported([tmp_path / "a.log", tmp_path / "b.log"])


def test_evicted_groups_count_as_zero_variance(imported, tmp_path):
    log = logs.make_verl_log([1]) + logs.make_verl_log(
        [2], training__filter_groups__evicted_samples=6.0
    )
    (tmp_path / "a.log").write_text(log)
    run = imported([tmp_path / "a.log", write_dumps(tmp_path / "dumps", [1, 2], "a")])

    assert run.curve("zero_advantage_fraction") == {1: 0, 2: 0.75}
    assert run.curve("kept_fraction") == {1: 1, 2: 0.25}


def test_slime_signals_share_the_batch_axis(imported):
    log = logs.make_slime_log(range(6)).replace("1.0, 'train/step': 9", "50.0, 'train/step': 9")
    run = imported(log + 'Traceback (most recent call last):\n  File "t.py"\nValueError: bad\n')

    assert run.curve("grad_norm") == {0: 1, 1: 1, 2: 1, 3: 1, 4: 50, 5: 1}
    assert run.curve("train/grad_norm", "metrics")[9] == 50
    assert run.table("events", kind="exception").step.tolist() == [6]


def test_slime_table_is_aligned_by_ratio_of_its_counters(imported):
    rows = [{"rollout/step": s, "rollout/raw_reward": 0.5} for s in range(4)]
    rows += [{"train/step": s, "train/pg_loss": 0.1, "train/grad_norm": s} for s in range(12)]

    assert imported(logs.format_jsonl(rows), "a.jsonl").curve("grad_norm") == {
        0: 2,
        1: 5,
        2: 8,
        3: 11,
    }


def test_slime_resume_keeps_updates_before_it(imported):
    resumed = logs.make_slime_log([4, 5]).replace("1.0,", "2.0,").replace(": 0.0", ": 0.1")
    run = imported(logs.make_slime_log(range(6)) + resumed)

    assert run.curve("train/grad_norm", "metrics") == {s: 1 + (s >= 8) for s in range(12)}
    assert run.curve("grad_norm") == {s: 1 + (s >= 4) for s in range(6)}
    assert len(run.rows("FROM metrics WHERE name = 'train/grad_norm'")) == 12


def test_key_on_the_logs_command_line_is_redacted_in_a_later_error(tmp_path):
    key, log = "Qq81LmNo42PxRt77AAbb", tmp_path / "train.log"
    error = f'Traceback (most recent call last):\n  File "a.py"\nValueError: Incorrect key {key}\n'
    log.write_text(
        f"+ python train.py reward.api_key={key}\n{logs.make_verl_log(range(1, 4))}\n{error}"
    )
    import_run([log], tmp_path / "run", build_import_options())
    events = str(Run(tmp_path / "run").rows("FROM events"))
    assert "Incorrect key [hidden]" in events and key not in events
