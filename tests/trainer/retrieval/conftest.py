import json

import pytest

from tests.trainer.retrieval.corpora import PASSAGES, run_index_command, save_encoder


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return str(save_encoder(tmp_path_factory.mktemp("encoder") / "tiny-e5"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "passages.jsonl"
    rows = ({"id": p.id, "title": p.title, "text": p.text} for p in PASSAGES)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def flat(corpus, encoder, tmp_path_factory):
    out = tmp_path_factory.mktemp("flat")
    assert run_index_command(corpus, out, encoder=encoder) == 0
    return out
