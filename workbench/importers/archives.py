"""Extraction of a tar or zip archive of a run's files."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from rollscope import InputError

MAX_BYTES, MAX_FILES = 20 * 2**30, 100_000


def is_archive(path: Path) -> bool:
    """Return whether `path` is a tar or zip archive. An Excel workbook does not count."""
    try:
        if not path.is_file():
            return False
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                return "[Content_Types].xml" not in archive.namelist()
        with tarfile.open(path) as archive:
            return archive.next() is not None
    except (OSError, EOFError, zlib.error, tarfile.TarError, zipfile.BadZipFile):
        return False


def split_member_path(path: Path) -> tuple[Path, Path] | None:
    """Split `run.tgz` or `run.tgz/logs/a.log` into the archive and the path inside it."""
    archive = next((parent for parent in (path, *path.parents) if parent.exists()), None)
    if archive is None or not is_archive(archive) or ".." in path.relative_to(archive).parts:
        return None
    return archive, path.relative_to(archive)


def extract_archive(path: Path, directory: Path) -> None:
    """Extract the regular files of the archive `path`, never outside `directory`."""
    directory.mkdir(parents=True)
    try:
        _check_limits(path, min(MAX_BYTES, shutil.disk_usage(directory).free))
        for name, content in _iterate_files(path):
            parts = [part for part in PurePosixPath(name).parts if part.strip("./")]
            # macOS adds an attribute file for each file.
            if parts and not parts[-1].startswith("._"):
                target = directory.joinpath(*parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    shutil.copyfileobj(content, file)
    except (OSError, EOFError, RuntimeError, zlib.error, tarfile.TarError, zipfile.error) as error:
        raise InputError(f"Cannot unpack {path} ({error}). Copy it again, or unpack it.") from error


def _check_limits(path: Path, max_bytes: int) -> None:
    """Check the archive's size and file count from its headers, without extracting."""
    file_count = total_bytes = 0
    for size in _list_sizes(path):
        file_count, total_bytes = file_count + 1, total_bytes + size
        if total_bytes > max_bytes or file_count > MAX_FILES:
            raise InputError(
                f"{path} holds over {max_bytes / 2**30:.3g} GiB or {MAX_FILES:,} files. Unpack the "
                "logs and dumps that you need, and name those."
            )


def _list_sizes(path: Path) -> Iterator[int]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            yield from (entry.file_size for entry in archive.infolist() if not entry.is_dir())
        return
    with tarfile.open(path) as archive:
        yield from (member.size for member in archive if member.isfile())


def _iterate_files(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if not entry.is_dir():
                    yield entry.filename, archive.open(entry)
        return
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                yield member.name, content
