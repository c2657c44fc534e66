"""The `index` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from filelock import FileLock, Timeout

from rollscope import InputError
from rollscope.errors import is_disk_full
from rollscope_core import command_line
from trainer.config import require_train_extra
from trainer.config.rollout_settings import DEFAULT_ENCODER
from trainer.retrieval.corpus import INDEX_FILE, ROWS_FILE, Corpus, IndexManifest, read_corpus
from workbench.cli.options import DeviceOption


def main(
    corpus: Annotated[
        Path,
        typer.Argument(
            metavar="CORPUS",
            help=(
                "Passages as JSON Lines, a JSON array, CSV, TSV (each may be gzipped) or "
                "Parquet, with `contents`, or `text` and `title`. Or the directory of a Flat "
                "index, to compress it."
            ),
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new directory for the index.")],
    encoder: Annotated[
        str | None,
        typer.Option(help="A sentence-transformers model [default: intfloat/e5-small-v2]."),
    ] = None,
    factory: Annotated[
        str, typer.Option(help="A FAISS factory string, such as IVF4096,PQ48. Flat is exact.")
    ] = "Flat",
    train_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=(
                "Number of vectors to train the index on [default: 40 per IVF list, at least "
                "65,536]."
            ),
        ),
    ] = None,
    device: DeviceOption = "cpu",
    batch_size: Annotated[int, typer.Option(min=1, help="Passages per forward pass.")] = 32,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            min=8, help="Truncate each passage to this many tokens [default: the encoder's limit]."
        ),
    ] = None,
) -> None:
    """Embed a corpus into a FAISS index. If interrupted, the same command resumes."""
    require_train_extra("Indexing")
    source, target, embeddings_path = corpus.expanduser(), out.expanduser(), None
    factory = "Flat" if factory.lower() == "flat" else factory.replace(" ", "")
    if source_manifest := IndexManifest.read_from(source):
        if (
            source_manifest.factory != "Flat"
            or factory == "Flat"
            or not (source / INDEX_FILE).exists()
        ):
            raise InputError(
                f"{source} is an index already. Only a finished flat one can be the source of "
                f"another, with a --factory other than Flat. Or name {source / ROWS_FILE}."
            )
        source, embeddings_path = source / ROWS_FILE, source / INDEX_FILE
        encoder, max_tokens = encoder or source_manifest.encoder, source_manifest.max_tokens
    elif target_manifest := IndexManifest.read_from(target):
        max_tokens = max_tokens or target_manifest.max_tokens
    next(read_corpus(source))  # Report an invalid file before the slow imports.

    from trainer.retrieval.encoder import TextEncoder
    from trainer.retrieval.index_builder import (
        LOCK,
        IndexBuilder,
        check_output_directory,
        hash_file,
    )

    check_output_directory(target)
    model = TextEncoder(encoder or DEFAULT_ENCODER, device, max_tokens)
    if source_manifest and not model.matches_probe(source_manifest.probe):
        raise InputError(
            f"{corpus} was embedded with {source_manifest.encoder}. Leave out --encoder."
        )
    try:
        target.mkdir(parents=True, exist_ok=True)
        with FileLock(target / LOCK, timeout=0):
            build = IndexBuilder(target, model, factory, train_size, batch_size)
            build.build_index(read_corpus(source), hash_file(source), embeddings_path)
    except Timeout as error:
        raise InputError(f"Another process is building {target}. Wait for it.") from error
    except KeyboardInterrupt:
        print("Interrupted. The same command continues from here.", file=sys.stderr)
        raise
    except OSError as error:
        advice = "Free some space" if is_disk_full(error) else "Check the path and its permissions"
        command_line.print_error(f"{error}. {advice}, then run the command again.")
        raise typer.Exit(1 if is_disk_full(error) else 2) from error
    megabytes = (target / INDEX_FILE).stat().st_size / 1e6
    print(f"{target}: {len(Corpus(target)):,} passages, {factory} index of {megabytes:,.1f} MB.")
