import json
import shutil

import faiss
import numpy as np
import pytest
from filelock import FileLock

from rollscope import InputError
from tests.trainer.retrieval.corpora import (
    PASSAGES,
    get_passage_ids,
    open_test_retriever,
    run_index_command,
    save_encoder,
)
from trainer.retrieval import Passage, embedded, get_shared_gpu_warning
from trainer.retrieval.corpus import INDEX_FILE
from trainer.retrieval.encoder import TextEncoder

TEXTS = [passage.text for passage in PASSAGES[:40]]
EXPECTED_IDS = [[passage.id] for passage in PASSAGES[:40]]


@pytest.fixture
def embedded_passages(monkeypatch):
    """The size of each chunk of the corpus that reaches the encoder."""
    sizes, real = [], TextEncoder.encode_passages

    def encode_and_count(self, contents, *batch_size):
        sizes.extend([len(contents)] if batch_size else [])
        return real(self, contents, *batch_size)

    monkeypatch.setattr(TextEncoder, "encode_passages", encode_and_count)
    return sizes


def test_index_directory_matches_upstream_layout(flat):
    stored = faiss.read_index(str(flat / "e5_Flat.index"))
    rebuilt = faiss.IndexFlatIP(stored.d)
    rebuilt.add(stored.reconstruct_n(0, stored.ntotal))
    assert faiss.serialize_index(rebuilt).tobytes() == (flat / INDEX_FILE).read_bytes()
    rows = [json.loads(line) for line in (flat / "corpus.jsonl").read_text().splitlines()]
    assert rows == [{"id": p.id, "contents": f'"{p.title}"\n{p.text}'} for p in PASSAGES]
    assert json.loads((flat / "corpus.json").read_text()) == [row["contents"] for row in rows]


def test_e5_vectors_match_search_r1():
    import torch
    from transformers import AutoModel, AutoTokenizer

    name, long = "intfloat/e5-small-v2", "Rome is old. " * 100
    encoder = TextEncoder(name, max_tokens=256)
    actual = [*encoder.encode_queries(["capital of Italy"]), *encoder.encode_passages([long])]
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    for vector, text in zip(actual, ["query: capital of Italy", f"passage: {long}"], strict=True):
        tokens = tokenizer(text, max_length=256, truncation=True, return_tensors="pt")
        with torch.no_grad():
            mean = model(**tokens).last_hidden_state[0].mean(0)
        np.testing.assert_allclose(vector, (mean / mean.norm()).numpy(), atol=1e-5)


def test_stopped_build_resumes_to_same_bytes(
    corpus, encoder, flat, tmp_path, monkeypatch, embedded_passages
):
    out, encode_and_count = tmp_path / "out", TextEncoder.encode_passages

    def raise_interrupt(self, *arguments):
        if len(embedded_passages) == 2:
            raise KeyboardInterrupt
        return encode_and_count(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(TextEncoder, "encode_passages", raise_interrupt)
        assert run_index_command(corpus, out, encoder=encoder) == 130
    with (out / "embeddings.partial").open("ab") as file:
        file.write(b"a write that a kill cut short" * 40)
    with pytest.raises(InputError, match="is incomplete"):
        open_test_retriever(index=out)
    assert (
        run_index_command(corpus, out, encoder=encoder)
        == run_index_command(corpus, out, encoder=encoder)
        == 0
    )
    assert sum(embedded_passages) == len(PASSAGES)
    assert (out / INDEX_FILE).read_bytes() == (flat / INDEX_FILE).read_bytes()


@pytest.mark.parametrize("factory", ["IVF4,SQ8", "IVF4,PQ32x4", "HNSW16"])
def test_flat_index_compresses_without_embedding_again(factory, flat, tmp_path, embedded_passages):
    assert run_index_command(flat, tmp_path / "out", factory=factory) == 0
    assert embedded_passages == []
    assert (
        get_passage_ids(open_test_retriever(index=tmp_path / "out").search_passages(TEXTS, 1))
        == EXPECTED_IDS
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factory": "IVF,nonsense"}, "FAISS factory string"),
        ({"factory": "IVF4,PQ7"}, "not a valid index for vectors of dimension 64"),
        ({"factory": "IVF1024,Flat"}, "at least 1,024 passages"),
        ({"device": "cuda:99"}, "cannot run on cuda:99"),
        ({"device": "gpu"}, "not a device"),
    ],
)
def test_bad_options_fail_before_the_embedding(
    options, message, corpus, encoder, tmp_path, capsys, embedded_passages
):
    assert run_index_command(corpus, tmp_path / "out", encoder=encoder, **options) == 2
    assert message in capsys.readouterr().err
    assert embedded_passages == []


def test_existing_output_is_not_overwritten(corpus, encoder, flat, tmp_path, capsys):
    before = (flat / INDEX_FILE).read_bytes()
    (tmp_path / "corpus.jsonl").write_text('{"text": "w1"}')
    other = str(save_encoder(tmp_path / "other", seed=1))
    attempts = {
        "another corpus": lambda: run_index_command(
            tmp_path / "corpus.jsonl", flat, encoder=encoder
        ),
        "the encoder": lambda: run_index_command(corpus, flat, encoder=other),
        "--factory Flat": lambda: run_index_command(corpus, flat, encoder=encoder, factory="SQ8"),
        "contains other files": lambda: run_index_command(corpus, tmp_path, encoder=encoder),
    }
    for message, attempt in attempts.items():
        assert attempt() == 2
        assert message in capsys.readouterr().err
    with FileLock(flat / "index.lock"):
        assert run_index_command(corpus, flat, encoder=encoder) == 2
    assert (flat / INDEX_FILE).read_bytes() == before
    with pytest.raises(InputError, match="gives other vectors"):
        open_test_retriever(index=flat, encoder=other)


def test_embedded_answers_do_not_depend_on_batch_or_cache(flat):
    together = open_test_retriever(index=flat).search_passages(TEXTS, 5)
    fresh = open_test_retriever(index=flat)
    unbatched_hits = [fresh.search_passages([text], 5)[0] for text in reversed(TEXTS)][::-1]
    assert [hits.passages for hits in together] == [hits.passages for hits in unbatched_hits]
    first = together[3].passages[0]
    assert first == Passage("p3", "T3", PASSAGES[3].text, first.score)
    odd = fresh.search_passages(["", "\ud83d", "w1 " * 100_000], 1000)
    assert [len(hits.passages) for hits in odd] == [len(PASSAGES)] * 3


def test_corpus_is_embedded_once(corpus, encoder, flat, embedded_passages):
    first = open_test_retriever(corpus=corpus, encoder=encoder)
    again = open_test_retriever(lambda: PASSAGES, encoder=encoder)
    assert sum(embedded_passages) == len(PASSAGES)
    assert first.fingerprint == again.fingerprint == open_test_retriever(index=flat).fingerprint
    assert get_passage_ids(again.search_passages(TEXTS, 1)) == EXPECTED_IDS
    assert (
        open_test_retriever(lambda: PASSAGES[:9], encoder=encoder).fingerprint != first.fingerprint
    )


def test_large_corpus_error_suggests_index_command(corpus, monkeypatch):
    monkeypatch.setattr(embedded, "LIMIT_PASSAGES", 299)
    with pytest.raises(InputError, match="Run rollscope index"):
        open_test_retriever(corpus=corpus)


def test_prebuilt_indexes_and_corpora(flat, encoder, tmp_path):
    for name in (INDEX_FILE, "corpus.json"):
        shutil.copy(flat / name, tmp_path)
    ragen = open_test_retriever(index=tmp_path, encoder=encoder).search_passages(TEXTS[7:8], 1)
    assert (ragen[0].passages[0].id, ragen[0].passages[0].title) == ("7", "T7")
    search_r1 = open_test_retriever(
        index=tmp_path / INDEX_FILE, corpus=flat / "corpus.jsonl", encoder=encoder
    )
    assert get_passage_ids(search_r1.search_passages(TEXTS, 1)) == EXPECTED_IDS

    with pytest.raises(InputError, match="no passages"):
        open_test_retriever(index=tmp_path / INDEX_FILE, encoder=encoder)
    with pytest.raises(InputError, match="no E5 model"):
        open_test_retriever(index=tmp_path)
    (tmp_path / "corpus.json").write_text('["one"]')
    with pytest.raises(InputError, match="300 vectors, but the corpus has 1"):
        open_test_retriever(index=tmp_path, encoder=encoder)
    (tmp_path / "part_aa").write_bytes((flat / INDEX_FILE).read_bytes()[:5000])
    with pytest.raises(InputError, match="not a complete FAISS index"):
        open_test_retriever(
            index=tmp_path / "part_aa", corpus=flat / "corpus.jsonl", encoder=encoder
        )


def test_retrieval_on_the_cpu_gets_no_gpu_warning(flat):
    assert get_shared_gpu_warning(open_test_retriever(index=flat), ["cuda:0"]) is None


def test_flat_index_is_cloned_empty_and_then_filled(tmp_path):
    """A copy on the CPU simulates the GPU clone."""
    from trainer.retrieval import vectors

    stored = np.random.default_rng(0).random((50, 8), np.float32)
    file = vectors.FlatIndexFile(tmp_path / "flat.faiss", 8)
    file.write_header(50)
    file.append_vectors(stored)
    clones = []

    def clone_index(index):
        clones.append(index.ntotal)
        return vectors.faiss.clone_index(index)

    gpu_index = vectors._copy_to_gpu(vectors._read_index(file.path), clone_index)
    assert clones == [0] and gpu_index.metric_type == vectors.faiss.METRIC_INNER_PRODUCT
    assert (gpu_index.reconstruct_n() == stored).all()


def test_passages_over_encoder_limit_are_truncated_and_counted(encoder, tmp_path, capsys):
    texts = ["w1 " * 300 + "w2 " * 150, "w1 " * 300 + "w3 " * 150, "w4 " * 600]
    corpus = tmp_path / "passages.jsonl"
    corpus.write_text(
        "".join(json.dumps({"id": i, "text": text}) + "\n" for i, text in enumerate(texts))
    )
    assert run_index_command(corpus, tmp_path / "index", encoder=encoder) == 0
    assert "1 of the 3 passages embedded exceed 512 tokens" in capsys.readouterr().err
    assert get_passage_ids(
        open_test_retriever(index=tmp_path / "index").search_passages(["w1 w1 w2", "w1 w1 w3"], 1)
    ) == [
        ["0"],
        ["1"],
    ]
