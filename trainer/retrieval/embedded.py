"""Retrieval in the trainer's own process."""

import threading
import time
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path

from rollscope import InputError
from trainer.config.rollout_settings import DEFAULT_ENCODER, RetrievalSettings
from trainer.retrieval.corpus import read_corpus
from trainer.retrieval.encoder import TextEncoder
from trainer.retrieval.index_builder import get_or_build_index
from trainer.retrieval.retriever import CorpusRow, Passage, SearchHits
from trainer.retrieval.searcher import Searcher, open_searcher

LIMIT_PASSAGES = 50_000
LIMIT_CHARACTERS = 100_000_000
_CACHED_QUERIES = 20_000


class EmbeddedRetriever:
    """Searches one query at a time.

    Batching would change the last bits of a query's vector and so the order of near ties. A resumed
    run, whose cache is empty, must retrieve the same passages as an uninterrupted one.
    """

    def __init__(self, searcher: Searcher) -> None:
        self.fingerprint = searcher.fingerprint
        self.gpus = searcher.gpus
        self._corpus = searcher.corpus
        self._rank = lru_cache(_CACHED_QUERIES)(
            lambda query, k: searcher.rank_passages([query], k)[0]
        )
        self._lock = threading.Lock()

    def search_passages(self, queries: list[str], top_k: int) -> list[SearchHits]:
        return [self._search_query(query, top_k) for query in queries]

    def close(self) -> None:
        self._rank.cache_clear()

    def _search_query(self, query: str, top_k: int) -> SearchHits:
        start = time.perf_counter()
        with self._lock:
            ranking = self._rank(query, top_k)
        rows = [(self._corpus[row_index], score) for row_index, score in ranking]
        passages = [Passage.from_contents(row["id"], row["contents"], score) for row, score in rows]
        return SearchHits(passages, time.perf_counter() - start)


def open_embedded(
    settings: RetrievalSettings, default_corpus: Callable[[], list[Passage]] | None
) -> EmbeddedRetriever:
    corpus = Path(settings.corpus).expanduser() if settings.corpus else None
    if settings.index:
        encoder_name = None if settings.encoder == DEFAULT_ENCODER else settings.encoder
        index = Path(settings.index).expanduser()
        return EmbeddedRetriever(open_searcher(index, corpus, encoder_name, settings.device))
    if corpus:
        rows = _collect_within_limits(read_corpus(corpus), str(corpus))
    else:
        passages = default_corpus() if default_corpus else []
        rows = _collect_within_limits(
            ({"id": p.id, "contents": p.contents} for p in passages), "The task's corpus"
        )
    encoder = TextEncoder(settings.encoder, settings.device)
    return EmbeddedRetriever(open_searcher(get_or_build_index(rows, encoder), encoder=encoder))


def _collect_within_limits(rows: Iterable[CorpusRow], source: str) -> list[CorpusRow]:
    collected_rows, characters = [], 0
    for row in rows:
        collected_rows.append({"id": row["id"], "contents": row["contents"]})
        characters += len(row["contents"])
        if len(collected_rows) > LIMIT_PASSAGES or characters > LIMIT_CHARACTERS:
            raise InputError(
                f"{source} is too large to embed at start-up: the limits are {LIMIT_PASSAGES:,} "
                f"passages and {LIMIT_CHARACTERS:,} characters. Run rollscope index on it, then "
                "set retrieval.index to the result in place of retrieval.corpus."
            )
    if not collected_rows:
        raise InputError(f"{source} has no passages. Set retrieval.corpus to a file of some.")
    return collected_rows
