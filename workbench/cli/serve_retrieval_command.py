"""The `serve-retrieval` command."""

import secrets
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from rollscope import InputError
from rollscope_core import command_line
from trainer.config import require_train_extra
from trainer.web.addresses import LOOPBACK, format_url_host
from trainer.web.tokens import RETRIEVAL_VARIABLE, derive_local_token, get_server_token
from workbench.cli.options import DeviceOption


def main(
    index: Annotated[
        Path,
        typer.Argument(
            metavar="INDEX",
            help="A directory written by rollscope index, RAGEN's data directory, or a FAISS file.",
        ),
    ],
    corpus: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="For a FAISS file: its passages, in index order."),
    ] = None,
    encoder: Annotated[
        str | None,
        typer.Option(
            help=(
                "A sentence-transformers model [default: the index's, or the E5 model of the "
                "same dimension]."
            )
        ),
    ] = None,
    address: Annotated[
        str,
        typer.Option(
            help=(
                "The address to listen on. A non-loopback address requires "
                "ROLLSCOPE_RETRIEVAL_TOKEN."
            )
        ),
    ] = LOOPBACK,
    port: command_line.ServerPort = 8000,
    device: DeviceOption = "cpu",
    gpu_memory_mb: Annotated[
        int | None,
        typer.Option(min=1, help="GPU memory limit for the encoder and the index together, in MB."),
    ] = None,
    index_on: Annotated[
        Literal["auto", "cpu", "gpu"],
        typer.Option(
            help=(
                "Where the index is stored. With a CUDA --device, auto uses the GPU if the index "
                "fits."
            )
        ),
    ] = "auto",
    nprobe: Annotated[
        int | None,
        typer.Option(min=1, help="Number of IVF lists to search [default: the index's setting]."),
    ] = None,
    top_k: Annotated[
        int,
        typer.Option(
            min=1, max=1000, help="Passages per query, for Search-R1 requests without topk."
        ),
    ] = 3,
    max_batch: Annotated[
        int, typer.Option(min=1, help="Maximum number of queries in a batch.")
    ] = 512,
    cache_size: Annotated[
        int, typer.Option(min=0, help="Number of query results to cache. 0 disables the cache.")
    ] = 50_000,
) -> None:
    """Serve a FAISS index over HTTP, with the Search-R1 and RAGEN protocols."""
    require_train_extra("Serving retrieval")
    path = index.expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path, or run rollscope index.")
    if {".csv", ".tsv", ".json", ".jsonl", ".parquet"} & set(path.suffixes):
        raise InputError(f"{path} is a corpus. Serve what rollscope index makes of it.")
    if device == "cpu" and (gpu_memory_mb or index_on == "gpu"):
        raise InputError("--gpu-memory-mb and --index-on gpu need a GPU. Add --device cuda.")
    token = get_server_token(RETRIEVAL_VARIABLE, address, "read the corpus")
    from trainer.web import server

    listener = server.reserve_port(address, port)

    from trainer.retrieval.searcher import allocate_gpu_memory, open_searcher
    from trainer.retrieval.service import QueryBatcher, RetrievalService

    searcher = open_searcher(path, corpus and corpus.expanduser(), encoder, device, nprobe)
    notes = [f"{len(searcher.corpus):,} passages: {searcher.fingerprint}."]
    if not token:
        port = listener.getsockname()[1]
        token = derive_local_token(port) or secrets.token_hex(16)
        url = f"http://rollscope:{token}@{format_url_host(address)}:{port}"
        notes.append(f"Your own trainer needs no token. Give other clients the URL {url}")
    if device != "cpu":
        notes.append(allocate_gpu_memory(searcher, index_on, gpu_memory_mb))
    print("\n".join(notes), file=sys.stderr)
    batcher = QueryBatcher(searcher.rank_passages, max_batch, cache_size)
    server.serve_app(RetrievalService(searcher, batcher, top_k, token).app, listener)
