"""Reading user-supplied text files, in any encoding, optionally compressed."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import chardet

from rollscope import InputError

SAMPLE_BYTES = 16 * 2**20
"""Size of the sample for encoding detection. If it is all ASCII, the file is read as UTF-8."""
UNICODE_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_CODE_PAGES = ("cp1250", "cp1251", "cp1252", "cp1253", "cp932", "gb18030", "cp949", "big5")
ALL_ENCODINGS = ("ascii", *UNICODE_ENCODINGS, *_CODE_PAGES)
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_TERMINAL_CODES = bytes.maketrans(b"\a\b\x1a\x1b", b"    ")
"""Control codes that are common in logs, and that chardet treats as binary data."""


def detect_encoding(sample: bytes, path: Path, candidates: tuple[str, ...] = ALL_ENCODINGS) -> str:
    """Return the one of `candidates` in which `sample` is encoded.

    `path` is for the error message.
    """
    detection = chardet.detect(
        sample.translate(_TERMINAL_CODES),
        max_bytes=SAMPLE_BYTES,
        include_encodings=candidates,
        no_match_encoding="utf-8",
    )
    if detection["encoding"] is None:
        raise InputError(
            f"{path} is a binary file ({detection['mime_type']}), not text. Check the path. Unpack "
            "an archive, and export an Excel workbook as CSV."
        )
    return detection["encoding"].replace("ascii", "utf-8")


def read_text(path: Path, *, limit_bytes: int) -> str:
    """Return the text of `path` with universal newlines.

    `limit_bytes` applies after decompression.
    """
    check_size(path, limit_bytes)
    with open_text(path) as text:
        return text.read().removesuffix("\x1a")


def check_size(path: Path, limit_bytes: int) -> None:
    with open_binary(path) as (stream, file):
        size = path.stat().st_size if stream is file else stream.seek(limit_bytes + 1)
    if size > limit_bytes:
        limit = f"{limit_bytes / 2**20:g} MiB" if limit_bytes >= 2**20 else f"{limit_bytes:,} bytes"
        raise InputError(f"{path} holds more than the limit of {limit}. Use a smaller file.")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open `path` as a text stream, in bounded memory."""
    with open_binary(path) as (stream, _):
        encoding = detect_encoding(stream.read(SAMPLE_BYTES), path)
        stream.seek(0)
        try:
            yield io.TextIOWrapper(stream, encoding)
        except UnicodeDecodeError as error:
            raise build_decode_error(encoding, path) from error


def build_decode_error(encoding: str, path: Path) -> InputError:
    return InputError(f"{path} is damaged, or is not all {encoding}. Save it again as UTF-8.")


@contextmanager
def open_binary(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield the decompressed stream of `path`, and the underlying file."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a directory. Name a file in it.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Save its output to a file first.")
        with path.open("rb") as file:
            if file.peek(24).startswith(b"version https://git-lfs"):
                raise InputError(f"{path} is a Git LFS pointer, not the data. Run git lfs pull.")
            if file.peek(4).startswith(_ZSTD_MAGIC):
                with _open_zstd(file, path) as stream:
                    yield stream, file
                return
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file, file
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist. Check the path.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged or truncated gzip file. Copy it again.") from error
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
        ) from error


@contextmanager
def _open_zstd(file: Any, path: Path) -> Iterator[Any]:
    if sys.version_info >= (3, 14):
        from compression import zstd

        try:
            yield zstd.ZstdFile(file)
        except (zstd.ZstdError, EOFError) as error:
            raise InputError(
                f"{path} is a damaged or truncated zstd file. Copy it again."
            ) from error
    else:
        raise InputError(f"{path} is a zstd file. Use Python 3.14, or decompress it with zstd -d.")


def read_head(path: Path, size: int = 2**20) -> bytes:
    with open_binary(path) as (stream, _):
        return stream.read(size)
