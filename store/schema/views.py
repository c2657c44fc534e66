"""The public views of a store, and the SQL that creates a store."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from rollscope.schema import TABLES, Column, TableSchema

CHECKPOINT_REMOVED = "checkpoint_removed"

_TOKEN_KL = Column("kl", "FLOAT", "k1 to the reference: logp_old - logp_ref.")
_METADATA = Column("metadata", "JSON", "The dataset row's other columns, from `dataset_rows`.")
_LONG_TEXTS = {
    "dataset_rows": ("prompt", "metadata"),
    "rollouts": ("prompt", "response"),
    "turns": ("action", "observation", "reasoning"),
    "retrievals": ("text",),
    "tool_calls": ("arguments", "result"),
}
"""By default, DuckDB does not compress a column in which any value exceeds 4 KB."""
_LATEST_CONFIG = "(SELECT arg_max(config, attempt) FROM {raw}.attempts)"
# An attempt's rows survive up to the earliest step at which a later attempt started.
_LAST_STEPS = """
    SELECT a.attempt, min(later.start_step) AS last_step
    FROM {raw}.attempts a LEFT JOIN {raw}.attempts later ON later.attempt > a.attempt
    GROUP BY a.attempt"""


@dataclass(frozen=True)
class View:
    table: TableSchema
    query: str
    """A SELECT in which `{raw}` stands for the schema of the stored rows."""

    def build_query(self, raw_schema: str, row_queries: Mapping[str, str] | None = None) -> str:
        """Return `query` over `raw_schema`. `row_queries` replace the stored tables by name."""
        query = self.query.format(raw=raw_schema)
        for name in {self.table.name, "dataset_rows"}:
            if row_query := (row_queries or {}).get(name):
                query = query.replace(f'{raw_schema}."{name}"', f"({row_query})")
        return query


def _build_view(table: TableSchema) -> View:
    source = f'{{raw}}."{table.name}" t'
    if table.name == "run":
        config = f"coalesce({_LATEST_CONFIG}, config) AS config"
        return View(table, f"SELECT * REPLACE ({config}) FROM {source}")
    if table.name in ("attempts", "events", "imports", "dataset_rows"):
        return View(table, f"SELECT * FROM {source}")
    columns = "t.*"
    if table.name.endswith("groups"):
        table = replace(table, columns=(*table.columns, _METADATA))
        columns += ", d.metadata"
        source += ' LEFT JOIN {raw}."dataset_rows" d ON d.row_id = t.row_id'
    if table.name.endswith("tokens"):
        table = replace(table, columns=(*table.columns, _TOKEN_KL))
        columns += ", t.logp_old - t.logp_ref AS kl"
    query = (
        f"SELECT {columns} FROM {source} JOIN ({_LAST_STEPS}) a ON a.attempt = t.attempt "
        "WHERE (a.last_step IS NULL OR t.step <= a.last_step)"
    )
    if table.name == "checkpoints":
        query += (
            " AND NOT EXISTS (SELECT 1 FROM {raw}.events e "
            f"WHERE e.kind = '{CHECKPOINT_REMOVED}' AND e.attempt >= t.attempt "
            "AND e.step = t.step)"
        )
    return View(table, query)


VIEWS = {name: _build_view(table) for name, table in TABLES.items() if name != "commits"}


def quote_literal(text: str) -> str:
    """Quote `text` as an SQL string literal, for statements that take no parameters."""
    return "'" + text.replace("'", "''") + "'"


def generate_create_statements() -> Iterator[str]:
    """Yield the statements that create the tables and views of a store."""
    yield "CREATE SCHEMA IF NOT EXISTS raw"
    for table in TABLES.values():
        columns = ", ".join(_format_column(table, column) for column in table.columns)
        yield f'CREATE TABLE IF NOT EXISTS raw."{table.name}" ({columns})'
        yield from _generate_comments("TABLE", f'raw."{table.name}"', table)
    for name, view in VIEWS.items():
        yield f'CREATE OR REPLACE VIEW "{name}" AS {view.build_query("raw")}'
        yield from _generate_comments("VIEW", f'"{name}"', view.table)


def _format_column(table: TableSchema, column: Column) -> str:
    is_long_text = column.name in _LONG_TEXTS.get(table.name.removeprefix("eval_"), ())
    return f'"{column.name}" {column.type}' + (" USING COMPRESSION zstd" if is_long_text else "")


def _generate_comments(kind: str, name: str, table: TableSchema) -> Iterator[str]:
    yield f"COMMENT ON {kind} {name} IS {quote_literal(table.comment)}"
    for column in table.columns:
        yield f'COMMENT ON COLUMN {name}."{column.name}" IS {quote_literal(column.comment)}'
