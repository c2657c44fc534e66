"""Our losses and their gradients, against the installed TRL's on the same batch and weights."""

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

from tests.trainer_harness import GRPO, load_tensors
from workbench.cli import export_command


def _pad_rows(rows, side="right"):
    rows = [torch.as_tensor(np.array(row)) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)


def _build_trl_trainer(model, tokenizer, directory, **settings):
    arguments = trl.GRPOConfig(
        output_dir=str(directory),
        per_device_train_batch_size=16,
        num_generations=4,
        max_completion_length=8,
        beta=0.05,
        bf16=False,
        use_cpu=True,
        disable_dropout=True,
        gradient_checkpointing=False,
        report_to="none",
        **settings,
    )
    trainer = trl.GRPOTrainer(
        model=str(model),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=arguments,
        train_dataset=datasets.Dataset.from_dict({"prompt": ["a"] * 4}),
        processing_class=transformers.AutoTokenizer.from_pretrained(tokenizer),
    )
    trainer.current_gradient_accumulation_steps = 1
    return trainer


STALE = "faults.frozen_sampler=true loss.old_logp=sampler"
"""Overrides that move the probability ratios far from 1."""


@pytest.mark.parametrize(
    ("overrides", "trl_settings"),
    [
        ("kl.ratio_weighted=true", {"loss_type": "dapo", "use_bias_correction_kl": True}),
        ("", {"loss_type": "dapo"}),
        ("loss.aggregation=sequence_mean", {"loss_type": "grpo"}),
        (
            "loss.aggregation=fixed_length kl.ratio_weighted=true",
            {"loss_type": "dr_grpo", "use_bias_correction_kl": True},
        ),
        (
            f"{STALE} loss.kind=gspo loss.clip=0.05 loss.clip_high=0.06",
            {"loss_type": "grpo", "importance_sampling_level": "sequence"}
            | {"epsilon": 0.05, "epsilon_high": 0.06},
        ),
        (
            f"{STALE} loss.kind=cispo loss.cispo_cap=1.1",
            {"loss_type": "cispo", "epsilon_high": 1.1},
        ),
        (f"{STALE} loss.kind=sapo", {"loss_type": "sapo"}),
    ],
)
def test_losses_match_trl(train, tmp_path, overrides, trl_settings):
    # In step 3 the policy has left the reference; with beta1 = 0 Adam stores the plain gradient.
    run = train(
        f"{GRPO} steps=3 checkpoint.every_steps=1 optimizer.betas=[0,0.999] "
        f"optimizer.max_grad_norm=null sampling.temperature=0.9 kl.ratio_weighted=false {overrides}"
    )
    export_command.main(run.path, tmp_path / "policy", 2)
    trainer = _build_trl_trainer(
        tmp_path / "policy",
        train.model / "tokenizer",
        tmp_path / "trl",
        temperature=0.9,
        **{"use_bias_correction_kl": False} | trl_settings,
    )
    rows = run.query(
        """SELECT any_value(prompt_token_ids) AS prompt, list(token_id ORDER BY position) AS ids,
                  list(logp_sampler ORDER BY position) AS sampled, any_value(reward) AS reward
           FROM tokens JOIN rollouts USING (step, rollout_id) JOIN groups USING (step, group_id)
           WHERE step = 3 GROUP BY rollout_id ORDER BY rollout_id"""
    )
    rewards = torch.tensor(rows.reward.tolist()).view(4, 4)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
    batch = {
        "prompt_ids": _pad_rows(rows.prompt, "left").long(),
        "prompt_mask": _pad_rows([[1] * len(p) for p in rows.prompt], "left"),
        "completion_ids": _pad_rows(rows.ids).long(),
        "completion_mask": _pad_rows([[1] * len(ids) for ids in rows.ids]),
        "advantages": advantages.flatten(),
        "num_items_in_batch": torch.tensor(sum(map(len, rows.ids))),
    }
    if STALE in overrides:
        batch["old_per_token_logps"] = _pad_rows(rows.sampled)
    reference = transformers.AutoModelForCausalLM.from_pretrained(train.model)
    trainer.ref_model.load_state_dict(reference.state_dict())
    with torch.no_grad():
        batch["ref_per_token_logps"] = trainer._get_per_token_logps_and_entropies(
            trainer.ref_model,
            torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1),
            torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1),
            batch["completion_ids"].shape[1],
        )[0]
    loss = trainer.compute_loss(trainer.model.eval(), batch)
    loss.backward()

    update = run.rows("FROM updates WHERE step = 3")[0]
    assert update["kl_loss"] > 1e-3
    if STALE in overrides:
        assert update["ratio_max"] > 1.2 and 0 < (update["clip_fraction"] or 0.5) < 1
        assert (update["clip_fraction"] is None) == ("sapo" in overrides)
    assert update["loss"] == pytest.approx(loss.item(), abs=1e-5)
    checkpoint_tensors = load_tensors(run, 3)
    for name, weight in trainer.model.named_parameters():
        gradient = checkpoint_tensors[f"policy-optimizer:model.{name}/exp_avg"]
        np.testing.assert_allclose(gradient, weight.grad, atol=1e-5, err_msg=name)
