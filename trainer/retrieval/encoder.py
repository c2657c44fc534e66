"""Text to unit vectors, through sentence-transformers."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from rollscope import InputError
from trainer.config.rollout_settings import DEVICE_PATTERN
from trainer.models.loader import get_hub_commit, translate_load_errors
from trainer.retrieval.retriever import replace_surrogates

_MAX_DEFAULT_TOKENS = 8192
_QUERIES_PER_PASS = 16
_E5 = re.compile(r"(?<![a-z0-9])e5(?![a-z0-9])", re.IGNORECASE)


class TextEncoder:
    """Not safe to call from several threads at once."""

    def __init__(self, name: str, device: str = "cpu", max_tokens: int | None = None) -> None:
        check_device(device)
        directory = Path(name).expanduser()
        self.name = str(directory.absolute()) if directory.is_dir() else name
        self.device = device
        with translate_load_errors("the encoder", name, "a sentence encoder"):
            self._model = SentenceTransformer(self.name, device=device, trust_remote_code=False)
        self.max_tokens = min(
            max_tokens or _MAX_DEFAULT_TOKENS, self._model.max_seq_length or _MAX_DEFAULT_TOKENS
        )
        self._model.max_seq_length = self.max_tokens
        prompts = self._model.prompts
        self.query_prefix = prompts.get("query") or ""
        self.passage_prefix = prompts.get("document") or prompts.get("passage") or ""
        # E5 was trained with these prefixes, but its files do not declare them.
        if _E5.search(name) and not self.query_prefix and "instruct" not in directory.name.lower():
            self.query_prefix, self.passage_prefix = "query: ", "passage: "
        self.probe = self.encode_passages(["Which encoder made this index?"])[0]
        """The embedding of a fixed text, which identifies the encoder regardless of its name."""
        self.dimension = len(self.probe)

    @property
    def version(self) -> str:
        """Changes when the weights do."""
        if commit := get_hub_commit(self.name, None):
            return commit
        files = sorted(path for path in Path(self.name).rglob("*") if path.is_file())
        return str([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])

    def matches_probe(self, probe: Sequence[float]) -> bool:
        return len(probe) == self.dimension and float(self.probe @ np.array(probe)) > 0.999

    def encode_queries(self, queries: Sequence[str]) -> np.ndarray:
        size = _QUERIES_PER_PASS if self.device == "cpu" else 8 * _QUERIES_PER_PASS
        if len(queries) <= size:
            return self._encode_texts(queries, self.query_prefix, size)
        # The library sorts by characters, which leaves a fifth of a batch of questions as padding.
        tokens = self._model.tokenizer(self._preprocess_texts(queries), verbose=False).input_ids
        order = np.argsort([len(ids) for ids in tokens], kind="stable")
        vectors = np.empty((len(queries), self.dimension), np.float32)
        for start in range(0, len(order), size):
            rows: list[int] = order[start : start + size].tolist()
            vectors[rows] = self._encode_texts(
                [queries[row] for row in rows], self.query_prefix, size
            )
        return vectors

    def encode_passages(self, contents: Sequence[str], batch_size: int = 32) -> np.ndarray:
        return self._encode_texts(contents, self.passage_prefix, batch_size)

    def count_truncated_passages(self, contents: Sequence[str]) -> int:
        """Return how many of these passages have more than `max_tokens` tokens."""
        texts = [self.passage_prefix + text for text in self._preprocess_texts(contents)]
        token_ids = self._model.tokenizer(texts, verbose=False).input_ids
        return sum(len(ids) > self.max_tokens for ids in token_ids)

    def _encode_texts(self, texts: Sequence[str], prefix: str, batch_size: int) -> np.ndarray:
        vectors = self._model.encode(
            self._preprocess_texts(texts),
            prompt=prefix,
            batch_size=batch_size,
            normalize_embeddings=True,
            show_progress_bar=False,
        )
        return np.ascontiguousarray(vectors, dtype=np.float32)

    def _preprocess_texts(self, texts: Sequence[str]) -> list[str]:
        """Truncate and sanitize `texts`. The tokenizer would process a huge text in full."""
        return [replace_surrogates(text[: 64 * self.max_tokens]) for text in texts]


def check_device(device: str) -> None:
    if not re.fullmatch(DEVICE_PATTERN, device):
        raise InputError(f"'{device}' is not a device for retrieval. Use cpu, cuda or cuda:N.")
    if device != "cpu" and get_gpu_ordinal(device) >= (count := torch.cuda.device_count()):
        raise InputError(
            f"Retrieval cannot run on {device}: torch's GPU count is {count}. Use the device cpu, "
            "or check CUDA_VISIBLE_DEVICES."
        )


def get_gpu_ordinal(device: str) -> int:
    return int(device.partition(":")[2] or 0)
