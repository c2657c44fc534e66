"""Migrations of stores and spool files from format versions 1 and 2.

The store migration is a set of queries. A read-only or live run is read through them, and a write
materializes them.
"""

from collections.abc import Callable

import duckdb
import pyarrow as pa

from rollscope.records import TOKEN_METRICS
from rollscope.schema import FORMAT_VERSION, TABLES
from rollscope.spool import token_lists
from rollscope.spool.encoding import Rows, get_arrow_schema
from store.schema.views import generate_create_statements

ADDED_TABLES = ("tool_calls", "eval_tool_calls", "slice_signals", "dataset_rows")
"""The first stores of version 1 lack the first two, and version 3 added the others."""
ADDED_COLUMNS = {
    prefix + table: columns
    for prefix in ("", "eval_")
    for table, columns in {
        "groups": ("slice", "row_id", "row_index"),
        "rollouts": (
            *("slice", "generated_tokens", "sampler_gap_abs", "masked_fraction"),
            *("is_episode", "failure", "failure_source"),
        ),
        "tokens": ("importance_weight",),
        "turns": ("reasoning",),
        "tool_calls": ("error_kind",),
    }.items()
}
"""The columns that version 3 added. They are NULL in older rows."""

_ADDED_SIGNALS = {
    "rollouts": {
        "reward_min": "min(reward) FILTER (isfinite(reward))",
        "reward_max": "max(reward) FILTER (isfinite(reward))",
        "advantage_max": "max(abs(advantage))",
    },
    "updates": {"ratio_max": "max(ratio_max)", "capped_fraction": "avg(capped_fraction)"},
}
"""Signals that the first stores lack, as aggregates over a step's rows."""

_EVENTS = """
    SELECT * REPLACE (
        if(kind = 'exception' AND starts_with(message, 'FloatingPointError'),
           json_merge_patch(coalesce(details, '{}'), '{"reason": "diverged"}'), details) AS details)
    FROM """

_TOKEN_COLUMNS = {
    "token_ids": "token_id",
    "token_texts": "text",
    "roles": "role",
    "loss_mask": "trained",
    "turns": "turn",
    "policy_versions": "policy_version",
} | {name: name for name in TOKEN_METRICS if name not in ADDED_COLUMNS["tokens"]}
_ROLLOUT_COLUMNS = ["step", "rollout_id", "attempt", "sampler_temperature", "trainer_temperature"]


def build_empty_query(table: str) -> str:
    """Return a query with the columns of `table` and no rows."""
    columns = ", ".join(f'NULL::{c.type} AS "{c.name}"' for c in TABLES[table].columns)
    return f"SELECT {columns} WHERE false"


def build_upgrade_queries(select_rows: Callable[[str], str]) -> dict[str, str]:
    """Return a query for the current rows of each table whose version 1 rows differ.

    `select_rows` returns a query for the version 1 rows of a table.
    """
    signals = [select_rows("signals")]
    for table, aggregates in _ADDED_SIGNALS.items():
        columns = ", ".join(f"({sql})::DOUBLE AS {name}" for name, sql in aggregates.items())
        signals.append(
            f"""SELECT step, name, value, false AS inherited, attempt
            FROM (FROM (SELECT step, attempt, {columns} FROM ({select_rows(table)}) GROUP BY ALL)
                  UNPIVOT (value FOR name IN ({", ".join(aggregates)}))) computed
            ANTI JOIN ({select_rows("signals")}) stored USING (step, name, attempt)"""
        )
    return {
        "signals": " UNION ALL BY NAME ".join(signals),
        "events": f"{_EVENTS}({select_rows('events')})",
    }


def extend_schema(db: duckdb.DuckDBPyConnection, missing_tables: tuple[str, ...]) -> None:
    """Add the current tables and columns to the store that `db` uses. It may be repeated."""
    statements = [
        f'ALTER TABLE raw."{name}" ADD COLUMN IF NOT EXISTS "{column.name}" {column.type}'
        for name, added in ADDED_COLUMNS.items()
        for column in TABLES[name].columns
        if name not in missing_tables and column.name in added
    ]
    db.execute(";".join(["BEGIN", *statements, *generate_create_statements(), "COMMIT"]))


def migrate_store(db: duckdb.DuckDBPyConnection, version: int) -> None:
    """Convert the rows of the extended store that `db` uses from `version`, in one transaction."""
    statements = ["BEGIN"]
    queries = build_upgrade_queries(lambda name: f'FROM raw."{name}"') if version == 1 else {}
    for table, query in queries.items():
        statements += [
            f"CREATE OR REPLACE TEMP TABLE upgraded AS {query}",
            f"DELETE FROM raw.{table}",
            f"INSERT INTO raw.{table} BY NAME FROM upgraded",
        ]
    statements += [f"UPDATE raw.run SET format_version = {FORMAT_VERSION}", "COMMIT"]
    db.execute(";".join(statements))


def migrate_commit(rows: Rows) -> Rows:
    """Convert an old spool commit. In version 1, it may have a row per token."""
    migrated_rows = dict(rows)
    for name in token_lists.TABLES:
        if (tokens := migrated_rows.pop(name.replace("_lists", "s"), None)) is not None:
            grouped = (
                tokens.sort_by("position")
                .group_by(_ROLLOUT_COLUMNS, use_threads=False)
                .aggregate([(column, "list") for column in _TOKEN_COLUMNS.values()])
                .sort_by("rollout_id")
            )
            columns = {column: grouped[column] for column in _ROLLOUT_COLUMNS}
            columns |= {new: grouped[f"{old}_list"] for new, old in _TOKEN_COLUMNS.items()}
            columns |= {"kept": [True] * len(grouped)}
            columns |= dict.fromkeys(("policy_version", "mean_advantage"), pa.nulls(len(grouped)))
            migrated_rows[name] = pa.table(columns)
    return {name: _pad_columns(name, table) for name, table in migrated_rows.items()}


def _pad_columns(name: str, table: pa.Table) -> pa.Table:
    schema = get_arrow_schema(name)
    for column in ADDED_COLUMNS.get(name.replace("_lists", "s"), ()):
        table = table.append_column(column, pa.nulls(len(table), schema.field(column).type))
    return table.select(schema.names)
