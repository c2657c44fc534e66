"""The retrieval client, against mock upstream servers and failing ones."""

import asyncio
from collections import Counter

import pytest
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, JSONResponse
from starlette.routing import Route

from rollscope import InputError
from tests.trainer.retrieval.corpora import get_passage_ids, open_test_retriever, serve_in_thread
from trainer.retrieval import Passage, get_shared_gpu_warning
from trainer.web import client
from trainer.web.client import HttpClient, ServiceError

FILLER = -3.4028234663852886e38


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(client, "_INITIAL_BACKOFF_SECONDS", 0.001)


def build_ragen_app(attempts, **health):
    async def handle_retrieve(request):
        query = (await request.json())["query"]
        attempts[query] += 1
        if query == "broken" or (query == "flaky" and attempts[query] < 3):
            return JSONResponse({"error": "CUDA out of memory"}, 500)
        if query == "refused":
            return JSONResponse({"error": "no"}, 400)
        await asyncio.sleep(60 if query == "slow" else 0)
        results = [{"id": "doc_1", "content": f'"{query}"\nText', "score": 0.5}]
        return JSONResponse(
            {"results": [*results, {"id": "doc_2", "content": "", "score": FILLER}]}
        )

    page = {"status": "healthy", "corpus_size": 1, "index_type": "dense_only"} | health
    routes = [Route("/health", lambda _: JSONResponse(page))]
    return Starlette(routes=[*routes, Route("/retrieve", handle_retrieve, methods=["POST"])])


async def handle_search_r1(request):
    body = await request.json()
    if "broken" in body["queries"] or not body["return_scores"]:
        return HTMLResponse("Internal Server Error", 500)
    rows = [{"id": len(query), "contents": "Title\nText"} for query in body["queries"]]
    return JSONResponse({"result": [[{"document": row, "score": 0.5}] for row in rows]})


def test_failures_are_retried_then_reported_per_query(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    attempts = Counter()
    with serve_in_thread(build_ragen_app(attempts)) as url:
        remote = open_test_retriever(url=url, retries=2)
        good_hits, flaky_hits, broken_hits, refused_hits, again = remote.search_passages(
            ["good", "flaky", "broken", "refused", "good"], 2
        )
        (slow,) = open_test_retriever(url=url, retries=0, timeout_seconds=1).search_passages(
            ["slow"], 2
        )
    assert (
        good_hits.passages
        == again.passages
        == [Passage(good_hits.passages[0].id, "good", "Text", 0.5)]
    )
    assert flaky_hits.error is None
    assert flaky_hits.passages[0].id != good_hits.passages[0].id
    assert (broken_hits.passages, broken_hits.error.kind, slow.error.kind) == (
        [],
        "server_error",
        "timeout",
    )
    assert (
        str(broken_hits.error) == f"{url}/retrieve returned 500: CUDA out of memory (3 attempts)."
    )
    assert refused_hits.error.status == 400
    assert [attempts[query] for query in ("good", "flaky", "broken", "refused")] == [1, 3, 3, 1]


def test_failed_query_does_not_affect_its_batch():
    with serve_in_thread(
        Starlette(routes=[Route("/retrieve", handle_search_r1, methods=["POST"])])
    ) as url:
        hits = open_test_retriever(url=url).search_passages(["a", "broken", "abc"], 1)
    assert get_passage_ids(hits) == [["1"], [], ["3"]]
    assert [query_hits.error is None for query_hits in hits] == [True, False, True]


def test_unusable_server_raises_input_error():
    with (
        serve_in_thread(HTMLResponse("<p>Hello</p>")) as url,
        pytest.raises(InputError, match="JSON"),
    ):
        open_test_retriever(url=url)
    with pytest.raises(InputError, match=f"Cannot reach {url}"):
        open_test_retriever(url=url)
    for text in ("ftp://127.0.0.1", "http://", "127.0.0.1:port", "127.0.0.1:99999"):
        with pytest.raises(InputError, match="not a server's URL"):
            open_test_retriever(url=text)
    with pytest.raises(ServiceError) as caught:
        HttpClient(url.replace("//", "//me:secret@"), 1, 0).get_json("/health")
    assert "secret" not in str(caught.value)


def test_server_on_training_gpu_gets_warning(monkeypatch):
    monkeypatch.setattr(
        "trainer.retrieval.retriever.get_gpu_uuid", {"cuda:0": "aaa", "cuda:1": "bbb"}.get
    )
    with serve_in_thread(build_ragen_app(Counter(), gpu_uuids=["bbb"])) as url:
        remote = open_test_retriever(url=url)
    assert "runs on cuda:1," in get_shared_gpu_warning(remote, ["cuda:0", "cuda:1"])
    assert get_shared_gpu_warning(remote, ["cuda:0", "cpu"]) is None
