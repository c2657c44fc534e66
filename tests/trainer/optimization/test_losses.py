"""Built-in and custom losses, stop strings, and the masking of truncated responses."""

import json

import numpy as np
import pytest
import torch

from diagnosis import diagnose
from rollscope import InputError
from tests.trainer_harness import GRPO, assert_same_tensors, load_tensors, read_column
from trainer.algorithms.losses import compute_sequence_ratio
from trainer.config import build_config, code_trust, resolve_config
from trainer.inference import sampling
from trainer.replay.runner import run_replay
from trainer.run import main

OFF_POLICY = f"{GRPO} batch.epochs=2 steps=2"


def unclipped(ratio, advantage):
    return -ratio * advantage


def averaged(logp):
    return logp.mean()


def misspelt(logprobs):
    return logprobs


def test_sequence_ratio_is_geometric_mean_of_token_ratios():
    logp = torch.tensor([2.0, 8.0, 3.0]).log()
    ratio = compute_sequence_ratio(logp, torch.zeros(3), torch.tensor([0, 0, 2]))
    assert ratio.tolist() == pytest.approx([4, 4, 3])


def test_gspo_default_clip_range_can_be_overridden():
    loss = resolve_config("pocket-grpo", ["loss.kind=gspo"]).config.loss
    assert (loss.clip, loss.clip_high, loss.aggregation) == (3e-4, 4e-4, "sequence_mean")
    loss = resolve_config("pocket-grpo", ["loss.kind=gspo", "loss.clip=0.002"]).config.loss
    assert (loss.clip, loss.clip_high) == (0.002, None)


@pytest.mark.parametrize("loss", ["kind=gspo", "kind=cispo", "kind=sapo"])
def test_each_loss_is_replayed(train, loss):
    result = run_replay(train(f"{OFF_POLICY} loss.{loss}"), 2, index=1)
    assert result.grad_norm == pytest.approx(result.recorded_grad_norm, rel=1e-4)
    assert sum(rollout.share for rollout in result.rollouts) == pytest.approx(1, abs=1e-4)


def test_custom_loss_trains_and_replay_requires_trust(train, monkeypatch, tmp_path):
    run = train(f"{OFF_POLICY} loss.function={__name__}:unclipped")
    assert_same_tensors(
        load_tensors(run), load_tensors(train(f"{OFF_POLICY} loss.clip=1e9", "built-in"))
    )
    assert run_replay(run, 2, index=1).mismatch < 1e-4
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "somebody-else"))
    with pytest.raises(InputError, match=r"unclipped.*--trust-code"):
        run_replay(run, 2)
    exact = ["--fork", str(run.path), "--step", "1", "--exact", "loss.function=null"]
    assert (
        main([*exact, "task.name=tests.tiny_models:Letters", "--out", str(tmp_path / "fork")]) == 2
    )


def test_signature_from_before_custom_losses_stays_valid(monkeypatch):
    configs = [build_config({"loss.function": name}).to_dict() for name in (None, "mine:loss")]
    without, named = (code_trust.sign_code(config, None) for config in configs)
    monkeypatch.setattr(code_trust, "_SIGNED_IF_SET", ())
    assert named != without == code_trust.sign_code(configs[0], None)


@pytest.mark.parametrize(
    ("name", "message"),
    [("averaged", "one loss for each token"), ("misspelt", "may take any of logp")],
)
def test_invalid_loss_is_rejected_before_run_is_created(train, capsys, name, message):
    assert main(train.build_arguments(f"loss.function={__name__}:{name}", "run")) == 2
    assert message in capsys.readouterr().err and not (train.directory / "run").exists()


def test_truncated_responses_can_be_masked(train):
    run = train(f"{GRPO} steps=1 sampling.max_new_tokens=16 loss.mask_truncated=true")
    rows = run.rows(
        """SELECT finish_reason, avg(trained::INT) AS share
           FROM tokens JOIN rollouts USING (step, rollout_id) GROUP BY ALL"""
    )
    assert {row["finish_reason"]: row["share"] for row in rows} == {"length": 0, "stop": 1}


@pytest.mark.parametrize("stride", [1, 5])
def test_stop_string_truncates_identical_samples(train, monkeypatch, stride):
    """On a GPU, stops are checked only every few tokens, which must not change the result."""
    settings, sql = f"{GRPO} steps=1 sampling.max_new_tokens=16", "SELECT response FROM rollouts"
    free = read_column(train(settings), f"{sql} ORDER BY rollout_id")
    stops = [text[3:5] for text in free if len(text) > 8 and text[3:5].isalpha()][:2]
    monkeypatch.setitem(sampling._STOP_CHECK_INTERVALS, "cpu", stride)
    run = train(f"{settings} sampling.stop_strings={json.dumps(stops).replace(' ', '')}", "stops")
    ends = [min([t.find(s) + 2 for s in stops if s in t], default=len(t)) for t in free]
    assert np.sum(np.array(ends) < list(map(len, free))) >= 2
    assert read_column(run, f"{sql} ORDER BY rollout_id") == [
        t[:n] for t, n in zip(free, ends, strict=True)
    ]


def not_a_number(logp, advantage):
    return logp * advantage.log()


def test_diagnosis_attributes_nonfinite_gradient_to_custom_loss(train):
    run = train(f"{GRPO} steps=2 loss.function={__name__}:not_a_number")
    first = diagnose(run).findings[0]
    assert first.rule == "non-finite" and "not_a_number" in str(first.remedies[0])
