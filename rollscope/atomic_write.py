"""Atomic replacement of files and directories."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def write_atomically(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which replaces the file `path` unless the block raises.

    With `durable`, the replacement survives a power failure.
    """
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary
        if durable:
            rename_durably(temporary, path)
        else:
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def rename_durably(source: Path, destination: Path) -> None:
    """Rename the file or directory `source`, so that the result survives a power failure."""
    sync_to_disk(source)
    source.replace(destination)
    sync_to_disk(destination.parent)


def sync_to_disk(path: Path) -> None:
    """Call fsync on the file or directory `path`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
