"""FAISS indexes and their files."""

import os
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import faiss as _faiss
import numpy as np

from rollscope import InputError
from trainer.retrieval.retriever import Ranking

# write_index_header in faiss/impl/index_write.cpp: dimension, rows, two unused fields,
# is_trained and the metric. The number of floats follows.
_HEADER = struct.Struct("<4siqqq?iQ")
faiss: Any = _faiss  # Its GPU half has no type information in the CPU build.

DEFAULT_NPROBE = 32
_BLAS_FROM_QUERIES = 4
_MIB = 2**20
_GPU_SCRATCH_BYTES = 256 * _MIB
_GPU_BLOCK_BYTES = 256 * _MIB
"""kAddPageSize in faiss/gpu/GpuIndex.cu."""


class FlatIndexFile:
    """FAISS's file for a flat inner-product index: a header, then the vectors in float32.

    FAISS writes an index only from memory, and a flat one can be larger than that. This appends.
    """

    def __init__(self, path: Path, dimension: int) -> None:
        self.path = path
        self.dimension = dimension
        self._row_bytes = 4 * dimension

    def __len__(self) -> int:
        """Return the number of complete rows on disk, regardless of the header."""
        size = self.path.stat().st_size if self.path.exists() else 0
        return max(0, size - _HEADER.size) // self._row_bytes

    def write_header(self, total: int, keep: int = 0) -> None:
        """Write a header for `total` rows, and truncate the file after `keep` rows."""
        fields = (self.dimension, total, 1 << 20, 1 << 20, True, 0, total * self.dimension)
        self.path.touch()
        with self.path.open("r+b") as file:
            file.write(_HEADER.pack(b"IxFI", *fields))
            file.truncate(_HEADER.size + keep * self._row_bytes)

    def append_vectors(self, vectors: np.ndarray) -> None:
        with self.path.open("ab") as file:
            file.write(vectors.astype("<f4", copy=False).tobytes())
            file.flush()
            os.fsync(file.fileno())

    def iterate_chunks(self, rows: int = 16_384) -> Iterator[np.ndarray]:
        with self.path.open("rb") as file:
            file.seek(_HEADER.size)
            while data := file.read(rows * self._row_bytes):
                yield np.frombuffer(data, "<f4").reshape(-1, self.dimension)

    def sample_vectors(self, rows: int) -> np.ndarray:
        """Sample `rows` vectors deterministically from the whole file, which may be sorted."""
        row_indices = np.random.default_rng(0).choice(
            len(self), min(rows, len(self)), replace=False
        )
        vectors = np.empty((len(row_indices), self.dimension), "<f4")
        with self.path.open("rb", buffering=0) as file:
            for vector, row_index in zip(vectors, np.sort(row_indices).tolist(), strict=True):
                file.seek(_HEADER.size + row_index * self._row_bytes)
                file.readinto(vector.data)
        return vectors


class VectorIndex:
    def __init__(self, path: Path, nprobe: int | None = None) -> None:
        self._index = _read_index(path)
        self._size_bytes = path.stat().st_size
        self.rows: int = self._index.ntotal
        self.dimension: int = self._index.d
        self.on_gpu = False
        lists = faiss.try_extract_index_ivf(self._index)
        if nprobe and lists is None:
            raise InputError(f"{path} has no inverted lists to probe. Leave out --nprobe.")
        if nprobe:
            lists.nprobe = min(nprobe, lists.nlist)
        self.nprobe: int | None = None if lists is None else lists.nprobe
        # FAISS scans a flat index once per query until a batch has 128,000 numbers, which is 333
        # queries of 384. One matrix product is faster from a handful. Older builds count queries.
        if faiss.cvar.distance_compute_blas_threshold > 1000:
            faiss.cvar.distance_compute_blas_threshold = max(
                1001, _BLAS_FROM_QUERIES * self.dimension
            )

    def search_vectors(self, vectors: np.ndarray, top_k: int) -> list[Ranking]:
        scores, row_indices = self._index.search(vectors, min(top_k, self.rows))
        return [
            [(row_index, score) for row_index, score in zip(*result, strict=True) if row_index >= 0]
            for result in zip(row_indices.tolist(), scores.tolist(), strict=True)
        ]

    def estimate_gpu_bytes(self) -> int:
        """Estimate peak GPU memory. A flat index is stored in float16, as in Search-R1."""
        if not isinstance(self._index, faiss.IndexFlat):
            return self._size_bytes + _GPU_SCRATCH_BYTES
        block = min(self._size_bytes, _GPU_BLOCK_BYTES) * 3 // 2  # In float32 and in float16.
        norms = 2 * 4 * self.rows  # The old ones and the new, while a block is added.
        return self._size_bytes // 2 + block + norms + _GPU_SCRATCH_BYTES

    def move_to_gpu(self, ordinal: int) -> None:
        options = faiss.GpuClonerOptions()
        options.useFloat16 = True  # For IVF-PQ, this halves the look-up tables instead.
        # The index does not own its resources, so they must outlive it here.
        self._resources = faiss.StandardGpuResources()
        self._resources.setTempMemory(_GPU_SCRATCH_BYTES)
        with _translate_faiss_errors(
            "FAISS cannot put this index on the GPU", "Use --index-on cpu."
        ):
            self._index = _copy_to_gpu(
                self._index,
                lambda cpu_index: faiss.index_cpu_to_gpu(
                    self._resources, ordinal, cpu_index, options
                ),
            )
        self.on_gpu = True


def _copy_to_gpu(index: Any, clone: Callable[[Any], Any]) -> Any:
    """Return `index` on the GPU. Cloning a flat index would hold three copies there at once.

    One `add` to an empty index allocates once and uploads in blocks. Several calls would each copy
    the contents into a larger allocation.
    """
    if not isinstance(index, faiss.IndexFlat):
        return clone(index)
    gpu_index = clone(faiss.IndexFlat(index.d, index.metric_type))
    gpu_index.add(faiss.rev_swig_ptr(index.get_xb(), index.ntotal * index.d).reshape(-1, index.d))
    return gpu_index


def find_nearest(vectors: np.ndarray, query: np.ndarray, count: int) -> list[tuple[int, float]]:
    """Return the `count` rows of `vectors` with the largest inner product with `query`."""
    index = faiss.IndexFlatIP(len(query))
    index.add(vectors)
    scores, rows = index.search(query[None], min(count, len(vectors)))
    return list(zip(rows[0].tolist(), scores[0].tolist(), strict=True))


def has_gpu_support() -> bool:
    return hasattr(faiss, "StandardGpuResources")


def check_factory(factory: str, dimension: int, train_rows: int) -> None:
    """Validate `factory` and `train_rows` before the slow embedding stage."""
    lists = faiss.try_extract_index_ivf(index := _create_index(factory, dimension))
    required_rows = 0 if lists is None else lists.nlist
    if quantizer := re.search(r"PQ\d+(?:x(\d+))?", factory):
        required_rows = max(required_rows, 2 ** int(quantizer[1] or 8))
    if not index.is_trained and train_rows < required_rows:
        raise InputError(
            f"{factory} needs at least {required_rows:,} passages to train on, and has "
            f"{train_rows:,}. Use fewer lists or bits, a larger --train-size, or the "
            "default Flat."
        )


def get_default_train_rows(factory: str, dimension: int) -> int:
    """Return the training set size: FAISS needs 39 vectors per list, and PQ uses up to 65,536."""
    lists = faiss.try_extract_index_ivf(index := _create_index(factory, dimension))
    return 0 if index.is_trained else max(65_536, 0 if lists is None else 40 * lists.nlist)


def build_compressed_index(
    flat: FlatIndexFile,
    factory: str,
    train_rows: int,
    out: Path,
    on_progress: Callable[[int], object],
) -> None:
    """Train a `factory` index on `train_rows` vectors of `flat`, add all, and write `out`."""
    index = _create_index(factory, flat.dimension)
    # Polysemous training is slow, and polysemous search is never enabled.
    for subindex in (index, faiss.downcast_index(faiss.try_extract_index_ivf(index))):
        if hasattr(subindex, "do_polysemous_training"):
            subindex.do_polysemous_training = False
    suggestion = "Run the command again with another --factory; the embeddings are kept."
    with _translate_faiss_errors(f"FAISS cannot build {factory}", suggestion):
        if not index.is_trained:
            index.train(flat.sample_vectors(train_rows))
        for vectors in flat.iterate_chunks():
            index.add(vectors)
            on_progress(len(vectors))
    # The file carries nprobe, so that servers with no such option do not probe a single list.
    if (lists := faiss.try_extract_index_ivf(index)) is not None:
        lists.nprobe = min(DEFAULT_NPROBE, lists.nlist)
    with _translate_faiss_errors(
        f"Cannot write {out}", "Free some space, then run the command again."
    ):
        faiss.write_index(index, str(out))


def _create_index(factory: str, dimension: int) -> Any:
    suggestion = "Use a FAISS factory string, such as Flat, SQ8, HNSW32 or IVF4096,PQ48."
    with _translate_faiss_errors(
        f"'{factory}' is not a valid index for vectors of dimension {dimension}", suggestion
    ):
        return faiss.index_factory(dimension, factory, faiss.METRIC_INNER_PRODUCT)


def _read_index(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path, or run rollscope index.")
    suggestion = "Copy it again; if it came in parts, join them with cat first."
    with _translate_faiss_errors(f"{path} is not a complete FAISS index", suggestion):
        return faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)


@contextmanager
def _translate_faiss_errors(description: str, suggestion: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        cause = re.sub(r"(?s)^.*? at \S+:\d+: (Error: '.*?' failed:? ?)?", "", str(error))
        cause = " ".join(cause.split())[:200].rstrip(".")
        raise InputError(f"{description}{f' ({cause})' if cause else ''}. {suggestion}") from error
