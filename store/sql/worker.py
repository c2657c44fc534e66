"""The worker process of the SQL console. Its argument is the file descriptor of its pipe."""

import contextlib
import os
import pickle
import re
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import duckdb

from rollscope import InputError
from store.read import connection

_READS = {b"select", b"from", b"pivot"}
_WRITES = {
    *(b"alter", b"attach", b"call", b"copy", b"create", b"delete", b"drop", b"export", b"import"),
    *(b"insert", b"install", b"load", b"merge", b"prepare", b"set", b"truncate", b"update"),
}


def _serve_requests(pipe: Connection) -> None:
    while True:
        runs, sql, max_rows, max_bytes = pipe.recv()
        try:
            for message in _serialize_within_limit(max_bytes, _execute_query(runs, sql, max_rows)):
                pipe.send_bytes(message)
        except InputError as error:
            pipe.send(error)
        except (duckdb.Error, OSError, ValueError, OverflowError) as error:
            pipe.send(InputError(str(error)))
        else:
            pipe.send(None)


def _execute_query(runs: list[Path], sql: str, max_rows: int | None) -> Iterator[Any]:
    """Yield a marker once `runs` are open, then the column names, then batches of rows."""
    with connection.connect_read_only(runs) as db:
        yield "open"
        _check_read_only(db, sql)
        result, row_count = db.execute(sql), 0
        yield _deduplicate_names([column[0] for column in result.description])
        while (max_rows is None or row_count <= max_rows) and (batch := result.fetchmany(2048)):
            row_count += len(batch)
            yield batch


def _serialize_within_limit(max_bytes: int, messages: Iterator[Any]) -> Iterator[bytes]:
    size = 0
    for message in map(pickle.dumps, messages):
        if (size := size + len(message)) > max_bytes:
            raise InputError(
                f"The result is over {max_bytes / 2**20:.0f} MB. Select fewer rows or "
                "columns, or open the store in a DuckDB client."
            )
        yield message


def _check_read_only(db: connection.Connection, sql: str) -> None:
    statements = db.extract_statements(sql)
    if len(statements) != 1:
        raise InputError(f"Give one SQL statement, not {len(statements)}.")
    kind, data = statements[0].type.name, sql.encode()
    keywords = {
        re.split(rb"\W", data[start : start + 16].lower())[0]
        for start, token in duckdb.tokenize(sql)
        if token.name == "keyword"
    }
    # EXPLAIN ANALYZE runs any statement, and any statement that holds a PIVOT is a MULTI.
    wraps_a_read = kind in ("EXPLAIN", "MULTI") and keywords & _READS and not keywords & _WRITES
    if kind != "SELECT" and not wraps_a_read:
        raise InputError(
            "The console is read-only. Write a SELECT, DESCRIBE, SUMMARIZE, PIVOT or EXPLAIN."
        )


def _deduplicate_names(names: list[str]) -> list[str]:
    distinct: list[str] = []
    for name in names:
        candidate, suffix = name, 0
        while candidate in distinct or (suffix and candidate in names):
            suffix += 1
            candidate = f"{name}_{suffix}"
        distinct.append(candidate)
    return distinct


def _exit_with_parent(parent_pid: int) -> None:
    """Exit when `parent_pid` does, so that a long query cannot outlive a killed parent."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        _serve_requests(Connection(int(sys.argv[1])))
