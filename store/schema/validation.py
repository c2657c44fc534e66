"""Validation of untrusted stores, whose views, macros and triggers must never run."""

import contextlib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import duckdb

from rollscope import InputError, run_directory
from rollscope.schema import FORMAT_VERSION, TABLES
from store.migrations import ADDED_COLUMNS, ADDED_TABLES
from store.schema.views import generate_create_statements

Connection = duckdb.DuckDBPyConnection

_COMPUTED = re.compile(r"\b(?:GENERATED|DEFAULT|CHECK)\b", re.I)
_MAX_CACHED_LAYOUTS = 4096


class StoreLayout(NamedTuple):
    format_version: int
    has_standard_views: bool
    """If False, its tables must be read through views that the reader creates."""
    missing_tables: tuple[str, ...]
    """Tables that were added after the store was created."""


_layouts: dict[object, StoreLayout] = {}


def validate_store(db: Connection, catalog: str, run: Path) -> StoreLayout:
    """Return the layout of the store of `run`, which is attached as `catalog`.

    It raises `InputError` if the store contains code or has a newer format. The result is cached
    for each state of the file, since validation takes 30 ms.
    """
    state = _get_file_state(run)
    if (layout := _layouts.get(state)) is None:
        if cause := _find_code(db, catalog):
            raise InputError(
                f"{run / run_directory.STORE} holds code that Rollscope did not write ({cause}), "
                "so it is not opened. Remove that, or ask for an unmodified copy of the run."
            )
        version, views = _read_format_version(db, catalog, run), _list_views(db, catalog)
        replaced_views = ADDED_COLUMNS if version < FORMAT_VERSION else ()
        is_standard = all(
            views.get(key, sql) == sql or key[1] in replaced_views
            for key, sql in _get_standard_views().items()
        )
        tables = _list_catalog(db, "tables", "schema_name, table_name")
        missing = tuple(name for name in ADDED_TABLES if (catalog, "raw", name) not in tables)
        layout = StoreLayout(version, is_standard, missing)
        if len(_layouts) >= _MAX_CACHED_LAYOUTS:
            _layouts.clear()
        _layouts[state] = layout
    return layout


def _read_format_version(db: Connection, catalog: str, run: Path) -> int:
    ((version,),) = db.execute(f"SELECT max(format_version) FROM {catalog}.raw.run").fetchall()
    if version is None:
        raise InputError(f"{run / run_directory.STORE} describes no run. Restore it from a copy.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{run} has store format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade Rollscope to open it."
        )
    return version


def _find_code(db: Connection, catalog: str) -> str | None:
    functions = _list_catalog(db, "functions", "function_name")
    built_in = {name.lower() for database, name in functions if database == "system"}
    for database, name in functions:
        if database == catalog and name.lower() in built_in:
            return f"a macro replaces {name}"
    if any(database == catalog for database, _ in _list_catalog(db, "triggers", "trigger_name")):
        return "a trigger"
    computed_objects = list(_list_views(db, catalog)) + [
        (schema.lower(), name.lower())
        for database, schema, name, sql in _list_catalog(
            db, "tables", "schema_name, table_name, sql"
        )
        if database == catalog and _COMPUTED.search(sql)
    ]
    names = (name for schema, name in computed_objects if schema == "raw" and name in TABLES)
    return next((f"raw.{name} is computed" for name in names), None)


def _list_views(db: Connection, catalog: str) -> dict[tuple[str, str], str]:
    """Return the SQL of each view in `catalog`, without the parentheses that DuckDB rewrites."""
    rows = _list_catalog(db, "views", "schema_name, view_name, sql")
    return {
        (s.lower(), name.lower()): re.sub(r"[()\s]+", " ", sql).rstrip("; ")
        for database, s, name, sql in rows
        if database == catalog
    }


def _list_catalog(db: Connection, kind: str, columns: str) -> list[tuple[str, ...]]:
    """List catalog entries of `kind`, using no function that the store could have replaced."""
    return db.execute(
        f"SELECT database_name, {columns} FROM system.main.duckdb_{kind}()"
    ).fetchall()


@cache
def _get_standard_views() -> dict[tuple[str, str], str]:
    with duckdb.connect(config={"threads": 1}) as db:
        db.execute(
            ";".join(sql for sql in generate_create_statements() if sql.startswith("CREATE"))
        )
        return _list_views(db, "memory")


def _get_file_state(run: Path) -> object:
    files: list[object] = [run.absolute()]
    for name in (run_directory.STORE, f"{run_directory.STORE}.wal"):
        with contextlib.suppress(OSError):
            stat = (run / name).stat()
            files.append((stat.st_ino, stat.st_size, stat.st_ctime_ns))
    return tuple(files)
