import json
import shutil

import pytest

from diagnosis import diagnose
from rollscope import InputError
from store import Recorder
from tests.workbench.importers import logs
from workbench.importers import run_builder, sample_buffer


def test_verls_dumps_beside_its_log_name_the_cause_of_starvation(imported, tmp_path, monkeypatch):
    monkeypatch.setattr(run_builder, "_CHUNK_VALUES", 20)
    monkeypatch.setattr(sample_buffer, "_CHUNK_BYTES", 20_000)
    for directory in ("rollouts", "validation"):
        (tmp_path / "job" / directory).mkdir(parents=True)
    for step in range(1, 17):
        scores = [0, 1, 1, 0] if step < 4 else [1] * 4
        (tmp_path / f"job/rollouts/{step}.jsonl").write_text(logs.verl_dump(step, scores))
    (tmp_path / "job/validation/16.jsonl").write_text(logs.verl_dump(16, [0, 1]))
    (tmp_path / "job/train.log").write_text(logs.make_verl_log(range(1, 17)))
    run = imported([tmp_path / "job"])
    (finding,) = diagnose(run).problems

    assert (finding.rule, finding.cause, finding.onset_step) == ("starvation", "prompts-solved", 4)
    assert run.curve("reward")[16] == 0.16 and run.curve("eval_reward") == {16: 0.5}
    assert run.rows(
        "SELECT count(DISTINCT rollout_id) AS n, count(DISTINCT group_id) AS groups, "
        "count(response_tokens) AS measured FROM rollouts"
    ) == [{"n": 64, "groups": 32, "measured": 0}]
    for table in ("metrics", "signals"):
        assert not run.rows(f"SELECT step, name FROM {table} GROUP BY ALL HAVING count(*) > 1")


def test_one_step_per_line_format(imported):
    line = {"step": ["3", "3"], "prompt": ["q", "q"], "completion": ["a", ""], "right": [1, 0]}

    assert imported(logs.format_jsonl([line]), "completions.jsonl").curve("reward") == {3: 0.5}


def test_generic_rollouts_with_tokens(imported):
    row = {"step": 2, "prompt": [{"role": "user", "content": "Hi"}], "tokens": ["a", "b"]}
    rows = [
        row | {"reward": 1, "logp_old": [-1, -2], "logp_ref": [-1.5, -4], "advantage": 0.5},
        row | {"reward": 0, "kept": False, "finish_reason": "length"},
        row | {"logp_old": [0]},
    ]
    run = imported(logs.format_jsonl(rows), "mine.jsonl")

    assert run.rows("SELECT prompt, response, kl, kept FROM rollouts ORDER BY rollout_id") == [
        {"prompt": "Hi", "response": "ab", "kl": 2.5, "kept": True},
        {"prompt": "Hi", "response": "ab", "kl": None, "kept": False},
    ]
    assert run.curve("kl") == {2: 2.5} and run.curve("reward_std")[2] == pytest.approx(0.5**0.5)
    assert "differ in length" in run.notes and "line 3" in run.notes


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (r"So it is \boxed{7}.", "reward-broken"),
        ("3 + 4\n#### 7", "reward-broken"),
        ("<answer> 7 </answer>", "reward-broken"),
        (r"Not \boxed{7} but \boxed{8}.", "prompts-too-hard"),
    ],
)
def test_unrewarded_correct_answer_indicates_reward_bug(imported, response, cause):
    rows = [
        {"input": f"q{i % 2}", "output": f"{i} {response}", "gts": "7", "score": 0, "step": step}
        for step in range(1, 17)
        for i in range(8)
    ]

    causes = {
        f.rule: f.cause for f in diagnose(imported(logs.format_jsonl(rows), "dump.jsonl")).problems
    }

    assert (causes["starvation"], "grader-error" in causes) == (cause, cause == "reward-broken")


def test_timestamp_is_not_reward_component(imported):
    row = {"step": 1, "prompt": "q", "response": "a", "reward": 1, "format": 1, "timestamp": 1.7e9}
    signals = imported(logs.format_jsonl([row]), "mine.jsonl").signals()

    assert [name for name in signals if name.startswith("reward/")] == ["reward/format"]


def test_native_runs_are_not_imported_as_logs(imported, tmp_path):
    native_run = tmp_path / "job" / "own"
    Recorder(native_run).close()
    (native_run / "train.log").write_text("Recording.\n")
    with pytest.raises(InputError, match="directory of Rollscope runs"):
        imported([native_run.parent])
    with pytest.raises(InputError, match="belongs to a Rollscope run"):
        imported([native_run / "train.log"])
    (native_run.parent / "theirs.log").write_text(logs.make_verl_log(range(1, 4)))

    assert list(imported([native_run.parent]).curve("reward")) == [1, 2, 3]


def _write_job(root, dump="{}.jsonl", steps=range(1, 4)):
    (root / "dumps").mkdir(parents=True)
    (root / "train.log").write_text(logs.make_verl_log(steps))
    for step in steps:
        (root / "dumps" / dump.format(step)).write_text(logs.verl_dump(step, [0, 1, 1, 1]))
    return root


def test_verls_uid_for_each_rollout_still_gives_groups(imported):
    rows = [
        {"input": "same", "output": "r", "score": group, "step": 1, "uid": f"a{group}-b_{n}_0"}
        for n in range(4)
        for group in (0, 1)
    ]
    run = imported(logs.format_jsonl(rows), "1.jsonl")

    assert run.table("groups")["size"].tolist() == [4, 4]
    assert run.curve("zero_advantage_fraction") == {1: 1.0}


def test_one_entropy_and_one_count_for_each_rollout(imported):
    line = {"step": ["3"] * 2, "prompt": ["q"] * 2, "completion": ["a", "b"], "right": [1, 0]}
    line |= {"entropy": [0.5, 1.5], "tokens": [4, 6], "solution": [7, 7], "num_turns": [1, 1]}
    run = imported(logs.format_jsonl([line]), "completions.jsonl")

    assert [run.curve(name)[3] for name in ("reward", "entropy", "response_length")] == [
        0.5,
        1.1,
        5,
    ]


def test_dumps_are_found_by_their_content_and_other_tables_are_named(imported, tmp_path):
    job = _write_job(tmp_path / "job", "step_{}.jsonl")
    (job / "part_1.jsonl").write_text(
        logs.format_jsonl([{"prompt": "a dataset", "response": "row"}])
    )
    run = imported([job])

    assert len(run.table("rollouts")) == 12 and "Not read: part_1.jsonl" in run.notes


@pytest.mark.parametrize("kind", ["gztar", "tar", "zip"])
def test_archive_is_read_as_a_directory(imported, tmp_path, kind):
    archive = shutil.make_archive(
        tmp_path / "packed", kind, tmp_path, _write_job(tmp_path / "job").name
    )
    run = imported([tmp_path / archive])

    assert len(run.table("rollouts")) == 12 and list(run.curve("grad_norm")) == [1, 2, 3]
    assert f"{archive}/job/train.log" in run.table("imports").path.tolist()


def test_verl_validation_dump_is_detected_by_content(imported):
    row = {"input": "q", "output": "r", "score": 0.5, "reward": 0.5, "step": 3}
    run = imported(logs.format_jsonl([row]), "3.jsonl")

    assert run.table("rollouts").empty and run.curve("eval_reward") == {3: 0.5}


def test_two_trainers_logs_are_not_merged(imported, tmp_path):
    (tmp_path / "a.log").write_text(logs.make_verl_log(range(1, 4)))
    (tmp_path / "b.log").write_text(logs.make_trl_log(range(1, 4)))
    with pytest.raises(InputError, match=r"a.log was written by verl and .*b.log by trl"):
        imported([tmp_path / "a.log", tmp_path / "b.log"])


def test_tables_of_completions_beside_a_run_are_read(imported, tmp_path):
    Recorder(tmp_path / "job" / "own").close()
    table = {"columns": ["step", "prompt", "completion", "reward"], "data": [[2, "q", "a", 1]]}
    (tmp_path / "job" / "completions_2.table.json").write_text(json.dumps(table))

    assert imported([tmp_path / "job"]).curve("reward") == {2: 1}
