"""Generating while training."""

import signal
import threading

import pytest

from store import Run
from store.write.writer import RunWriter
from tests.trainer_harness import (
    GRPO,
    PPO,
    assert_same_tensors,
    load_tensors,
    read_column,
    read_history,
    run_trainer_process,
)
from trainer.inference.sampling import TransformersEngine
from trainer.optimization.algorithm import Algorithm
from trainer.web.client import ServiceError

ON = "asynchronous.enabled=true loss.behaviour_weight=truncate loss.behaviour_cap=2"
REFILL = "filter.strategy=zero_variance reward.function=tests.tiny_models:starts_with_a"
AGES = "SELECT max(step - 1 - policy_version) FROM rollouts WHERE kept GROUP BY step ORDER BY step"


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [f"{PPO} data.holdout=4 eval.every_steps=2", f"{GRPO} {REFILL}"]
)
def test_zero_staleness_matches_synchronous_run(train, settings):
    plain = train(settings, "plain")
    run = train(f"{settings} asynchronous.enabled=true asynchronous.max_staleness=0")
    assert read_history(run) == read_history(plain)
    assert_same_tensors(load_tensors(run), load_tensors(plain))


@pytest.fixture
def slow_updates(monkeypatch):
    """Holds each update until all that may be generated ahead is done: the stalest case."""
    from trainer.rollouts.pipeline import RolloutPipeline

    pipelines, start, learn = set(), RolloutPipeline.submit_batch, Algorithm.run_updates

    def wait_then_update(*arguments):
        for pipeline in pipelines:
            pipeline._pool.apply(int)
        return learn(*arguments)

    monkeypatch.setattr(
        RolloutPipeline, "submit_batch", lambda self, b: (pipelines.add(self), start(self, b))
    )
    monkeypatch.setattr(Algorithm, "run_updates", wait_then_update)


def test_staleness_reaches_but_never_exceeds_bound(train, slow_updates):
    run = train(f"{GRPO} {ON} asynchronous.max_staleness=2 steps=6")
    assert read_column(run, AGES) == run.signals()["staleness"].tolist() == [0, 1, 2, 2, 2, 2]
    assert read_column(run, "SELECT count(*) FROM rollouts WHERE kept AND queue_seconds > 0") == [
        96
    ]
    # The recorded version is the one that sampled: only step 1 has the trainer's own numbers.
    gaps = run.signals()["sampler_gap_abs"]
    assert gaps[1] < 1e-5 and min(gaps[1:]) > 1e-3
    assert read_column(run, "SELECT group_id FROM groups ORDER BY step, 1") == list(range(24))


def test_dynamic_sampling_respects_staleness_and_updates_heartbeat(train, monkeypatch):
    counts = []
    monkeypatch.setattr(RunWriter, "set_counts", lambda _, *entry: counts.append(entry))
    run = train(f"{GRPO} {ON} {REFILL} asynchronous.max_staleness=1")
    assert max(read_column(run, AGES)) <= 1 and max(run.signals()["refill_rounds"]) > 1
    flat = "SELECT count(*) FROM groups WHERE step = 1 AND drop_reason = 'zero_variance'"
    count_sql = "SELECT count(*) FROM groups WHERE step = 1 AND reward_std > 0"
    first_step = [entry[1:] for entry in counts if entry[0] == 1]
    assert first_step[0] == (0, 0, 8)
    assert first_step[-1] == (*read_column(run, count_sql), *read_column(run, flat), 4)


def test_concurrency_is_bounded_and_generation_is_threaded(train, monkeypatch):
    calls, generate = [], TransformersEngine.generate

    def generate_and_record(self, requests, temperature):
        calls.append((len(requests), threading.current_thread() is threading.main_thread()))
        return generate(self, requests, temperature)

    monkeypatch.setattr(TransformersEngine, "generate", generate_and_record)
    train(f"{GRPO} {ON} asynchronous.max_concurrent_rollouts=9")
    assert calls == [(8, False)] * 8


@pytest.mark.slow
def test_rollouts_from_a_lagging_sampler_are_not_trained(train, monkeypatch):
    sync = TransformersEngine.sync_weights
    monkeypatch.setattr(TransformersEngine, "sync_weights", lambda self, version: sync(self, 0))
    run = train(f"{GRPO} {ON} asynchronous.max_staleness=1")
    reasons = "SELECT any_value(drop_reason) FROM groups GROUP BY step ORDER BY step"
    assert read_column(run, reasons) == [None, None, "stale", "stale"]


@pytest.mark.long
def test_killed_run_resumes_without_losing_or_repeating_prompt(train):
    settings = f"{GRPO} {ON} asynchronous.max_staleness=2 steps=7 checkpoint.every_steps=2"
    settings += " reward.function=tests.tiny_models:signalling"
    killed_process = run_trainer_process(
        train.build_arguments(settings, "run"), TINY_SIGNAL="SIGKILL:4"
    )
    assert killed_process.returncode == -signal.SIGKILL, killed_process.stderr
    assert Run(train.directory / "run").info().last_step == 3
    run = train.resume_run(Run(train.directory / "run"))
    prompts = "SELECT (step, group_id, prompt) FROM groups ORDER BY group_id"
    assert read_column(run, prompts) == read_column(train(f"{GRPO} steps=7", "plain"), prompts)
    ages = read_column(run, AGES)
    assert ages[2] == 0 and max(ages) <= 2


def test_frozen_sampler_causes_logprob_mismatch(train):
    gaps = train(f"{GRPO} faults.frozen_sampler=true").signals()["sampler_gap_abs"]
    assert gaps[1] < 1e-5 and 1e-3 < gaps[2] < gaps[4]


def test_resume_runs_evaluation_missed_by_final_outage(train, monkeypatch):
    sync = TransformersEngine.sync_weights

    def sync_with_failure(self, version):
        if version == 2:
            raise ServiceError("unreachable", "The server is gone.")
        return sync(self, version)

    with monkeypatch.context() as patch:
        patch.setattr(TransformersEngine, "sync_weights", sync_with_failure)
        run = train(f"{GRPO} steps=2 data.holdout=4 eval.every_steps=9", exit_code=1)
    assert "eval_reward" not in run.signals() and list(run.checkpoints()) == [2]
    run = train.resume_run(run)
    assert run.info().status == "finished" and list(run.signals()["eval_reward"].index) == [2]
    assert read_column(run, "SELECT step FROM steps ORDER BY 1") == [1, 2]
