"""Reading a file while it grows, is rewritten, renamed or replaced."""

import contextlib
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rollscope import InputError
from workbench.importers.format_detection import open_reader
from workbench.importers.items import (
    ConfigItem,
    ImportedFile,
    ImportedRollout,
    Item,
    ItemReader,
    LogMessage,
)

_EDGE_BYTES = 8 * 2**20
"""Each poll compares this many bytes at either end of what has been read."""
_VERIFIED_BYTES_PER_SECOND = 64 * 2**20
"""The average rate at which the bytes between those ends are compared again."""
_SETTLE_SECONDS = 5.0
"""An unreadable file may be partly written.

It is reported only after this long without a change.
"""


@dataclass(frozen=True)
class _FileSnapshot:
    inode: int
    size: int
    modified: int
    edges: int
    """A hash of the first and the last bytes."""
    checksum: int
    """The CRC-32 of all bytes."""

    @classmethod
    def from_file(cls, path: Path, prefix: Self | None = None) -> Self:
        """`prefix` is an earlier snapshot of a file that has only grown since."""
        stat = path.stat()
        start, checksum = (prefix.size, prefix.checksum) if prefix else (0, 0)
        checksum = _compute_checksum(path, start, stat.st_size, checksum)
        edges = _hash_edges(path, stat.st_size)
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, edges, checksum)

    def is_current(self, path: Path) -> bool:
        stat = path.stat()
        is_unchanged = stat.st_ino == self.inode and stat.st_size == self.size
        return is_unchanged and stat.st_mtime_ns == self.modified

    def is_continued_in(self, path: Path) -> bool:
        is_same_inode = path.exists() and path.stat().st_ino == self.inode
        return is_same_inode and (self.is_current(path) or self.is_prefix_of(path))

    def is_prefix_of(self, path: Path) -> bool:
        """Return whether the file at `path` begins with this snapshot's content."""
        return path.stat().st_size >= self.size and _hash_edges(path, self.size) == self.edges


def _hash_edges(path: Path, size: int) -> int:
    length = min(size, _EDGE_BYTES)
    with path.open("rb") as file:
        head = file.read(length)
        file.seek(size - length)
        return hash((head, file.read(length)))


def _compute_checksum(path: Path, start: int, end: int, checksum: int = 0) -> int:
    with path.open("rb") as file:
        file.seek(start)
        for offset in range(start, end, _EDGE_BYTES):
            checksum = zlib.crc32(file.read(min(_EDGE_BYTES, end - offset)), checksum)
    return checksum


class FollowedFile:
    def __init__(self, input_file: ImportedFile) -> None:
        self.input_file, self.original_path = input_file, input_file.path
        """`reading.path` differs from the path that was named while the file has been renamed."""
        self.changed_at = 0.0
        self.problem: str | None = None
        """Why the file cannot be read in its current state."""
        self.missing_error: str | None = None
        """An error message, set while the file is missing."""
        self.replaced = False
        """Whether the last call of `read_new_items` found the file rewritten."""
        self._reader: ItemReader | None = None
        self._snapshot: _FileSnapshot | None = None
        self._failure: str | None = None
        self._duplicate_filter = _DuplicateFilter()
        self._verified_at = 0.0
        self._needs_verification = False
        """Whether the file has changed since its whole checksum was last compared."""

    def verify_content(self, now: float) -> Iterator[Item]:
        """Make a postponed comparison at once, and yield what a rewrite has changed."""
        if self._needs_verification:
            self._verified_at = -math.inf
            yield from self._read_changes(now)

    def read_new_items(self, now: float) -> Iterator[Item]:
        """Yield the items written since the last call."""
        self.locate_file()
        self.replaced = False
        yield from self._read_changes(now)
        # After a rotation, the renamed file is read to its end before the new one.
        if (
            self.input_file.path != self.original_path
            and self.original_path.is_file()
            and self.original_path.stat().st_size
        ):
            self.input_file.path = self.original_path
            yield from self._read_changes(now)
        self.problem = self._failure if now - self.changed_at >= _SETTLE_SECONDS else None

    def read_remainder(self) -> Iterator[Item]:
        """Yield an unterminated last line. Call it once the file is no longer `growing`."""
        if self._snapshot and self.input_file.path.is_file():
            self._reader = self._reader if self._reader and self._reader.continues else None
            yield from self._read_items()

    def _read_changes(self, now: float) -> Iterator[Item]:
        path, before = self.input_file.path, self._snapshot
        try:
            is_unchanged = bool(before and before.is_current(path))
            grew = bool(before and (is_unchanged or before.is_prefix_of(path)))
            if before and grew and before.size > 2 * _EDGE_BYTES:
                self._needs_verification |= not is_unchanged
                is_due = now - self._verified_at >= before.size / _VERIFIED_BYTES_PER_SECOND
                if self._needs_verification and is_due:
                    self._needs_verification, self._verified_at = False, now
                    grew = _compute_checksum(path, 0, before.size) == before.checksum
            if is_unchanged and grew:
                self.missing_error = None
                return
            # A W&B run on a server has no file, and is asked again each time.
            if before or path.is_file():
                self._snapshot = _FileSnapshot.from_file(path, before if grew else None)
        except OSError as error:
            self.missing_error = f"{path} can no longer be read ({error.strerror})."
            return
        self.missing_error = None
        self.replaced |= bool(before and not grew)
        if self._snapshot or not self.changed_at:
            self.changed_at = now
        if not (grew and self._reader and self._reader.continues):
            self._reader = None
        yield from self._read_items()

    def _read_items(self) -> Iterator[Item]:
        self._failure = None
        try:
            if self._reader is None:
                self.input_file.skipped.clear()
                self._duplicate_filter.begin_reread()
                self._reader = open_reader(self.input_file)
            if self._reader:
                for item in self._reader.read():
                    yield from self._duplicate_filter.filter_item(item)
        except InputError as error:
            self._failure, self._reader = str(error), None

    def locate_file(self) -> Path:
        """Return the file's current path.

        After a rotation it is a renamed file or a copy beside the original.
        """
        path, before = self.input_file.path, self._snapshot
        with contextlib.suppress(OSError):
            if before and not before.is_continued_in(path):
                beside = [other for other in path.parent.iterdir() if other.is_file()]
                same_inode_paths = [
                    other for other in beside if other.stat().st_ino == before.inode
                ]
                copies = [other for other in beside if other.name.startswith(path.name)]
                candidates = same_inode_paths + (sorted(copies) if before.size else [])
                self.input_file.path = next(filter(before.is_prefix_of, candidates), path)
        return self.input_file.path


class _DuplicateFilter:
    """Filters out the items of a reread file that were already read.

    From the first new record on, nothing is filtered, since the trainer may have restarted.
    """

    def __init__(self) -> None:
        self._seen: Counter[int] = Counter()
        self._unmatched: Counter[int] = Counter()
        self._repeated_rollouts: list[ImportedRollout] = []

    def begin_reread(self) -> None:
        self._unmatched, self._repeated_rollouts = self._seen.copy(), []

    def filter_item(self, item: Item) -> Iterator[Item]:
        if isinstance(item, ConfigItem):
            yield item
            return
        key = hash(repr(item._replace(location="") if isinstance(item, ImportedRollout) else item))
        if key in self._unmatched:
            self._consume_duplicate(key, item)
            return
        self._seen[key] += 1
        if isinstance(item, LogMessage) or not self._unmatched:
            self._repeated_rollouts = []
            yield item
            return
        self._seen -= self._unmatched
        self._unmatched = Counter()
        # The step was dumped again, and may begin with the same rollouts.
        if isinstance(item, ImportedRollout):
            first, *others = [*(s for s in self._repeated_rollouts if s.step == item.step), item]
            yield from (first._replace(rewritten=True), *others)
        else:
            yield item

    def _consume_duplicate(self, key: int, item: Item) -> None:
        self._unmatched[key] -= 1
        if not self._unmatched[key]:
            del self._unmatched[key]
        if isinstance(item, ImportedRollout):
            if self._repeated_rollouts and self._repeated_rollouts[-1].step != item.step:
                self._repeated_rollouts = []
            self._repeated_rollouts += [item] if self._unmatched else []
