"""Reading pending spool commits, and registering them with DuckDB as table rows."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import duckdb
import pyarrow as pa

from rollscope import InputError
from rollscope.records import GENERATED, OBSERVATION, TOKEN_METRICS
from rollscope.schema import FORMAT_VERSION, TABLES
from rollscope.spool import commit_files, token_lists
from rollscope.spool.encoding import Rows, encode_rows, get_arrow_schema
from store import migrations

_LIST_COLUMNS = ("loss_mask", "token_ids", "token_texts", "roles", "turns", "policy_versions")
_METRIC_SQL = {name: name for name in TOKEN_METRICS} | {
    "advantage": "if(advantage IS NULL, mean_advantage, advantage)",
    "policy_version": "coalesce(policy_versions, policy_version)",
}
_UNNEST_COLUMNS = ", ".join(f"unnest({n}) AS {n}" for n in (*_LIST_COLUMNS, *TOKEN_METRICS))
_UNLESS_OBSERVED = f"if(roles = '{OBSERVATION}', NULL, {{}}) AS {{}}"
# Parallel unnests are padded with NULL, so an empty list yields NULL for every token.
_TOKENS = f"""
    SELECT step, rollout_id, attempt, position, sampler_temperature, trainer_temperature,
           token_ids AS token_id, coalesce(token_texts, '[' || token_ids || ']') AS text,
           coalesce(roles, '{GENERATED}') AS role, loss_mask AND kept AS trained,
           coalesce(turns, 0) AS turn,
           {", ".join(_UNLESS_OBSERVED.format(sql, name) for name, sql in _METRIC_SQL.items())}
    FROM (SELECT unnest(range(len(loss_mask))) AS position, *
                 REPLACE ({_UNNEST_COLUMNS})
          FROM {{lists}})"""


def read_commit(path: Path) -> Rows:
    """Return the tables of the spool file `path`.

    They are memory-mapped, and survive its deletion.
    """
    try:
        stat = path.stat()
        _validate_file(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns))
        packed = _map_file(path)
        version = int((packed.schema.metadata or {}).get(commit_files.VERSION_KEY, 1))
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has spool format {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade Rollscope to open it."
            )
        rows = {
            name: pa.Table.from_struct_array(
                pa.chunked_array([chunk.flatten() for chunk in packed[name].chunks])
            )
            for name in packed.column_names
        }
        if version < FORMAT_VERSION:
            rows = migrations.migrate_commit(rows)
        return {name: table.cast(get_arrow_schema(name)) for name, table in rows.items()}
    except (pa.ArrowException, KeyError, ValueError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Restore it, or move it away to open the run without "
            "the step that it holds."
        ) from error


def _map_file(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


@lru_cache(maxsize=16_384)
def _validate_file(path: Path, identity: tuple[int, ...]) -> None:
    """Validate `path` once for each `identity`, since validation reads the whole file."""
    _map_file(path).validate(full=True)


def read_pending(run: Path) -> dict[str, Rows]:
    """Return the pending commits of `run` by name.

    Call it before opening the store, which then contains any file that was deleted in between.
    """
    commits = {}
    for path in commit_files.list_pending(run):
        try:
            commits[path.stem] = read_commit(path)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise commit_files.build_read_error(path, error) from error
    return commits


def register_commits(
    db: duckdb.DuckDBPyConnection, commits: Mapping[str, Rows], prefix: str
) -> dict[str, str]:
    """Register `commits` with `db`, and return a query for the new rows of each table."""
    commit_rows = [{"name": name, "attempt": int(name.split("-")[0])} for name in commits]
    parts, queries = defaultdict(list, commits=[encode_rows("commits", commit_rows)]), {}
    for rows in commits.values():
        for name, table_rows in rows.items():
            parts[name].append(table_rows)
    for name, tables in parts.items():
        db.register(f"{prefix}_{name}", pa.concat_tables(tables))
        source = f"temp.{prefix}_{name}"
        if name in token_lists.TABLES:
            name, source = name.replace("_lists", "s"), f"({_TOKENS.format(lists=source)})"
        columns = ", ".join(f'"{c.name}"::{c.type} AS "{c.name}"' for c in TABLES[name].columns)
        queries[name] = f"SELECT {columns} FROM {source}"
    return queries


def select_new_dataset_rows(pending_query: str, stored_query: str) -> str:
    """Return a query for the distinct rows of `pending_query` that `stored_query` lacks."""
    return (
        f"SELECT DISTINCT ON (row_id) * FROM ({pending_query}) ANTI JOIN ({stored_query}) "
        "USING (row_id)"
    )
