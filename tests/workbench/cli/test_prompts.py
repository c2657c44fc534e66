"""The `prompts` and `slices` commands."""

import json

import pandas as pd
import pytest

from rollscope import InputError, Recorder
from rollscope_core.command_line import invoke_command
from store import Run
from trainer.datafiles import load_rows
from workbench.analysis.dataset_export import read_dataset_rows
from workbench.cli import prompts_command, slices_command

PASSES_BY_PROMPT = {
    "always": [4, 4, 4],
    "never": [0, 0, 0],
    "learned": [0, 2, 4],
    "forgotten": [0, 4, 0],
    "noisy": [1, 2, 3],
    "mislabeled": [0, 0, 0],
    "equivalent": [0, 0, 0],
}
WRONG_RESPONSES = {"mislabeled": "Adding 5 and 7, the sum is 12.", "equivalent": r"\boxed{14/2}"}


def make_rollout(prompt, index, is_passed):
    wrong_response = WRONG_RESPONSES.get(prompt, str(20 + index))
    return {
        "prompt": f"<user>{prompt}",
        "prompt_columns": {"question": prompt},
        "metadata": {"task": "math", "answer": "7", "tags": ["é", prompt]},
        "row_index": list(PASSES_BY_PROMPT).index(prompt),
        "answer": "7",
        "response": "7" if is_passed else wrong_response,
        "reward": 1.1 if is_passed else 0.1,
    }


@pytest.fixture(scope="module")
def run_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "run"
    with Recorder(path) as recorder:
        for step in range(3):
            rollouts = [
                make_rollout(prompt, index, index < passes[step])
                for prompt, passes in PASSES_BY_PROMPT.items()
                for index in range(4)
            ]
            timeout = make_rollout("always", 0, False) | {"finish_reason": "timeout"}
            recorder.log_step(step + 1, rollouts=[*rollouts, timeout])
    return path


def run_prompts(capsys, *arguments, exit_code=0):
    assert invoke_command(prompts_command.main, "prompts", list(map(str, arguments))) == exit_code
    return capsys.readouterr()


def list_prompts(capsys, *arguments):
    rows = json.loads(run_prompts(capsys, *arguments, "--json").out)["prompts"]
    return {row["prompt"].removeprefix("<user>"): row for row in rows}


def record_rollouts(path, rollouts):
    with Recorder(path) as recorder:
        recorder.log_step(1, rollouts=rollouts)
    return path


def test_categories_and_pass_rates(run_path, capsys):
    prompts = list_prompts(capsys, run_path)
    assert {name: (row["category"], row["pass_rate"]) for name, row in prompts.items()} == {
        "always": ("always-solved", 1),
        "never": ("never-solved", 0),
        "learned": ("learned", 0.5),
        "forgotten": ("forgotten", 1 / 3),
        "noisy": ("sometimes-solved", 0.5),
        "mislabeled": ("never-solved", 0),
        "equivalent": ("never-solved", 0),
    }


def test_only_agreement_on_another_answer_is_a_suspect_label(run_path, capsys):
    prompts = list_prompts(capsys, run_path, "--category", "suspect-label")
    assert {name: row["agreed_answer"] for name, row in prompts.items()} == {"mislabeled": "12"}


def test_one_answer_to_every_prompt_is_no_suspect_label(tmp_path, capsys):
    rollouts = [
        {"prompt": f"p{i}", "answer": str(i), "response": "9", "reward": float(i == 9)}
        for i in range(10)
    ]
    path = record_rollouts(tmp_path, rollouts * 4)
    assert not list_prompts(capsys, path, "--category", "suspect-label")


def test_correctness_component_decides_unless_a_passing_reward_is_given(tmp_path, capsys):
    rollouts = [
        {"prompt": "p", "response": "", "reward": reward, "components": {"accuracy": accuracy}}
        for reward, accuracy in ((3, 0), (2, 1), (1, 1), (0, 1))
    ]
    path = record_rollouts(tmp_path, rollouts)
    assert list_prompts(capsys, path)["p"]["pass_rate"] == 0.75
    assert list_prompts(capsys, path, "--pass-reward", 2)["p"]["pass_rate"] == 0.5


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_export_has_the_selected_rows_with_their_columns(run_path, tmp_path, capsys, suffix):
    out = tmp_path / f"rows{suffix}"
    run_prompts(capsys, run_path, "--min-pass-rate", 0.4, "--max-pass-rate", 0.5, "--out", out)
    rows = load_rows(str(out))
    assert [(row.prompt, row.answer) for row in rows] == [("learned", "7"), ("noisy", "7")]
    assert list(rows[0].fields) == ["question", "task", "answer", "tags", "prompt"]
    if suffix == ".parquet":
        assert pd.read_parquet(out)["tags"][0].tolist() == ["é", "learned"]


def test_export_omits_rows_whose_image_was_not_stored(tmp_path, capsys):
    rollouts = [
        {"prompt": name, "response": "", "reward": 0, "metadata": {"image": image}}
        for name, image in (("a", b"png"), ("b", None))
    ]
    out = tmp_path / "rows.jsonl"
    captured = run_prompts(capsys, record_rollouts(tmp_path / "run", rollouts), "--out", out)
    assert "1 row with an image" in captured.err
    assert json.loads(out.read_text()) == {"prompt": "b", "image": None}


def test_csv_export_refuses_a_formula_and_keeps_the_old_file(tmp_path, capsys):
    path = record_rollouts(tmp_path / "run", [{"prompt": "=1+1", "response": "", "reward": 0}])
    (out := tmp_path / "rows.csv").write_text("old")
    assert "add --replace" in run_prompts(capsys, path, "--out", out, exit_code=2).err
    assert "as a formula" in run_prompts(capsys, path, "--out", out, "--replace", exit_code=2).err
    assert out.read_text() == "old"


def test_empty_selection_writes_nothing(run_path):
    with pytest.raises(InputError, match="No prompt is selected"):
        read_dataset_rows(Run(run_path), [], False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--category solved", "not a category"),
        ("--min-pass-rate 0.6 --max-pass-rate 0.2", "exceeds --max-pass-rate"),
        ("--out rows.txt", "must end in"),
        ("--slice code", "no slice 'code'"),
        ("--validation", "no validation rollouts"),
    ],
)
def test_bad_arguments_name_the_cause(run_path, capsys, arguments, message):
    assert message in run_prompts(capsys, run_path, *arguments.split(), exit_code=2).err


def test_slices_command_regroups_by_a_column(run_path, capsys):
    arguments = [str(run_path), "--slice-by", "answer", "--json"]
    assert invoke_command(slices_command.main, "slices", arguments) == 0
    (summary,) = json.loads(capsys.readouterr().out)["slices"]
    assert (summary["slice"], summary["latest"]["reward"]) == ("7", pytest.approx(0.1 + 11 / 29))


def test_outliers_and_format_components_do_not_decide_a_pass(tmp_path, capsys):
    rewards = {"right": [1] * 20, "wrong": [0] * 20, "outliers": [-10, 10]}
    rollouts = [
        {"prompt": name, "response": "", "reward": reward, "components": {"correct_format": 1}}
        for name, values in rewards.items()
        for reward in values
    ]
    prompts = list_prompts(capsys, record_rollouts(tmp_path, rollouts))
    assert [prompts[name]["pass_rate"] for name in rewards] == [1, 0, 0.5]


def test_rows_that_share_a_prompt_are_listed_and_exported_separately(tmp_path, capsys):
    rollouts = [
        {"prompt": "Fix it.", "response": "", "reward": i, "row_index": i, "metadata": {"repo": i}}
        for i in (0, 1, 0, 1)
    ]
    path, out = record_rollouts(tmp_path / "run", rollouts), tmp_path / "rows.jsonl"
    counts = json.loads(run_prompts(capsys, path, "--json", "--out", out).out)["counts"]
    assert (counts["never-solved"], counts["always-solved"]) == (1, 1)
    assert [json.loads(line)["repo"] for line in out.read_text().splitlines()] == [0, 1]
