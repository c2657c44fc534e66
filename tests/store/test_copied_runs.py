"""Runs that were copied during training, belong to another user, or have unusual paths."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from diagnosis import diagnose
from rollscope import InputError
from rollscope.spool import commit_files, ingester
from rollscope.spool.writer import SpoolWriter
from store import Recorder, Run
from store.read import connection
from store.write import ingest

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as two users")


@pytest.fixture
def manual_ingest(monkeypatch):
    """Disable background ingestion."""
    monkeypatch.setattr(SpoolWriter, "_run_ingest_loop", lambda _: None)


def _log_steps(recorder, steps):
    for step in steps:
        recorder.log_step(step, {"reward": 1})


@pytest.mark.parametrize("last", [9, 10])
def test_steps_that_a_copy_missed_are_named(tmp_path, manual_ingest, last):
    run, copy = tmp_path / "run", tmp_path / "copy"
    with Recorder(run) as recorder:
        _log_steps(recorder, range(1, 4))
        ingest.ingest_pending(run)
        copy.mkdir()
        shutil.copy(run / "run.duckdb", copy)
        _log_steps(recorder, range(4, 10))
        ingest.ingest_pending(run)
        _log_steps(recorder, range(10, last + 1))
        while Run(run).get_heartbeat().step <= last:
            time.sleep(0.1)
        shutil.copytree(run, copy, dirs_exist_ok=True, ignore=shutil.ignore_patterns("run.duckdb"))
    (finding,) = (candidate for candidate in diagnose(copy).problems if candidate.cause != "killed")

    assert (finding.rule, finding.cause) == ("missing-steps", "incomplete-copy")
    assert finding.evidence == ["Steps 4 to 9 are missing."]
    assert not diagnose(run).problems


def test_logging_every_tenth_step_is_no_gap(tmp_path):
    with Recorder(tmp_path / "run") as recorder:
        _log_steps(recorder, [10, 20, 50])
    with Recorder(tmp_path / "run", resume_step=20) as recorder:
        _log_steps(recorder, [30])

    assert "missing-steps" in diagnose(tmp_path / "run").clear


def test_unlistable_spool_is_reported(tmp_path):
    Recorder(tmp_path / "run").close()
    shutil.rmtree(tmp_path / "run/spool")
    (tmp_path / "run/spool").symlink_to("spool")

    with pytest.raises(InputError, match=r"Cannot read .*spool .*latest steps"):
        Run(tmp_path / "run").info()


@needs_root
def test_another_users_read_changes_nothing(tmp_path, manual_ingest, monkeypatch):
    run = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(ingester.SubprocessIngester, "__call__", lambda *_: True)
        with Recorder(run) as recorder:
            _log_steps(recorder, [1, 2])
    for path in (run, *run.rglob("*")):
        os.chown(path, 12345, 12345)

    assert Run(run).info().last_step == 2 and commit_files.list_pending(run)
    assert {path.stat().st_uid for path in run.rglob("*")} == {12345}


@pytest.mark.parametrize("copy_limit", [0, 2**26])
def test_question_mark_in_a_parent_directory(tmp_path, monkeypatch, copy_limit):
    monkeypatch.setattr(connection, "COPY_LIMIT_BYTES", copy_limit)
    run = tmp_path / "why?" / "run"
    with Recorder(run) as recorder:
        _log_steps(recorder, [1, 2])

    assert Run(run).info().last_step == 2 and not commit_files.list_pending(run)


def test_no_progress_bar_reaches_stdout():
    """DuckDB turns it on where it takes Python for interactive, as under `-c` or in a notebook."""
    setting = "SELECT current_setting('enable_progress_bar')"
    code = (
        "from store.read.connection import *; "
        f"print(connect_in_memory().sql({setting!r}).fetchall())"
    )

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[(False,)]\n"


def test_runs_with_the_same_name_are_distinct_in_sql(tmp_path):
    runs = [tmp_path / sweep / "job" for sweep in ("older", "newer")]
    for run in runs:
        Recorder(run).close()
    with connection.connect_read_only(runs) as db:
        assert db.sql("SELECT run_name FROM run").fetchall() == [("older/job",), ("newer/job",)]
