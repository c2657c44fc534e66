"""Mismatch, staleness and MoE metrics whose meaning depends on the trainer's variant."""

import pytest

from rollscope.metric_mapping.definitions import load_built_in_mappings
from rollscope.metric_mapping.mapper import MetricMapper

_FRACTION_HIGH = {"rollout_corr/rollout_is_ratio_fraction_high": 0.1}
_CORRECTION = "loss_fn.truncated_importance_sampling_type"


@pytest.mark.parametrize(
    ("trainer", "config", "metrics", "expected"),
    [
        ("verl", {}, _FRACTION_HIGH, {"capped_fraction": 0.1}),
        (
            "verl",
            {},
            _FRACTION_HIGH | {"rollout_corr/rollout_is_oob_ratio": 0.2},
            {"masked_fraction": 0.2},
        ),
        (
            "verl",
            {},
            {"rollout/moe/max_vio/max": 3, "rollout/moe/max_vio/avg": 1},
            {"expert_imbalance": 3},
        ),
        ("nemo-rl", {}, {"train/gen_kl_error": 0.1}, {"sampler_kl_token": 0.1}),
        ("nemo-rl", {"loss_fn.reference_policy_kl_type": "k1"}, {"train/gen_kl_error": 0.1}, {}),
        ("nemo-rl", {_CORRECTION: "icepop"}, {"train/is_oob_ratio": 0.1}, {"masked_fraction": 0.1}),
        ("nemo-rl", {}, {"train/is_oob_ratio": 0.1}, {}),
        ("slime", {"--use-tis": True}, {"train/tis_clipfrac": 0.1}, {"capped_fraction": 0.1}),
        (
            "slime",
            {"--use-tis": True, "--custom-tis-function-path": "icepop"},
            {"train/tis_clipfrac": 0.1},
            {},
        ),
        (
            "prime-rl",
            {},
            {"mismatch_kl/all/mean": 0.1, "masked_mismatch_kl/mean": 9, "max_vio/mean": 2},
            {"sampler_kl_token": 0.1, "expert_imbalance": 2},
        ),
    ],
)
def test_metric_maps_to_the_signal_with_its_meaning(trainer, config, metrics, expected):
    mapper = MetricMapper(load_built_in_mappings()[trainer], config)

    assert mapper.map_signals({1: metrics}) == {1: expected}
