"""The text of single tokens, such that a response's tokens concatenate to the response."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_MAX_WINDOW_TOKENS = 64
"""Bounds the quadratic cost of a long sequence of tokens that is not valid UTF-8."""


class TokenDecoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Metaspace tokenizers drop the leading space of the first token, so a prefix goes first.
        self._prefix_ids = tokenizer("a", add_special_tokens=False).input_ids
        self._prefix_length = len(tokenizer.decode(self._prefix_ids))
        self._cache: dict[int, str] = {}
        self._partial_ids: set[int] = set()
        """Tokens that hold only some bytes of a character."""

    def decode_response(self, token_ids: list[int]) -> str:
        return self._decode_with_prefix(token_ids, skip_special_tokens=True)

    def decode_tokens(self, token_ids: Sequence[int] | np.ndarray) -> list[str]:
        """Return one text per token. A character that spans tokens belongs to the last of them."""
        ids: list[int] = np.asarray(token_ids).tolist()
        unique_ids = set(ids)
        for token_id in unique_ids - self._cache.keys():
            self._cache[token_id] = self._decode_with_prefix([token_id])
            if _REPLACEMENT in self._cache[token_id]:
                self._partial_ids.add(token_id)
        texts = list(map(self._cache.__getitem__, ids))
        if not unique_ids.isdisjoint(self._partial_ids):
            self._merge_partial_characters(ids, texts)
        return texts

    def _merge_partial_characters(self, ids: list[int], texts: list[str]) -> None:
        """Decode consecutive partial tokens in a window that grows until a character ends."""
        window: list[int] = []
        emitted_length = 0
        for index, token_id in enumerate(ids):
            if token_id not in self._partial_ids:
                continue
            window.append(token_id)
            text = self._decode_with_prefix(window) if len(window) > 1 else texts[index]
            next_is_partial = index + 1 < len(ids) and ids[index + 1] in self._partial_ids
            if text.endswith(_REPLACEMENT) and next_is_partial and len(window) < _MAX_WINDOW_TOKENS:
                texts[index] = text.rstrip(_REPLACEMENT)[emitted_length:]
                emitted_length += len(texts[index])
            else:
                texts[index], window, emitted_length = text[emitted_length:], [], 0

    def _decode_with_prefix(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        text = self._tokenizer.decode(
            self._prefix_ids + token_ids,
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return text[self._prefix_length :]
