"""Fingerprints that detect an overwritten checkpoint of an external trainer.

A second run with the same output directory overwrites it under the same name, at the same size.
"""

import json
import zlib
from pathlib import Path

from rollscope import run_directory
from rollscope.atomic_write import write_atomically

_LARGEST_FILES, _BLOCKS, _BLOCK_BYTES = 4, 16, 4096
_STATE = "trainer_state.json"


def save_fingerprint(run: Path, step: int, checkpoint: Path) -> None:
    files = sorted(
        (f for f in checkpoint.rglob("*") if f.is_file()), key=lambda f: f.stat().st_size
    )
    sampled_files = [*files[-_LARGEST_FILES:], *(file for file in files if file.name == _STATE)]
    fingerprint = {
        str(file.relative_to(checkpoint)): _compute_sampled_checksum(file) for file in sampled_files
    }
    (run / run_directory.STAMPS).mkdir(exist_ok=True)
    with write_atomically(run / run_directory.STAMPS / f"{step}.json") as temporary:
        temporary.write_text(json.dumps(fingerprint))


def is_overwritten(run: Path, step: int, checkpoint: Path) -> bool:
    """Return whether `checkpoint` differs from its fingerprint at `step`.

    Deleted files are ignored.
    """
    try:
        fingerprint = json.loads((run / run_directory.STAMPS / f"{step}.json").read_bytes())
        files = ((file, str(file.relative_to(checkpoint))) for file in checkpoint.rglob("*"))
        return any(
            name in fingerprint and _compute_sampled_checksum(file) != fingerprint[name]
            for file, name in files
        )
    except (OSError, ValueError, TypeError):
        return False


def _compute_sampled_checksum(file: Path) -> int:
    """Return a checksum of a few blocks of `file`, since reading all of it may take minutes."""
    size, checksum = file.stat().st_size, 0
    with file.open("rb") as stream:
        for block in range(_BLOCKS):
            stream.seek(size * block // _BLOCKS)
            checksum = zlib.crc32(stream.read(_BLOCK_BYTES), checksum)
    return checksum
