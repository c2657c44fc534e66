"""Short-lived, sandboxed read connections over the union of a store and its spool."""

import errno
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import duckdb

from rollscope import run_directory
from rollscope.errors import InputError, StoreBusyError
from rollscope.schema import FORMAT_VERSION, TABLES
from store import migrations
from store.read import commits, liveness
from store.read.slice_views import SliceSelection
from store.schema import validation
from store.schema.views import VIEWS, generate_create_statements, quote_literal

Connection = duckdb.DuckDBPyConnection

COPY_LIMIT_BYTES = 64 * 2**20
"""Up to this size, copying a store costs no more than opening it, and avoids its lock."""
MEMORY_LIMIT = "1GB"
_LOCK_WAIT_SECONDS, _INGEST_WAIT_SECONDS = 5.0, 30.0
_CORRUPTION_ERRORS = (
    *(duckdb.IOException, duckdb.SerializationException),
    *(duckdb.FatalException, duckdb.InternalException),
)
_NO_EXTENSIONS = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}

_thread_locks: defaultdict[Path, threading.RLock] = defaultdict(threading.RLock)
_thread_locks_mutex = threading.Lock()


def get_thread_lock(run: Path) -> threading.RLock:
    """Return the lock that a thread holds while it has the store of `run` open.

    POSIX file locks belong to the process, and closing any descriptor of the file releases them
    all, so threads must be serialized.
    """
    with _thread_locks_mutex:
        return _thread_locks[run.resolve()]


def connect_in_memory(threads: int | None = None) -> Connection:
    config = _NO_EXTENSIONS | ({"threads": threads} if threads else {})
    return _configure_session(duckdb.connect(config=dict(config)))


def _configure_session(connection: Connection) -> Connection:
    """Disable replacement scans of Python variables, and the progress bar."""
    connection.execute("SET python_enable_replacements = false; SET enable_progress_bar = false")
    return connection


def _restrict_access(connection: Connection) -> None:
    """Limit memory, and deny access to every file that is not explicitly allowed."""
    connection.execute(
        f"SET memory_limit = '{MEMORY_LIMIT}'; SET temp_directory = '';"
        "SET enable_external_access = false"
    )


class SharedDatabase:
    """A DuckDB instance shared by many reads, since startup costs more than most queries.

    It can access only the stores of its runs. Its settings are not locked, so it must not run
    user-written SQL.
    """

    def __init__(self) -> None:
        self._runs: set[Path] = set()
        self._db: Connection | None = None
        self._lock = threading.RLock()
        self._temporary_directory = tempfile.TemporaryDirectory(
            prefix="rollscope-", ignore_cleanup_errors=True
        )
        self.copy_directory = self._temporary_directory.name

    def allow_runs(self, runs: Iterable[Path]) -> None:
        """Allow access to `runs`.

        Allowed paths are fixed at startup, so a new run restarts the instance.
        """
        with self._lock:
            if new_runs := {run.absolute() for run in runs} - self._runs:
                self._runs, self._db = self._runs | new_runs, None

    @contextmanager
    def open_cursor(self, runs: Sequence[Path], catalogs: list[str]) -> Iterator[Connection]:
        """Yield a cursor that can access `runs`, and detach `catalogs` on exit."""
        with self._lock:
            self.allow_runs(runs)
            self._db = instance = self._db or self._start_instance()
        try:
            with _configure_session(instance.cursor()) as db:
                yield db
        finally:
            try:
                with instance.cursor() as db:
                    db.execute(";".join(f"DETACH DATABASE IF EXISTS {name}" for name in catalogs))
            # A damaged store invalidated the instance. Dropping it releases the file.
            except duckdb.Error:
                self._db = None

    def _start_instance(self) -> Connection:
        db, names = connect_in_memory(), (run_directory.STORE, f"{run_directory.STORE}.wal")
        files = [str(run / name) for run in self._runs for name in names]
        db.execute("SET allowed_paths = ?", [files])
        db.execute("SET allowed_directories = ?", [[self.copy_directory]])
        _restrict_access(db)
        return db


@contextmanager
def connect_read_only(
    runs: Sequence[Path],
    shared: SharedDatabase | None = None,
    selection: SliceSelection | None = None,
) -> Iterator[Connection]:
    """Yield a connection to the public views of `runs`.

    With several runs, each view is their union with the added columns `run_id` and `run_name`.
    `selection` applies to a single run.
    """
    with ExitStack() as stack:
        for run in sorted({run.resolve() for run in runs}):
            stack.enter_context(get_thread_lock(run))
        keys = [uuid.uuid4().hex if shared else str(index) for index in range(len(runs))]
        names = [f"{kind}_{key}" for key in keys for kind in ("live", "stored")]
        db = stack.enter_context(shared.open_cursor(runs, names) if shared else connect_in_memory())
        copy_directory = shared.copy_directory if shared else None
        catalogs = [
            _attach_run(db, run, key, stack, copy_directory, alone=len(runs) == 1 and not selection)
            for run, key in zip(runs, keys, strict=True)
        ]
        if len(catalogs) == 1:
            db.execute(f"USE {catalogs[0]}")
            for name, query in (selection.build_views(catalogs[0]) if selection else {}).items():
                db.execute(f'CREATE TEMP VIEW "{name}" AS {query}')
        else:
            _create_union_views(db, catalogs, runs)
        if not shared:
            _restrict_access(db)
            db.execute("SET lock_configuration = true")
        yield db


def _attach_run(
    db: Connection, run: Path, key: str, stack: ExitStack, copy_directory: str | None, alone: bool
) -> str:
    """Attach a run's store and spool, and return the catalog that has its views."""
    if not run_directory.is_run(run):
        raise InputError(f"{run} has been moved or deleted. Open the run at its new path.")
    pending = commits.read_pending(run)
    stored_catalog = f"stored_{key}"
    live_catalog = f"live_{key}"
    try:
        if (run / run_directory.STORE).exists():
            _attach_file(db, run / run_directory.STORE, stored_catalog, stack, copy_directory)
            layout = validation.validate_store(db, stored_catalog, run)
            if pending:
                for name in find_ingested_commits(db, stored_catalog, list(pending)):
                    del pending[name]
        else:  # A recorder without DuckDB has written only the spool.
            db.execute(f"ATTACH ':memory:' AS {stored_catalog}; USE {stored_catalog}")
            db.execute(";".join([*generate_create_statements(), "USE memory"]))
            version = max(pending[run_directory.HEADER]["run"]["format_version"].to_pylist())
            layout = validation.StoreLayout(version, False, ())

        spool_queries = commits.register_commits(db, pending, f"spool_{key}") if pending else {}
        queries = _build_table_queries(stored_catalog, layout, spool_queries)
        if layout.has_standard_views and not pending and (alone or not queries):
            # Temporary views shadow the stored ones, and are faster to create than all views.
            for name in queries:
                view = VIEWS[name].build_query(f"{stored_catalog}.raw", queries)
                db.execute(f'CREATE TEMP VIEW "{name}" AS {view}')
            return stored_catalog

        statements = [f"ATTACH ':memory:' AS {live_catalog}", f"CREATE SCHEMA {live_catalog}.raw"]
        for name in TABLES:
            query = queries.get(name, f'FROM {stored_catalog}.raw."{name}"')
            statements.append(f'CREATE VIEW {live_catalog}.raw."{name}" AS {query}')
        for name, view in VIEWS.items():
            statements.append(
                f'CREATE VIEW {live_catalog}."{name}" AS {view.build_query(f"{live_catalog}.raw")}'
            )
        db.execute(";".join(statements))
    except duckdb.Error as error:
        raise build_corruption_error(run, error) from error
    return live_catalog


def _build_table_queries(
    catalog: str, layout: validation.StoreLayout, spooled: dict[str, str]
) -> dict[str, str]:
    """Return a query for each table whose current-format rows differ from those in `catalog`.

    `spooled` has a query for the pending rows of each table.
    """

    def select_rows(name: str) -> str:
        stored = f'FROM {catalog}.raw."{name}"'
        if name in layout.missing_tables:
            stored = migrations.build_empty_query(name)
        elif name in padded_tables:
            stored = f"{migrations.build_empty_query(name)} UNION ALL BY NAME {stored}"
        if (pending := spooled.get(name)) and name == "dataset_rows":
            pending = commits.select_new_dataset_rows(pending, stored)
        return f"{stored} UNION ALL BY NAME {pending}" if pending else stored

    padded_tables = migrations.ADDED_COLUMNS if layout.format_version < FORMAT_VERSION else ()
    names = (*layout.missing_tables, *padded_tables, *spooled)
    queries = {name: select_rows(name) for name in names}
    if layout.format_version == 1:
        queries |= migrations.build_upgrade_queries(select_rows)
    return queries


def _attach_file(
    db: Connection, path: Path, name: str, stack: ExitStack, copy_directory: str | None
) -> None:
    started = time.monotonic()
    while True:
        try:
            db.execute(
                f"ATTACH {quote_literal(str(path.absolute()))} AS {name} (TYPE duckdb, READ_ONLY)"
            )
            return
        except duckdb.Error as error:
            if not is_lock_error(error):
                raise
            if path.stat().st_size <= COPY_LIMIT_BYTES:
                directory = stack.enter_context(tempfile.TemporaryDirectory(dir=copy_directory))
                path = Path(shutil.copyfile(path, Path(directory, run_directory.STORE)))
            else:
                _wait_for_lock(path, error, time.monotonic() - started)


def is_lock_error(error: duckdb.Error) -> bool:
    return "lock" in str(error).lower().split()


def _wait_for_lock(path: Path, error: duckdb.Error, elapsed_seconds: float) -> None:
    """Sleep once, or raise `StoreBusyError` on timeout.

    An ingest's lock gets the longer timeout.
    """
    is_ingesting = liveness.is_ingesting(path.parent)
    if elapsed_seconds < (_INGEST_WAIT_SECONDS if is_ingesting else _LOCK_WAIT_SECONDS):
        time.sleep(0.1)
    elif is_ingesting:
        raise StoreBusyError(
            f"A large backlog of steps is being ingested into {path}. Try again in a minute."
        ) from error
    else:
        raise StoreBusyError(
            f"{path} is open for writing elsewhere. Close that connection, or reopen it "
            f"read-only (duckdb -readonly). Training is not affected. DuckDB says: {error}"
        ) from error


def build_corruption_error(run: Path, cause: object) -> InputError:
    file = run / run_directory.STORE
    if not os.access(file, os.R_OK):
        return InputError(f"No permission to read {file}. Ask its owner for access.")
    if os.strerror(errno.ESTALE) in str(cause):
        return StoreBusyError(f"Another host replaced {file} during this query. Try again.")
    first_line = str(cause).partition("\n")[0]
    return InputError(
        f"{file} is damaged or is not a Rollscope store ({first_line}). Restore it from a copy."
    )


def is_store_corrupt(connection: Connection, error: duckdb.Error) -> bool:
    """Return whether `error` is caused by a damaged store rather than by the query."""
    if isinstance(error, _CORRUPTION_ERRORS) or "Corrupt database" in str(error):
        return True
    try:
        for name, view in VIEWS.items():
            columns = ", ".join(f'"{column}"' for column in view.table.column_names)
            connection.execute(f'SELECT {columns} FROM "{name}" LIMIT 0')
    except (duckdb.CatalogException, duckdb.BinderException):
        return True
    return False


def find_ingested_commits(connection: Connection, catalog: str, names: list[str]) -> set[str]:
    """Return the spool file `names` that the store in `catalog` already contains."""
    query = f"SELECT name FROM {catalog}.raw.commits WHERE list_contains(?, name)"
    return {name for (name,) in connection.execute(query, [names]).fetchall()}


def _create_union_views(connection: Connection, catalogs: list[str], runs: Sequence[Path]) -> None:
    """Create views over all `catalogs`.

    `run_name` is the shortest unique suffix of a run's path.
    """
    paths = [Path(os.path.normpath(run.absolute())) for run in runs]
    names = [quote_literal(run_directory.get_unique_suffix(path, paths)) for path in paths]
    for view in VIEWS:
        selects = [
            f"SELECT {name} AS run_name, * FROM {catalog}.run r"
            if view == "run"
            else f'SELECT r.run_id, {name} AS run_name, t.* FROM {catalog}."{view}" t, '
            f"{catalog}.run r"
            for catalog, name in zip(catalogs, names, strict=True)
        ]
        connection.execute(f'CREATE VIEW "{view}" AS {" UNION ALL BY NAME ".join(selects)}')
