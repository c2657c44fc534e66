"""Saving gradient spikes, and replaying and attributing updates."""

import dataclasses
import json
import math
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from rollscope import InputError
from store import Run, replays
from tests import tiny_models
from tests.trainer_harness import GRPO, PPO, ROOT, assert_same_tensors, load_tensors, read_column
from trainer.config import build_config
from trainer.models import packing
from trainer.optimization.forward_backward import Objective
from trainer.optimization.learner import Learner
from trainer.replay.restore import restore_update, select_rollouts
from trainer.replay.runner import run_replay
from trainer.tasks.code_loader import CodeLoader

OUTLIER = "steps=8 faults.outlier_reward=500 faults.from_step=7 advantage.baseline=group"
MIXED = (
    f"{PPO} batch.minibatch_size=8 loss.entropy_coef=0.1 kl.placement=loss kl.estimator=k3 "
    "advantage.whiten=minibatch"
)


def get_flat_gradient(learner):
    return torch.cat([w.grad.flatten() for w in learner.weights.values()]).double()


@pytest.mark.parametrize(
    ("settings", "model"),
    [
        (f"{MIXED} checkpoint.every_steps=2", "policy"),
        (f"{GRPO} model.lora.rank=2 model.gradient_checkpointing=true", "policy"),
        (f"{PPO} critic.kind=separate optimizer.name=rmsprop optimizer.lr=1e-4", "critic"),
    ],
)
@pytest.mark.slow
def test_contributions_sum_to_one_and_match_backward_passes(train, settings, model):
    run = train(settings)
    result = run_replay(run, 4, model)
    assert result.grad_norm == pytest.approx(result.recorded_grad_norm, rel=1e-4)
    assert sum(r.share for r in result.rollouts) == pytest.approx(1, abs=1e-4)
    assert sum(result.terms.values()) == pytest.approx(1, abs=1e-4)

    target = replays.select_update(run, 4, model)
    scene = restore_update(
        run, build_config(run.info().config), target, print, CodeLoader(run.path)
    )
    minibatch = select_rollouts(scene.groups, target.rollout_ids)
    scene.compute_gradient_norm(minibatch)
    full_gradient = get_flat_gradient(scene.learner)
    objective = Objective(minibatch, scene.config, target.kl_coef)

    def compute_contribution(item, tokens):
        packed = packing.pack_rows(
            packing.plan_micro_batches([item], 1, 0)[0], scene.processes.device
        )
        terms, weight = objective.compute_terms(packed, scene.learner.network(packed))
        scene.learner.optimizer.zero_grad(set_to_none=False)
        (terms["loss"] * weight)[tokens].sum().backward()
        return float(
            get_flat_gradient(scene.learner) @ full_gradient / full_gradient.square().sum()
        )

    rollouts_by_id = {r.rollout_id: r for r in result.rollouts}
    for item in objective.items:
        attribution_row = rollouts_by_id[item[1].rollout_id]
        assert attribution_row.share == pytest.approx(
            compute_contribution(item, slice(None)), abs=1e-4
        )
        assert attribution_row.token_shares[0] == pytest.approx(
            compute_contribution(item, slice(1)), abs=1e-4
        )


@pytest.mark.slow
def test_injected_outlier_ranks_first_and_explains_spike(train):
    run = train(OUTLIER)
    (outlier_id,) = read_column(run, "SELECT rollout_id FROM rollouts WHERE reward = 500")
    assert [spike.step for spike in replays.list_spikes(run.path)] == [7]
    command = [sys.executable, "-c", "from workbench.cli import main; main()", "replay"]
    done = subprocess.run(
        [*command, str(run.path), "--step", "7", "--json"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    result, baseline = json.loads(done.stdout), run.signals()["grad_norm"][:6].max()
    assert result["rollouts"][0]["rollout_id"] == outlier_id and "spike" in result["origin"]
    assert result["grad_norm"] == pytest.approx(result["recorded_grad_norm"], rel=1e-4)
    assert outlier_id in result["without"]["rollout_ids"]
    assert result["without"]["grad_norm"] < 2 * baseline < result["grad_norm"] / 20

    shutil.rmtree(run.path / "spikes")
    again = run_replay(run, 7, without=[outlier_id])
    assert again.origin == "the initial model and 6 replayed updates"
    assert again.rollouts[0].share == pytest.approx(result["rollouts"][0]["share"], rel=1e-4)


def test_spike_in_step_that_never_commits_can_be_replayed(train, monkeypatch):
    step = Learner.apply_gradient

    def raise_in_step(self, grad_norm, rate):
        if grad_norm > 20:
            raise MemoryError
        return step(self, grad_norm, rate)

    monkeypatch.setattr(Learner, "apply_gradient", raise_in_step)
    with pytest.raises(MemoryError):
        train(OUTLIER)
    run = Run(train.directory / "run")
    assert run.info().last_step == 6
    assert run_replay(run, 7).rollouts[0].reward == 500


def test_non_finite_gradient_is_attributed_to_rollout(train):
    run = train("advantage.baseline=none steps=2 faults.outlier_reward=1e100 faults.from_step=2")
    result = run_replay(run, 2)
    assert [r.reward for r in result.rollouts if not r.finite] == [1e100]
    assert result.mismatch == 0 and math.isfinite(result.without.grad_norm)
    assert json.loads(result.model_dump_json())["grad_norm"] in ("NaN", "Infinity")


@pytest.mark.slow
def test_gradient_monitor_preserves_weights_and_respects_budget(train):
    settings = f"{MIXED} steps=6 gradients.spike_factor=1.001"
    blind = train(f"{settings} gradients.spike_budget_gb=0", "blind")
    run = train(f"{settings} gradients.terms_every_steps=2")
    assert_same_tensors(load_tensors(run), load_tensors(blind))
    assert len(replays.list_spikes(run.path)) == 3 and not replays.list_spikes(blind.path)

    target = replays.select_update(run, 2, "policy", 0)
    scene = restore_update(
        run, build_config(run.info().config), target, print, CodeLoader(run.path)
    )
    config = build_config(scene.config.to_dict() | {"kl": {}}, {"loss.value_coef": 0})
    config = build_config(config.to_dict(), {"loss.entropy_coef": 0})
    variant_scene = dataclasses.replace(scene, config=config)
    terms = "SELECT name, grad_norm FROM grad_norms WHERE kind = 'term' AND step = 2"
    norms = {row["name"]: row["grad_norm"] for row in run.rows(f"{terms} AND update_index = 0")}
    assert set(norms) == {"policy_loss", "kl_loss", "value_loss", "entropy"}
    expected = variant_scene.compute_gradient_norm(
        select_rollouts(scene.groups, target.rollout_ids)
    )
    assert norms["policy_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "bloom"])
def test_other_architectures(train, tmp_path, architecture):
    model = tiny_models.save_model(tmp_path / architecture, architecture)
    result = run_replay(train(f"{GRPO} steps=1 model.name={model}"), 1)
    assert np.sum([r.share for r in result.rollouts]) == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_invalid_requests_are_rejected(train):
    run = train(f"{GRPO} checkpoint.every_steps=2")
    child = train.fork_run(run, 2)
    assert run_replay(child, 4).mismatch < 1e-4
    for subject, arguments, cause in [
        (run, (9,), "steps 1 to 4"),
        (run, (1, "critic"), "updates 0 to 0 of the policy"),
        (run, (1, None, None, [999]), "Rollout 999 is not in"),
        (child, (2,), "in the parent"),
    ]:
        with pytest.raises(InputError, match=cause):
            run_replay(subject, *arguments)
