"""`Recorder` with only NumPy and pyarrow: its spool, and its handling of write errors."""

import contextlib
import resource
import shutil
import sys

import pyarrow as pa
import pytest

from rollscope import Recorder, secrets
from rollscope.spool import commit_files, ingester


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(ingester, "create_ingester", lambda: None)
    return tmp_path / "run"


def read_spooled_rows(run, table):
    commits = [pa.ipc.open_file(path).read_all() for path in commit_files.list_pending(run)]
    chunks = [chunk for c in commits if table in c.column_names for chunk in c[table].to_pylist()]
    return [row for chunk in chunks for row in chunk]


@contextlib.contextmanager
def fail_all_writes():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_steps_are_spooled_and_resumed(run):
    rollout = {"prompt": "2+2", "tokens": ["4"], "logp_old": [-1.0], "reward": 1}
    for step in (1, 2):
        with Recorder(run, resume_step=step - 1) as recorder:
            recorder.log_step(step, {"loss": 0.5}, rollouts=[rollout])
    rows = read_spooled_rows(run, "rollouts")

    assert [(r["step"], r["attempt"], r["rollout_id"]) for r in rows] == [(1, 1, 0), (2, 2, 1)]


def test_full_disk_leaves_gaps_and_raises_nothing(run, capsys):
    with Recorder(run) as recorder:
        recorder.log_step(1, {"loss": 1})
        with fail_all_writes():
            recorder.log_step(2, {"loss": 2})
            recorder.log_step(3, rollouts=[{"response": "a"}])
            recorder.log_event("delayed")
        recorder.log_step(4, {"loss": 4})
    events = [(event["kind"], event["step"]) for event in read_spooled_rows(run, "events")]

    assert [row["step"] for row in read_spooled_rows(run, "steps")] == [1, 4]
    assert events == [("start", 0), ("gap", 2), ("gap", 3), ("warning", 3), ("finish", 4)]
    assert capsys.readouterr().err.count("Cannot write") == 1


def test_deleted_run_directory_raises_nothing(run, capsys):
    with Recorder(run) as recorder:
        shutil.rmtree(run)
        recorder.log_step(1, {"loss": 1})
        recorder.log_step(2, rollouts=[{"response": "a"}])
        recorder.log_event("lost")
        recorder.log_gap(2, "lost")

    assert "moved or deleted" in capsys.readouterr().err and not run.exists()


def test_secret_of_the_config_or_argv_is_redacted_in_an_exception(run, monkeypatch):
    monkeypatch.setattr(secrets, "_registered_secrets", set())
    monkeypatch.setattr(sys, "argv", ["train.py", "--judge-key", "k8Zq41xPw0"])
    with pytest.raises(OSError, match="401"), Recorder(run, {"api_key": "m3Rt77yLq2"}):
        raise OSError("401 for k8Zq41xPw0 and m3Rt77yLq2")

    assert read_spooled_rows(run, "events")[-1]["message"].endswith("[hidden] and [hidden]")
