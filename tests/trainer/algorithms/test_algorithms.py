"""The algorithms, against manually computed values."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from rollscope_core.group_filters import select_groups
from trainer.algorithms import advantages, kl, losses, scores
from trainer.algorithms.schedule import compute_lr_factor
from trainer.config.rollout_settings import FilterSettings, RewardSettings
from trainer.config.update_settings import KlSettings, LossSettings, ScheduleSettings

quick = settings(max_examples=50, derandomize=True, deadline=None)
numbers = st.floats(-100, 100)


def test_gae():
    # deltas: 0 + .5*2 - 1 = 0;  1 + .5*4 - 2 = 1;  2 - 4 = -2.  Each carries back by .5 * .5.
    estimates, returns = advantages.compute_gae(
        np.array([[0.0, 1, 2]]), np.array([[1.0, 2, 4]]), np.ones((1, 3), bool), 0.5, 0.5
    )
    assert estimates.tolist() == [[0.125, 0.5, -2]]
    assert returns.tolist() == [[1.125, 2.5, 2]]


def test_gae_skips_masked_tokens_without_discounting():
    mask = np.array([[True, False, True, True, False]])
    rewards, values = np.array([[0.0, 9, 1, 2, 9]]), np.array([[1.0, 9, 2, 4, 9]])
    assert advantages.compute_gae(rewards, values, mask, 0.5, 0.5)[0].tolist() == [
        [0.125, 0, 0.5, -2, 0]
    ]


def test_score_is_added_to_last_trained_token():
    mask = np.array([[True, True, False]])
    rewards = advantages.compute_token_rewards(np.array([3.0]), np.array([[0.5, 0.25, 9]]), mask)
    assert rewards.tolist() == [[-0.5, 2.75, 0]]


@pytest.mark.parametrize(
    ("baseline", "std", "expected"),
    [
        ("group", "none", [-2, 0, 2, 0, 0]),
        ("group", "group", [-1, 0, 1, 0, 0]),
        ("leave_one_out", "none", [-3, 0, 3, 0, 0]),
        ("batch", "none", [-4, -2, 0, 3, 3]),
        ("group", "batch", [-2 / 9.5**0.5, 0, 2 / 9.5**0.5, 0, 0]),
    ],
)
def test_group_advantages(baseline, std, expected):
    values, groups = np.array([1.0, 3, 5, 8, 8]), np.array([0, 0, 0, 1, 1])
    assert advantages.center_scores(values, groups, baseline, std, 0) == approx(expected)


@quick
@given(numbers, st.integers(1, 9))
def test_zero_variance_group_has_zero_advantage(reward, size):
    centered_scores = advantages.center_scores(
        np.full(size, reward), np.zeros(size), "group", "group", 0
    )
    assert not centered_scores.any()


def test_whitening():
    values = np.array([1.0, 3, 5])
    assert advantages.whiten_values(values, "sample") == approx([-1, 0, 1])
    assert advantages.whiten_values(values, "population") == approx(
        [-(1.5**0.5), 0, 1.5**0.5], abs=1e-4
    )


def test_clipped_policy_loss():
    ratio = torch.tensor([1.5, 0.5, 0.5, 1.5, 5.0], requires_grad=True)
    advantage = torch.tensor([2.0, 2, -2, -2, -2])
    loss, is_clipped = losses.compute_clipped_policy_loss(
        ratio, advantage, LossSettings(clip=0.2, clip_high=0.3, dual_clip=3)
    )
    loss.sum().backward()
    assert loss.tolist() == approx([-2.6, -1, 1.6, 3, 6])
    assert is_clipped.tolist() == [True, False, True, False, False]
    assert ratio.grad.tolist() == [0, -2, 0, 2, 0]


@pytest.mark.parametrize(("clip", "expected"), [(0.5, [1.125, 4.5]), (math.inf, [0, 4.5])])
def test_clipped_value_loss(clip, expected):
    targets = losses.LossTargets(
        torch.zeros(2), value=torch.zeros(2), value_target=torch.full([2], 2.0)
    )
    terms = losses.compute_value_terms(torch.tensor([2.0, -1]), targets, clip)
    assert terms["value_loss"].tolist() == expected


@pytest.mark.parametrize(("mode", "expected"), [("mask", [2, 0]), ("truncate", [2, 3])])
def test_importance_weights_above_cap(mode, expected):
    old, sampler = torch.tensor([0.4, 0.4]).log(), torch.tensor([0.2, 0.1]).log()
    weights, _ = losses.compute_importance_weights(
        old, sampler, LossSettings(behaviour_weight=mode, behaviour_cap=3)
    )
    assert weights.tolist() == approx(expected)


def test_total_loss_adds_its_terms():
    ones = torch.ones(1)
    targets = losses.LossTargets(2 * ones, -ones, -ones, -3 * ones, 0 * ones, ones)
    terms = losses.compute_policy_terms(
        -ones,
        4 * ones,
        0 * ones,
        targets,
        LossSettings(entropy_coef=0.25, value_coef=3),
        KlSettings(placement="loss", estimator="k2"),
        kl_coef=0.1,
    )
    assert terms["loss"].item() == approx(-2 + 0.1 * 2 - 0.25 * 4 + 3 * 0.5)


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("token_mean", [1 / 4, 1 / 4]),
        ("sequence_mean", [1 / 2, 1 / 6]),
        ("sequence_sum", [1 / 2, 1 / 2]),
        ("fixed_length", [1 / 20, 1 / 20]),
    ],
)
def test_token_weights(aggregation, expected):
    assert losses.compute_token_weights(np.array([1, 3]), aggregation, 10) == approx(expected)


@pytest.mark.parametrize(("count_empty", "expected"), [(False, 1 / 4), (True, 1 / 8)])
def test_fully_masked_rollout_counts_only_with_count_empty(count_empty, expected):
    assert (
        losses.compute_token_weights(np.array([4, 0]), "sequence_mean", 10, count_empty)[0]
        == expected
    )


def test_kl_estimators():
    logp, reference = torch.tensor([-3.0]), torch.tensor([-1.0])
    values = [kl.estimate_kl(logp, reference, name).item() for name in ("k1", "k2", "k3", "abs")]
    assert values == approx([-2, 2, math.e**2 - 3, 2])
    assert kl.estimate_kl(100 * logp, reference, "k3", clamp=10).item() == 10


@pytest.mark.parametrize(
    ("measured", "expected"), [(11, 2.02), (50, 2.04), (-50, 1.96), (10, 2), (math.nan, 2)]
)
def test_kl_controller(measured, expected):
    assert kl.adapt_coefficient(2, measured, target=10, rollout_count=10, horizon=100) == approx(
        expected
    )


def test_scores_are_shifted_scaled_then_clipped():
    reward_settings = RewardSettings(bias=-1, scale=2, clip=3)
    result = scores.compute_scores(np.array([0.0, 2, 9]), reward_settings, scores.ScoreStatistics())
    assert result.tolist() == [-2, 2, 3]


def test_reference_normalization_waits_for_nonzero_std():
    statistics, reward_settings = scores.ScoreStatistics(), RewardSettings(normalize="reference")
    batches = ([2.0, 2], [1.0, 3, 5], [0.0, 100])
    results = [
        scores.compute_scores(np.array(b), reward_settings, statistics).tolist() for b in batches
    ]
    assert results == [[2, 2], [0.5, 1.5, 2.5], [0, 50]]


def test_overlong_penalty_grows_to_the_limit():
    reward_settings = RewardSettings(overlong_tokens=4, overlong_penalty=2)
    assert scores.compute_overlong_penalties(
        np.array([1, 6, 7, 10]), 10, reward_settings
    ).tolist() == [
        0,
        0,
        0.5,
        2,
    ]


@quick
@given(st.lists(st.lists(numbers, min_size=1, max_size=5), min_size=2, max_size=5))
def test_running_std_covers_all_scores(batches):
    statistics = scores.ScoreStatistics()
    for batch in batches:
        statistics.add_scores(np.array(batch))
    assert statistics.std == approx(np.concatenate(batches).std(ddof=1), abs=1e-6)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"strategy": "zero_variance"}, [1, 2, 3]),
        ({"strategy": "top_k", "value": 0.5}, [1, 3]),
        ({"strategy": "top_k", "value": 0.1}, [3]),
        ({"strategy": "top_p", "value": 0.85}, [1, 3]),
        ({"strategy": "top_p", "value": 0.95}, [1, 2, 3]),
        ({"strategy": "top_p", "value": 1}, [0, 1, 2, 3]),
        ({"strategy": "min_p", "value": 0.5}, [1, 3]),
    ],
)
def test_filters(rule, expected):
    assert select_groups(np.array([0, 0.3, 0.1, 0.6]), FilterSettings(**rule)) == expected


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({}, [1, 1, 1, 1, 1]),
        ({"warmup": 2}, [0, 0.5, 1, 1, 1]),
        ({"warmup_fraction": 0.7, "warmup_from": 0.5}, [0.5, 0.75, 1, 1, 1]),
        ({"name": "linear"}, [1, 0.75, 0.5, 0.25, 0]),
        ({"name": "cosine", "warmup": 1}, [0, 1, 0.75, 0.25, 0]),
        ({"name": "cosine", "length": 2, "final_ratio": 0.2}, [1, 0.6, 0.2, 0.2, 0.2]),
    ],
)
def test_schedules(schedule, expected):
    assert [
        compute_lr_factor(ScheduleSettings(**schedule), done, 4) for done in range(5)
    ] == approx(expected)
