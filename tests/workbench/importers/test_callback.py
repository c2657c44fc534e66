"""A real TRL GRPO run, through the callback and through each file that TRL leaves."""

import datasets
import pytest
import torch
import transformers
import trl

from diagnosis import diagnose
from rollscope.trl import RollscopeCallback
from store import Run


def letters(completions, **_):
    return [text.count("a") / 4 for text in completions]


def brevity(completions, **_):
    return [-len(text) / 64 for text in completions]


def _create_trainer(tiny_model, tmp_path, kind="GRPO", stops=None, **settings):
    arguments = getattr(trl, f"{kind}Config")(
        output_dir=str(tmp_path / "trl"),
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_generations=4,
        max_completion_length=8,
        learning_rate=0.01,
        beta=0.05,
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        **{"max_steps": 2, "report_to": "none"} | settings,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, attention_dropout=0.0)
    model.generation_config.eos_token_id = stops or model.generation_config.eos_token_id
    return getattr(trl, f"{kind}Trainer")(
        model,
        [letters, brevity],
        arguments,
        datasets.Dataset.from_dict({"prompt": ["b", "abc", "cc", "hg", "d", "ee", "fa", "gggg"]}),
        processing_class=transformers.AutoTokenizer.from_pretrained(tiny_model / "tokenizer"),
    )


def _get_logged(trainer, name):
    return {row["step"]: row[name] for row in trainer.state.log_history if name in row}


def test_second_stop_token_is_no_truncation(tiny_model, tmp_path):
    trainer = _create_trainer(tiny_model, tmp_path, stops=[0, 2, 3])
    trainer.add_callback(RollscopeCallback(trainer, tmp_path / "run"))
    trainer.train()
    run = Run(tmp_path / "run")

    assert run.rows("FROM tokens WHERE token_id IN (2, 3)")
    assert run.signals()["truncated_fraction"].to_dict() == _get_logged(
        trainer, "completions/clipped_ratio"
    )


def test_rloo_logs_k1(tiny_model, tmp_path):
    trainer = _create_trainer(tiny_model, tmp_path, "RLOO")
    trainer.add_callback(RollscopeCallback(trainer, tmp_path / "run"))
    trainer.train()
    run = Run(tmp_path / "run")

    assert run.info().config["kl"] == {"coef": 0.05, "estimator": "k1", "placement": "reward"}
    assert len(run.table("rollouts")) == 16 and not diagnose(run).problems


def test_rollouts_that_cannot_be_recorded_leave_the_metrics_and_a_gap(
    tiny_model, tmp_path, monkeypatch
):
    trainer = _create_trainer(tiny_model, tmp_path)
    trainer.add_callback(RollscopeCallback(trainer, tmp_path / "run"))
    monkeypatch.setattr(
        "rollscope.trl.batches.TrlBatchCollector.pop_rollouts", lambda *_: [{"prompt": "no text"}]
    )
    trainer.train()
    run = Run(tmp_path / "run")
    (finding,) = diagnose(run).problems

    assert run.signals()["reward"].to_dict() == _get_logged(trainer, "reward")
    assert (finding.rule, finding.cause, finding.last_step) == ("missing-steps", "not-recorded", 2)


@pytest.mark.parametrize("iterations", [1, 2])
@pytest.mark.long
def test_grpo_run_import(tiny_model, tmp_path, imported, capsys, iterations):
    trainer = _create_trainer(
        tiny_model,
        tmp_path,
        num_iterations=iterations,
        max_steps=4,
        use_bias_correction_kl=False,
        log_completions=True,
        num_completions_to_print=1,
        report_to="tensorboard",
    )
    tokenizer = trainer.processing_class
    trainer.add_callback(RollscopeCallback(trainer, tmp_path / "run"))
    trainer.train()
    run, history = Run(tmp_path / "run"), trainer.state.log_history[:-1]
    signals = run.signals()
    rewards = {row["step"]: row["reward"] for row in history if "reward" in row}

    assert (run.info().status, run.info().last_step, len(rewards)) == (
        "finished",
        4,
        4 // iterations,
    )
    assert signals["reward"].to_dict() == pytest.approx(rewards, abs=1e-6)
    assert signals["grad_norm"].tolist() == [row["grad_norm"] for row in history]
    assert abs(signals["kl"][1]) < 1e-5 < signals["kl_k3"][3]
    assert "negative-kl" in diagnose(run).clear
    _check_first_step(run, tiny_model, tokenizer)
    if iterations == 1:
        _check_files(run, tmp_path / "trl", imported, capsys.readouterr().out, rewards)


def _check_first_step(run, model, tokenizer):
    """Compare with a plain forward pass of the initial model, and hand-computed GRPO advantages."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model).eval()
    rows = run.query(
        """SELECT any_value(prompt) AS prompt, any_value(group_id) AS group_id,
                  any_value(reward) AS reward, avg(tokens.advantage) AS advantage,
                  list(token_id ORDER BY position) AS ids, list(logp_old ORDER BY position) AS logps
           FROM tokens JOIN rollouts USING (step, rollout_id) WHERE step = 1 GROUP BY rollout_id"""
    )
    groups = rows.groupby("group_id").reward
    expected = (rows.reward - groups.transform("mean")) / (groups.transform("std") + 1e-4)
    assert len(rows) == 8 and rows.advantage.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    for row in rows.itertuples():
        ids = torch.tensor([tokenizer(row.prompt).input_ids + row.ids.tolist()])
        logps = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        assert row.logps.tolist() == pytest.approx(logps[-len(row.ids) :, 0].tolist(), abs=1e-4)


def _check_files(run, directory, imported, console, rewards):
    imported_run = imported([directory])
    texts = "SELECT step, prompt, response FROM rollouts ORDER BY ALL"
    assert imported_run.curve("reward") == rewards and imported_run.rows(texts) == run.rows(texts)
    for source in ([directory / "completions"], [directory / "runs"], console):
        assert imported(source).curve("reward") == pytest.approx(rewards, rel=1e-3, abs=1e-6)


def test_shifted_log_probabilities_are_not_recorded(tiny_model, tmp_path):
    trainer = _create_trainer(tiny_model, tmp_path, max_steps=1)
    generate, prepare = trainer._generate_and_score_completions, trainer._compute_loss

    def widen_inputs(inputs):
        batch = generate(inputs)
        padded_logps = torch.nn.functional.pad(batch["ref_per_token_logps"], (2, 0))
        return batch | {"wide": batch["ref_per_token_logps"], "ref_per_token_logps": padded_logps}

    def compute_loss(model, inputs):
        width = inputs["completion_ids"].shape[1]
        return prepare(model, inputs | {"ref_per_token_logps": inputs["wide"][:, :width]})

    trainer._generate_and_score_completions, trainer._compute_loss = widen_inputs, compute_loss
    trainer.add_callback(RollscopeCallback(trainer, tmp_path / "run"))
    trainer.train()
    run = Run(tmp_path / "run")

    assert len(run.rows("FROM rollouts WHERE advantage NOT NULL AND reward NOT NULL")) == 8
    assert not run.rows("FROM tokens")
    assert "cannot be reliably aligned" in run.table("events", kind="warning")["message"][0]
