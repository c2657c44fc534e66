"""The run store: one DuckDB file per run. `Run` reads it and `Recorder` writes it."""

import importlib
from typing import TYPE_CHECKING, Any

from rollscope import InputError, Recorder

if TYPE_CHECKING:
    from store.read.top_kl_tokens import worst_tokens
    from store.run import Run, RunInfo

__all__ = ["InputError", "Recorder", "Run", "RunInfo", "worst_tokens"]
_LAZY_MODULES = {
    "Run": "store.run",
    "RunInfo": "store.run",
    "worst_tokens": "store.read.top_kl_tokens",
}


def __getattr__(name: str) -> Any:
    """Import the read API on first use, so that an ingest process does not load pandas."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'store' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY_MODULES[name]), name)
