"""Metrics under the source trainer's names, and the files that they were imported from."""

import json
from typing import Any

import pandas as pd

from store import Run
from store.read.queries import Row


def list_names(run: Run, table: str) -> list[str]:
    rows = run.rows(f"SELECT DISTINCT name FROM {table} WHERE value NOT NULL ORDER BY name")
    return [row["name"] for row in rows]


def read_series(run: Run, table: str, names: tuple[str, ...]) -> dict[str, pd.Series]:
    """Return the series of `names` in `table`. A repeated step keeps its last value."""
    frame = run.query(
        f"SELECT name, step, last(value) AS value FROM {table} "
        "WHERE value NOT NULL AND list_contains(?::VARCHAR[], name) GROUP BY ALL ORDER BY 1, 2",
        [list(names)],
    )
    series_by_name = {
        str(name): rows.set_index("step")["value"] for name, rows in frame.groupby("name")
    }
    return {name: series_by_name[name] for name in names if name in series_by_name}


def get_source_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the source config, without the keys that an import added for the rules."""
    return (config.get("source_config") or {}) if "imported" in config else config


def read_imports(run: Run) -> list[Row]:
    """Return the latest 200 import records."""
    rows = run.rows("FROM imports")[-200:]
    return [row | {"details": json.loads(row["details"] or "{}")} for row in rows]
