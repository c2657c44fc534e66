"""The text of a finding is true of the run."""

import json
import math
import subprocess
import sys
from functools import partial

import pytest

from diagnosis import diagnose
from rollscope.records import Event, StepRecord
from rollscope.spool import heartbeat
from store import Run
from tests.diagnosis.signals import SignalRun, get_finding, make_curve
from tests.records import add_signals, make_group, start_run, write_run
from tests.trainer_harness import GRPO, ROOT

SAVING = """\
  File "verl/workers/fsdp_workers.py", line 764, in save_checkpoint
  File "site-packages/torch/serialization.py", line 1313, in _save
RuntimeError: basic_ios::clear: iostream error"""


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    path = tmp_path_factory.mktemp("logged") / "run"
    write_run(path, [])
    return partial(SignalRun, path)


def get_finding_text(run, rule):
    finding = get_finding(run, rule)
    return " ".join([finding.summary, *finding.evidence]) if finding else ""


def test_groups_of_one_cannot_starve(logged):
    saturated_signals = {"reward_std": [0.5] * 5 + [0] * 25, "reward": [0.5] * 5 + [1] * 25}
    for run in (
        logged({"batch": {"group_size": 1}}, **saturated_signals),
        logged(value_loss=[1] * 30, **saturated_signals),
    ):
        result = diagnose(run)
        assert "starvation" in result.clear
        assert [skipped_rule.rule for skipped_rule in result.not_applicable] == ["starvation"]
    assert not diagnose(logged({"batch": {"group_size": 1}})).has_judged
    assert get_finding(logged({"batch": {"group_size": 4}}, **saturated_signals), "starvation")


def test_zero_variance_kinds_are_counted(tmp_path):
    solved_rewards, unsolved_rewards, mixed_rewards = [1.0, 1.0], [0.0, 0.0], [0.0, 1.0]
    kinds = [solved_rewards] * 5 + [unsolved_rewards] * 2 + [mixed_rewards]
    with start_run(tmp_path / "run") as writer:
        for step in range(1, 11):
            groups = [make_group(8 * step + n, rewards) for n, rewards in enumerate(kinds)]
            for group in groups:
                group.rollouts[0].response = "another"
            writer.commit_steps(add_signals(StepRecord(step, groups)))
    summary = get_finding(Run(tmp_path / "run"), "starvation").summary
    assert "88% of the groups" in summary and "in 50 of these 70 groups, every" in summary


def test_each_rise_in_rollout_time_names_its_steps():
    run = Run(ROOT / "sample_runs" / "starvation")
    assert " s in steps " in get_finding_text(run, "starvation")
    assert "the three steps up to step " in get_finding_text(run, "slowdown")


def test_reported_maximum_is_the_maximum(logged):
    fractions = [0] * 10 + [0.55] * 4 + [1.0] + [0.55] * 4
    assert "up to 100% of" in get_finding_text(logged(truncated_fraction=fractions), "length-drift")
    kl = [0.01] * 10 + [2, 3, 4, 50, 4, 4]
    assert "peaking at 50 " in get_finding_text(logged(kl_token=kl), "kl-runaway")


def test_zero_loss_with_zero_gradient_is_not_called_normal(logged):
    curves = {"loss": [0, 0, 0, 0.1, 0.1], "reward": [1] * 5}
    assert "a loss of 0" not in get_finding_text(
        logged(grad_norm=[0, 0, 0, 1, 1], **curves), "normal-figures"
    )
    assert "Its gradient is not" in get_finding_text(
        logged(grad_norm=[1] * 5, **curves), "normal-figures"
    )


@pytest.mark.parametrize(("coef", "mostly_kl"), [(0, False), (0.001, False), (0.1, True)])
def test_kl_dominance_is_reported_only_when_kl_dominates_loss(logged, coef, mostly_kl):
    kl = make_curve((20, 0.1, 2))
    run = logged({"kl": {"coef": coef}}, loss=kl / 10, kl_token=kl, kl_coef=[coef] * 20)
    assert ("mostly the KL" in get_finding_text(run, "normal-figures")) == mostly_kl


def test_repeated_updates_are_not_called_one(logged):
    run = logged({"batch": {"epochs": 4}}, clip_fraction=[0] * 5)
    assert "too small to move a probability ratio" in get_finding_text(run, "normal-figures")


def test_overflow_is_attributed_to_reward_outlier(train):
    run = train(f"{GRPO} advantage.std=none steps=8 faults.outlier_reward=1e30 faults.from_step=7")
    assert not math.isfinite(run.signals()["grad_norm"][7])
    finding = diagnose(run).problems[0]
    assert (finding.cause, finding.onset_step) == ("reward-outlier", 7)
    assert list(finding.remedies[0].overrides) == ["reward.clip"]


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (Event("exception", "RuntimeError: x", 2, details={"traceback": SAVING}), "checkpoint"),
        (Event("exception", "OSError: Input/output error", 2, phase="checkpoint"), "checkpoint"),
        (Event("exception", "OSError: [Errno 28] No space left on device", 2), "disk-full"),
        (Event("exception", "ValueError: x", 2), None),
    ],
)
def test_crashed_run_has_a_finding(tmp_path, event, cause):
    with start_run(tmp_path / "run") as writer:
        writer.commit_steps(StepRecord(1))
        writer.commit_event(event)
    assert [(f.rule, f.cause) for f in diagnose(tmp_path / "run").problems] == [("crash", cause)]


@pytest.mark.parametrize(("phase", "cause"), [("checkpoint", "checkpoint"), ("update", "killed")])
def test_killed_run_has_finding(tmp_path, phase, cause):
    with start_run(tmp_path / "run") as writer:
        writer.commit_steps(StepRecord(1))
        writer.set_phase(2, phase)
        heartbeat.write_heartbeat(writer.path, writer._activity)
        last = json.loads((writer.path / "heartbeat.json").read_text())
    (writer.path / "heartbeat.json").write_text(json.dumps(last | {"folder_inode": 0}))
    assert get_finding(Run(writer.path), "crash").cause == cause


@pytest.mark.long
def test_public_log_ending_in_failed_save(shared):
    (log,) = (shared / "field-logs" / "verl-agent-checkpoint-crash").iterdir()
    program = [sys.executable, "-c", "from workbench.cli import main; main()"]
    done = subprocess.run([*program, "diagnose", log, "--json"], capture_output=True, cwd=ROOT)
    first = json.loads(done.stdout)["findings"][0]
    assert (done.returncode, first["rule"], first["cause"]) == (1, "crash", "checkpoint")
