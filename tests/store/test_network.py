"""Stores on a network file system are never written in place."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from rollscope import InputError, run_directory
from rollscope.spool import commit_files
from store import Run
from store.read import connection
from store.write import ingest, network
from tests.records import make_step, start_run


@pytest.fixture
def on_network(monkeypatch):
    """And every store counts as large."""
    monkeypatch.setenv(network.OVERRIDE_VARIABLE, "1")
    monkeypatch.setattr(connection, "COPY_LIMIT_BYTES", 0)


@pytest.mark.parametrize(
    ("mount_point", "expected"),
    [("/nas/runs/a", True), ("/nas/scratch/a", False), ("/nasty/a", False), ("/fsx/a", True)],
)
def test_nearest_mount_determines_filesystem_type(monkeypatch, mount_point, expected):
    mounts = [("/", "ext4"), ("/nas", "autofs"), ("/nas", "nfs4"), ("/nas/scratch", "xfs")]
    partitions = [SimpleNamespace(mountpoint=m, fstype=t) for m, t in [*mounts, ("/fsx", "lustre")]]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: partitions)
    assert network.is_on_network(Path(mount_point)) == expected
    monkeypatch.setenv(network.OVERRIDE_VARIABLE, "yes")
    with pytest.raises(InputError, match="1 or 0"):
        network.is_on_network(Path(mount_point))


def test_large_store_is_replaced_rarely_and_complete_at_the_end(tmp_path, monkeypatch, on_network):
    monkeypatch.setattr(ingest, "_COPY_AT_FILES", 3)
    monkeypatch.setattr(ingest, "_COPY_AT_FRACTION", 1)
    run, store = tmp_path / "run", tmp_path / "run" / run_directory.STORE
    with (
        start_run(run) as writer,
        connection.get_thread_lock(run),
    ):  # Keeps the writer's own thread out.
        first, content, waiting = store.stat().st_ino, store.read_bytes(), []
        for step in (1, 2, 3, 4):
            writer.commit_steps(make_step(step))
            ingest.ingest_pending(run)
            waiting.append(len(commit_files.list_pending(run)))
        assert waiting == [1, 2, 0, 1]
        assert Run(run).info().last_step == 4
        # What a reader on another host has open is still there, and unchanged.
        old = run / run_directory.REPLACED / run_directory.STORE
        assert (old.stat().st_ino, old.read_bytes()) == (first, content)
        assert len(list(old.parent.iterdir())) == 4
    assert commit_files.list_pending(run) == [] and not old.parent.exists()
    assert len(Run(run).rows("FROM steps")) == 4


def test_spool_above_the_size_fraction_is_ingested(tmp_path, monkeypatch, on_network):
    monkeypatch.setattr(ingest, "_COPY_AT_FRACTION", 1e-6)
    with start_run(tmp_path / "run") as writer, connection.get_thread_lock(writer.path):
        writer.commit_steps(make_step(1))
        assert ingest.ingest_pending(writer.path) and commit_files.list_pending(writer.path) == []
