"""Causes, on real failing runs with healthy baselines and on scripted tokens."""

import json
import time

import numpy as np
import pytest

from diagnosis import diagnose
from rollscope.records import StepRecord
from rollscope.spool import heartbeat
from store import Run
from tests.diagnosis.signals import format_overrides, get_finding
from tests.records import make_group, start_run, write_run
from tests.trainer_harness import GRPO, PPO, ROOT
from workbench.analysis.fault_fixes import diagnose_with_fault_fixes


@pytest.mark.slow
def test_scored_padding_is_identified_and_its_fix_works(train):
    # Negative scores push down whatever is trained on, and filler cannot stop being "sampled".
    settings = "kl.coef=0.01 reward.bias=-2 sampling.max_new_tokens=24 sampling.stop_tokens=[a,b,c]"
    run = train(f"{settings} advantage.baseline=none steps=10 faults.score_padding_after_eos=true")
    finding = get_finding(run, "negative-kl")
    assert finding.cause == "padding-after-eos"
    assert (
        run.signals()["kl"][finding.onset_step] < 0 <= run.signals()["kl"][finding.onset_step - 1]
    )
    suspect = finding.suspects[0]
    where = "SELECT role FROM tokens WHERE rollout_id = ? AND position = ?"
    assert run.rows(where, [suspect.rollout_id, suspect.position]) == [{"role": "padding"}]
    twin = train.fork_run(
        run, 0, format_overrides(diagnose_with_fault_fixes(run).worst.remedies[0])
    )
    assert "negative-kl" in diagnose(twin).clear


@pytest.mark.parametrize(
    ("tokens", "sampling", "cause"),
    [
        ({"policy_version": -2}, {}, "stale-sampler"),
        ({"logp_sampler": np.full(3, -2.0)}, {"top_k": 5}, "stale-sampler"),
        ({"sampler_temperature": 2.0}, {"top_k": 5}, "temperature-mismatch"),
        ({}, {"top_p": 0.5}, "truncated-sampling"),
        ({}, {"min_new_tokens": 3}, "suppressed-stop"),
        ({}, {"top_k": 5, "min_new_tokens": 3}, None),
        ({"logp_sampler": np.full(3, -4.0)}, {"top_k": 5}, None),
    ],
)
def test_other_causes_follow_from_the_mismatch_position(tmp_path, tokens, sampling, cause):
    fields = {"logp_sampler": np.full(3, -1.0), "logp_old": np.full(3, -4.0)}
    fields |= {"logp_ref": np.full(3, -2.0), "sampler_temperature": 1.0, "trainer_temperature": 1.0}
    records = [
        StepRecord(
            step,
            [make_group(step, [0], **fields | {"policy_version": step - 1} | tokens)],
            signals={"kl": -6.0},
        )
        for step in (1, 2, 3)
    ]
    run = Run(write_run(tmp_path / "run", records, {"sampling": sampling}))
    assert get_finding(run, "negative-kl").cause == cause


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            "reward.function=tests.tiny_models:has_a_letter steps=30 kl.coef=0 optimizer.lr=0.01",
            "prompts-solved",
        ),
        ("sampling.top_k=1 steps=6 batch.groups=16", "no-diversity"),
        ("reward.function=tests.tiny_models:constant steps=6", None),
    ],
)
@pytest.mark.long
def test_starvation_and_its_causes(train, settings, cause):
    assert get_finding(train(f"{GRPO} {settings}"), "starvation").cause == cause


@pytest.mark.long
def test_reward_outlier_causes_gradient_blowup(train):
    settings = "advantage.baseline=group optimizer.lr=1e-4 steps=14 checkpoint.every_steps=5"
    run = train(f"{settings} reward.function=tests.tiny_models:with_outlier")
    finding = get_finding(run, "gradient-blowup")
    assert (finding.cause, finding.onset_step, finding.clean_checkpoint) == (
        "reward-outlier",
        12,
        10,
    )
    assert finding.suspects[0].rollout_id == 11 * 16 + 3
    twin = train(f"{settings} reward.function=tests.tiny_models:signalling", "twin")
    assert "gradient-blowup" in diagnose(twin).clear


@pytest.mark.parametrize("settings", [PPO, GRPO])
def test_healthy_runs_are_clear(train, settings):
    result = diagnose(train(f"{settings} steps=12"))
    assert result.problems == []
    assert {skipped_rule.rule for skipped_rule in result.not_assessable} <= {
        "overfitting",
        "no-learning",
        "grader-error",
    }


def test_runaway_kl_coefficient_is_reported():
    finding = get_finding(Run(ROOT / "sample_runs" / "gradient-blowup"), "gradient-blowup")
    assert finding.remedies[0].overrides == {"kl.target": None}


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("sentiment-ppo", None),
        ("sentiment-grpo", None),
        ("search-grpo", None),
        ("negative-kl", ("negative-kl", "padding-after-eos")),
        ("negative-kl-fixed", None),
        ("starvation", ("starvation", "prompts-solved")),
        ("gradient-blowup", ("gradient-blowup", "value-loss")),
    ],
)
def test_sample_runs(sample, expected):
    run = Run(ROOT / "sample_runs" / sample)
    first = next(iter(diagnose(run).problems), None)
    assert (first and (first.rule, first.cause)) == expected
    assert first is None or first.clean_checkpoint in run.checkpoints()


def test_a2c_diverges_in_its_first_update():
    finding = diagnose(Run(ROOT / "sample_runs" / "sentiment-a2c")).problems[0]
    assert (finding.rule, finding.cause, finding.onset_step) == ("kl-runaway", "step-too-large", 2)
    assert finding.clean_checkpoint is None  # Checkpoint 1 already holds the damage.
    assert any("loss.clip has no effect" in fact for fact in finding.evidence)


def test_run_killed_during_a_stall_reports_the_phase(tmp_path):
    path = tmp_path / "run"
    with start_run(path) as writer:
        for step in (1, 2, 3):
            writer.commit_steps(StepRecord(step, signals={"step_seconds": 1.0}))
    now = time.time()
    heartbeat.write_heartbeat(
        path, heartbeat.Activity(step=4, phase="reward", phase_started=now - 900)
    )
    content = json.loads((path / "heartbeat.json").read_text())
    stale = {"time": now - 100, "uptime": content["uptime"] - 100}
    (path / "heartbeat.json").write_text(json.dumps(content | stale))
    finding = get_finding(Run(path), "stall")
    assert (finding.onset_step, finding.cause) == (4, "reward") and "800 s" in finding.summary
    assert "test_run_killed_during_a_stall" in finding.evidence[1]
