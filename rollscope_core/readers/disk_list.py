"""Disk-backed sequences, for data that exceeds memory."""

import os
import pickle
import shutil
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from rollscope import InputError

_CHECK_BYTES = 64 * 2**20
_MIN_FREE_BYTES = 4 * _CHECK_BYTES


class LazyList[T](Sequence[T]):
    """A sequence that fetches each item on access. Slicing fetches nothing."""

    def __init__(self, fetch: Callable[[int], T], indices: range | np.ndarray) -> None:
        self._fetch, self._indices = fetch, indices

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "LazyList[T]": ...
    def __getitem__(self, index: int | slice) -> "T | LazyList[T]":
        if isinstance(index, slice):
            return LazyList(self._fetch, self._indices[index])
        return self._fetch(int(self._indices[index]))

    def __iter__(self) -> Iterator[T]:
        return map(self._fetch, map(int, self._indices))


def select_items[T](items: Sequence[T], indices: np.ndarray) -> LazyList[T]:
    return LazyList(items.__getitem__, indices)


def spill_to_disk[T](items: Iterable[T], source: str | Path) -> LazyList[T]:
    """Spill `items` to a temporary file, keeping 8 bytes each in memory.

    `source` names them in errors.
    """
    file = _SpillFile(source)
    file.write_items(items)
    return LazyList(file.read, range(len(file.offsets) - 1))


class _SpillFile:
    """Items in an anonymous temporary file, which no other process can write or leave behind.

    It is read with `pread`, since memory-mapped pages count toward the process's resident memory.
    """

    def __init__(self, source: str | Path) -> None:
        self._source, self.offsets = source, array("q", [0])
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)

    def write_items(self, items: Iterable[Any]) -> None:
        size = checked_size = 0
        for item in items:
            try:
                size += self._file.write(pickle.dumps(item))
            except OSError as error:
                raise self._build_disk_full_error() from error
            except RecursionError as error:
                raise InputError(f"{self._source} is nested too deeply. Correct it.") from error
            self.offsets.append(size)
            if size - checked_size > _CHECK_BYTES:  # A small gzip file can decompress to any size.
                checked_size = size
                if shutil.disk_usage(tempfile.gettempdir()).free < _MIN_FREE_BYTES:
                    raise self._build_disk_full_error()
        try:
            self._file.flush()
        except OSError as error:
            raise self._build_disk_full_error() from error

    def read(self, index: int) -> Any:
        start, end = self.offsets[index], self.offsets[index + 1]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))

    def _build_disk_full_error(self) -> InputError:
        return InputError(
            f"{tempfile.gettempdir()} has no free space for the rows of {self._source}. "
            "Set TMPDIR to a directory on a larger disk."
        )
