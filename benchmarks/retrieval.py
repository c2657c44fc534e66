"""The retrieval server under concurrent load, and the recall of compressed indexes."""

import argparse
import math
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from benchmarks.retrieval_load import (
    ROLLSCOPE,
    BurstResult,
    ServerProcess,
    send_burst,
    start_server,
)
from rollscope import InputError
from trainer.datafiles import DatasetRow, load_rows
from trainer.retrieval import Passage
from trainer.retrieval.corpus import (
    INDEX_FILE,
    MANIFEST,
    OFFSETS_FILE,
    ROWS_FILE,
    IndexManifest,
    write_corpus,
)
from trainer.retrieval.searcher import Searcher, open_searcher
from trainer.retrieval.vectors import (
    FlatIndexFile,
    VectorIndex,
    build_compressed_index,
    get_default_train_rows,
)

TOP_K = 5
BASELINE, BATCHED = "Flat, one query at a time", "Flat, batched"
_BASELINE_STRIDE = 5


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(cells) + " |", flush=True)
    print()


def get_ivf_factory(rows: int, codes: str) -> str:
    return f"IVF{2 ** round(math.log2(rows) / 2)},{codes}"


def copy_with_compression(flat: Path, dimension: int, factory: str, out: Path) -> Path:
    """Build an index of type `factory` in `out`, over the corpus of the flat index."""
    out.mkdir()
    for name in (ROWS_FILE, OFFSETS_FILE):
        (out / name).symlink_to((flat / name).absolute())
    manifest = IndexManifest.model_validate_json((flat / MANIFEST).read_bytes())
    manifest.model_copy(update={"factory": factory}).write_to(out)
    train_rows = get_default_train_rows(factory, dimension)
    build_compressed_index(
        FlatIndexFile(flat / INDEX_FILE, dimension),
        factory,
        train_rows,
        out / INDEX_FILE,
        lambda _: None,
    )
    return out


def build_synthetic_index(real: Path, dimension: int, rows: int, out: Path) -> Path:
    """Build an index of real vectors plus noise, so that IVF lists are unevenly filled."""
    out.mkdir()
    shutil.copy(real / MANIFEST, out)
    write_corpus(({"id": str(n), "contents": f"Passage {n}"} for n in range(rows)), out)
    centers = FlatIndexFile(real / INDEX_FILE, dimension).sample_vectors(100_000)
    random = np.random.default_rng(0)
    flat = FlatIndexFile(out / INDEX_FILE, dimension)
    flat.write_header(rows)
    for start in range(0, rows, 20_000):
        vectors = centers[random.integers(len(centers), size=min(20_000, rows - start))]
        vectors += random.standard_normal(vectors.shape, np.float32) * centers.std(axis=0)
        flat.append_vectors(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    return out


def report_recall(
    engine: Searcher, real: Path, questions: list[DatasetRow], codes: list[str], work: Path
) -> None:
    vectors = engine.encoder.encode_queries([str(row.prompt) for row in questions])
    corpus = engine.corpus
    titles = [Passage.from_contents("", corpus[n]["contents"]).title for n in range(len(corpus))]

    def search_ids(index: VectorIndex) -> list[set[int]]:
        return [{number for number, _ in hits} for hits in index.search_vectors(vectors, TOP_K)]

    exact = search_ids(engine.index)

    def measure_recall(name: str, nprobe: str, index: VectorIndex) -> list[str]:
        hits = search_ids(index)
        overlap = fmean(len(a & b) / len(b) for a, b in zip(hits, exact, strict=True))
        gold = fmean(
            title in {titles[number] for number in numbers}
            for row, numbers in zip(questions, hits, strict=True)
            for title in row.fields.get("gold_titles", ())
        )
        return [name, nprobe, f"{overlap:.3f}", f"{gold:.3f}"]

    lines = [measure_recall("Flat", "", engine.index)]
    for factory in (get_ivf_factory(len(corpus), code) for code in codes):
        directory = copy_with_compression(
            real, engine.index.dimension, factory, work / f"real-{factory}"
        )
        lines += [
            measure_recall(factory, str(n), VectorIndex(directory / INDEX_FILE, n)) for n in (4, 32)
        ]
    print(f"{len(questions):,} questions over {len(corpus):,} passages, top {TOP_K}:\n")
    print_table(["Index", "nprobe", "Recall against exact", "Gold passages found"], lines)


def report_load(
    directories: dict[str, Path], workloads: dict[str, list[str]], options: argparse.Namespace
) -> None:
    with ExitStack() as stack:
        servers = {}
        for name, directory in directories.items():
            serial = ["--max-batch=1"] if name == BASELINE else []
            servers[name] = stack.enter_context(start_server(directory, "--cache-size=0", *serial))
            # Loads the index into memory.
            send_burst(servers[name], [f"warm-up {n}" for n in range(8)], TOP_K)
        threads = f"{torch.get_num_threads()} thread(s) on {os.cpu_count()} cores"
        print(f"\n{options.vectors:,} synthetic vectors, cache off, {threads}.\n")
        for kind, queries in workloads.items():
            _compare_servers(servers, kind, queries, options.rounds)
        lines = [
            [name, *_measure_memory(servers[name], directory)]
            for name, directory in directories.items()
        ]
        print_table(["Server", "Index MB", "Resident MB", "Of that, private"], lines)


def _compare_servers(
    servers: dict[str, ServerProcess], kind: str, queries: list[str], rounds: int
) -> None:
    bursts: dict[str, list[BurstResult]] = {name: [] for name in servers}
    loads, match_count = [], 0
    for number in range(rounds):  # Interleaved, so that machine drift affects all equally.
        # The baseline's throughput does not depend on its queue length.
        subset = slice(number % _BASELINE_STRIDE, None, _BASELINE_STRIDE)
        for name, server in servers.items():
            bursts[name].append(
                send_burst(server, queries[subset] if name == BASELINE else queries, TOP_K)
            )
            loads.append(os.getloadavg()[0])
        baseline_answers = bursts[BASELINE][-1].answers
        batched_answers = bursts[BATCHED][-1].answers[subset]
        match_count += sum(a == b for a, b in zip(baseline_answers, batched_answers, strict=True))
    print(
        f"{len(queries):,} {kind} at once, load average {min(loads):.1f} to {max(loads):.1f}. "
        f"Batching left {match_count:,} of the baseline's answers as they were.\n"
    )
    header = ["Server", "Requests", "Lost", "Requests/s", "Ratio", "By round", "By CPU time"]
    print_table(
        header, ([name, *_summarize_throughput(bursts[name], bursts[BASELINE])] for name in servers)
    )


def _summarize_throughput(bursts: list[BurstResult], baseline: list[BurstResult]) -> list[str]:
    def compute_rate(samples: list[BurstResult], clock: str = "seconds") -> float:
        answer_count = sum(answer is not None for sample in samples for answer in sample.answers)
        return answer_count / sum(getattr(sample, clock) for sample in samples)

    answers = [answer for sample in bursts for answer in sample.answers]
    cpu_rate = compute_rate(bursts, "server_cpu_seconds")
    baseline_cpu_rate = compute_rate(baseline, "server_cpu_seconds")
    rounds = [compute_rate([a]) / compute_rate([b]) for a, b in zip(bursts, baseline, strict=True)]
    return [
        f"{len(answers):,}",
        str(answers.count(None)),
        f"{compute_rate(bursts):.1f}",
        f"{compute_rate(bursts) / compute_rate(baseline):.1f}",
        ", ".join(f"{ratio:.1f}" for ratio in rounds),
        f"{cpu_rate / baseline_cpu_rate:.1f}",
    ]


def _measure_memory(server: ServerProcess, directory: Path) -> list[str]:
    memory = server.process.memory_info()
    sizes = (
        (directory / INDEX_FILE).stat().st_size,
        memory.rss,
        memory.rss - getattr(memory, "shared", 0),
    )
    return [f"{size / 1e6:,.0f}" for size in sizes]


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.retrieval", description=__doc__)
    parser.add_argument("questions", help="HotpotQA rows with `question` and `gold_titles`")
    parser.add_argument(
        "passages", type=Path, help="their corpus, or the directory of its flat index"
    )
    parser.add_argument("--vectors", type=int, default=1_000_000)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--codes", nargs="+", default=["SQ8", "PQ96"], help="IVF codes, for recall")
    parser.add_argument("--served", nargs="+", default=["PQ96"], help="IVF codes, under load")
    return parser


def run_benchmark(options: argparse.Namespace, work: Path) -> None:
    questions = list(load_rows(options.questions, prompt_field="question"))
    texts = {
        "whole questions": [str(row.prompt) for row in questions],
        "titles": [title for row in questions for title in row.fields.get("gold_titles", ())],
    }
    workloads = {
        kind: list(dict.fromkeys(candidates))[: options.requests]
        for kind, candidates in texts.items()
    }
    if any(len(queries) < options.requests for queries in workloads.values()):
        raise InputError(
            f"Provide {options.requests:,} distinct questions, with their gold_titles."
        )
    real = options.passages
    if not real.is_dir():
        real = work / "real"
        if subprocess.call([*ROLLSCOPE, "index", str(options.passages), f"--out={real}"]):
            raise InputError(f"{options.passages} could not be indexed.")
    if (manifest := IndexManifest.read_from(real)) is None or manifest.factory != "Flat":
        raise InputError(f"{real} is not a complete flat index. Pass the corpus file instead.")
    engine = open_searcher(real)
    report_recall(engine, real, questions, options.codes, work)
    flat = build_synthetic_index(real, engine.index.dimension, options.vectors, work / "flat")
    directories = {BASELINE: flat, BATCHED: flat}
    for factory in (get_ivf_factory(options.vectors, code) for code in options.served):
        start = time.perf_counter()
        directories[f"{factory}, batched"] = copy_with_compression(
            flat, engine.index.dimension, factory, work / factory
        )
        print(f"{factory} took {time.perf_counter() - start:.0f} s to build.", flush=True)
    report_load(directories, workloads, options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="rollscope-retrieval-") as directory:
        try:
            run_benchmark(_build_parser().parse_args(), Path(directory))
        except InputError as error:
            _build_parser().exit(2, f"error: {error}\n")
