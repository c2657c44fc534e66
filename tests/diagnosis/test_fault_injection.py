"""Real training of the tiny test model with injected faults. The benchmark runs all of them."""

import shutil
import time

import pytest

from benchmarks import diagnosis as benchmark
from benchmarks import diagnosis_ground_truth as truth
from benchmarks.diagnosis_remedies import CASES, SAMPLES, fork_run
from diagnosis import RULES, diagnose
from store import Run
from tests.diagnosis.signals import get_finding
from trainer.config import list_recipe_names, resolve_config
from trainer.replay.runner import run_replay
from trainer.rollouts.collection import RolloutCollector


def test_every_cause_has_a_fault_injection_and_a_healthy_baseline():
    causes = {(rule.name, cause) for rule in RULES if rule.name in CASES for cause in rule.causes}
    assert {(incident.rule, incident.cause) for incident in truth.INCIDENTS} == causes
    assert {incident.recipe for incident in truth.INCIDENTS} <= set(list_recipe_names())
    assert {resolve_config(baseline).config.faults for baseline in truth.BASELINES} == {
        resolve_config(None).config.faults
    }


@pytest.mark.long
def test_benchmark_scores_a_fault_and_its_baseline(tmp_path, capsys):
    benchmark.main(["--seeds", "0", "--only", "retrieval-miss", "--out", str(tmp_path)])
    table = capsys.readouterr().out
    assert "| retrieval-miss | 1/1 | 1/1 | 1/1 | 1/1 |" in table
    assert "| pocket-search | 1/1 | 0/1 |" in table


@pytest.mark.parametrize("family", CASES)
@pytest.mark.long
def test_first_suggested_fix_resolves_the_sample(tmp_path, family):
    parent = Run(SAMPLES / family)
    parent_signals = parent.signals()
    fork_signals = fork_run(parent, tmp_path / "fork")[0].signals()
    initial_signals = {name: series.iloc[:5] for name, series in parent_signals.items()}
    assert truth.find_failure_step(family, parent_signals, initial_signals)
    assert not truth.find_failure_step(family, fork_signals, initial_signals)
    assert fork_signals["eval_reward"].iloc[-1] > parent_signals["eval_reward"].iloc[-1] - 0.05


def test_starvation_is_flagged_before_the_rollout_time_doubles():
    run = Run(SAMPLES / "starvation")
    doubled_at = truth.find_doubling_step(run.signals()["rollout_seconds"])
    assert benchmark.has_warning(run, "starvation", doubled_at - 1)


def test_incomplete_batch_is_diagnosed_before_commit(tmp_path, monkeypatch):
    path, findings, roll_out = tmp_path / "run", [], RolloutCollector._generate_batch
    draws = iter(range(100))

    def roll_out_and_diagnose(*arguments, **options):
        if next(draws) == 5:  # The heartbeat is written by another thread.
            for _ in range(600):
                if Run(path).get_heartbeat().rejected == 80:
                    break
                time.sleep(0.05)
            findings.append(get_finding(Run(path), "stall"))
        return roll_out(*arguments, **options)

    monkeypatch.setattr(RolloutCollector, "_generate_batch", roll_out_and_diagnose)
    settings = "warmup.steps=0 steps=1 filter.max_rounds=6 eval.before_training=false"
    truth.train_or_load(path, "incident-no-diversity", *settings.split())
    assert (findings[0].onset_step, findings[0].cause) == (1, "batch-not-filling")


def test_blowup_sample_replays_at_its_onset(tmp_path):
    run = Run(shutil.copytree(SAMPLES / "gradient-blowup", tmp_path / "run"))
    onset = get_finding(run, "gradient-blowup").onset_step
    result = run_replay(run, onset)
    assert result.grad_norm == pytest.approx(result.recorded_grad_norm, rel=1e-4)


def test_value_blowup_examples_match_replay_ranking(tmp_path):
    path = shutil.copytree(SAMPLES / "gradient-blowup", tmp_path / "run")
    suspects = diagnose(path).worst.suspects
    ranked_rollouts = run_replay(Run(path), suspects[0].step).rollouts

    assert [rollout.rollout_id for rollout in suspects] == [
        rollout.rollout_id for rollout in ranked_rollouts[:3]
    ]
