"""Compatibility with files written by earlier releases. See tests/fixtures/README.md."""

import json
import shutil
from pathlib import Path

import duckdb
import pytest

from diagnosis import diagnose
from rollscope.records import Attempt, ToolCall, Turn
from store import Run
from store.read import connection
from store.write.writer import RunWriter
from tests.records import make_step
from tests.trainer_harness import assert_same_tensors, load_tensors, read_column
from trainer import config
from trainer.run import main

FROZEN = Path(__file__).parent.parent / "fixtures" / "format-1"
EXTENDED = FROZEN.with_name("format-1-extended")
SAMPLES = Path(__file__).parents[2] / "sample_runs"
_RESPONSES = "SELECT response FROM rollouts WHERE step = 11 ORDER BY rollout_id"
_NORMS = "SELECT grad_norm FROM updates WHERE step = 11 ORDER BY update_index"


@pytest.fixture
def run(tmp_path):
    return Run(shutil.copytree(FROZEN / "run", tmp_path / "run"))


def test_old_store_has_no_tool_calls_and_gains_table(run):
    count = "SELECT count(*) FROM tool_calls"
    assert read_column(run, count) == [0]
    with connection.connect_read_only([run.path, SAMPLES / "search-grpo"]) as database:
        assert database.execute(count).fetchall() == [(0,)]
    step = make_step(13)
    step.groups[0].rollouts[0].turns = [
        Turn("a", "tool", 3, 0, 0.1, calls=[ToolCall("add", "{}", "7", None, 0.1)])
    ]
    with RunWriter(run.path) as writer, connection.get_thread_lock(run.path):
        writer.resume_run(Attempt(12, {}))
        writer.commit_steps(step)
        assert read_column(run, count) == [1]  # From the spool.
    with duckdb.connect(str(run.path / "run.duckdb"), read_only=True) as db:
        assert db.execute(count).fetchall() == [(1,)]


def test_old_run_is_diagnosed(run):
    causes = {(finding.rule, finding.cause) for finding in diagnose(run).problems}
    assert ("sampler-mismatch", "truncated-sampling") in causes


@pytest.mark.parametrize("name", ["config.yaml", "resolved.json"])
@pytest.mark.parametrize("directory", [FROZEN, EXTENDED])
def test_version_1_config_keeps_its_values(directory, name):
    frozen = config.flatten_config(json.loads((directory / "resolved.json").read_text()))
    now = config.flatten_config(config.resolve_config(str(directory / name)).config.to_dict())
    assert {key: now[key] for key in frozen} == frozen | {"config_version": 2}


def test_config_version_2_keeps_its_values():
    path = FROZEN.with_name("config-2") / "resolved.json"
    frozen = config.flatten_config(json.loads(path.read_text()))
    assert (
        config.flatten_config(config.resolve_config(str(path)).config.to_dict()).items()
        >= frozen.items()
    )


def test_resume_reproduces_recorded_step(run):
    responses, norms = read_column(run, _RESPONSES), read_column(run, _NORMS)
    assert main(["--resume", str(run.path), "steps=13"]) == 0
    assert (run.info().status, run.info().last_step) == ("finished", 13)
    assert read_column(run, "SELECT attempt FROM steps WHERE step = 11") == [2]
    assert read_column(run, _RESPONSES) == responses
    assert read_column(run, _NORMS) == pytest.approx(norms, rel=1e-3)


@pytest.mark.parametrize("option", ["--resume", "--fork"])
def test_extended_checkpoint_continues_with_the_recorded_step(option, tmp_path):
    run = Run(shutil.copytree(EXTENDED / "run", tmp_path / "run"))
    responses, norms = (query.replace("11", "4") for query in (_RESPONSES, _NORMS))
    expected_responses, expected_norms = read_column(run, responses), read_column(run, norms)
    output = ["--out", str(tmp_path / "child")] if option == "--fork" else []
    assert main([option, str(run.path), "steps=5", *output]) == 0
    continued_run = Run(tmp_path / "child") if output else run
    assert continued_run.info().last_step == 5
    assert read_column(continued_run, responses) == expected_responses
    assert read_column(continued_run, norms) == pytest.approx(expected_norms, rel=1e-3)


def test_fork_starts_from_its_weights(run, tmp_path):
    out = tmp_path / "child"
    assert main(["--fork", str(run.path), "--out", str(out), "steps=11", "optimizer.lr=0"]) == 0
    child = Run(out)
    assert child.signals()["reward"].loc[:10].equals(run.signals()["reward"].loc[:10])
    weights = ({k: v for k, v in load_tensors(r).items() if "/" not in k} for r in (run, child))
    assert_same_tensors(*weights)


@pytest.mark.long
@pytest.mark.parametrize("name", sorted(path.parent.name for path in SAMPLES.glob("*/run.duckdb")))
def test_sample_run_resumes_and_forks(name, tmp_path):
    run, out = Run(shutil.copytree(SAMPLES / name, tmp_path / name)), tmp_path / "child"
    start = max(run.checkpoints(), default=0)
    common_overrides = [f"steps={start + 1}", "eval.prompts=2"]
    responses_sql = f"SELECT response FROM rollouts WHERE step = {start + 1} ORDER BY rollout_id"
    recorded_responses = read_column(run, responses_sql)
    if not start:  # The search run ships no checkpoint, and its warm-up takes minutes.
        assert main(["--resume", str(run.path), "--check"]) == 0
        small = ["warmup.steps=1", "batch.groups=2", "task.options.people=20"]
        assert main(["--fork", str(run.path), "--out", str(out), *common_overrides, *small]) == 0
        assert Run(out).info().status == "finished"
        return
    assert main(["--fork", str(run.path), "--out", str(out), *common_overrides]) == 0
    assert main(["--resume", str(run.path), *common_overrides]) == 0
    for continued_run in (Run(out), run):
        assert (continued_run.info().status, continued_run.info().last_step) == (
            "finished",
            start + 1,
        )
    assert_same_tensors(load_tensors(Run(out)), load_tensors(run))
    if run.info().config["model"]["name"] == "pocket":  # A larger model rounds by thread count.
        assert read_column(run, responses_sql) == recorded_responses
