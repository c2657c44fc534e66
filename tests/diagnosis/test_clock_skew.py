"""Liveness and stall detection are independent of wall clocks."""

import json
import os
import time

import pytest

from rollscope.records import StepRecord
from rollscope.spool import heartbeat
from store import Run
from store.read import liveness
from tests.diagnosis.signals import get_finding
from tests.records import start_run

HOUR = 3600


@pytest.fixture(autouse=True)
def new_reader(monkeypatch):
    monkeypatch.setattr(liveness, "_remote_heartbeats", liveness._RemoteHeartbeatTracker())


def write_remote_heartbeat(path, skew, file_age=0.0):
    now = time.time()
    fields = {"step": 2, "phase": "reward", "host": "another-host", "pid": 1, "folder_inode": 1}
    times = dict.fromkeys(("time", "phase_started", "step_started"), now - file_age + skew)
    (path / "heartbeat.json").write_text(json.dumps(fields | times))
    os.utime(path / "heartbeat.json", (now - file_age, now - file_age))


@pytest.fixture
def run(tmp_path):
    with start_run(tmp_path / "run") as writer:
        writer.commit_steps(StepRecord(1, signals={"step_seconds": 1.0}))
    return Run(tmp_path / "run")


@pytest.mark.parametrize("jump", [HOUR, -HOUR])
def test_clock_jump_is_not_a_stall(tmp_path, monkeypatch, jump):
    real = time.time
    with start_run(tmp_path / "run") as writer:
        writer.commit_steps(StepRecord(1, signals={"step_seconds": 1.0}))
        for step, offset in ((2, 0), (2, jump), (3, jump)):
            monkeypatch.setattr(time, "time", lambda offset=offset: real() + offset)
            writer.set_phase(step, "reward")
            heartbeat.write_heartbeat(writer.path, writer._activity)
            run = Run(writer.path)
            assert (run.info().status, get_finding(run, "stall")) == ("running", None)


@pytest.mark.parametrize("skew", [HOUR, -HOUR])
def test_clock_skew_does_not_affect_diagnosis(run, monkeypatch, skew):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    write_remote_heartbeat(run.path, skew, file_age=120)
    assert run.info().status == "killed"
    write_remote_heartbeat(run.path, skew)
    assert (run.info().status, get_finding(run, "stall")) == ("running", None)


@pytest.mark.parametrize(("file_age", "beats"), [(HOUR, True), (-HOUR, True), (-HOUR, False)])
def test_liveness_with_writer_mtimes_requires_a_change(run, monkeypatch, file_age, beats):
    write_remote_heartbeat(run.path, 0, file_age)
    monkeypatch.setattr(
        time, "sleep", lambda _: beats and write_remote_heartbeat(run.path, 0, file_age)
    )
    assert run.info().status == ("running" if beats else "killed")


def test_container_with_same_hostname_is_alive_regardless_of_pid(run):
    heartbeat.write_heartbeat(
        run.path, heartbeat.Activity(step=2, phase="reward", phase_started=time.time())
    )
    file = run.path / "heartbeat.json"
    beat = json.loads(file.read_text()) | {"pid": 2**22 + 1}
    file.write_text(json.dumps(beat))
    assert run.get_heartbeat() is None
    file.write_text(json.dumps(beat | {"pid_namespace": 1}))
    assert run.get_heartbeat()
