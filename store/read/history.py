"""A cache of series by step, so that reading a live run again costs only its new steps."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from store.read.connection import Connection
from store.read.revision import Revision, is_live

Curves = dict[str, pd.Series]

_BEFORE_ALL = -(2**62)
_EXTENT = """
    SELECT (SELECT any_value(run_id) FROM raw.run), (SELECT count(*) FROM raw.attempts),
           (SELECT count(*) FROM raw.{table}) - count(*), coalesce(max(step), {first})
    FROM raw.{table} WHERE step >= {first}"""


@dataclass(frozen=True)
class _CacheEntry:
    curves: Curves
    revision: Revision
    open_step: int
    """The last step read. It is read again, since it may have gained rows."""
    fingerprint: tuple[object, ...]
    """The run id, the attempt count, and the row count before `open_step`."""


class SeriesCache:
    """Stores are append-only: cached steps stay valid unless they gain rows or the run resumes."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], _CacheEntry] = {}

    def read(self, db: Connection, revision: Revision, table: str, sql: str) -> Curves:
        cached = self._entries.get((table, sql))
        if cached is None or cached.revision != revision:
            # With no live trainer, a change may be an external edit.
            cached = _update_entry(db, revision, table, sql, cached if is_live(revision) else None)
            self._entries[table, sql] = cached
        return {name: series.copy(deep=False) for name, series in cached.curves.items()}

    @property
    def nbytes(self) -> int:
        entries = list(self._entries.values())
        return sum(int(s.memory_usage()) for entry in entries for s in entry.curves.values())


def build_aggregate_query(aggregates: str) -> str:
    """Return a query for `Run.read_series` from `aggregates`, such as `avg(reward) AS reward`."""
    by_step = f"SELECT step, {aggregates} FROM {{rows}} GROUP BY step"
    return f"FROM ({by_step}) UNPIVOT (value FOR name IN (COLUMNS(* EXCLUDE step)))"


def _update_entry(
    db: Connection, revision: Revision, table: str, sql: str, cached: _CacheEntry | None
) -> _CacheEntry:
    def read_extent(first: int) -> tuple[tuple[object, ...], int]:
        *fingerprint, last = db.execute(_EXTENT.format(table=table, first=first)).fetchall()[0]
        return tuple(fingerprint), last

    first, curves = (cached.open_step, cached.curves) if cached else (_BEFORE_ALL, {})
    fingerprint, last = read_extent(first)
    if cached and fingerprint != cached.fingerprint:
        return _update_entry(db, revision, table, sql, None)
    rows = f"(FROM {table} WHERE step >= {first})"
    new_curves = _split_by_name(db.sql(sql.replace("{rows}", rows)).to_arrow_table())
    old_curves = {name: series.loc[: first - 1] for name, series in curves.items()}
    merged_curves = {name: series for name, series in old_curves.items() if len(series)}
    for name, series in new_curves.items():
        merged_curves[name] = (
            pd.concat([merged_curves[name], series]) if name in merged_curves else series
        )
    return _CacheEntry(dict(sorted(merged_curves.items())), revision, last, read_extent(last)[0])


def _split_by_name(rows: pa.Table) -> Curves:
    """Split `rows` into a series for each name.

    It sorts dictionary codes, which is faster than strings.
    """
    rows = rows.drop_null()
    names = rows["name"].combine_chunks().dictionary_encode()
    codes = names.indices.to_numpy().astype(np.min_scalar_type(len(names.dictionary)))
    order = np.argsort(codes, kind="stable")
    index_groups = np.split(order, np.cumsum(np.bincount(codes))[:-1]) if len(codes) else []
    steps, values = rows["step"].to_numpy(), rows["value"].to_numpy()
    curves = {}
    for name, indices in zip(names.dictionary.to_pylist(), index_groups, strict=True):
        indices = indices[np.argsort(steps[indices], kind="stable")]
        index = pd.Index(steps[indices], name="step", copy=False)
        curves[name] = pd.Series(values[indices], index, name="value", copy=False)
    return curves
