import subprocess
import sys
import threading
from argparse import Namespace
from dataclasses import make_dataclass

import numpy as np
import pytest

from rollscope import InputError
from store import Recorder, Run

ROLLOUT = {"prompt": "2+2", "tokens": ["4", "."], "logp_old": np.array([-1, -2.0]), "reward": 1}


def test_steps_rollouts_tokens_and_timings(tmp_path):
    with Recorder(tmp_path / "run", {"lr": 1e-6, "api_key": "hunter2"}) as recorder:
        recorder.log_step(
            1,
            {"grad_norm": np.float32(2), "my/own": 7},
            rollouts=[ROLLOUT | {"logp_ref": [-2, -4]}, ROLLOUT | {"reward": 0}],
            eval_rollouts=[ROLLOUT],
            timings={"generate": 3, "update": 1, "evaluate": 9},
        )
        assert Run(tmp_path / "run").info().status == "running"
    run = Run(tmp_path / "run")
    signals = {name: series[1] for name, series in run.signals().items()}
    expected = {"reward": 0.5, "kl": 3, "grad_norm": 2, "step_seconds": 4, "eval_reward": 1}

    assert signals.items() >= expected.items() and "my/own" not in signals
    assert run.rows("SELECT count(*) AS n, count(logp_ref) AS measured FROM tokens") == [
        {"n": 4, "measured": 2}
    ]
    assert (run.info().status, run.info().config["api_key"]) == ("finished", "[hidden]")


def test_step_written_in_chunks_is_one_step(tmp_path, monkeypatch):
    monkeypatch.setattr("rollscope.spool.encoding._CHUNK_TOKENS", 3)
    rollouts = [ROLLOUT | {"prompt": str(n // 2), "reward": n} for n in range(10)]
    rollouts[-1] |= {"components": {"late": 1}}
    with Recorder(tmp_path / "run") as recorder:
        recorder.log_step(1, {"loss": 2}, rollouts=rollouts, eval_rollouts=[ROLLOUT])
    run = Run(tmp_path / "run")
    sizes = {"steps": 1, "groups": 5, "rollouts": 10, "tokens": 20, "reward_components": 1}

    assert {table: len(run.rows(f"FROM {table}")) for table in sizes} == sizes
    assert (run.signals()["reward"][1], len(run.rows("FROM eval_tokens"))) == (4.5, 2)


def test_token_ids_alone_are_a_rollout(tmp_path):
    with Recorder(tmp_path / "run") as recorder:
        recorder.log_step(1, rollouts=[{"token_ids": np.arange(5), "logp_old": -np.ones(5)}])
        with pytest.raises(InputError, match=r"shape \(1, 5\)"):
            recorder.log_step(2, rollouts=[{"token_ids": np.arange(5)[None]}])
    assert len(Run(tmp_path / "run").rows("FROM tokens WHERE logp_old = -1")) == 5


def test_none_means_no_rollouts(tmp_path):
    with Recorder(tmp_path / "run") as recorder:
        recorder.log_step(1, {"reward": 0.5}, rollouts=None, eval_rollouts=None)
    assert Run(tmp_path / "run").signals()["reward"][1] == 0.5


@pytest.mark.parametrize(("last_line", "status"), [("pass", "stopped"), ("1 / 0", "failed")])
def test_unclosed_recorder_is_not_reported_as_killed(tmp_path, last_line, status):
    code = f"import rollscope, sys; rollscope.Recorder(sys.argv[1]).log_step(1); {last_line}"
    subprocess.run([sys.executable, "-c", code, tmp_path / "run"], capture_output=True, check=False)
    assert Run(tmp_path / "run").info().status == status


def test_error_is_recorded_and_resume_supersedes(tmp_path):
    with pytest.raises(ZeroDivisionError), Recorder(tmp_path / "run") as recorder:
        for step in (1, 2, 3):
            recorder.log_step(step, {"loss": 1 / (3 - step)}, rollouts=[ROLLOUT])
    run = Run(tmp_path / "run")
    assert run.info().status == "failed"
    with pytest.raises(InputError, match="resume_step"):
        Recorder(run.path)
    with Recorder(run.path, resume_step=1) as recorder:
        recorder.log_step(2, {"loss": 7}, rollouts=[ROLLOUT])

    assert run.signals()["loss"].tolist() == [0.5, 7]
    assert run.query("FROM rollouts").rollout_id.is_unique


@pytest.mark.parametrize(
    ("step", "given", "cause"),
    [
        (1, {}, "already has step 1"),
        (2, {"signals": {"rewrad": 1}}, "not a signal"),
        (2, {"rollouts": [ROLLOUT | {"logp_ref": [0]}]}, "rollout 0 of step 2.*differ in length"),
    ],
)
def test_rejected_call_records_nothing(tmp_path, step, given, cause):
    with Recorder(tmp_path / "run") as recorder:
        recorder.log_step(1)
        with pytest.raises(InputError, match=cause):
            recorder.log_step(step, **given)

    assert len(Run(tmp_path / "run").rows("FROM steps")) == 1


@pytest.mark.parametrize("kind", [Namespace, make_dataclass("Settings", ["lr"])])
def test_config_may_be_namespace_or_dataclass(tmp_path, kind):
    with pytest.raises(InputError, match="must be a mapping"):
        Recorder(tmp_path / "run", 3)
    Recorder(tmp_path / "run", kind(lr=0.5)).close()

    assert Run(tmp_path / "run").info().config == {"lr": 0.5}


def _list_steps(path):
    return [row["step"] for row in Run(path).rows("SELECT step FROM metrics ORDER BY step")]


def test_non_scalar_metric_is_skipped_with_one_warning(tmp_path):
    with Recorder(tmp_path / "run") as recorder:
        for step in (1, 2):
            recorder.log_step(step, {"loss": step, "phase": "warm", "histogram": np.ones(3)})
    warnings = Run(tmp_path / "run").table("events", kind="warning").message

    assert Run(tmp_path / "run").signals()["loss"].tolist() == [1, 2]
    assert sorted(text.split("'")[1] for text in warnings) == ["histogram", "phase"]


FORKING = """
import os, sys
from store import Recorder
with Recorder(sys.argv[1]) as recorder:
    for step in (1, 2, 3):
        if (child := os.fork()) == 0:
            if step == 2:
                recorder.log_event("from a worker")
            sys.exit(0)
        os.waitpid(child, 0)
        recorder.log_step(step, {"loss": step})
    print(open(sys.argv[1] + "/heartbeat.json").read()[:1], end="")
    sys.exit(0)
"""


def test_forked_child_loses_no_step_and_exit_code_0_is_success(tmp_path):
    done = subprocess.run([sys.executable, "-c", FORKING, tmp_path / "run"], capture_output=True)
    run = Run(tmp_path / "run")

    assert (done.returncode, done.stdout) == (0, b"{")
    assert _list_steps(run.path) == [1, 2, 3] and run.info().status == "finished"
    assert run.table("events").kind.tolist() == ["start", "warning", "finish"]


def test_another_thread_may_close_it(tmp_path):
    first = Recorder(tmp_path / "run")
    first.log_step(1, {"loss": 1})
    close_thread = threading.Thread(target=first.close)
    close_thread.start()
    close_thread.join()
    with Recorder(tmp_path / "run", resume_step=1) as second:
        second.log_step(2, {"loss": 2})

    assert _list_steps(tmp_path / "run") == [1, 2]


def test_step_0_is_stored_once(tmp_path):
    for loss in (5, 7):
        with Recorder(tmp_path / "run", resume_step=0) as recorder:
            recorder.log_step(0, {"loss": loss})

    assert Run(tmp_path / "run").rows("SELECT step, value FROM metrics") == [
        {"step": 0, "value": 7}
    ]


@pytest.mark.parametrize("resume_step", [None, 0])
def test_second_rank_is_refused(tmp_path, resume_step):
    with Recorder(tmp_path / "run"), pytest.raises(InputError, match="such as rank 0"):
        Recorder(tmp_path / "run", resume_step=resume_step)
