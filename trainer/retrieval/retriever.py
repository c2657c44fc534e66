"""Passages, hits and the `Retriever` protocol."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, Self

from trainer.web.client import ServiceError

CorpusRow = dict[str, Any]
"""A corpus entry: `id`, `contents`, and any other fields of its source."""
Ranking = list[tuple[int, float]]
"""Row numbers and scores, best first."""


@dataclass(frozen=True)
class Passage:
    id: str
    title: str
    text: str
    score: float | None = None

    @classmethod
    def from_contents(cls, id: str, contents: str, score: float | None = None) -> Self:
        title, newline, text = replace_surrogates(contents).partition("\n")
        if not newline:
            return cls(id, "", title, score)
        is_quoted = len(title) > 1 and title[0] == title[-1] == '"'
        return cls(id, title[1:-1] if is_quoted else title, text, score)

    @property
    def contents(self) -> str:
        """The quoted title, a newline and the text."""
        title = self.title.replace("\n", " ")
        return f'"{title}"\n{self.text}' if title or "\n" in self.text else self.text


@dataclass(frozen=True)
class SearchHits:
    passages: list[Passage]
    """Best first. Empty after an error."""
    seconds: float
    """This query's latency, with its retries."""
    error: ServiceError | None = None


class Retriever(Protocol):
    """Safe to call from several threads."""

    fingerprint: str
    """Names the corpus, encoder and kind of index, as far as they are known; never the URL."""
    gpus: frozenset[str]
    """UUIDs of the GPUs that it is known to use."""

    def search_passages(self, queries: list[str], top_k: int) -> list[SearchHits]:
        """Return one result per query. Raise `ServiceError` only if the server is unresponsive."""
        ...

    def close(self) -> None: ...


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which JSON allows but tokenizers and UTF-8 reject."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def get_shared_gpu_warning(retriever: Retriever, training_devices: Iterable[Any]) -> str | None:
    """Return a warning if `retriever` shares a GPU with one of `training_devices`."""
    if not retriever.gpus:
        return None
    shared_devices = [
        str(device) for device in training_devices if get_gpu_uuid(device) in retriever.gpus
    ]
    if not shared_devices:
        return None
    return (
        f"Retrieval runs on {', '.join(shared_devices)}, which is also used for training. "
        "Simultaneous memory peaks can cause an out-of-memory error. Serve retrieval "
        "from another GPU or the CPU, or cap it with rollscope serve-retrieval "
        "--gpu-memory-mb."
    )


def get_gpu_uuid(device: Any) -> str | None:
    """Return the UUID of `device`, or None if it is not a GPU."""
    if not str(device).startswith("cuda"):
        return None
    import torch

    return str(torch.cuda.get_device_properties(torch.device(device)).uuid)
