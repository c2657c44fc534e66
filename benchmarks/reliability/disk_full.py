"""A disk that fills up at different points of a run, and is then enlarged."""

import functools
import resource
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.reliability.harness import TrainerProcess, TrialEnvironment, check_invariant
from rollscope import run_directory
from store import Run
from store.read import connection

_LARGE_DISK_BYTES = 2**28


def fill_disk(bench: TrialEnvironment, count: int, mount: bool = True) -> str:
    """Fill a tmpfs, or use a file size limit if this user cannot mount one."""
    with _mount_tmpfs(bench.root / "disk", mount) as resize:
        # Checkpoints alone fill the disk, or the largest of their files passes the limit.
        weights = [file.stat().st_size for file in bench.reference.rglob("*.safetensors")]
        max_bytes, opened = (sum(weights) if resize else max(weights)), 0
        for index in range(count):
            size, path = max_bytes * (index + 1) // (count + 1), bench.root / "disk" / "run"
            if resize:
                resize(size)
            prepare = functools.partial(_prepare_trainer, index % 2 == 1, None if resize else size)
            trainer = TrainerProcess(bench.build_arguments(path), prepare)
            code, output = trainer.wait(), trainer.read_output()
            check_invariant(
                code in (1, 2) and "Traceback" not in output, f"Exit {code}, after: {output}"
            )
            check_invariant(
                "disk is full" in output.splitlines()[-1], f"The cause is not named: {output}"
            )
            if started := run_directory.is_run(path):
                bench.check_intact(path, trainer.read_commits())
                opened += Run(path).info().last_step >= len(trainer.read_commits())
            if resize:
                resize(_LARGE_DISK_BYTES)
            TrainerProcess(
                ["--resume", path] if started else bench.build_arguments(path)
            ).check_success()
            bench.check_finished(path)
            shutil.rmtree(path)
        kind = "tmpfs sizes" if resize else "file size limits"
    return (
        f"{count} {kind}. Each trainer named the cause; the {opened} that had made a store opened "
        "on the full disk with every committed step. Given room, all ended bit for bit"
    )


def _prepare_trainer(write_directly: bool, file_bytes: int | None) -> None:
    if write_directly:
        connection.COPY_LIMIT_BYTES = 0
    if file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))


@contextmanager
def _mount_tmpfs(mount_point: Path, should_mount: bool) -> Iterator[Callable[[int], object] | None]:
    """Yield a function that resizes the mounted tmpfs, or None if none is mounted."""
    mount_point.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={_LARGE_DISK_BYTES}", "tmpfs", str(mount_point)]
    if not should_mount or subprocess.run(mount, capture_output=True).returncode:
        yield None
        return
    try:
        yield lambda size: subprocess.run(
            ["mount", "-o", f"remount,size={size}", mount_point], check=True
        )
    finally:
        subprocess.run(["umount", "--lazy", mount_point], check=True)
