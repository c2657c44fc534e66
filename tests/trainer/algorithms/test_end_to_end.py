"""From rewards to advantages, gradients and logged metrics, on manually computed cases."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

from rollscope.records import Group, StepRecord, Update
from rollscope_core.group_filters import select_groups
from tests.records import make_group, make_rollout
from trainer.algorithms import advantages, kl, losses, scores
from trainer.config import build_config
from trainer.config.rollout_settings import FilterSettings, RewardSettings
from trainer.config.update_settings import KlSettings, LossSettings
from trainer.optimization import advantage_estimation
from trainer.reporting.scalars import add_scalars


def estimate_advantages(groups, settings, kl_coef=0.0):
    config, rollouts = build_config(settings), [r for g in groups for r in g.rollouts]
    advantage_estimation.assign_scores(groups, config, scores.ScoreStatistics())
    advantage_estimation.assign_penalties(rollouts, config, kl_coef)
    advantage_estimation.assign_advantages(groups, config)
    return [rollout.advantage for rollout in rollouts if rollout.kept]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"advantage": {"baseline": "group", "std": "group", "std_eps": 2}}, [-0.5, 0, 0.5]),
        # Scores are clip(2 * (reward - 1), 6) = 0, 4, 6, whose mean is 10 / 3.
        (
            {"reward": {"bias": -1, "scale": 2, "clip": 6}, "advantage.baseline": "group"},
            [-10 / 3, 2 / 3, 8 / 3],
        ),
        # Nine tokens, six of them 2 from the mean: the sample variance is 24 / 8.
        ({"advantage.whiten": "group"}, [-2 / 3**0.5, 0, 2 / 3**0.5]),
    ],
)
def test_group_advantages_from_rewards(settings, expected):
    assert [a[0] for a in estimate_advantages([make_group(0, [1, 3, 5])], settings)] == approx(
        expected
    )


def test_failed_reward_is_not_in_baseline():
    group = make_group(0, [1, 3, math.nan])
    group.rollouts[2].drop_reason = "reward_error"
    assert [a[0] for a in estimate_advantages([group], {"advantage.baseline": "group"})] == [-1, 1]


@pytest.mark.parametrize(
    ("placement", "expected"), [("reward", [2, 3, 3]), ("score", [2, 2, 2]), ("loss", [5, 5, 5])]
)
def test_kl_penalty_placement(placement, expected):
    # k1 is 0.5, 0, 1, so the penalties are 1, 0, 2.
    (advantages,) = estimate_advantages(
        [make_group(0, [5])], {"kl.placement": placement}, kl_coef=2
    )
    assert advantages.tolist() == expected


@pytest.mark.parametrize(
    ("estimator", "slope"), [("k1", 1), ("k2", -2), ("k3", 1 - math.e**2), ("abs", -1)]
)
def test_kl_gradients(estimator, slope):
    logp = torch.tensor([-3.0], requires_grad=True)
    kl.estimate_kl(logp, torch.tensor([-1.0]), estimator).backward()
    assert logp.grad.item() == approx(slope)


def test_decoupled_loss_and_its_gradient():
    # Ratios 1.1, 2 (clipped to 1.2), 1; importance weights 2, 1, 4 (masked); advantage 1.
    logp = torch.tensor([0.22, 0.4, 0.2]).log().requires_grad_()
    old, sampler = torch.full([3], 0.2).log(), torch.tensor([0.1, 0.2, 0.05]).log()
    settings = LossSettings(clip=0.2, behaviour_weight="mask", behaviour_cap=3)
    targets = losses.LossTargets(torch.ones(3), old, sampler)
    loss = losses.compute_policy_terms(
        logp, logp.detach(), None, targets, settings, KlSettings(), 0
    )["loss"]
    loss.sum().backward()
    assert loss.tolist() == approx([-2.2, -1.2, 0])
    assert logp.grad.tolist() == approx([-2.2, 0, 0])


def test_clipped_value_has_no_gradient():
    value = torch.tensor([2.0, -1], requires_grad=True)
    targets = losses.LossTargets(
        torch.zeros(2), value=torch.zeros(2), value_target=torch.full([2], 2)
    )
    losses.compute_value_terms(value, targets, 0.5)["value_loss"].sum().backward()
    assert value.grad.tolist() == [0, -3]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"strategy": "top_k_abs", "value": 2}, [1, 3]),
        ({"strategy": "top_k", "value": 1, "include_zero": False}, [1, 2, 3]),
        # The softmax is 0.19, 0.26, 0.21, 0.35.
        ({"strategy": "top_p", "value": 0.5, "top_p_mode": "softmax"}, [1, 3]),
    ],
)
def test_filter_variants(rule, expected):
    assert select_groups(np.array([0, 0.3, 0.1, 0.6]), FilterSettings(**rule)) == expected


def test_filter_loss_scaling():
    assert [advantages.compute_loss_scale(1, 4, s) for s in ("none", "linear", "sqrt")] == [
        1,
        0.25,
        0.5,
    ]


def test_scores_are_clipped_before_the_running_std_divides_them():
    reward_settings = RewardSettings(clip=5, normalize="running")
    statistics = scores.ScoreStatistics()
    assert scores.compute_scores(np.array([1.0, 3, 9]), reward_settings, statistics) == approx(
        [0.5, 1.5, 2.5]
    )


def test_classic_ppo_metrics():
    rollout = make_rollout(0, value_target=np.array([1.0, 3, 5]))
    advantage_estimation.assign_penalties([rollout], build_config({}), 2)
    statistics = {"policy_loss": 0.25, "clip_fraction": 0.5, "entropy": 3.0}
    update = Update(0, "policy", 0.75, 1, 0, statistics=statistics)
    record = StepRecord(1, [Group(0, "", "", [], [rollout])], updates=[update])
    add_scalars(record, {}, kl_in_reward=True)
    expected = {
        "objective/kl": 1.5,
        "objective/entropy": 6,
        "ppo/mean_non_score_reward": -1,
        "ppo/returns/mean": 3,
        "ppo/returns/var": 4,
        "ppo/loss/total": 0.75,
        "ppo/loss/policy": 0.25,
        "ppo/policy/clipfrac": 0.5,
        "ppo/policy/entropy": 3,
    }
    assert {name: record.metrics[name] for name in expected} == approx(expected)
