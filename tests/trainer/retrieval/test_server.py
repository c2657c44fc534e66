import asyncio
import signal
from pathlib import Path

import httpx
import pytest

from benchmarks.retrieval_load import send_burst, start_server
from rollscope import InputError
from tests.trainer.retrieval.corpora import (
    PASSAGES,
    get_passage_ids,
    open_test_retriever,
    serve_in_thread,
)
from trainer.retrieval.corpus import INDEX_FILE
from trainer.retrieval.searcher import divide_gpu_budget, open_searcher
from trainer.retrieval.service import QueryBatcher, RetrievalService
from trainer.web.client import ServiceError
from trainer.web.server import LOOPBACK, reserve_port
from workbench.cli import serve_retrieval_command

TEXT, CONTENTS = PASSAGES[5].text, PASSAGES[5].contents


def get_url(server):
    return f"http://{LOOPBACK}:{server.port}"


@pytest.mark.slow
def test_serve_retrieval_command(flat):
    """One process for all, since each start imports torch."""
    with (
        start_server(flat) as server,
        httpx.Client(base_url=get_url(server), trust_env=False) as http,
    ):
        assert http.get("/health").status_code == 401
        http.auth = ("rollscope", server.token)  # As a client sends the printed URL's credentials.
        check_ragen_protocol(http)
        check_search_r1_protocol(http)
        check_invalid_requests(http)
        check_concurrent_requests(server, http)
        check_memory_mapping(server)
        with pytest.raises(InputError, match="is in use"):
            reserve_port(LOOPBACK, server.port)
        check_client_until_server_exit(server, flat)


def check_ragen_protocol(http):
    health = {"status": "healthy", "corpus_size": 300, "index_type": "dense_only"}
    assert http.get("/health").json().items() >= (health | {"index_loaded": True}).items()
    answer = http.post("/retrieve", json={"query": TEXT}).json()
    results = answer.pop("results")
    assert answer == {"query": TEXT, "method": "dense", "num_results": 10}
    assert [result["id"] for result in results] == [f"doc_{n}" for n in range(1, 11)]
    assert results[0] == {"id": "doc_1", "content": CONTENTS, "score": results[0]["score"]}
    assert http.post("/retrieve", json={"query": TEXT, "k": 2}).json()["num_results"] == 2
    assert http.post("/retrieve", json={"query": "\\ud83d", "k": 999}).json()["num_results"] == 300


def check_search_r1_protocol(http):
    row = {"id": "p5", "contents": CONTENTS}
    (unscored_hits,) = http.post("/retrieve", json={"queries": [TEXT]}).json()["result"]
    assert (len(unscored_hits), unscored_hits[0]) == (3, row)
    request_body = {"queries": ["w1", TEXT], "topk": 2, "return_scores": True}
    _, (top_hit, second) = http.post("/retrieve", json=request_body).json()["result"]
    assert top_hit["document"] == row
    assert top_hit["score"] > second["score"]
    assert http.post("/retrieve", json={"queries": []}).json() == {"result": []}


def check_invalid_requests(http):
    invalid_requests = [
        ({"json": {}}, 400),
        ({"content": b"{cut"}, 400),
        ({"json": {"query": 3}}, 400),
        ({"json": {"query": "w1", "top_k": 10**9}}, 400),
        ({"json": {"queries": "w1"}}, 422),
        ({"json": {"queries": ["w1"] * 200, "topk": 1000}}, 413),
        ({"content": b" " * 5_000_000}, 413),
        ({"content": iter([b" " * 1_000_000] * 5)}, 413),
    ]
    for request, status in invalid_requests:
        answer = http.post("/retrieve", **request)
        assert (answer.status_code, "error" in answer.json()) == (status, True)
    assert http.get("/health", headers={"host": "elsewhere.example"}).status_code == 400


def check_concurrent_requests(server, http):
    before = http.get("/health").json()
    expected = [PASSAGES[n % 300] for n in range(1000)]
    queries = [passage.text + " " * (n // 300) for n, passage in enumerate(expected)]
    assert send_burst(server, queries, 1).answers == [[passage.contents] for passage in expected]
    after = http.get("/health").json()
    assert after["batches"] - before["batches"] < 500
    send_burst(server, queries[:50], 1)
    assert http.get("/health").json()["cache_hits"] - after["cache_hits"] == 50


def check_memory_mapping(server):
    if Path("/proc").is_dir():
        mapped_names = {Path(region.path).name for region in server.process.memory_maps()}
        assert {INDEX_FILE, "corpus.jsonl"} <= mapped_names


def check_client_until_server_exit(server, flat):
    queries, local = [passage.text for passage in PASSAGES[:200]], open_test_retriever(index=flat)
    remote = open_test_retriever(url=get_url(server) + "/retrieve", retries=1)
    assert remote.fingerprint == local.fingerprint
    assert get_passage_ids(remote.search_passages(queries, 1)) == get_passage_ids(
        local.search_passages(queries, 1)
    )
    ragen = open_test_retriever(url=get_url(server), protocol="ragen")
    assert [hits.passages[0].title for hits in ragen.search_passages(queries[:2], 1)] == [
        "T0",
        "T1",
    ]

    server.process.send_signal(signal.SIGSTOP)
    ragen._client.timeout_seconds, ragen._client.retries = 0.2, 0
    with pytest.raises(ServiceError, match="unreachable or unresponsive") as silent:
        ragen.search_passages(queries, 3)
    server.process.kill()
    with pytest.raises(ServiceError, match=f"{server.port}.*2 attempts") as gone:
        remote.search_passages(queries, 3)
    assert silent.value.kind == gone.value.kind == "unreachable"


def run_batcher(groups, *, max_batch=4, cache_size=0):
    """Sends each group's (query, top_k) requests at once. Returns the outcomes and batches."""
    batches = []

    def rank_queries(queries, top_k):
        batches.append(queries)
        if "bad" in queries:
            raise MemoryError
        return [[(len(query), 1.0)] * top_k for query in queries]

    async def send_requests():
        batcher, outcomes = QueryBatcher(rank_queries, max_batch, cache_size), []
        for group in groups:
            pending_queries = (batcher.rank_queries([query], top_k) for query, top_k in group)
            outcomes += await asyncio.gather(*pending_queries, return_exceptions=True)
        return outcomes

    return asyncio.run(send_requests()), batches


def test_concurrent_queries_are_batched_with_separate_top_k():
    requests = [("a" * n, n) for n in (1, 2, 2, 3, 4, 5)]
    outcomes, batches = run_batcher([requests])
    assert outcomes == [[[(n, 1.0)] * n] for _, n in requests]
    assert [len(batch) for batch in batches] == [4, 1]


def test_failing_query_does_not_affect_others():
    outcomes, _ = run_batcher([[("a", 1), ("bad", 1), ("c", 1), ("d", 1)]])
    assert [isinstance(outcome, MemoryError) for outcome in outcomes] == [False, True, False, False]


def test_cache_evicts_least_recently_used():
    groups = [[(query, 1)] for query in "abacab"]
    assert run_batcher(groups, cache_size=2)[1] == [["a"], ["b"], ["c"], ["b"]]
    assert len(run_batcher(groups, cache_size=0)[1]) == 6


def test_gpu_limit_covers_index_and_encoder():
    gib = 2**30
    fits = divide_gpu_budget(6 * gib, gib, 3 * gib, "auto", faiss_gpu=True)
    assert (fits.index_on_gpu, fits.encoder_bytes) == (True, 3 * gib)
    for size, faiss_gpu, reason in [(32 * gib, True, "32,768 MiB"), (gib, False, "faiss-gpu")]:
        stays = divide_gpu_budget(6 * gib, gib, size, "auto", faiss_gpu)
        assert (stays.index_on_gpu, stays.encoder_bytes, reason in stays.note) == (
            False,
            6 * gib,
            True,
        )
        with pytest.raises(InputError, match=reason):
            divide_gpu_budget(6 * gib, gib, size, "gpu", faiss_gpu)
    with pytest.raises(InputError, match="leaves too little"):
        divide_gpu_budget(gib, gib, 0, "cpu", faiss_gpu=True)


@pytest.mark.gpu
def test_serving_from_a_gpu(flat):
    import torch

    from trainer.retrieval import get_shared_gpu_warning
    from trainer.retrieval.vectors import has_gpu_support

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    with start_server(flat, "--device=cuda", "--gpu-memory-mb=2048") as server:
        remote = open_test_retriever(url=get_url(server))
        assert get_passage_ids(remote.search_passages([TEXT], 1)) == [["p5"]]
        assert (
            httpx.get(get_url(server) + "/health", auth=("rollscope", server.token)).json()[
                "index_on_gpu"
            ]
            == has_gpu_support()
        )
    assert "cuda:0" in get_shared_gpu_warning(remote, ["cpu", "cuda:0"])
    assert get_shared_gpu_warning(
        open_test_retriever(index=flat, device="cuda"), [torch.device("cuda", 0)]
    )


def test_non_loopback_address_requires_token(flat, monkeypatch):
    monkeypatch.delenv("ROLLSCOPE_RETRIEVAL_TOKEN", raising=False)
    monkeypatch.setattr(
        "trainer.web.server.reserve_port", lambda *_: pytest.fail("it would have listened")
    )
    with pytest.raises(InputError, match="Set ROLLSCOPE_RETRIEVAL_TOKEN"):
        serve_retrieval_command.main(flat, address="0.0.0.0", port=0)


def test_requests_require_token(flat, monkeypatch):
    monkeypatch.delenv("ROLLSCOPE_RETRIEVAL_TOKEN", raising=False)
    engine, token = open_searcher(flat, None, None, "cpu", None), "a81bc9d2e4a81bc9"
    app = RetrievalService(engine, QueryBatcher(engine.rank_passages, 8, 0), 3, token).app
    with serve_in_thread(app) as address, httpx.Client(base_url=address, trust_env=False) as http:
        assert http.get("/health").status_code == 401
        for password, status in ((token, 200), ("wrong", 401)):
            answer = http.post("/retrieve", json={"query": TEXT}, auth=("me", password))
            assert answer.status_code == status
        with pytest.raises(InputError, match="Set ROLLSCOPE_RETRIEVAL_TOKEN"):
            open_test_retriever(url=address)
        monkeypatch.setenv("ROLLSCOPE_RETRIEVAL_TOKEN", token)
        assert get_passage_ids(open_test_retriever(url=address).search_passages([TEXT], 1)) == [
            ["p5"]
        ]
