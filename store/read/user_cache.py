"""An on-disk cache of small results for finished runs, so that long run lists open quickly.

It is in the user's cache directory, since a run may be read-only or another user's.
"""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import TypeAdapter

from rollscope.atomic_write import write_atomically
from store.read.revision import compute_revision, is_live


def get_or_compute[T](run: Path, result_type: type[T], compute: Callable[[], T]) -> T:
    """Return the cached result of `compute`, unless `run` or Rollscope's code has changed."""
    run_revision = compute_revision(run)
    if is_live(run_revision):
        return compute()
    cache_key = _compute_digest(run_revision, _compute_code_digest()).encode()
    adapter = _get_type_adapter(result_type)
    file = _get_cache_directory() / _compute_digest(str(run.absolute()), result_type.__name__)
    with contextlib.suppress(OSError, ValueError):
        stored_key, _, text = file.read_bytes().partition(b"\n")
        if stored_key == cache_key:
            return adapter.validate_json(text)
    value = compute()
    with contextlib.suppress(OSError, ValueError):
        text = adapter.dump_json(value, warnings=False)
        if adapter.validate_json(text) == value:  # For example, JSON cannot represent NaN.
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with write_atomically(file, durable=False) as temporary:
                temporary.write_bytes(cache_key + b"\n" + text)
    return value


def _get_cache_directory() -> Path:
    return platformdirs.user_cache_path("rollscope") / "runs"


def _compute_digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@cache
def _get_type_adapter(result_type: type) -> TypeAdapter[Any]:
    return TypeAdapter(result_type)


@cache
def _compute_code_digest() -> str:
    root = Path(__file__).parents[2]
    files = sorted(
        file
        for name in ("rollscope", "rollscope_core", "store", "diagnosis")
        for file in (root / name).rglob("*.py")
    )
    return _compute_digest([(str(file), file.stat().st_mtime_ns) for file in files])
