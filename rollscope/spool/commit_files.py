"""The spool: one Arrow file per commit, which waits there until it is ingested into run.duckdb.

A file has a list-of-structs column for each table that the commit adds to. It holds one row, or
one for each part of a large commit.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from rollscope import run_directory
from rollscope.atomic_write import write_atomically
from rollscope.errors import InputError
from rollscope.schema import FORMAT_VERSION
from rollscope.spool.encoding import Rows

VERSION_KEY = b"format_version"
"""The schema metadata key of a file's format version. Version 1 files lack it."""


def write_commit(run: Path, name: str, rows: Rows, chunks: Iterable[Rows] = ()) -> None:
    """Write the commit `name` atomically. `chunks` add further rows to the tables of `rows`."""
    packed = pa.table({table: _pack_table(table_rows) for table, table_rows in rows.items()})
    spool = run / run_directory.SPOOL
    spool.mkdir(exist_ok=True)
    schema = packed.schema.with_metadata({VERSION_KEY: str(FORMAT_VERSION)})
    with (
        write_atomically(spool / f"{name}.arrow") as temporary,
        pa.ipc.new_file(str(temporary), schema) as file,
    ):
        file.write_table(packed)
        for table_rows in chunks:
            tables = {table: table_rows.get(table, first[:0]) for table, first in rows.items()}
            file.write_table(
                pa.table({t: _pack_table(table_rows) for t, table_rows in tables.items()})
            )


def _pack_table(table: pa.Table) -> pa.Array:
    # Combining would copy even a single chunk.
    columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
    structs = pa.StructArray.from_arrays(columns, table.column_names)
    return pa.LargeListArray.from_arrays([0, table.num_rows], structs)


def list_pending(run: Path) -> list[Path]:
    spool = run / run_directory.SPOOL
    try:
        return sorted(path for path in spool.iterdir() if path.suffix == ".arrow")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise build_read_error(spool, error) from error


def build_read_error(path: Path, error: OSError) -> InputError:
    cause = os.strerror(error.errno) if error.errno else error
    return InputError(
        f"Cannot read {path} ({cause}), which holds the run's latest steps. Ask its "
        "owner for permission, or copy the whole run again."
    )
