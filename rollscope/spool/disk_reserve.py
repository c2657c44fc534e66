"""Disk space that is held back, so that a run on a full disk can record its gaps and its end."""

import contextlib
import os
from pathlib import Path

from rollscope import run_directory

_RESERVE_BYTES = 2**18


def reserve_disk_space(path: Path) -> bool:
    """Create the reserve file `path`, and return whether the disk had room for it."""
    try:
        path.write_bytes(os.urandom(_RESERVE_BYTES))  # A file system may compress zeros.
    except OSError:
        release_disk_space(path)
        return False
    return True


def release_disk_space(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def has_disk_space(run: Path) -> bool:
    """Test by writing, since the free space that the file system reports ignores quotas."""
    probe = run / f"{run_directory.DISK_RESERVE}.probe"
    try:
        return reserve_disk_space(probe)
    finally:
        release_disk_space(probe)
