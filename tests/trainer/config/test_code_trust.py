"""A run's code is imported only if the user signed the run or confirms it."""

import io
import json

import duckdb
import pytest

from trainer.run import main

REWARD = """
from pathlib import Path
Path(__file__).with_name("imported").touch()
def score(response):
    return len(response)
"""


@pytest.fixture
def run(train, monkeypatch):
    """A run trained in `project`, whose reward module creates a marker file when imported."""
    project = train.directory / "project"
    project.mkdir()
    (project / "mine.py").write_text(REWARD)
    monkeypatch.setenv("XDG_STATE_HOME", str(train.directory / "author"))
    monkeypatch.chdir(project)
    run = train("steps=1 reward.function=mine.py:score")
    (project / "imported").unlink()
    return run


def was_imported(run):
    return (run.path.parent / "project" / "imported").exists()


def test_unsigned_code_requires_trust_code_flag(run, train, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(train.directory / "reader"))
    train.resume_run(run, "steps=2", exit_code=2)
    assert "--trust-code" in capsys.readouterr().err
    assert main(["--fork", str(run.path), "steps=2", "--out", "child"]) == 2
    assert main(["--resume", str(run.path), "steps=2", "--check"]) == 0
    assert not was_imported(run)
    train.resume_run(run, "steps=2 --trust-code")
    assert was_imported(run) and train.resume_run(run, "steps=3").info().last_step == 3


def test_signed_run_resumes_from_any_directory_until_modified(run, train, monkeypatch):
    monkeypatch.chdir(train.directory)
    assert train.fork_run(run, 1, "steps=2").info().last_step == 2
    assert (train.directory / "author/rollscope/signing-key").stat().st_mode & 0o077 == 0
    with duckdb.connect(run.path / "run.duckdb") as db:
        ((schema, table),) = db.sql(
            "SELECT schema_name, table_name FROM duckdb_tables() WHERE table_name LIKE '%attempts'"
        ).fetchall()
        launch = json.loads(db.sql(f"SELECT launch FROM {schema}.{table}").fetchall()[0][0])
        forged_launch = json.dumps(launch | {"code_directory": str(train.directory)})
        db.execute(f"UPDATE {schema}.{table} SET launch = ?", [forged_launch])
    (train.directory / "mine.py").write_text(REWARD)
    train.resume_run(run, "steps=2", exit_code=2)
    assert not (train.directory / "imported").exists()


def test_overridden_code_is_not_imported_from_an_unsigned_directory(run, train, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(train.directory / "reader"))
    monkeypatch.chdir(train.directory)
    (train.directory / "mine.py").write_text(REWARD)
    train.fork_run(
        run, 1, "steps=2 reward.function=mine.py:score task.name=tests.tiny_models:Letters"
    )
    assert any((train.directory / "child").rglob("imported")) and not was_imported(run)


def test_terminal_prompts_for_trust(run, train, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(train.directory / "reader"))
    for answer, exit_code in (("\n", 2), ("y\n", 0)):
        stdin = io.StringIO(answer)
        monkeypatch.setattr(stdin, "isatty", lambda: True)
        monkeypatch.setattr("sys.stdin", stdin)
        train.resume_run(run, "steps=2", exit_code)
        assert "'mine.py:score'" in capsys.readouterr().err
        assert was_imported(run) == (exit_code == 0)


def test_token_is_not_sent_to_an_unsigned_server(train, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(train.directory / "author"))
    run = train("steps=1 retrieval.url=http://127.0.0.1:1")
    monkeypatch.setenv("XDG_STATE_HOME", str(train.directory / "reader"))
    monkeypatch.setenv("ROLLSCOPE_RETRIEVAL_TOKEN", "a81bc9d2e4a81bc9")
    train.resume_run(run, "steps=2 task.name=tests.tiny_models:Letters", exit_code=2)
    assert "ROLLSCOPE_RETRIEVAL_TOKEN would be sent to" in capsys.readouterr().err
