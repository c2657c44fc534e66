"""Sampling and scoring, against each architecture's plain, unpadded forward pass."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from rollscope import InputError
from rollscope.token_text import TokenDecoder
from tests import tiny_models
from tests.records import make_rollout
from trainer.config import build_config
from trainer.inference.sampling import (
    GenerationRequest,
    TransformersSampler,
    apply_top_k_top_p,
    sample_tokens,
)
from trainer.models import decoding, logprobs, packing
from trainer.models.factory import build_networks

CPU = torch.device("cpu")
PROMPTS = [[1, 2, 3, tiny_models.EOS, 4, 5], [6], [7, 8, 2]]


def build_test_networks(path, **settings):
    config = build_config(
        {"model": {"name": str(path), "tokenizer": f"{path}/tokenizer"}}, settings
    )
    return config, build_networks(config, CPU)


def sample_responses(config, policy, per_prompt=4):
    rng = np.random.default_rng(0)
    requests = [GenerationRequest(p, rng.random(9)) for p in PROMPTS for _ in range(per_prompt)]
    sampler = TransformersSampler(policy, config.sampling, [tiny_models.EOS])
    return requests, sampler.generate(requests, config.sampling.temperature)


def compute_unbatched_logp(model, prompt, response, temperature):
    logits = model(input_ids=torch.tensor([prompt + response.tolist()])).logits[0]
    logp = (logits[len(prompt) - 1 : -1] / temperature).log_softmax(-1)
    return logp[range(len(response)), response].detach().numpy()


@pytest.mark.parametrize("architecture", tiny_models.ARCHITECTURES)
def test_batched_sampling_and_scoring_match_the_plain_model(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_SPARE_TOKENS", 1)  # So that the cache must grow.
    path = tiny_models.save_model(tmp_path, architecture)
    config, networks = build_test_networks(
        path, **{"sampling.temperature": 0.8, "critic.kind": "head"}
    )
    policy = networks.policy
    requests, responses = sample_responses(config, policy)
    assert len({len(response.token_ids) for response in responses}) > 1
    items, expected = [], []
    for index, (request, response) in enumerate(zip(requests, responses, strict=True)):
        tokens = response.token_ids
        assert tiny_models.EOS not in tokens[:-1]
        assert response.stopped == (tokens[-1] == tiny_models.EOS)
        assert response.stopped or len(tokens) == 9
        expected.append(compute_unbatched_logp(policy.model, request.prompt, tokens, 0.8))
        np.testing.assert_allclose(response.logp, expected[-1], atol=1e-4)
        trained = np.ones(len(tokens), bool)
        items.append((request.prompt, make_rollout(index, token_ids=tokens, loss_mask=trained)))
    for rows in packing.plan_micro_batches(items, 200, policy.capabilities.shared_row_limit):
        packed = packing.pack_rows(rows, CPU)
        for rollout, logp in zip(
            packed.rollouts, packed.split_by_rollout(policy(packed).logp), strict=True
        ):
            np.testing.assert_allclose(logp, expected[rollout.rollout_id], atol=1e-4)


def test_common_architectures_support_all_optimizations(tiny_model):
    abilities = build_test_networks(tiny_model)[1].policy.capabilities
    assert (abilities.linear_head, abilities.cached_decoding) == (True, True)
    assert abilities.shared_row_limit == 64


def test_rollout_does_not_depend_on_its_batch(tiny_model):
    config, networks = build_test_networks(tiny_model)
    unbatched_config = build_config(config.to_dict(), {"sampling.batch_size": 1})
    results = [sample_responses(c, networks.policy)[1] for c in (config, unbatched_config)]
    together, apart = ([r.token_ids.tolist() for r in responses] for responses in results)
    assert together == apart


def test_minimum_length_and_top_k_show_in_the_samplers_logp(tiny_model):
    config, networks = build_test_networks(
        tiny_model, **{"sampling.min_new_tokens": 9, "sampling.top_k": 3}
    )
    for request, response in zip(*sample_responses(config, networks.policy), strict=True):
        assert len(response.token_ids) == 9 and not response.stopped
        plain = compute_unbatched_logp(networks.policy.model, request.prompt, response.token_ids, 1)
        assert (response.logp > plain + 0.1).all()


def test_truncation_matches_transformers():
    logits = torch.randn(8, 50, generator=torch.Generator().manual_seed(0))
    expected = transformers.TopPLogitsWarper(0.7)(
        None, transformers.TopKLogitsWarper(20)(None, logits)
    )
    assert torch.equal(apply_top_k_top_p(logits, 20, 0.7), expected)


def test_draws_follow_the_distribution_and_never_hit_excluded_tokens():
    probabilities = torch.zeros(700)
    probabilities[[1, 255, 256, 690]] = torch.tensor([0.1, 0.2, 0.3, 0.4])
    uniform = torch.cat([(torch.arange(1000) + 0.5) / 1000, torch.tensor([0.0, 1.0])])
    token_ids, logp = sample_tokens(probabilities.log().repeat(len(uniform), 1), uniform)
    assert token_ids.tolist() == [1] * 100 + [255] * 200 + [256] * 300 + [690] * 400 + [1, 690]
    torch.testing.assert_close(logp.exp(), probabilities[token_ids])


@pytest.mark.parametrize("head_trains", [True, False])
@pytest.mark.parametrize("entropy_weight", [0, 0.7])
def test_tiled_head_matches_full_logits(head_trains, entropy_weight, monkeypatch):
    monkeypatch.setitem(logprobs._TILE_LOGITS, "cpu", 1)
    torch.manual_seed(0)
    head = torch.nn.Linear(8, 1000).requires_grad_(head_trains)
    hidden, targets = (5 * torch.randn(20, 8)).requires_grad_(), torch.randint(1000, [20])
    weights = torch.randn(20)
    results = []
    for logp, entropy in (
        logprobs.compute_from_hidden(hidden, head, targets, 0.7, torch.float32, True),
        logprobs.compute_from_logits(head(hidden), targets, 0.7),
    ):
        loss = (weights * (logp + entropy_weight * entropy if entropy_weight else logp)).sum()
        inputs = [hidden, *(weight for weight in head.parameters() if head_trains)]
        results.append([logp, entropy, *torch.autograd.grad(loss, inputs)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_group_shares_its_prompt_within_token_budget():
    prompt = list(range(10))
    items = [(prompt, make_rollout(i, token_ids=np.arange(4))) for i in range(4)]

    def get_row_lengths(*limits):
        return [[row.length for row in rows] for rows in packing.plan_micro_batches(items, *limits)]

    assert get_row_lengths(100, 100) == [[10 + 4 * 3]]
    assert get_row_lengths(16, 100) == [[16], [16]]
    assert get_row_lengths(30, 0) == [[13, 13], [13, 13]]


def test_only_the_top_layers_train_and_the_reference_shares_the_rest(tiny_model):
    networks = build_test_networks(tiny_model, **{"model.train_layers": 1})[1]
    policy, reference = networks.policy.model, dict(networks.reference.model.named_parameters())
    for name, weight in policy.named_parameters():
        assert weight.requires_grad == name.startswith(("model.layers.1.", "model.norm."))
        assert (reference[name].data_ptr() != weight.data_ptr()) == weight.requires_grad


def test_tied_head_stays_frozen(tmp_path):
    settings = {"model.train_layers": 0, "model.train_also": ["head", "positions", "final_norm"]}
    model = build_test_networks(tiny_models.save_model(tmp_path, "gpt2"), **settings)[
        1
    ].policy.model
    trained = {name.split(".")[1] for name, w in model.named_parameters() if w.requires_grad}
    assert trained == {"wpe", "ln_f"}


def test_encoder_model_is_rejected(tmp_path):
    with pytest.raises(InputError, match="not a causal language model"):
        build_test_networks(tiny_models.save_model(tmp_path, "bert", intermediate_size=8))


def test_token_texts_join_up_across_multibyte_characters():
    tokenizer = transformers.AutoTokenizer.from_pretrained("EleutherAI/pythia-14m")
    text = " naïve 🙂 鬱 <b>x</b> ."
    tokens = tokenizer(text).input_ids
    texts = TokenDecoder(tokenizer).decode_tokens(tokens)
    assert len(texts) == len(tokens) and "" in texts
    assert "".join(texts) == text


@pytest.mark.slow
def test_very_long_hub_timeout_does_not_overflow():
    script = (
        "import selectors, socket, huggingface_hub, trainer.models.loader\n"
        "selector = selectors.DefaultSelector()\n"
        "selector.register((pair := socket.socketpair())[0], selectors.EVENT_WRITE)\n"
        "selector.select(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)"
    )
    environment = os.environ | {"HF_HUB_ETAG_TIMEOUT": "1500000000"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
