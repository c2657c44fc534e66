"""A cache bounded by memory, since a value may be one number or a whole run's signals."""

import sys
import threading
from collections.abc import Hashable
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
from cachetools import LRUCache

_SAMPLE_COUNT = 8


class SizedCache:
    """A thread-safe LRU cache of values with estimated sizes."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._items: LRUCache[Hashable, tuple[Any, int]] = LRUCache(limit_bytes, itemgetter(1))
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            return self._items.get(key, (None, 0))[0]

    def put(self, key: Hashable, value: Any, size: int | None = None) -> None:
        """Store `value`. One that exceeds the limit evicts all others."""
        size = estimate_bytes(value) if size is None else size
        with self._lock:
            self._items[key] = value, min(size, self._limit_bytes)


def estimate_bytes(value: Any, depth: int = 8) -> int:
    """Estimate the memory of `value`, sampling the items of long collections."""
    if isinstance(value, pd.Series | pd.DataFrame):
        return int(np.sum(value.memory_usage()))
    if isinstance(value, dict):
        items = value.values()
    elif isinstance(value, list | tuple):
        items = value
    else:
        items = getattr(value, "__dict__", {}).values()
    if not items or not depth:
        return sys.getsizeof(value)
    stride = -(-len(items) // _SAMPLE_COUNT) if isinstance(value, dict | list) else 1
    sample = list(islice(items, 0, None, stride))
    sample_bytes = sum(estimate_bytes(item, depth - 1) for item in sample)
    return sys.getsizeof(value) + sample_bytes * len(items) // len(sample)
