"""Whether a run learns, and which of its problems leads."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from diagnosis import diagnose, statistics
from tests.diagnosis.signals import SignalRun, get_finding, make_curve
from tests.records import write_run


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    return partial(SignalRun, write_run(tmp_path_factory.mktemp("outcome") / "run", []))


def sample_single_prompt_rewards(rates, seed):
    """The mean of 8 rollouts of one prompt, whose own pass rate varies."""
    random = np.random.default_rng(seed)
    return random.binomial(8, random.beta(rates, 1 - rates)) / 8


@pytest.mark.parametrize(
    ("reward", "outcome"),
    [
        (make_curve((80, 0.2, 0.6)), "learning"),
        (make_curve((20, 0.2, 0.6), (100, 0.6)), "plateaued"),
        (make_curve((100, 0.3)), "not-learning"),
        (make_curve((400, 0.300, 0.303), noise=0.002), "not-learning"),
        (make_curve((40, 0.2, 0.6), (40, 0.6, 0.2)), "declined"),
        ([-0.6, -0.7, *[-1] * 200], "declined"),
        (make_curve((20, 0.3)), "unknown"),
        (make_curve((100, 0.96), noise=0.01), "plateaued"),
    ],
)
def test_outcome_classification(logged, reward, outcome):
    result = diagnose(logged(reward=reward))
    assert result.to_json()["outcome"] == outcome
    rules = {finding.rule for finding in result.problems}
    assert ("no-learning" in rules, "reward-collapse" in rules) == (
        outcome == "not-learning",
        outcome == "declined",
    )


def test_outcome_gives_gain_and_its_interval(logged):
    assert (
        "from 0.2 (steps 1 to 10) to 0.6 (steps 31 to 40; 95% CI of the change [+0."
        in diagnose(logged(reward=[0.2] * 20 + [0.6] * 20)).progress
    )


def test_partial_recovery_is_not_described_as_learning(logged):
    recovery_progress = diagnose(
        logged(reward=[0.5, *make_curve((60, 0.05, 0.25), noise=0.01)])
    ).progress
    learning_progress = diagnose(logged(reward=make_curve((60, 0.05, 0.25), noise=0.01))).progress

    assert recovery_progress.startswith(
        "The reward is recovering from an early drop: it was 0.5 at step"
    )
    assert learning_progress.startswith("The run is learning")


def test_headline_reports_low_check_coverage(logged):
    assert "the data allowed only" in diagnose(logged(grad_norm=[1.0])).headline


def test_single_prompt_batches_raise_no_warning_on_a_learning_run(logged):
    results = [
        diagnose(logged(reward=sample_single_prompt_rewards(np.linspace(0.2, 0.7, 300), s)))
        for s in range(8)
    ]
    assert not any(result.problems for result in results)
    assert {result.outcome for result in results} <= {"learning", "plateaued"}


def test_interval_allows_for_autocorrelation():
    random, values = np.random.default_rng(0), [0.0]
    for _ in range(3999):
        values.append(0.8 * values[-1] + random.standard_normal())
    # The long-run std of this process is 1 / (1 - 0.8), and that of single steps only 1.7.
    assert statistics.estimate_long_run_std(pd.Series(values)) == pytest.approx(5, rel=0.35)


@pytest.mark.parametrize(
    ("signals", "cause"),
    [
        ({"kl_token": make_curve((100, 4e-4))}, "steps-too-small"),
        ({"config": {"optimizer": {"lr": 1e-8}}}, "steps-too-small"),
        (
            {"kl_token": make_curve((100, 0.01, 0.3)), "response_length": make_curve((100, 200))},
            "stale-sampler",
        ),
        ({"group_reward_std": make_curve((100, 1e-4))}, "uninformative-reward"),
        ({}, None),
    ],
)
def test_no_learning_cause(logged, signals, cause):
    assert (
        get_finding(logged(reward=make_curve((100, 0.3)), **signals), "no-learning").cause == cause
    )


def test_reward_that_is_constant_by_construction_is_no_failure(logged):
    result = diagnose(logged(reward=make_curve((100, 1 / 16), noise=1e-7), reward_std=[0.05] * 100))
    assert (result.outcome, result.problems) == ("unknown", [])


def test_overfitting_uses_the_noise_of_the_evaluations(logged):
    def get_top_rule(noise):
        held_out = make_curve((24, 0.16, 0.06), noise=0) + noise * np.resize([1, -1, -1, 1], 24)
        top_finding = diagnose(
            logged(reward=make_curve((24, 0.3, 0.8)), eval_reward=held_out)
        ).worst
        return top_finding and top_finding.rule

    assert (get_top_rule(0.005), get_top_rule(0.15)) == ("overfitting", None)


def test_memory_that_grows_is_a_leak_unless_the_responses_grow(logged):
    memory_signals = {"host_memory_bytes": make_curve((40, 1e11, 4e11), noise=0.002)}
    leak = get_finding(
        logged(**memory_signals, response_length=make_curve((40, 500))), "memory-leak"
    )
    assert (leak.cause, leak.severity != "info") == ("host-memory", True)
    assert not get_finding(
        logged(host_memory_bytes=make_curve((5, 1e11, 4e11), (35, 4e11))), "memory-leak"
    )


def test_most_harmful_problem_ranks_first(logged):
    result = diagnose(
        logged(
            reward=make_curve((100, 0.1, 0.6), (100, 0.6), (30, 0.05)),
            entropy=make_curve((20, 1), (210, 0.05)),
        )
    )
    assert [(f.rule, f.severity, f.follows) for f in result.findings] == [
        ("reward-collapse", "critical", None),
        ("entropy-collapse", "info", None),
    ]


def test_truncation_is_the_root_of_the_starvation_it_causes(logged):
    result = diagnose(
        logged(
            reward=[0] * 10,
            truncated_fraction=[1] * 10,
            response_length=[16] * 10,
            zero_advantage_fraction=[1] * 10,
        )
    )
    assert [(f.rule, f.cause, f.follows) for f in result.problems] == [
        ("length-drift", "truncation", None),
        ("starvation", "truncation", "length-drift"),
    ]


def test_evaluation_before_a_drop_does_not_dismiss_it(logged):
    run = logged(reward=make_curve((60, 0.5), (30, 0.05)))
    run.signals()["eval_reward"] = pd.Series({20: 0.3, 40: 0.4, 58: 0.5})
    assert diagnose(run).worst.rule == "reward-collapse"
    run.signals()["eval_reward"][80] = 0.5
    assert diagnose(run).problems == []


def test_random_zero_variance_steps_pass_in_a_long_run(logged):
    flat = np.random.default_rng(0).random(2000) < 0.55
    run = logged(reward=make_curve((2000, 0.3, 0.6)), zero_advantage_fraction=flat)
    assert "starvation" in diagnose(run).clear


def test_noisy_collapse_onset_matches_reward_drop(logged):
    reward = [*sample_single_prompt_rewards(np.full(60, 0.4), 0), *[0] * 440]
    assert get_finding(logged(reward=reward), "reward-collapse").onset_step == pytest.approx(
        60, abs=5
    )
