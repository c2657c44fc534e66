"""Construction of a retriever from its settings."""

from collections.abc import Callable

from rollscope import InputError
from trainer.config.rollout_settings import RetrievalSettings
from trainer.retrieval.retriever import Passage, Retriever


def open_retriever(
    settings: RetrievalSettings, default_corpus: Callable[[], list[Passage]] | None = None
) -> Retriever:
    """`default_corpus` is called only if the settings name no server, index or corpus."""
    if settings.url:
        from trainer.retrieval.remote import RemoteRetriever

        return RemoteRetriever(settings)
    if not (settings.index or settings.corpus or default_corpus):
        raise InputError(
            "No retrieval source is set. Set retrieval.corpus to a file of passages, "
            "retrieval.index to a directory from rollscope index, or retrieval.url to a "
            "server."
        )
    from trainer.retrieval.embedded import open_embedded  # Loads FAISS and the encoder.

    return open_embedded(settings, default_corpus)
