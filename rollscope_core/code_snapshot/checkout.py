"""Recreating a snapshot's working directory, so that a fork cannot write to its parent's files.

Stored files come from the snapshot. Other files that existed when it was created are copied, or
linked if they are large or unreferenced. Whatever appeared since is left out, which includes
everything that the parent run wrote.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rollscope import InputError
from rollscope_core.code_snapshot.redaction import is_credential_file, restore_secrets
from rollscope_core.code_snapshot.selection import is_run_directory, list_directory
from rollscope_core.code_snapshot.snapshot import CodeSnapshot
from rollscope_core.formatting import format_list

WORKING_DIRECTORY = "workdir"
"""The directory of a fork in which its code runs, and its code's output files remain."""
_MAX_COPY_BYTES = 2**24
_MAX_LINKED_ENTRIES = 5000


@dataclass
class Checkout:
    snapshot: CodeSnapshot
    base: Path
    """The counterpart of the snapshot's base directory."""
    modified_inputs: list[str] = field(default_factory=list)
    """Files that are not stored, and have changed since the snapshot was created."""

    @property
    def directory(self) -> Path:
        """The working directory in which to run the code."""
        return self.base / self.snapshot.manifest.working_directory

    @property
    def warnings(self) -> list[str]:
        if not (names := self.modified_inputs):
            return []
        listing = format_list(names)
        return [f"Data files that the code snapshot does not store have changed: {listing}."]

    def map_paths(self, text: str) -> str:
        """Replace each absolute path into one of the snapshot's roots in `text` by its copy."""
        manifest = self.snapshot.manifest
        copies = {str(Path(manifest.base, root)): str(self.base / root) for root in manifest.roots}
        if "/" in copies:  # Every absolute path would match.
            return text
        # The base maps to itself, since it may be inside a root.
        copies[str(self.base)] = str(self.base)
        prefixes = "|".join(map(re.escape, sorted(copies, key=len, reverse=True)))
        return re.sub(rf"(?<![\w./-])({prefixes})(?![\w.-])", lambda match: copies[match[1]], text)

    def rewrite_files(self, map_text: Callable[[str], str]) -> None:
        """Apply `map_text`, such as `map_paths`, to the content of each stored file."""
        for path in (self.base / name for name in self.snapshot.contents):
            status, text = path.stat(), os.fsdecode(path.read_bytes())
            if (mapped_text := map_text(text)) != text:
                path.write_bytes(os.fsencode(mapped_text))
                # On exit, a file with its original mtime is removed.
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@contextlib.contextmanager
def check_out(snapshot: CodeSnapshot, destination: Path) -> Iterator[Checkout]:
    """Recreate the files of `snapshot` under `destination`, with their secrets restored.

    On exit, only the files that the code created or modified remain.
    """
    writer = _CheckoutWriter(Checkout(snapshot, destination.resolve()))
    try:
        writer.write_files()
        yield writer.checkout
    finally:
        writer.remove_unmodified_files()


class _CheckoutWriter:
    def __init__(self, checkout: Checkout) -> None:
        self.checkout, self._manifest = checkout, checkout.snapshot.manifest
        self._source, self._destination = Path(self._manifest.base), checkout.base
        self._created_mtimes: dict[Path, int] = {}

    def write_files(self) -> None:
        self._destination.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in self._manifest.directories:
            (self._destination / name).mkdir(parents=True, exist_ok=True)
        for name in self._manifest.files:
            self._write_stored_file(name)
        for name, status in self._manifest.inputs.items():
            self._write_input(name, status)
        for name in self._manifest.directories:
            self._link_existing_entries(Path(name))

    def remove_unmodified_files(self) -> None:
        for path, mtime_ns in self._created_mtimes.items():
            with contextlib.suppress(OSError):
                if path.lstat().st_mtime_ns == mtime_ns:
                    path.unlink()
        for directory, _, _ in self._destination.walk(top_down=False):
            if directory.name == "__pycache__":  # Bytecode holds the restored secrets too.
                shutil.rmtree(directory, ignore_errors=True)
            with contextlib.suppress(OSError):
                directory.rmdir()

    def _write_stored_file(self, name: str) -> None:
        snapshot, file = self.checkout.snapshot, self._manifest.files[name]
        content = snapshot.contents[name]
        if file.redacted_lines:
            try:
                current = snapshot.read_original(name)
                content = restore_secrets(content, file.redacted_lines, current, name)
            except LookupError as error:
                raise InputError(
                    f"Line {error} of {self._source / name} held a secret, which the code snapshot "
                    "does not store, and the file no longer has that line. Put the line back, or "
                    "name the function again to fork with your current code."
                ) from error
        path = self._destination / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.touch(0o700 if file.executable else 0o600)
        path.write_bytes(content)
        created_ns = self._manifest.created_ns
        os.utime(path, ns=(created_ns, created_ns))  # Any write then changes the mtime.
        self._register_created_file(path)

    def _write_input(self, name: str, recorded_status: tuple[int, int]) -> None:
        source, path = self._source / name, self._destination / name
        if not source.is_file():
            self.checkout.modified_inputs.append(name)
            return
        status, is_credential = source.stat(), is_credential_file(source)
        is_modified = (status.st_size, status.st_mtime_ns) != recorded_status
        if is_modified:  # The parent may have written it, and then the fork will too.
            self.checkout.modified_inputs.append(name)
        if os.path.lexists(path):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if not is_credential and (is_modified or status.st_size <= _MAX_COPY_BYTES):
            shutil.copy2(source, path)
        else:
            path.symlink_to(source)
        self._register_created_file(path)

    def _link_existing_entries(self, directory: Path) -> None:
        """Link the entries of `directory` that are older than the snapshot and not yet present."""
        for source in list_directory(self._source / directory):
            path = self._destination / directory / source.name
            is_destination = source.resolve() == self._destination
            if is_destination or os.path.lexists(path) or source.name == "__pycache__":
                continue
            with contextlib.suppress(OSError):
                if (
                    is_credential_file(source)
                    or _is_read_only_directory(source)
                    or self._is_unmodified(source)
                ):
                    path.symlink_to(source)
                    self._register_created_file(path)
                elif source.is_dir() and not source.is_symlink():  # It may be an output directory.
                    path.mkdir()
                    self._link_existing_entries(directory / source.name)
                    is_new = source.stat().st_mtime_ns > self._manifest.created_ns
                    is_new |= self._destination.is_relative_to(source)
                    if is_new and not any(path.iterdir()):
                        path.rmdir()

    def _is_unmodified(self, source: Path) -> bool:
        """Whether nothing at or below `source` was written since the snapshot, as by its run."""
        created_ns, pending, entry_count = self._manifest.created_ns, [source], 0
        if source.stat().st_mtime_ns > created_ns or self._destination.is_relative_to(source):
            return False
        while pending and entry_count < _MAX_LINKED_ENTRIES:
            with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
                for entry in (entry for entry in entries if entry.name != "__pycache__"):
                    if entry.stat(follow_symlinks=False).st_mtime_ns > created_ns:
                        return False
                    pending += [Path(entry)] if entry.is_dir(follow_symlinks=False) else []
                    entry_count += 1
        return True

    def _register_created_file(self, path: Path) -> None:
        self._created_mtimes[path] = path.lstat().st_mtime_ns


def _is_read_only_directory(path: Path) -> bool:
    """Whether a fork only reads `path`: a repository, an environment, a run or a dataset."""
    return path.is_dir() and (
        path.name == ".git"
        or (path / "pyvenv.cfg").exists()
        or is_run_directory(path)
        or len(os.listdir(path)) > _MAX_LINKED_ENTRIES  # noqa: PTH208
    )
