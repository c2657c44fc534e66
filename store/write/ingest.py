"""Creating `run.duckdb`, and ingesting spool commits into it."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import duckdb
from filelock import FileLock, Timeout

from rollscope import run_directory
from rollscope.atomic_write import rename_durably
from rollscope.errors import as_os_error
from rollscope.schema import FORMAT_VERSION, TABLES
from rollscope.spool import commit_files, heartbeat
from store import migrations
from store.read import commits, connection, liveness
from store.schema import validation
from store.schema.views import generate_create_statements, quote_literal
from store.write.network import is_on_network

# DuckDB clients from 1.2 on can open this format. Small blocks keep a short run's file small.
_STORAGE_VERSION = "v1.2.0"
_BLOCK_BYTES, _SMALLEST_BLOCK_BYTES = 65536, 16384
_TRANSACTION_FILES, _TRANSACTION_BYTES = 64, 64 * 2**20
_COPY_AT_FRACTION, _COPY_AT_FILES = 1 / 8, 256
"""A large store on a network is copied once its spool reaches this size fraction or file count."""
_MEMORY_LIMIT = "384MB"
_TEMPORARY_NAME = f"{run_directory.STORE}.partial"


def compact_store(run: Path) -> None:
    """Rewrite the store of the finished `run` at its minimum size."""
    store = quote_literal(str(run.absolute() / run_directory.STORE))
    with connection.get_thread_lock(run), _create_store(run, _SMALLEST_BLOCK_BYTES) as db:
        db.execute(f"ATTACH {store} AS old (TYPE duckdb, READ_ONLY)")
        missing_tables = validation.validate_store(db, "old", run).missing_tables
        for name in (name for name in TABLES if name not in missing_tables):
            db.execute(f'INSERT INTO store.raw."{name}" BY NAME FROM old.raw."{name}"')


@contextmanager
def _create_store(run: Path, block_bytes: int) -> Iterator[connection.Connection]:
    options = f"STORAGE_VERSION '{_STORAGE_VERSION}', BLOCK_SIZE {block_bytes}"
    with _use_temporary_store(run) as temporary_store:
        with _connect_for_writing(run) as db:
            _attach_store(db, temporary_store, options)
            db.execute("BEGIN")
            db.execute(";".join(generate_create_statements()))
            yield db
            db.execute("COMMIT; CHECKPOINT store")
        _publish_store(temporary_store, run)


def ingest_pending(run: Path) -> bool:
    """Insert the pending commits into run.duckdb. Returns False at once if it is locked."""
    if not commit_files.list_pending(run):
        if (run / run_directory.REPLACED).exists() and not _is_growing(run):
            shutil.rmtree(run / run_directory.REPLACED, ignore_errors=True)
        return True
    thread_lock = connection.get_thread_lock(run)
    if not thread_lock.acquire(blocking=False):
        return False
    try:
        with FileLock(run / run_directory.INGEST_LOCK, timeout=0):
            _ingest_spool(run)
    except (Timeout, BlockingIOError):
        return False
    finally:
        thread_lock.release()
    return True


def _ingest_spool(run: Path) -> None:
    files, store = commit_files.list_pending(run), run / run_directory.STORE
    if not files:  # Another process ingested them first.
        return
    shutil.rmtree(
        run / run_directory.OVERFLOW, ignore_errors=True
    )  # Left by a process that was killed.
    if not store.exists():  # The store is published atomically, with its header.
        with _create_store(run, _BLOCK_BYTES) as db:
            _insert_commits(db, files[:1])
        files.pop(0).unlink()
        if not files:
            return
    is_small = (
        store.stat().st_size <= connection.COPY_LIMIT_BYTES and not _get_wal_path(store).exists()
    )
    if is_on_network(run):
        _ingest_over_network(run, files)
        return
    if is_small or not _duckdb_can_write(run):
        _ingest_through_copy(run, files)
    else:
        # In place, so that no space for a copy is needed.
        _apply_commits(store, files, on_commit=Path.unlink)
    for path in files:
        path.unlink(missing_ok=True)


def _ingest_over_network(run: Path, files: list[Path]) -> None:
    """Ingest `files` through a copy, at intervals that keep total copy cost linear in run size."""
    store = run / run_directory.STORE
    replaced_path = run / run_directory.REPLACED
    is_growing = _is_growing(run)
    size, spool_bytes = store.stat().st_size, sum(path.stat().st_size for path in files)
    is_due = spool_bytes >= size * _COPY_AT_FRACTION or len(files) >= _COPY_AT_FILES
    if is_growing and size > connection.COPY_LIMIT_BYTES and not is_due:
        return
    # Left by an in-place write. It must not be applied to the new file.
    if _get_wal_path(store).exists():
        _apply_commits(store, [])
    # NFS keeps a deleted file readable only on the host that deleted it. Hard links keep the old
    # files until the next ingest, so that queries on other hosts can finish.
    shutil.rmtree(replaced_path, ignore_errors=True)
    if is_growing:
        with suppress(OSError):  # Some file systems have no hard links.
            replaced_path.mkdir()
            for path in (store, *files):
                os.link(path, replaced_path / path.name)
    _ingest_through_copy(run, files)
    for path in files:
        path.unlink(missing_ok=True)


def _is_growing(run: Path) -> bool:
    live_heartbeat = liveness.read_live_heartbeat(run)
    return live_heartbeat is not None and live_heartbeat.phase != heartbeat.CLOSING


def _ingest_through_copy(run: Path, files: list[Path]) -> None:
    """Ingest `files` into a copy and rename it, so readers and writer never block each other."""
    store = run / run_directory.STORE
    with _hold_shared_lock(store):
        mtime_ns = store.stat().st_mtime_ns
    with _use_temporary_store(run) as temporary_store:
        shutil.copy(store, temporary_store)
        _apply_commits(temporary_store, files)
        with _hold_shared_lock(store):
            if store.stat().st_mtime_ns != mtime_ns or _get_wal_path(store).exists():
                raise BlockingIOError("The store was modified during the ingest.")
            _publish_store(temporary_store, run)


@contextmanager
def _hold_shared_lock(store: Path) -> Iterator[None]:
    """Take the shared lock that a read-only DuckDB connection takes."""
    with store.open("rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except PermissionError as error:  # POSIX allows either error for a held lock.
            raise BlockingIOError(*error.args) from error
        yield


def _apply_commits(
    store: Path, files: list[Path], on_commit: Callable[[Path], None] = lambda _: None
) -> None:
    with _connect_for_writing(store.parent) as db:
        _attach_store(db, store, "TYPE duckdb")
        layout = validation.validate_store(db, "store", store.parent)
        if layout.format_version < FORMAT_VERSION:
            migrations.extend_schema(db, layout.missing_tables)
        ingested_names = connection.find_ingested_commits(
            db, "store", [path.stem for path in files]
        )
        for batch in _split_into_transactions(
            [path for path in files if path.stem not in ingested_names]
        ):
            db.execute("BEGIN")
            _insert_commits(db, batch)
            db.execute("COMMIT")
            for path in batch:
                on_commit(path)
        if layout.format_version < FORMAT_VERSION:  # Last, since the commits may be old too.
            migrations.migrate_store(db, layout.format_version)
        db.execute("CHECKPOINT store")


def _attach_store(db: connection.Connection, store: Path, options: str) -> None:
    db.execute(f"ATTACH {quote_literal(str(store.absolute()))} AS store ({options}); USE store")


def _duckdb_can_write(run: Path) -> bool:
    """DuckDB parses `?` in a path as a URL query, and then writes its WAL to a wrong directory."""
    return "?" not in str(run.resolve())


@contextmanager
def _connect_for_writing(run: Path) -> Iterator[connection.Connection]:
    overflow = quote_literal(str(run.absolute() / run_directory.OVERFLOW))
    try:
        with connection.connect_in_memory(threads=1) as db:
            # By default, DuckDB buffers written data in up to 80% of the machine's memory.
            db.execute(f"SET memory_limit = '{_MEMORY_LIMIT}'; SET temp_directory = {overflow}")
            yield db
    except duckdb.Error as error:
        if connection.is_lock_error(error):
            raise BlockingIOError(str(error)) from error
        raise as_os_error(error, f"Cannot write to {run / run_directory.STORE}: {error}") from error


def _split_into_transactions(files: list[Path]) -> Iterator[list[Path]]:
    batch, size = [], 0
    for path in files:
        batch.append(path)
        size += path.stat().st_size
        if len(batch) == _TRANSACTION_FILES or size >= _TRANSACTION_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _insert_commits(db: connection.Connection, files: list[Path]) -> None:
    rows = commits.register_commits(
        db, {path.stem: commits.read_commit(path) for path in files}, "incoming"
    )
    if "dataset_rows" in rows:  # A resumed writer does not know which rows are stored.
        rows["dataset_rows"] = commits.select_new_dataset_rows(
            rows["dataset_rows"], "FROM raw.dataset_rows"
        )
    for name, query in rows.items():
        db.execute(f'INSERT INTO raw."{name}" BY NAME {query}')


@contextmanager
def _use_temporary_store(run: Path) -> Iterator[Path]:
    """Yield a temporary path for the next store, and delete it on exit to free the space."""
    partial = run.absolute() / _TEMPORARY_NAME

    def delete_files() -> None:
        partial.unlink(missing_ok=True)
        _get_wal_path(partial).unlink(missing_ok=True)

    delete_files()
    with ExitStack() as stack:
        stack.callback(delete_files)
        if _duckdb_can_write(run):
            yield partial
        else:
            yield Path(stack.enter_context(tempfile.TemporaryDirectory()), _TEMPORARY_NAME)


def _publish_store(temporary_store: Path, run: Path) -> None:
    partial, store = run.absolute() / _TEMPORARY_NAME, run / run_directory.STORE
    if temporary_store != partial:
        shutil.move(temporary_store, partial)
    with suppress(OSError):  # The store may not exist yet, and only root can change the owner.
        os.chown(partial, store.stat().st_uid, store.stat().st_gid)
    rename_durably(partial, store)


def _get_wal_path(store: Path) -> Path:
    return store.with_name(store.name + ".wal")
