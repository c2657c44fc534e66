"""Signals by slice from other trainers' metric names."""

import pytest

from rollscope.metric_mapping.definitions import load_built_in_mappings
from rollscope.metric_mapping.mapper import MetricMapper


def _create_mapper(trainer):
    return MetricMapper(load_built_in_mappings()[trainer])


@pytest.mark.parametrize(
    ("trainer", "metrics", "expected"),
    [
        (
            "verl",
            {
                "val-core/openai/gsm8k/reward/mean@1": 0.5,
                "val-core/aime/acc/mean@8": 0.25,
                "val-core/aime/acc/best@8/mean": 9,
                "val-aux/aime/reward/mean@8": -0.5,
                "val-aux/aime/format_reward/mean@8": 9,
                "val-aux/num_turns/mean": 9,
            },
            {"openai/gsm8k": {"eval_reward": 0.5}, "aime": {"eval_reward": -0.5}},
        ),
        ("verl", {"val/test_score/nq": 0.5}, {"nq": {"eval_reward": 0.5}}),
        ("verl", {"val/nq_success_rate": 0.5, "val/success_rate": 9}, {"nq": {"eval_reward": 0.5}}),
        ("ragen", {"val-core/unknown/reward/mean@256": 0.5}, {}),
        (
            "trl",
            {
                "eval_hard_math_reward": 0.5,
                "eval_hard_math_reward_std": 9,
                "eval_rewards/format_reward/mean": 9,
                "eval_rewards/format_reward": 9,
                "eval_math_rewards_format_reward": 9,
                "eval_reward": 9,
            },
            {"hard_math": {"eval_reward": 0.5}},
        ),
        (
            "prime-rl",
            {
                "train/agg/all/agent/reward/mean": 9,
                "train/wordle/all/agent/reward/mean": 0.5,
                "train/wordle/effective/agent/reward/mean": 9,
                "entropy/all/mean": 9,
                "entropy/wordle/mean": 2,
                "eval/aime/all/agent/avg@4": 0.25,
                "eval/aime/effective/agent/avg@4": 9,
            },
            {"wordle": {"reward": 0.5, "entropy": 2}, "aime": {"eval_reward": 0.25}},
        ),
        ("prime-rl", {"eval/org/aime/avg@4": 0.5}, {"org/aime": {"eval_reward": 0.5}}),
        (
            "tinker-cookbook",
            {
                "env/all/reward/total": 9,
                "env/math/reward/total": 0.5,
                "env/math/by_group/frac_all_good": 0.25,
                "env/math/by_group/frac_all_bad": 0.5,
                "test/env/all/reward/total": 9,
                "test/env/math/reward/total": 1,
            },
            {
                "math": {
                    "reward": 0.5,
                    "eval_reward": 1,
                    "solved_fraction": 0.25,
                    "zero_advantage_fraction": 0.75,
                }
            },
        ),
        (
            "slime",
            {
                "eval/aime-24": 0.5,
                "eval/aime-24-truncated_ratio": 9,
                "eval/aime-24-pass@2": 9,
                "eval/aime-24/response_len/mean": 9,
                "eval/step": 9,
            },
            {"aime-24": {"eval_reward": 0.5}},
        ),
    ],
)
def test_slices_are_read_from_metric_names(trainer, metrics, expected):
    assert _create_mapper(trainer).map_slice_signals({3: metrics}) == {3: expected}


@pytest.mark.parametrize("is_streamed", [False, True])
def test_run_wide_validation_reward_ignores_which_sets_were_evaluated(is_streamed):
    easy, hard, late = (f"eval_{name}_reward" for name in ("easy", "hard", "late"))
    steps = {0: {easy: 0.75, hard: 0.25}, 1: {easy: 0.75}, 2: {late: 9.0}, 3: {hard: 0.75}}
    mapper, signals = _create_mapper("trl"), {}
    for chunk in [{step: steps[step]} for step in steps] if is_streamed else [steps]:
        signals |= mapper.map_signals(chunk)

    assert [signals[step].get("eval_reward") for step in steps] == [0.5, 0.5, None, 0.75]
