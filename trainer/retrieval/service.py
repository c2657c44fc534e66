"""The retrieval server: Search-R1's and RAGEN's HTTP interfaces, over one batcher and cache."""

import asyncio
import json
import logging
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from trainer.config.rollout_settings import MAX_TOP_K
from trainer.retrieval.retriever import Ranking
from trainer.retrieval.searcher import Searcher
from trainer.web.server import read_body, require_token
from trainer.web.tokens import RETRIEVAL_VARIABLE

LIMIT_WAITING = 50_000
_LARGEST_CACHED = (1000, 100)  # A query's characters and its top_k: these bound the cache's bytes.
_Key = tuple[str, int]
LIMIT_BYTES = 4 * 2**20
LIMIT_QUERIES = 10_000
LIMIT_PASSAGES = 100_000


class OverloadedError(Exception):
    pass


@dataclass
class BatcherStatistics:
    queries: int = 0
    cache_hits: int = 0
    batches: int = 0


class QueryBatcher:
    """Batches the queries that arrive during the previous batch, so no query waits on a timer.

    Bound to one event loop. `rank` runs on a dedicated thread.
    """

    def __init__(
        self, rank: Callable[[list[str], int], list[Ranking]], max_batch: int, cache_size: int
    ) -> None:
        self.counts = BatcherStatistics()
        self._rank = rank
        self._max_batch = max_batch
        self._cache_size = cache_size
        self._cache: OrderedDict[_Key, Ranking] = OrderedDict()
        # A query stays here until it completes, so a client's retry joins the first attempt.
        self._waiting: dict[_Key, asyncio.Future[Ranking | Exception]] = {}
        self._thread = ThreadPoolExecutor(1, "rank")
        self._worker: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def rank_queries(self, queries: list[str], top_k: int) -> list[Ranking]:
        if self.waiting + len(queries) > LIMIT_WAITING:
            raise OverloadedError(f"{self.waiting:,} queries are waiting. Try again shortly.")
        self.counts.queries += len(queries)
        futures = [self._submit_query((query, top_k)) for query in queries]
        if self._waiting and (self._worker is None or self._worker.done()):
            self._worker = asyncio.create_task(self._process_batches())
        rankings = []
        for future in futures:
            outcome = await asyncio.shield(future)  # Other requests may wait for it too.
            if isinstance(outcome, Exception):
                raise outcome
            rankings.append(outcome)
        return rankings

    def _submit_query(self, key: _Key) -> asyncio.Future[Ranking | Exception]:
        future = asyncio.get_running_loop().create_future()
        if key not in self._cache:
            return self._waiting.setdefault(key, future)
        self.counts.cache_hits += 1
        self._cache.move_to_end(key)
        future.set_result(self._cache[key])
        return future

    async def _process_batches(self) -> None:
        loop = asyncio.get_running_loop()
        while keys := list(islice(self._waiting, self._max_batch)):
            outcomes = await loop.run_in_executor(self._thread, self._rank_with_bisection, keys)
            self.counts.batches += 1
            for key, outcome in zip(keys, outcomes, strict=True):
                self._waiting.pop(key).set_result(outcome)
                if not isinstance(outcome, Exception):
                    self._cache_ranking(key, outcome)

    def _rank_with_bisection(self, keys: list[_Key]) -> list[Ranking | Exception]:
        """Rank `keys`, bisecting a failed batch to get past a memory limit or one bad query."""
        try:
            rankings = self._rank([query for query, _ in keys], max(k for _, k in keys))
            return [ranking[:k] for ranking, (_, k) in zip(rankings, keys, strict=True)]
        except Exception as error:
            if len(keys) == 1:
                return [error]
        half = len(keys) // 2
        return self._rank_with_bisection(keys[:half]) + self._rank_with_bisection(keys[half:])

    def _cache_ranking(self, key: _Key, ranking: Ranking) -> None:
        if len(key[0]) <= _LARGEST_CACHED[0] and key[1] <= _LARGEST_CACHED[1]:
            self._cache[key] = ranking
            if len(self._cache) > self._cache_size:
                self._cache.popitem(last=False)


class _SearchR1Request(BaseModel):
    queries: list[str] = Field(max_length=LIMIT_QUERIES)
    topk: int | None = Field(
        None, ge=0, le=MAX_TOP_K, validation_alias=AliasChoices("topk", "top_k")
    )
    return_scores: bool = False


class _RagenRequest(BaseModel):
    query: str
    top_k: int = Field(10, ge=1, le=MAX_TOP_K, validation_alias=AliasChoices("top_k", "k", "topk"))


class RetrievalService:
    def __init__(
        self,
        searcher: Searcher,
        batcher: QueryBatcher,
        default_top_k: int,
        token: str | None = None,
    ) -> None:
        self._token = token
        self._searcher = searcher
        self._batcher = batcher
        self._default_top_k = default_top_k
        self.app = Starlette(
            routes=[
                Route("/health", self._handle_health),
                Route("/retrieve", self._handle_retrieve, methods=["POST"]),
            ],
            exception_handlers={HTTPException: _build_error_response},
        )

    async def _handle_health(self, request: Request) -> Response:
        require_token(request, self._token, RETRIEVAL_VARIABLE)
        searcher = self._searcher
        ragen = {"status": "healthy", "corpus_size": len(searcher.corpus)}
        ragen |= {"index_type": "dense_only", "index_loaded": True}
        rollscope_fields = {
            "protocols": ["search-r1", "ragen"],
            "fingerprint": searcher.fingerprint,
            "gpu_uuids": sorted(searcher.gpus),
            "index_on_gpu": searcher.index.on_gpu,
            "waiting": self._batcher.waiting,
        }
        return _build_json_response(ragen | rollscope_fields | asdict(self._batcher.counts))

    async def _handle_retrieve(self, request: Request) -> Response:
        require_token(request, self._token, RETRIEVAL_VARIABLE)
        try:
            body = json.loads(await read_body(request, LIMIT_BYTES))
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, "The request is not valid JSON.") from error
        if isinstance(body, dict) and "queries" in body:
            return await self._handle_search_r1(_validate_body(_SearchR1Request, body, 422))
        if isinstance(body, dict) and "query" in body:
            return await self._handle_ragen(_validate_body(_RagenRequest, body, 400))
        raise HTTPException(400, "Missing 'query' in request")

    async def _handle_search_r1(self, request: _SearchR1Request) -> Response:
        rankings = await self._rank_queries(request.queries, request.topk or self._default_top_k)

        def format_hit(row_index: int, score: float) -> dict[str, Any]:
            row = self._searcher.corpus[row_index]
            return {"document": row, "score": score} if request.return_scores else row

        # Off the event loop, since reading a row can wait for the disk.
        return await run_in_threadpool(
            lambda: _build_json_response(
                {"result": [[format_hit(*hit) for hit in hits] for hits in rankings]}
            )
        )

    async def _handle_ragen(self, request: _RagenRequest) -> Response:
        (hits,) = await self._rank_queries([request.query], request.top_k)

        def build_response() -> Response:
            corpus = self._searcher.corpus
            results = [
                {"id": f"doc_{rank}", "content": corpus[row_index]["contents"], "score": score}
                for rank, (row_index, score) in enumerate(hits, 1)
            ]
            echo = {"query": request.query, "method": "dense"}
            return _build_json_response(echo | {"results": results, "num_results": len(results)})

        return await run_in_threadpool(build_response)

    async def _rank_queries(self, queries: list[str], top_k: int) -> list[Ranking]:
        if len(queries) * top_k > LIMIT_PASSAGES:
            raise HTTPException(
                413, f"A request may retrieve at most {LIMIT_PASSAGES:,} passages in total."
            )
        try:
            return await self._batcher.rank_queries(queries, top_k)
        except OverloadedError as error:
            raise HTTPException(503, str(error)) from error
        except Exception as error:
            logging.getLogger(__name__).error("A search failed: %r", error)
            raise HTTPException(500, f"The search failed: {error}") from error


def _validate_body[Body: BaseModel](model: type[Body], body: dict[str, Any], status: int) -> Body:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise HTTPException(
            status, f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        ) from error


def _build_error_response(request: Request, error: Any) -> Response:
    """RAGEN's client reads `error`; Search-R1's server, being FastAPI, says `detail`."""
    keys = ("error", "detail") if error.status_code == 422 else ("error",)
    return _build_json_response(dict.fromkeys(keys, error.detail), error.status_code)


def _build_json_response(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")
