"""Corpus parsing, and its storage with a manifest in an index directory."""

import hashlib
import json
import mmap
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

from pydantic import BaseModel, ValidationError

from rollscope import InputError
from rollscope.atomic_write import rename_durably
from rollscope_core.readers.lines import InputFile
from rollscope_core.readers.rows import normalize_column_name
from rollscope_core.readers.tables import read_table
from trainer.retrieval.retriever import CorpusRow, Passage, replace_surrogates

ROWS_FILE = "corpus.jsonl"
OFFSETS_FILE = "corpus.offsets"
ARRAY_FILE = "corpus.json"
_ROLES = {
    "contents": ("contents",),
    "text": ("text", "content", "passage", "body", "document"),
    "title": ("title",),
    "id": ("id", "docid", "doc_id", "passage_id", "pid"),
}
MANIFEST = "index.json"
INDEX_FILE = "e5_Flat.index"
"""RAGEN's server opens this name, whatever the encoder or the kind of index."""


class Corpus:
    def __init__(self, directory: Path) -> None:
        try:
            self._rows = _map_file(directory / ROWS_FILE)
            self._offsets = _map_file(directory / OFFSETS_FILE)
            intact = struct.unpack("<Q", self._offsets[-8:])[0] == len(self._rows)
        except (OSError, ValueError, struct.error):
            intact = False
        if not intact:
            raise InputError(
                f"{directory / ROWS_FILE} or {OFFSETS_FILE} beside it is missing or was changed. "
                "Copy the directory again, or delete it and rebuild the index."
            )

    def __len__(self) -> int:
        return len(self._offsets) // 8 - 1

    def __getitem__(self, index: int) -> CorpusRow:
        start, end = struct.unpack_from("<QQ", self._offsets, 8 * index)
        return json.loads(self._rows[start:end])


def write_corpus(rows: Iterable[CorpusRow], directory: Path) -> str:
    """Write `rows` to `directory`, the offsets last, and return a hash of ids and contents."""
    digest, end = hashlib.sha256(), 0
    with (
        open_atomic_file(directory / OFFSETS_FILE) as offsets,
        open_atomic_file(directory / ROWS_FILE) as lines,
    ):
        offsets.write(struct.pack("<Q", 0))
        for row in rows:
            digest.update(f"{row['id']}\0{row['contents']}\0".encode(errors="replace"))
            end += lines.write(json.dumps(row, default=str).encode() + b"\n")
            offsets.write(struct.pack("<Q", end))
    return digest.hexdigest()


def write_array(directory: Path) -> None:
    """Write the corpus in `directory` as a JSON array, the format of RAGEN's server."""
    with (
        (directory / ROWS_FILE).open("rb") as lines,
        open_atomic_file(directory / ARRAY_FILE) as array,
    ):
        for index, line in enumerate(lines):
            array.write(b",\n" if index else b"[\n")
            array.write(json.dumps(json.loads(line)["contents"]).encode())
        array.write(b"\n]\n")


def get_partial_path(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


@contextmanager
def open_atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Write `path` atomically. The temporary name is fixed, so a resumed build overwrites it."""
    try:
        with get_partial_path(path).open("wb") as file:
            yield file
        rename_durably(get_partial_path(path), path)
    finally:
        get_partial_path(path).unlink(missing_ok=True)


def _map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def read_corpus(path: Path) -> Iterator[CorpusRow]:
    """Yield the passages of `path` in file order. A row without an id gets its position."""
    position, table = -1, read_table(InputFile(path), lambda name: bool(_map_keys_by_role((name,))))
    if table is None and path.stat().st_size:
        raise InputError(
            f"{path} has no column called `text` or `contents`. Add a header such as "
            "id,title,text, or save the passages as JSON Lines."
        )
    for position, (location, record) in enumerate(table or ()):
        yield _parse_passage_row(record, position, f"{path}, {location}")
    if position < 0:
        raise InputError(f"{path} holds no passages. Add some, or name another file.")


def _parse_passage_row(record: Any, position: int, location: str) -> CorpusRow:
    if isinstance(record, str):
        return {"id": str(position), "contents": replace_surrogates(record)}
    keys = _map_keys_by_role(tuple(record)) if isinstance(record, dict) else {}
    fields = {role: record[key] for role, key in keys.items() if record[key] is not None}
    body = fields.get("contents", fields.get("text"))
    if isinstance(body, list) and all(isinstance(sentence, str) for sentence in body):
        body = " ".join(sentence.strip() for sentence in body)
    if not isinstance(body, str):
        raise InputError(
            f"{location}: {ascii(record)[:80]} is not a passage. Give it `contents`, or `text` and "
            "perhaps a `title`."
        )
    if "contents" not in fields:
        body = Passage("", str(fields.get("title", "")), body).contents
    name = position if fields.get("id", "") == "" else fields["id"]
    return record | {"id": replace_surrogates(str(name)), "contents": replace_surrogates(body)}


@lru_cache(maxsize=64)
def _map_keys_by_role(keys: tuple[str, ...]) -> dict[str, str]:
    plain = {normalize_column_name(key).strip("_"): key for key in reversed(keys)}
    candidates = {role: [plain[n] for n in names if n in plain] for role, names in _ROLES.items()}
    return {role: matches[0] for role, matches in candidates.items() if matches}


class IndexManifest(BaseModel):
    format_version: Literal[1] = 1
    source_hash: str
    encoder: str
    max_tokens: int
    probe: list[float]
    corpus_hash: str | None = None
    """Set once the passages are copied."""
    factory: str | None = None
    """Set once the index is complete."""

    @classmethod
    def read_from(cls, directory: Path) -> Self | None:
        try:
            return cls.model_validate_json((directory / MANIFEST).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValidationError as error:
            raise InputError(
                f"{directory / MANIFEST} is corrupt, or from another release of rollscope "
                "index. Index the corpus into a new directory."
            ) from error

    def write_to(self, directory: Path) -> None:
        with open_atomic_file(directory / MANIFEST) as file:
            file.write(self.model_dump_json().encode())
