"""The client of a retrieval server: Rollscope's, Search-R1's or RAGEN's."""

import hashlib
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rollscope import InputError
from trainer.config.rollout_settings import RetrievalSettings
from trainer.retrieval.retriever import Passage, SearchHits
from trainer.web.client import HttpClient, ServiceError
from trainer.web.tokens import RETRIEVAL_VARIABLE, build_auth_headers

_QUERIES_PER_REQUEST = {"search-r1": 128, "ragen": 1}
_CONNECTIONS = 32


class RemoteRetriever:
    def __init__(self, settings: RetrievalSettings) -> None:
        url = re.sub(r"/retrieve/*$", "", settings.url or "")
        headers = build_auth_headers(RETRIEVAL_VARIABLE, url)
        self._client = HttpClient(url, settings.timeout_seconds, settings.retries, headers)
        try:
            health = self._get_health()
            self.protocol = self._find_protocol(settings, health)
        except ServiceError as error:
            self._client.close()
            raise InputError(
                f"The retrieval server cannot be used. {error} Start it (rollscope "
                "serve-retrieval), or correct retrieval.url and retrieval.protocol."
            ) from error
        size = f", {health['corpus_size']} passages" if "corpus_size" in health else ""
        self.fingerprint = str(health.get("fingerprint") or f"{self.protocol} server{size}")
        gpus = health.get("gpu_uuids")
        self.gpus = frozenset(map(str, gpus if isinstance(gpus, list) else ()))
        self._pool = ThreadPoolExecutor(_CONNECTIONS, "retrieval")

    def search_passages(self, queries: list[str], top_k: int) -> list[SearchHits]:
        distinct, size = list(dict.fromkeys(queries)), _QUERIES_PER_REQUEST[self.protocol]
        batches = [distinct[start : start + size] for start in range(0, len(distinct), size)]
        server_down = threading.Event()
        batch_results = self._pool.map(
            lambda batch: self._search_batch(batch, top_k, server_down), batches
        )
        hits_by_query = {
            query: hits for response in batch_results for query, hits in response.items()
        }
        return [hits_by_query[query] for query in queries]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    def _search_batch(
        self, batch: list[str], top_k: int, server_down: threading.Event
    ) -> dict[str, SearchHits]:
        if server_down.is_set():  # The batch that detected the failure raises.
            return {}
        start = time.perf_counter()
        try:
            passage_lists = self._request_passages(self.protocol, batch, top_k)
        except ServiceError as error:
            seconds = time.perf_counter() - start
            if error.status in (None, 502, 503, 504) and not self._is_alive():
                server_down.set()
                message = f"The retrieval server is unreachable or unresponsive. {error}"
                raise ServiceError("unreachable", message) from error
            if error.kind == "unreachable":
                error = ServiceError("server_error", str(error))
            if error.status and len(batch) > 1:
                return self._retry_individually(batch, top_k, error, start)
            return dict.fromkeys(batch, SearchHits([], seconds, error))
        seconds = time.perf_counter() - start
        return {
            query: SearchHits(hits, seconds)
            for query, hits in zip(batch, passage_lists, strict=True)
        }

    def _retry_individually(
        self, batch: list[str], top_k: int, error: ServiceError, start: float
    ) -> dict[str, SearchHits]:
        """Retry each query of `batch` separately, so that one failure affects no other query."""
        hits_by_query, is_responsive = {}, True
        for query in batch:
            passages, failure = [], error
            if is_responsive:
                try:
                    (passages,) = self._request_passages(self.protocol, [query], top_k, retries=0)
                    failure = None
                except ServiceError as retry_error:
                    is_responsive = retry_error.status is not None
            hits_by_query[query] = SearchHits(passages, time.perf_counter() - start, failure)
        return hits_by_query

    def _request_passages(
        self, protocol: str, queries: list[str], top_k: int, **limits: Any
    ) -> list[list[Passage]]:
        # Search-R1's own server fails unless it is asked for scores.
        body: dict[str, Any] = {"queries": queries, "topk": top_k, "return_scores": True}
        if protocol == "ragen":
            body = {"query": queries[0], "top_k": top_k}
        response = self._client.post_json("/retrieve", body, **limits)
        try:
            if protocol == "ragen":
                # Its ids are ranks, which name no passage.
                rows = [[({"contents": r["content"]}, r["score"]) for r in response["results"]]]
            else:
                rows = [
                    [(r["document"], r["score"]) for r in matches] for matches in response["result"]
                ]
            # Both upstream servers return FAISS's placeholder for a missing hit, scored ±3.4e38.
            return [
                [_parse_passage(row, score) for row, score in matches[:top_k] if abs(score) < 1e38]
                for matches, _ in zip(rows, queries, strict=True)
            ]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            message = (
                f"The response of {self._client.url}/retrieve does not follow the "
                f"{protocol} protocol."
            )
            raise ServiceError("server_error", message, 200) from error

    def _get_health(self) -> dict[str, Any]:
        try:
            health = self._client.get_json("/health")
        except ServiceError as error:
            if error.status is None:
                raise
            return {}  # Search-R1's server has no health endpoint.
        return health if isinstance(health, dict) else {}

    def _is_alive(self) -> bool:
        try:
            self._client.send_request("GET", "/health", retries=0)
        except ServiceError as error:
            return error.status not in (None, 502, 503, 504)  # These come from a reverse proxy.
        return True

    def _find_protocol(self, settings: RetrievalSettings, health: dict[str, Any]) -> str:
        protocol = settings.protocol
        if protocol == "auto":
            only_ragen = "index_type" in health and "protocols" not in health
            protocol = "ragen" if only_ragen else "search-r1"
        self._request_passages(protocol, ["test"], settings.top_k)
        return protocol


def _parse_passage(row: dict[str, Any], score: float) -> Passage:
    contents = row.get("contents")
    if contents is None:
        contents = Passage("", row.get("title") or "", row["text"]).contents
    name = row.get("id")
    if name is None:
        name = hashlib.sha256(contents.encode(errors="replace")).hexdigest()[:16]
    return Passage.from_contents(str(name), contents, float(score))
