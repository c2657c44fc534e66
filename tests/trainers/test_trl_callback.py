"""The callback in a real GRPOTrainer, under settings that change what TRL's batches hold."""

import contextlib
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers

from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.hooks.hook_config import HookConfig
from rollscope.trl import RollscopeCallback
from rollscope.trl.batches import TrlBatchCollector
from store import Run
from store.replays import ExternalWeights, select_update
from tests.workbench.importers.test_callback import _create_trainer, _get_logged
from trainer.replay import recorded_run

pytestmark = pytest.mark.slow


def record_training(trainer, directory):
    plan = HookConfig(str(directory / "run"), {"command": [], "directory": str(directory)})
    trainer.add_callback(RollscopeCallback(trainer, plan))
    trainer.train()
    run = Run(directory / "run")
    assert not run.rows("FROM events WHERE kind = 'gap'")
    return run


def replay_first_step(run, model):
    return recorded_run.analyze_recorded_update(
        run, select_update(run, 1), ExternalWeights(step=0, location=str(model)), None
    )


def extend_batches(trainer, build_fields):
    generate = trainer._generate_and_score_completions

    def generate_with_fields(inputs):
        batch = generate(inputs)
        return batch | build_fields(batch)

    trainer._generate_and_score_completions = generate_with_fields


def test_reused_batch_has_every_entropy_and_its_staleness(tiny_model, tmp_path):
    settings = {"steps_per_generation": 8, "max_steps": 5}
    plain = _create_trainer(tiny_model, tmp_path, **settings)
    plain.train()
    trainer = _create_trainer(tiny_model, tmp_path, **settings)
    run = record_training(trainer, tmp_path)
    rollouts = run.table("rollouts", step=1)

    assert len(rollouts) == 32 and rollouts["entropy"].notna().all()
    assert run.signals()["staleness"].to_dict() == {1: 0, 2: 1, 3: 2, 4: 3, 5: 0}
    assert all(map(torch.equal, plain.model.parameters(), trainer.model.parameters()))


def test_token_without_a_sampler_log_probability_is_null(tiny_model, tmp_path):
    trainer = _create_trainer(tiny_model, tmp_path, max_steps=1, num_iterations=2)

    def build_sampler_logps(batch):
        logps = batch["old_per_token_logps"] + 0.25
        logps[0, 0] = torch.nan
        return {"sampling_per_token_logps": logps}

    extend_batches(trainer, build_sampler_logps)
    run = record_training(trainer, tmp_path)

    assert len(run.rows("FROM tokens WHERE logp_sampler IS NULL")) == 1
    assert run.signals()["sampler_gap_abs"][1] == pytest.approx(0.25)


@pytest.mark.parametrize("mode", ["token_mask", "sequence_mask", "token_truncate"])
def test_importance_weights_equal_those_of_the_loss(tiny_model, tmp_path, mode):
    trainer = _create_trainer(
        tiny_model,
        tmp_path,
        max_steps=1,
        vllm_importance_sampling_mode=mode,
        vllm_importance_sampling_clip_min=0.5,
        vllm_importance_sampling_clip_max=2.0,
    )

    def generate(prompts, **_):
        """Replaces vLLM. The lengths are equal, so that TRL's mean is one over tokens."""
        ids = torch.randint(1, 9, (len(prompts), 2))
        logps = -torch.rand(*ids.shape, 1) * 2 - 1.5
        return None, ids.tolist(), logps.tolist(), None, None

    trainer.use_vllm, trainer._last_loaded_step = True, 0
    trainer.vllm_generation = SimpleNamespace(generate=generate, sleep=lambda: None)
    run = record_training(trainer, tmp_path)
    weights = run.table("tokens")["importance_weight"]
    prefix = "sampling/importance_sampling_ratio"
    modified = _get_logged(trainer, "sampling/frac_modified_importance_sampling_ratio")[1]

    assert weights.mean() == pytest.approx(_get_logged(trainer, f"{prefix}/mean")[1], rel=1e-5)
    assert 0 < modified < 1
    assert run.signals()["masked_fraction"][1] == (modified if mode.endswith("mask") else 0)


def test_replay_normalizes_over_the_candidates_of_the_sampler(tiny_model, tmp_path):
    trainer = _create_trainer(tiny_model, tmp_path, max_steps=1)

    def build_candidates(batch):
        ids, size = batch["completion_ids"], trainer.model.config.vocab_size
        third = torch.where(ids % 2 == 0, (ids + 2) % size, -1)
        return {"sampling_mask": torch.stack([ids, (ids + 1) % size, third], -1)}

    extend_batches(trainer, build_candidates)
    replay = replay_first_step(record_training(trainer, tmp_path), tiny_model)

    assert replay.grad_norm == pytest.approx(_get_logged(trainer, "grad_norm")[1], rel=1e-3)
    assert sum(rollout.share for rollout in replay.rollouts) == pytest.approx(1, abs=1e-3)
    assert not replay.approximate


def test_step_inside_backward_with_a_loss_scale(tiny_model, tmp_path):
    """DeepSpeed's order of calls: it scales the loss, and steps before the Trainer would."""
    trainer, scale = _create_trainer(tiny_model, tmp_path, max_steps=1, max_grad_norm=0), 1024
    norms = []

    def backward(loss, **_):
        (loss * scale).backward()
        if trainer.accelerator.sync_gradients:
            gradients = [weight.grad.div_(scale) for weight in trainer.model.parameters()]
            norms.append(float(torch.nn.utils.get_total_norm(gradients)))
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()

    class EnableDeepSpeed(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            trainer.is_deepspeed_enabled = True
            trainer.model_wrapped.optimizer = SimpleNamespace(loss_scale=scale)

        def on_pre_optimizer_step(self, *_, **__):
            trainer.is_deepspeed_enabled = False

    trainer.accelerator.backward = backward
    trainer.add_callback(EnableDeepSpeed())
    run = record_training(trainer, tmp_path)

    assert run.read_series("metrics")["rollscope/lr_from_weights"][1] == pytest.approx(
        0.01, rel=1e-2
    )
    assert replay_first_step(run, tiny_model).grad_norm == pytest.approx(norms[0], rel=1e-3)


def test_tensor_parallel_ranks_record_each_rollout_once(tiny_model, tmp_path):
    """Two adapters listen to one trainer, as the two ranks of its tensor-parallel group."""
    trainer, adapters = _create_trainer(tiny_model, tmp_path, max_steps=1), []

    class RankView:
        _tp_size = 2

        def __init__(self, rank):
            self.accelerator = SimpleNamespace(process_index=rank, num_processes=2)

        def __getattr__(self, name):
            return getattr(trainer, name)

    def listen(listener, original, *args, **kwargs):
        result = original(*args, **kwargs)
        # Rewards.
        gathered_result = torch.cat([result, result]) if torch.is_tensor(result) else result
        listener(gathered_result, *args, **kwargs)
        return result

    for rank in (0, 1):
        adapters.append(TrlBatchCollector(RankView(rank), lambda _: contextlib.nullcontext()))
        for name, listener in adapters[-1].get_listeners().items():
            wrap_attribute(trainer, name, partial(listen, listener))
    trainer.train()

    assert [len(adapter.pop_gradients()) for adapter in adapters] == [8, 0]
    assert [len(adapter.pop_rollouts(True)) for adapter in adapters] == [8, 0]
