"""An encoder, an index and its corpus: checked against each other, and placed on a device."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch

from rollscope import InputError
from trainer.retrieval.corpus import ARRAY_FILE, INDEX_FILE, ROWS_FILE, Corpus, IndexManifest
from trainer.retrieval.encoder import TextEncoder, get_gpu_ordinal
from trainer.retrieval.index_builder import open_cached_corpus
from trainer.retrieval.retriever import Ranking, get_gpu_uuid
from trainer.retrieval.vectors import VectorIndex, has_gpu_support

_E5_BY_DIMENSION = {384: "small", 768: "base", 1024: "large"}
_MIB = 2**20
_ACTIVATION_BYTES = 512 * _MIB


@dataclass(frozen=True)
class Searcher:
    encoder: TextEncoder
    index: VectorIndex
    corpus: Corpus
    fingerprint: str

    def rank_passages(self, queries: list[str], top_k: int) -> list[Ranking]:
        return self.index.search_vectors(self.encoder.encode_queries(queries), top_k)

    @property
    def gpus(self) -> frozenset[str]:
        return frozenset(filter(None, [get_gpu_uuid(self.encoder.device)]))


def open_searcher(
    path: Path,
    corpus_path: Path | None = None,
    encoder: str | TextEncoder | None = None,
    device: str = "cpu",
    nprobe: int | None = None,
) -> Searcher:
    """Open the index directory or FAISS file `path`. `encoder` defaults to the index's."""
    directory, file = (path, path / INDEX_FILE) if path.is_dir() else (path.parent, path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path, or run rollscope index.")
    manifest = IndexManifest.read_from(directory) if file.name == INDEX_FILE else None
    if manifest and not file.exists():
        raise InputError(
            f"The index in {directory} is incomplete. Run its rollscope index command again."
        )
    index = VectorIndex(file, nprobe)
    if manifest and corpus_path is None:
        corpus, corpus_hash = Corpus(directory), manifest.corpus_hash
    else:
        corpus, corpus_hash = open_cached_corpus(corpus_path or _find_corpus_file(path))
    if len(corpus) != index.rows:
        raise InputError(
            f"{file} has {index.rows:,} vectors, but the corpus has {len(corpus):,} passages. "
            "Name the corpus that the index was built from."
        )
    if not isinstance(encoder, TextEncoder):
        name = encoder or (manifest.encoder if manifest else _infer_encoder_name(index, file))
        encoder = TextEncoder(name, device, manifest.max_tokens if manifest else None)
    _check_encoder(encoder, index, manifest, file)
    kind = manifest.factory if manifest else f"prebuilt {_hash_file_prefix(file)}"
    kind = f"{kind}, nprobe {index.nprobe}" if index.nprobe else kind
    name = manifest.encoder if manifest else encoder.name
    return Searcher(encoder, index, corpus, f"corpus {str(corpus_hash)[:16]}, {name}, {kind}")


def _find_corpus_file(path: Path) -> Path:
    for name in (ROWS_FILE, ARRAY_FILE):
        if (path / name).is_file():
            return path / name
    raise InputError(
        f"{path} holds vectors but no passages. Name their file with --corpus, or with "
        "retrieval.corpus in a run."
    )


def _infer_encoder_name(index: VectorIndex, file: Path) -> str:
    if size := _E5_BY_DIMENSION.get(index.dimension):
        return f"intfloat/e5-{size}-v2"
    raise InputError(
        f"{file} has vectors of dimension {index.dimension}, which matches no E5 model. "
        "Name its encoder with --encoder, or with retrieval.encoder in a run."
    )


def _check_encoder(
    encoder: TextEncoder, index: VectorIndex, manifest: IndexManifest | None, file: Path
) -> None:
    if manifest and not encoder.matches_probe(manifest.probe):
        raise InputError(
            f"{file} was built with {manifest.encoder}, and {encoder.name} now gives other "
            "vectors. Use the encoder that built it, or index the corpus again."
        )
    if encoder.dimension != index.dimension:
        raise InputError(
            f"{file} has vectors of dimension {index.dimension}, but {encoder.name} "
            f"produces {encoder.dimension}. Use the encoder that built it; Search-R1's "
            "and RAGEN's is intfloat/e5-base-v2."
        )


def _hash_file_prefix(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.sha256(stream.read(2**20)).hexdigest()[:8]


@dataclass(frozen=True)
class GpuAllocation:
    index_on_gpu: bool
    encoder_bytes: int
    note: str


def allocate_gpu_memory(searcher: Searcher, index_on: str, limit_mb: int | None) -> str:
    """Apply `limit_mb`, move the index as `index_on` requests, and return a status message."""
    ordinal = get_gpu_ordinal(searcher.encoder.device)
    free, total = torch.cuda.mem_get_info(ordinal)
    weights = torch.cuda.memory_reserved(ordinal)
    budget = min(free + weights, limit_mb * _MIB if limit_mb else total)
    allocation = divide_gpu_budget(
        budget, weights, searcher.index.estimate_gpu_bytes(), index_on, has_gpu_support()
    )
    if allocation.index_on_gpu:
        try:
            searcher.index.move_to_gpu(ordinal)
        except InputError as error:
            if index_on == "gpu":
                raise
            allocation = GpuAllocation(False, budget, f"The index stays on the CPU. {error}")
    torch.cuda.set_per_process_memory_fraction(allocation.encoder_bytes / total, ordinal)
    return allocation.note


def divide_gpu_budget(
    budget: int, weights: int, index: int, index_on: str, faiss_gpu: bool
) -> GpuAllocation:
    """Divide `budget` bytes. FAISS has no memory cap, so the index moves only if it fits."""
    if budget < weights + _ACTIVATION_BYTES // 8:
        raise InputError(
            f"The encoder's weights take {weights // _MIB:,} MiB, which leaves too "
            f"little of {budget // _MIB:,} MiB. Raise --gpu-memory-mb, or use --device "
            "cpu."
        )
    if index_on == "cpu":
        return GpuAllocation(False, budget, "The index stays on the CPU.")
    available_bytes = budget - weights - _ACTIVATION_BYTES
    if faiss_gpu and index <= available_bytes:
        return GpuAllocation(
            True, budget - index, f"The index takes {index // _MIB:,} MiB of the GPU."
        )
    reason = "This FAISS has no GPU support. Install faiss-gpu in place of faiss-cpu."
    if faiss_gpu:
        reason = (
            f"It needs {index // _MIB:,} MiB and {max(available_bytes, 0) // _MIB:,} "
            "are left. Raise --gpu-memory-mb, or compress it with rollscope index "
            "--factory."
        )
    if index_on == "gpu":
        raise InputError(f"The index cannot go on the GPU. {reason}")
    return GpuAllocation(False, budget, f"The index stays on the CPU. {reason}")
