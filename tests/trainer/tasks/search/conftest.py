"""A world of 24 two-hop questions, with a tiny real encoder and a tiny agent."""

import json
import string

import pytest

from tests import tiny_models
from tests.trainer.retrieval.corpora import run_index_command, save_encoder
from tests.trainer_harness import TrainerHarness

PEOPLE = range(24)
PIECES = [
    *("<think>", "</think>", "<answer>", "</answer>", "<information>", "</information>"),
    *("search[", "finish[", "I must search.", "I can answer."),
    *(f"w{base + n}" for base in (10, 100, 200) for n in PEOPLE),
]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    import tokenizers
    import transformers

    path = tmp_path_factory.mktemp("agent")
    vocabulary = {token: i for i, token in enumerate(["<eos>", *string.printable])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    tokenizer.add_tokens(PIECES)
    tiny_models.save_model(
        path, vocab_size=len(tokenizer), max_position_embeddings=256, hidden_size=128
    )
    tokenizer.save_pretrained(path / "tokenizer")
    return path


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """Person w1N works for firm w10N, which is in city w20(N mod 3)."""
    directory = tmp_path_factory.mktemp("world")
    relations = [(f"w{10 + n}", f"w{100 + n}", f"w{200 + n % 3}") for n in PEOPLE]
    passages = [
        {"id": f"id-{subject}", "title": subject, "text": f"{subject} {other}"}
        for person, firm, city in relations
        for subject, other in ((person, firm), (firm, city))
    ]
    questions = [{"question": p, "answer": c, "gold_titles": [p, f]} for p, f, c in relations]
    write_lines(directory / "questions.jsonl", questions)
    corpus = write_lines(directory / "passages.jsonl", passages)
    assert (
        run_index_command(corpus, directory / "index", encoder=str(save_encoder(directory / "e5")))
        == 0
    )
    return directory


@pytest.fixture
def search(agent, world, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_models, "_calls", 0)
    trainer = TrainerHarness(agent, tmp_path)
    settings = {
        "steps": 3,
        "model": {"name": str(agent), "tokenizer": str(agent / "tokenizer")},
        "task": {"name": "search"},
        "data": {"path": str(world / "questions.jsonl"), "template": "Q {prompt}"},
        "retrieval": {"index": str(world / "index"), "top_k": 1},
        "search": {"max_turns": 3},
        "warmup": {"steps": 40, "batch_size": 8, "lr": 0.005},
        "batch": {"groups": 4, "group_size": 4},
        "sampling": {"max_new_tokens": 12},
        "optimizer": {"lr": 1e-4},
    }
    trainer.config.write_text(json.dumps(settings))
    return trainer
