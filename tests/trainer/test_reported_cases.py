"""Two public reports that need a trainer: huggingface/trl#1017 and #3194."""

import peft
import pytest
import torch
import transformers

from diagnosis import diagnose
from tests.diagnosis.signals import format_overrides, get_finding
from tests.trainer_harness import GRPO
from trainer.inference.sampling import ban_repeated_ngrams
from trainer.run import main


@pytest.mark.parametrize("size", [1, 2, 3])
def test_ngram_ban_matches_transformers(size):
    texts = torch.randint(4, (50, 7), generator=torch.Generator().manual_seed(0))
    logits = torch.zeros(50, 5)
    ban_repeated_ngrams(logits, texts.tolist(), size)
    expected = transformers.NoRepeatNGramLogitsProcessor(size)(texts, torch.zeros(50, 5))

    assert torch.equal(logits < 0, expected < 0) and logits.any()


@pytest.mark.slow
def test_ngram_ban_and_minimum_length_are_warned_and_diagnosed(train, capsys):
    settings = "kl.coef=0.05 sampling.no_repeat_ngram_size=1 sampling.min_new_tokens=2"
    main([str(train.config), *settings.split(), "--check"])
    notes = capsys.readouterr().err
    assert "minimum length" in notes and "repeated n-grams" in notes

    run = train(settings)
    mismatch = get_finding(run, "sampler-mismatch")
    suspect = mismatch.suspects[0]
    where = (
        "SELECT logp_sampler - logp_old AS gap FROM tokens WHERE rollout_id = ? AND position = ?"
    )

    assert mismatch.cause == "banned-ngrams"
    assert run.rows(where, [suspect.rollout_id, suspect.position])[0]["gap"] > 0.5
    fixed_run = train.fork_run(run, 0, " ".join(map(format_overrides, mismatch.remedies[:2])))
    assert "sampler-mismatch" in diagnose(fixed_run).clear


def test_fine_tuned_adapter_is_part_of_reference(train, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(train.model)
    settings = peft.LoraConfig(
        r=4, lora_alpha=16, target_modules="all-linear", init_lora_weights=False
    )
    tuned_model = peft.get_peft_model(base, settings).eval()
    tuned_model.save_pretrained(tmp_path / "adapter")
    run = train(f"{GRPO} model.name={tmp_path / 'adapter'} model.lora.rank=2 steps=2")
    (row,) = run.rows(
        "SELECT prompt_token_ids AS ids, token_id, logp_ref FROM tokens JOIN rollouts USING "
        "(step, rollout_id) JOIN groups USING (step, group_id) WHERE position = 0 LIMIT 1"
    )

    def compute_logp():
        return (
            tuned_model(torch.tensor([row["ids"]]))
            .logits[0, -1]
            .log_softmax(-1)[row["token_id"]]
            .item()
        )

    assert abs(run.signals()["kl"][1]) < 1e-5 < abs(run.signals()["kl"][2])
    assert row["logp_ref"] == pytest.approx(compute_logp(), abs=1e-4)
    with tuned_model.disable_adapter():
        assert row["logp_ref"] != pytest.approx(compute_logp(), abs=1e-2)
