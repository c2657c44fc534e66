"""Trends by slice, and the parts of a change in the mean reward."""

import numpy as np
import pytest

from diagnosis.analyses.slices import summarize_slices
from rollscope.records import StepRecord
from store import Run
from tests.records import start_run


def summarize_steps(path, signals_by_step):
    with start_run(path) as writer:
        writer.commit_steps(
            *(StepRecord(step, slice_signals=s) for step, s in enumerate(signals_by_step, 1))
        )
    return summarize_slices(Run(path))


def make_signals(**slices):
    """Each value is a slice's mean reward and its rollout count."""
    total = sum(count for _, count in slices.values())
    return {
        name: {"reward": reward, "reward_count": count, "batch_fraction": count / total}
        for name, (reward, count) in slices.items()
    }


def test_mean_rises_through_the_mixture_while_every_slice_falls(tmp_path):
    before = make_signals(easy=(0.9, 20), hard=(0.3, 80))
    after = make_signals(easy=(0.8, 80), hard=(0.1, 20))
    report = summarize_steps(tmp_path, [before] * 10 + [after] * 10)
    parts = report.decomposition
    assert (parts.before, parts.after) == pytest.approx((0.42, 0.66))
    assert (parts.within, parts.mixture) == pytest.approx((-0.15, 0.39))
    assert parts.within_by_slice == pytest.approx({"easy": -0.05, "hard": -0.1})
    assert [(s.slice, s.status) for s in report.slices] == [
        ("hard", "regressing"),
        ("easy", "regressing"),
    ]


def test_slice_that_leaves_the_mixture_has_no_share_and_no_effect_within(tmp_path):
    steps = [make_signals(a=(0.5, 10), b=(0.1, 10))] * 10 + [make_signals(a=(0.5, 20))] * 10
    report = summarize_steps(tmp_path, steps)
    assert {s.slice: s.latest["batch_fraction"] for s in report.slices} == {"a": 1, "b": 0}
    assert (report.decomposition.within, report.decomposition.mixture) == pytest.approx((0, 0.2))


@pytest.mark.parametrize("seed", range(3))
def test_only_the_slice_that_rose_and_collapsed_regresses_among_200(tmp_path, seed):
    rng, steps = np.random.default_rng(seed), []
    for step in range(100):
        rates = {f"flat {i}": 0.1 + 0.8 * i / 199 for i in range(199)}
        rates["collapsed"] = 0.8 if 30 < step < 70 else 0.2
        steps.append(make_signals(**{n: (rng.binomial(8, p) / 8, 8) for n, p in rates.items()}))
    report = summarize_steps(tmp_path, steps)
    assert [s.slice for s in report.regressing] == ["collapsed"]
    assert report.slices[0].trends["reward"].before_steps == (41, 60)


def test_two_logged_evaluations_give_no_verdict_without_a_standard_error(tmp_path):
    steps = [
        {"logged": {"eval_reward": r}, "measured": {"eval_reward": r, "eval_reward_stderr": 0.02}}
        for r in (0.8, 0.4)
    ]
    report = summarize_steps(tmp_path, steps)
    assert {s.slice: s.status for s in report.slices} == {
        "measured": "regressing",
        "logged": "too little data",
    }
    assert report.decomposition is None
