"""The algorithms, against cases computed by the upstream frameworks' code."""

import json

import numpy as np
import pytest
import torch

from rollscope.records import Group, StepRecord, Update
from rollscope_core.group_filters import select_groups
from tests.records import make_rollout
from trainer.algorithms import advantages, kl, losses, scores
from trainer.config import build_config
from trainer.config.rollout_settings import FilterSettings, RewardSettings
from trainer.config.update_settings import KlSettings, LossSettings
from trainer.models.logprobs import compute_from_logits
from trainer.optimization import advantage_estimation
from trainer.reporting.scalars import add_scalars

AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "dapo": "token_mean",
    "grpo": "sequence_mean",
    "dr_grpo": "fixed_length",
}


@pytest.fixture
def cases(shared):
    def load_cases(file, having=None):
        all_cases = json.loads((shared / "vectors" / f"{file}.json").read_text())["cases"]
        selected_cases = [
            (case["name"], case["input"], case["expected"])
            for case in all_cases
            if "quirk" not in case["name"] and having in (None, *case["expected"])
        ]
        assert selected_cases
        return selected_cases

    return load_cases


def assert_close(name, actual, expected):
    """A null in `expected` is not checked."""
    expected = np.array(expected, dtype=float)
    is_checked = ~np.isnan(expected)
    actual = np.asarray(actual.tolist() if torch.is_tensor(actual) else actual, float)[is_checked]
    np.testing.assert_allclose(actual, expected[is_checked], rtol=1e-6, atol=1e-6, err_msg=name)


def to_float64(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def build_groups(rewards, lengths=None):
    groups = []
    for g, row in enumerate(rewards):
        rollouts = []
        for i, reward in enumerate(map(float, row)):
            n = lengths[g][i] if lengths else 1
            fields = {"token_ids": np.zeros(n), "loss_mask": np.ones(n, bool)}
            drop_reason = "reward_error" if np.isnan(reward) else None
            rollouts.append(make_rollout(i, reward, drop_reason=drop_reason, **fields))
        groups.append(Group(g, "", "", [], rollouts))
    return groups


def compute_advantages(groups, settings):
    config = build_config(settings)
    advantage_estimation.assign_scores(groups, config, scores.ScoreStatistics())
    advantage_estimation.assign_advantages(groups, config)
    return [r.advantage[0] if r.kept else 0 for group in groups for r in group.rollouts]


def test_gae(cases):
    for name, inputs, expected in cases("gae"):
        mask = np.array(inputs["mask"], bool)
        arrays = (np.array(inputs[key], float) for key in ("rewards", "values"))
        estimates, returns = advantages.compute_gae(*arrays, mask, inputs["gamma"], inputs["lam"])
        assert_close(name, estimates, expected["advantages"])
        assert_close(name, returns, expected["returns"])
        std = "population" if inputs["definition"] == "areal" else "sample"
        estimates[mask] = advantages.whiten_values(estimates[mask], std)
        assert_close(name, estimates, expected["whitened"])


def _build_advantage_settings(inputs):
    if inputs["definition"] == "trl-grpo":
        return {"advantage": {"baseline": "group", "std": inputs["scale_rewards"]}}
    if inputs["definition"] == "verl-grpo":
        std = "group" if inputs["divide_by_std"] else "none"
        return {"advantage": {"baseline": "group", "std": std, "std_eps": 1e-6}}
    if inputs["definition"] == "verl-rloo":
        return {"advantage": {"baseline": "leave_one_out"}}
    level = "group" if inputs["group_reward_norm"] else "none"
    whiten = "group" if inputs["group_adv_norm"] else "batch" if inputs["adv_norm"] else "none"
    return {
        "reward": _convert_areal_reward(inputs),
        "advantage": {"baseline": level, "std": level, "std_eps": 1e-9, "whiten": whiten},
        "advantage.whiten_std": "population",
    }


def _convert_areal_reward(inputs):
    keys = {"bias": "reward_bias", "scale": "reward_scaling", "clip": "reward_clip"}
    return {rollscope_key: inputs[source_key] for rollscope_key, source_key in keys.items()}


def test_group_advantages(cases):
    for name, inputs, expected in cases("group-advantages"):
        pairs = list(zip(inputs["rewards"], expected["advantages"], strict=True))
        if inputs["definition"].startswith("verl"):
            # verl gives groups of one no baseline, which is what its configs are mapped to.
            singleton_group, expected_values = next(pair for pair in pairs if len(pair[0]) == 1)
            assert_close(
                name, compute_advantages(build_groups([singleton_group]), {}), expected_values
            )
            pairs = [pair for pair in pairs if len(pair[0]) > 1]
        groups = build_groups([rewards for rewards, _ in pairs], inputs.get("trained_tokens"))
        expected_values = [value for _, row in pairs for value in row]
        assert_close(
            name, compute_advantages(groups, _build_advantage_settings(inputs)), expected_values
        )


def test_filters(cases):
    for name, inputs, expected in cases("filters"):
        stds = np.array([group.reward_std or 0.0 for group in build_groups(inputs["rewards"])])
        rule = FilterSettings(strategy="zero_variance")
        if inputs["definition"] == "ragen":
            assert_close(name, stds, expected["scores"])
            settings = {key: inputs[key] for key in ("strategy", "value", "include_zero")}
            rule = FilterSettings(**settings, top_p_mode=inputs.get("top_p_prob_mode", "linear"))
        kept_groups = select_groups(stds, rule)
        assert kept_groups == expected["kept"], name
        for scaling, scale in (expected.get("loss_scale") or {}).items():
            assert_close(
                name, advantages.compute_loss_scale(len(kept_groups), len(stds), scaling), scale
            )


def test_kl_controller(cases):
    for name, inputs, expected in cases("kl-controller"):
        coefs = [inputs["init_kl_coef"]]
        for value in inputs["kl"]:
            settings = (inputs["target"], inputs["n_steps"], inputs["horizon"])
            coefs.append(kl.adapt_coefficient(coefs[-1], value, *settings))
        assert_close(name, coefs[1:], expected["kl_coef_after_each_update"])


def test_kl_estimators(cases):
    for name, inputs, expected in cases("kl-estimators", "per_token"):
        logp = to_float64(inputs["logp"], True)
        clamp = 10 if inputs["definition"] == "verl" else None
        values = kl.estimate_kl(logp, to_float64(inputs["logp_ref"]), inputs["estimator"], clamp)
        values.sum().backward()
        assert_close(name, values.detach(), expected["per_token"])
        assert_close(name, logp.grad, expected["grad_logp"])


def _compute_metrics(rollouts, updates=()):
    record = StepRecord(1, [Group(0, "", "", [], rollouts)], updates=list(updates))
    add_scalars(record, {}, kl_in_reward=True)
    return record.metrics


def test_classic_kl_metrics(cases):
    for name, inputs, expected in cases("kl-estimators", "objective/kl"):
        rollouts = [
            make_rollout(
                0,
                score,
                loss_mask=np.array(mask, bool),
                logp_sampler=None,
                logp_old=np.array(logp),
                logp_ref=np.array(reference),
            )
            for score, mask, logp, reference in zip(
                *(inputs[key] for key in ("scores", "mask", "logp", "logp_ref")), strict=True
            )
        ]
        advantage_estimation.assign_penalties(rollouts, build_config({}), inputs["kl_coef"])
        metrics = _compute_metrics(rollouts)
        assert_close(name, [metrics[key] for key in expected], list(expected.values()))


def _aggregate_terms(inputs, logp, values, entropy, settings, kl_settings):
    """The aggregated terms of a padded case, as an update reduces them."""
    mask = torch.tensor(inputs["mask"], dtype=torch.bool)
    advantage = to_float64(inputs["advantages"])
    fields = {"logp_old": "logp_old", "logp_ref": "logp_ref", "logp_sampler": "logp_sampler"}
    fields |= {"value": "values_old", "value_target": "returns"}
    targets = losses.LossTargets(
        advantage.reshape(len(mask), -1).expand(mask.shape)[mask],
        **{
            rollscope_key: to_float64(inputs[source_key])[mask]
            for rollscope_key, source_key in fields.items()
            if source_key in inputs
        },
    )
    value = None if values is None else values[mask]
    terms = losses.compute_policy_terms(
        logp[mask], entropy[mask], value, targets, settings, kl_settings, kl_settings.coef
    )
    lengths = mask.sum(1).numpy()
    weights = losses.compute_token_weights(
        lengths, settings.aggregation, inputs.get("max_completion_length")
    )
    weights = to_float64(np.repeat(weights, lengths))
    return {k: (v * weights).sum() if "loss" in k else v.double().mean() for k, v in terms.items()}


def test_losses(cases):
    for name, inputs, expected in cases("ppo-loss", "grad_logp"):
        logp = to_float64(inputs["logp"], True)
        values = to_float64(inputs["values"], True) if "values" in inputs else None
        settings = LossSettings(
            clip=inputs.get("clip") or inputs["clip_low"],
            clip_high=inputs.get("clip_high"),
            dual_clip=inputs.get("dual_clip"),
            value_clip=inputs.get("value_clip", 1),
            value_coef=inputs.get("vf_coef", 1),
            aggregation=AGGREGATIONS[inputs.get("aggregation") or inputs.get("loss_type", "dapo")],
        )
        kl_settings = KlSettings(coef=inputs.get("beta", 0), placement="loss", estimator="k3")
        terms = _aggregate_terms(inputs, logp, values, logp.detach(), settings, kl_settings)
        terms["loss"].backward()
        assert_close(name, logp.grad, expected["grad_logp"])
        if values is not None:
            assert_close(name, values.grad, expected["grad_values"])
        for key in expected.keys() - {"grad_logp", "grad_values", "dual_clip_fraction"}:
            assert_close(f"{name}: {key}", terms[key].item(), expected[key])


def test_classic_update_metrics(cases):
    for name, inputs, expected in cases("ppo-loss", "ppo/loss/total"):
        mask = np.array(inputs["mask"], bool)
        arrays = (np.array(inputs[key], float) for key in ("token_rewards", "values_old"))
        estimates, returns = advantages.compute_gae(*arrays, mask, inputs["gamma"], inputs["lam"])
        estimates[mask] = advantages.whiten_values(estimates[mask], "sample")
        logits, tokens = to_float64(inputs["logits"]), torch.tensor(inputs["token_ids"])
        outputs = compute_from_logits(logits.flatten(0, 1), tokens.flatten(), 1.0)
        logp, entropy = (output.reshape(mask.shape) for output in outputs)
        settings = LossSettings(
            clip=inputs["clip"], value_clip=inputs["value_clip"], value_coef=inputs["vf_coef"]
        )
        inputs |= {"advantages": estimates, "returns": returns}
        terms = _aggregate_terms(
            inputs, logp, to_float64(inputs["values"]), entropy, settings, KlSettings()
        )
        statistics = {key: value.item() for key, value in terms.items()}
        update = Update(0, "policy", statistics["loss"], 0, 0, statistics=statistics)
        rollouts = [
            make_rollout(0, loss_mask=m, value_target=r) for m, r in zip(mask, returns, strict=True)
        ]
        metrics = _compute_metrics(rollouts, [update])
        assert_close(name, [metrics[key] for key in expected], list(expected.values()))


def test_decoupled_loss(cases):
    for name, inputs, expected in cases("decoupled-loss"):
        settings = LossSettings(
            clip=inputs["eps_clip"],
            dual_clip=inputs["c_clip"],
            behaviour_weight="mask",
            behaviour_cap=inputs["behav_imp_weight_cap"],
        )
        row = {key: [inputs[key]] for key in ("mask", "advantages", "logp_sampler")}
        logp = to_float64([inputs["logp"]], True)
        row["logp_old"] = [inputs["logp_prox"]]
        loss = _aggregate_terms(row, logp, None, logp.detach(), settings, KlSettings())["loss"]
        loss.backward()
        assert_close(name, loss.item(), expected["loss"])
        assert_close(name, logp.grad[0], expected["grad_logp"])
        weights, _ = losses.compute_importance_weights(
            to_float64(inputs["logp_prox"]), to_float64(inputs["logp_sampler"]), settings
        )
        assert_close(name, weights * to_float64(inputs["mask"]), expected["behaviour_weights"])


def test_token_rewards(cases):
    for name, inputs, expected in cases("reward-shaping", "token_rewards"):
        values = np.array(inputs.get("scores") or inputs["rewards"])
        if inputs["definition"] == "areal":
            values = scores.compute_scores(
                values, RewardSettings(**_convert_areal_reward(inputs)), scores.ScoreStatistics()
            )
        divergence = kl.estimate_kl(
            to_float64(inputs["logp"]), to_float64(inputs["logp_ref"]), "k1"
        ).numpy()
        mask = np.array(inputs["mask"], bool)
        rewards = advantages.compute_token_rewards(values, inputs["kl_coef"] * divergence, mask)
        assert_close(name, rewards, expected["token_rewards"])


def test_scores(cases):
    for name, inputs, expected in cases("reward-shaping", "scores"):
        if inputs["definition"] == "areal":
            reward_settings = RewardSettings(**_convert_areal_reward(inputs))
            rewards = np.array(inputs["rewards"])
            result = scores.compute_scores(rewards, reward_settings, scores.ScoreStatistics())
            assert_close(name, result, expected["scores"])
    for name, inputs, expected in cases("reward-shaping", "score_chunks"):
        if inputs["order"] == "clip-first":  # The order of trlX's final version.
            mode = {False: "none", "ref": "reference"}.get(inputs["scale_reward"], "running")
            reward_settings = RewardSettings(clip=inputs["cliprange_reward"], normalize=mode)
            statistics = scores.ScoreStatistics()
            result = [
                scores.compute_scores(np.array(c), reward_settings, statistics)
                for c in inputs["score_chunks"]
            ]
            assert_close(name, result, expected["score_chunks"])
