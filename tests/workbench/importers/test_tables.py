import json

import pandas as pd
import pytest

from rollscope import InputError
from tests.workbench.importers import logs

STEPS = range(1, 5)
RISING = {step: step / 100 for step in STEPS}
CLEAN = logs.make_table(STEPS)
ROWS = [{"step": step, "reward": step / 100, "response_length": 1000.5 + step} for step in STEPS]
EUROPEAN = logs.make_table(STEPS, ";").replace(".", ",").replace(";100", ";1.00")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.csv",
            ("My run;;\n\n" + EUROPEAN + ";;\nTotal;1;2\n").replace("\n", "\r\n").encode("utf-16"),
        ),
        ("a.txt", logs.make_table(reversed(STEPS), "\t").upper().replace("_", " ")),
        ("a.csv", CLEAN + CLEAN.partition("\n")[0] + "\n"),
        ("a.log", logs.format_jsonl({"step": row["step"], "data": row} for row in ROWS)),
        ("a.jsonl", logs.format_jsonl(ROWS) + '{"step": 5, "rew'),
        ("a.json", json.dumps(ROWS, indent=1)),
        ("a.json", pd.DataFrame(ROWS).to_json(orient="split")),
        ("a.csv", pd.DataFrame(ROWS).melt("step", var_name="name").to_csv()),
        ("a.bin", pd.DataFrame(ROWS).to_parquet()),
    ],
    ids=range(9),
)
def test_table_formats_are_equivalent(imported, name, content):
    run = imported(content, name)

    assert run.curve("reward") == RISING
    assert run.curve("response_length")[4] == 1004.5


def test_trainer_state_keeps_its_steps(imported, tmp_path):
    for last in (20, 100):
        history = [logs.trl_record(step) | {"step": step} for step in range(10, last + 1, 10)]
        (tmp_path / f"out/checkpoint-{last}").mkdir(parents=True)
        state = json.dumps({"max_steps": 500, "log_history": history}, indent=2)
        (tmp_path / f"out/checkpoint-{last}/trainer_state.json").write_text(state)
    run = imported([tmp_path / "out"])

    assert list(run.curve("kl_token")) == list(range(10, 101, 10))
    assert run.info().config["steps"] == 500


def test_ambiguous_comma_is_reported_and_can_be_specified(imported):
    table = "step;reward\n1;1,250\n2;2,500\n"
    with pytest.raises(InputError, match=r"line 2: 1,250 .* --decimal"):
        imported(table, "a.csv")

    assert imported(table, "a.csv", decimal=",").curve("reward") == {1: 1.25, 2: 2.5}


def test_wandb_export_of_several_runs_needs_choice(imported):
    names = ["Step", *(f"{r} - actor/grad_norm{end}" for r in "ab" for end in ("", "__MIN"))]
    export = (
        ",".join(f'"{name}"' for name in names) + '\n"3","1.5","0","2.5","0"\n"4","","","3","0"\n'
    )
    with pytest.raises(InputError, match=r"runs: a, b\. .*--select"):
        imported(export, "a.csv")
    run = imported(export, "a.csv", select="b")

    assert run.rows("SELECT step, name, value FROM metrics ORDER BY step") == [
        {"step": step, "name": "actor/grad_norm", "value": value}
        for step, value in ((3, 2.5), (4, 3))
    ]


def test_user_mapping_adds_names(imported, tmp_path):
    mapping_path = tmp_path / "names.yaml"
    mapping_path.write_text("signals:\n  reward: my/score\n  kl: {name: my/kl, times: my/length}\n")
    run = imported("step,my/score,my/kl,my/length\n1,0.5,0.25,8\n", "a.csv", maps=[mapping_path])
    assert (run.curve("reward"), run.curve("kl")) == ({1: 0.5}, {1: 2})

    mapping_path.write_text("signals:\n  rewrad: my/score\n")
    with pytest.raises(InputError, match="'rewrad' is not a signal"):
        imported(CLEAN, maps=[mapping_path])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.log", "", "not a training log"),
        (
            "a.md",
            "Step 1: boil water - then: 5 minutes\nstep:2 - add pasta: 500\n",
            "not a training log",
        ),
        ("a.csv", "city,price\nOslo,5\nRome,3\n", "no step column and no known metric, only price"),
        ("a.json", '{"name": "x", "version": 2}', "holds settings"),
        (
            "a.log",
            "Traceback (most recent call last):\n  File x\nKeyError: 3\n",
            "not a training log",
        ),
        ("a.png", b"\x89PNG" + bytes(range(256)) * 9, "binary"),
        ("a.json", '{"a": ' * 100_000, "nested too deeply"),
        ("a.gz", b"\x1f\x8b\x08\0junk", "gzip"),
        ("a.csv", "step,reward\n1,0,5\n", "3 cells under a header of 2"),
        ("a.csv", "step,seed,reward\n1,1,0.5\n1,2,0.6\n", "several runs"),
    ],
    ids=range(10),
)
def test_invalid_input_is_reported_and_leaves_no_files(imported, tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        imported(content, name)

    assert [path.name for path in (tmp_path / "import-0").iterdir()] == [name]
