"""Detection of network file systems, on which DuckDB advises against writing in place."""

import os
from pathlib import Path

import psutil

from rollscope import InputError

OVERRIDE_VARIABLE = "ROLLSCOPE_NETWORK_FILESYSTEM"
_NETWORK_FILESYSTEM_PREFIXES = (
    *("nfs", "cifs", "smb", "afpfs", "webdav", "afs", "9p", "virtiofs", "fuse"),
    *("lustre", "gpfs", "beegfs", "ceph", "glusterfs", "wekafs", "panfs"),
)
"""Prefixes of file system types. FUSE is included, since its backend is unknown."""


def is_on_network(run: Path) -> bool:
    if override := os.environ.get(OVERRIDE_VARIABLE):
        if override not in ("0", "1"):
            raise InputError(f"{OVERRIDE_VARIABLE} is {override!r}. Set it to 1 or 0, or unset it.")
        return override == "1"
    path = run.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    # Of two mounts at one path the later applies, as NFS does over autofs.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(_NETWORK_FILESYSTEM_PREFIXES)
