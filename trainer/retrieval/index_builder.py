"""Building an index directory. A build resumes after being killed at any stage."""

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from platformdirs import user_cache_path
from tqdm import tqdm

from rollscope import InputError
from trainer.retrieval import vectors
from trainer.retrieval.corpus import (
    INDEX_FILE,
    MANIFEST,
    Corpus,
    IndexManifest,
    get_partial_path,
    open_atomic_file,
    read_corpus,
    write_array,
    write_corpus,
)
from trainer.retrieval.encoder import TextEncoder
from trainer.retrieval.retriever import CorpusRow
from trainer.retrieval.vectors import FlatIndexFile

FLAT = "Flat"
LOCK = "index.lock"
_EMBEDDINGS = "embeddings.partial"
_BATCHES_PER_CHUNK = 16


@dataclass(frozen=True)
class IndexBuilder:
    """Builds an index in `out`. The caller must hold that directory's lock."""

    out: Path
    encoder: TextEncoder
    factory: str = FLAT
    train_size: int | None = None
    batch_size: int = 32

    def build_index(
        self, rows: Iterable[CorpusRow], source_hash: str, embedded: Path | None = None
    ) -> None:
        """Build the index of `rows`, reusing the vectors of the flat index `embedded`, if any."""
        dimension = self.encoder.dimension
        train_rows = self.train_size or vectors.get_default_train_rows(self.factory, dimension)
        vectors.check_factory(self.factory, dimension, train_rows)
        manifest = self._load_or_create_manifest(source_hash)
        if manifest.corpus_hash is None:
            self._copy_corpus(rows, manifest)
        flat = FlatIndexFile(embedded or self.out / _EMBEDDINGS, dimension)
        corpus = Corpus(self.out)
        if manifest.factory is None or not (self.out / INDEX_FILE).exists():
            vectors.check_factory(self.factory, dimension, min(train_rows, len(corpus)))
            if embedded is None:
                self._embed_corpus(corpus, flat)
            if self.factory != FLAT:
                with create_progress_bar(f"Building {self.factory}", total=len(corpus)) as bar:
                    target = get_partial_path(self.out / INDEX_FILE)
                    vectors.build_compressed_index(
                        flat, self.factory, train_rows, target, bar.update
                    )
            # Written first: after a kill before the rename, the directory has no index and resumes.
            manifest.factory = self.factory
            manifest.write_to(self.out)
            finished = (
                flat.path if self.factory == FLAT else get_partial_path(self.out / INDEX_FILE)
            )
            finished.replace(self.out / INDEX_FILE)
        (self.out / _EMBEDDINGS).unlink(missing_ok=True)

    def _load_or_create_manifest(self, source_hash: str) -> IndexManifest:
        encoder, existing = self.encoder, IndexManifest.read_from(self.out)
        if existing is not None and existing.corpus_hash is not None:
            other_kind = (self.out / INDEX_FILE).exists() and existing.factory != self.factory
            changes = {
                "another corpus": existing.source_hash != source_hash,
                f"the encoder {existing.encoder}": not encoder.matches_probe(existing.probe),
                f"--max-tokens {existing.max_tokens}": existing.max_tokens != encoder.max_tokens,
                f"--factory {existing.factory}": other_kind,
            }
            if changed_names := [name for name, differs in changes.items() if differs]:
                raise InputError(
                    f"{self.out} was built with {' and '.join(changed_names)}. Choose another "
                    "--out, or delete that directory."
                )
            return existing
        manifest = IndexManifest(
            source_hash=source_hash,
            encoder=encoder.name,
            max_tokens=encoder.max_tokens,
            probe=encoder.probe.tolist(),
        )
        manifest.write_to(self.out)
        return manifest

    def _copy_corpus(self, rows: Iterable[CorpusRow], manifest: IndexManifest) -> None:
        # Search-R1 loads the corpus as a table, which other fields of mixed types would break.
        minimal_rows = ({"id": row["id"], "contents": row["contents"]} for row in rows)
        with create_progress_bar("Reading", minimal_rows) as counted_rows:
            manifest.corpus_hash = write_corpus(counted_rows, self.out)
        write_array(self.out)
        manifest.write_to(self.out)

    def _embed_corpus(self, corpus: Corpus, flat: FlatIndexFile) -> None:
        # A vector's last bits depend on its batch, so a resume starts at a chunk boundary.
        total, chunk = len(corpus), _BATCHES_PER_CHUNK * self.batch_size
        completed_count = total if len(flat) == total else len(flat) // chunk * chunk
        flat.write_header(total, keep=completed_count)
        truncated_count = 0
        with create_progress_bar("Embedding", total=total, completed=completed_count) as bar:
            for start in range(completed_count, total, chunk):
                contents = [corpus[n]["contents"] for n in range(start, min(start + chunk, total))]
                try:
                    flat.append_vectors(self.encoder.encode_passages(contents, self.batch_size))
                except torch.OutOfMemoryError as error:
                    raise InputError(
                        "The GPU ran out of memory. Continue with a smaller --batch-size."
                    ) from error
                truncated_count += self.encoder.count_truncated_passages(contents)
                bar.update(len(contents))
        if truncated_count:
            print(
                f"warning: {truncated_count:,} of the {total - completed_count:,} passages "
                f"embedded exceed {self.encoder.max_tokens} tokens, and a search cannot "
                "match their remaining text. Split them into shorter passages.",
                file=sys.stderr,
            )


def check_output_directory(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Specify a new directory with --out.")
    builder_files = {LOCK, get_partial_path(Path(MANIFEST)).name}
    if (
        out.is_dir()
        and IndexManifest.read_from(out) is None
        and {p.name for p in out.iterdir()} - builder_files
    ):
        raise InputError(
            f"{out} contains other files. Specify a new or empty directory with --out."
        )


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_or_build_index(rows: list[CorpusRow], encoder: TextEncoder) -> Path:
    """Return the cached index directory of `rows`, building it on first use."""
    content = _hash_json([(row["id"], row["contents"]) for row in rows])
    with _lock_cache_entry(
        "indexes", _hash_json([content, encoder.name, encoder.version, encoder.max_tokens])
    ) as directory:
        if not (directory / INDEX_FILE).exists():
            IndexBuilder(directory, encoder).build_index(rows, content)
    return directory


def open_cached_corpus(path: Path) -> tuple[Corpus, str]:
    """Return the corpus at `path`, memory-mapped from the cache, and its hash."""
    next(read_corpus(path))
    status = path.stat()
    with _lock_cache_entry("corpora", _hash_json(str(path.resolve()))) as directory:
        stamp, version = directory / "source.txt", f"{status.st_size}-{status.st_mtime_ns} "
        if not stamp.exists() or not stamp.read_text().startswith(version):
            stamp.unlink(missing_ok=True)
            with create_progress_bar(
                f"Copying {path.name} to {directory}", read_corpus(path)
            ) as rows:
                digest = write_corpus(rows, directory)
            with open_atomic_file(stamp) as file:
                file.write((version + digest).encode())
        return Corpus(directory), stamp.read_text().removeprefix(version)


@contextmanager
def _lock_cache_entry(kind: str, key: str) -> Iterator[Path]:
    """Yield a locked cache directory. All processes of a run request it concurrently."""
    directory = user_cache_path("rollscope") / kind / key[:24]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / LOCK):
            yield directory
    except OSError as error:
        raise InputError(
            f"Cannot write to the cache {directory}: {error.strerror}. Set XDG_CACHE_HOME "
            "to a writable directory with free space."
        ) from error


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def create_progress_bar(
    label: str, items: Iterable[Any] | None = None, *, total: int | None = None, completed: int = 0
) -> tqdm:
    """Return a progress bar on stderr, which prints occasional lines if that is not a terminal."""
    terminal = sys.stderr.isatty()
    return tqdm(
        items,
        desc=label,
        total=total,
        initial=completed,
        unit=" passages",
        mininterval=0.2 if terminal else 30,
        maxinterval=60,
        file=sys.stderr if terminal else _LineWriter(),
        ascii=None if terminal else True,
    )


class _LineWriter:
    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass
