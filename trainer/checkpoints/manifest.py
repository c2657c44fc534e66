"""A checkpoint directory: safetensors files, and a JSON manifest with their checksums."""

import json
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollscope import InputError, run_directory
from rollscope.atomic_write import rename_durably, sync_to_disk
from rollscope.records import SavedCheckpoint
from store import Run

FORMAT_VERSION = 1
MANIFEST = run_directory.MANIFEST
PIN_FILE = "PINNED"
"""A file whose presence protects the checkpoint from retention."""


def get_checkpoint_path(run: Path, step: int) -> Path:
    return run / run_directory.CHECKPOINTS / f"step-{step:06d}"


@contextmanager
def stage_directory(destination: Path) -> Iterator[Path]:
    """Yield a staging directory, which atomically becomes `destination` on success."""
    staging_directory = destination.with_name("partial")
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        for file in staging_directory.iterdir():
            sync_to_disk(file)
        shutil.rmtree(destination, ignore_errors=True)  # Left by a step that was superseded.
        rename_durably(staging_directory, destination)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def write_manifest(staging_directory: Path, contents: dict[str, Any]) -> None:
    files = {file.name: _compute_crc32(file) for file in sorted(staging_directory.iterdir())}
    manifest = {"format_version": FORMAT_VERSION, **contents, "files": files}
    (staging_directory / MANIFEST).write_text(json.dumps(manifest, indent=1))


def read_manifest(path: Path) -> dict[str, Any]:
    return json.loads((path / MANIFEST).read_text())


def describe_checkpoint(path: Path, reason: str) -> SavedCheckpoint:
    size = sum(file.stat().st_size for file in path.iterdir())
    return SavedCheckpoint(f"{run_directory.CHECKPOINTS}/{path.name}", size, reason)


def copy_checkpoint(source: Path, run: Path, step: int) -> SavedCheckpoint:
    with stage_directory(get_checkpoint_path(run, step)) as staging_directory:
        for name in (MANIFEST, *read_manifest(source)["files"]):
            shutil.copyfile(source / Path(name).name, staging_directory / Path(name).name)
    return describe_checkpoint(get_checkpoint_path(run, step), "fork")


def find_valid_checkpoint(run: Run, max_step: int | None) -> tuple[int, Path | None, list[str]]:
    """Return the last valid checkpoint's step and path, and warnings for later corrupt ones.

    If there is none, the step is 0: the initial model, which needs no files.
    """
    warnings = []
    for step, path in reversed(run.checkpoints().items()):
        if max_step is None or step <= max_step:
            if not (integrity_error := find_integrity_error(path)):
                return step, path, warnings
            warnings.append(
                f"Checkpoint {step} is damaged ({integrity_error}), so an earlier one is used."
            )
    return 0, None, warnings


def find_integrity_error(path: Path) -> str | None:
    """Return the integrity error of the checkpoint at `path`, or None if it is valid."""
    try:
        manifest = read_manifest(path)
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has checkpoint format {manifest['format_version']}, and this release "
                f"reads up to {FORMAT_VERSION}. Upgrade Rollscope."
            )
        for name, checksum in manifest["files"].items():
            if _compute_crc32(path / Path(name).name) != checksum:
                return f"{name} fails its checksum"
    except (OSError, ValueError, KeyError, TypeError) as error:
        return str(error)
    return None


def _compute_crc32(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum
