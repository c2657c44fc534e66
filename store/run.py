"""The read API of a run."""

import contextlib
import json
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, get_args

import duckdb
import pandas as pd
import pyarrow as pa

from rollscope import InputError, run_directory
from rollscope.records import StopReason
from rollscope.spool import heartbeat
from store.read import connection, liveness
from store.read.connection import SharedDatabase
from store.read.history import Curves, SeriesCache
from store.read.revision import compute_revision
from store.read.slice_views import SliceSelection
from store.schema.views import VIEWS
from store.write import ingest

Status = Literal["running", "finished", "stopped", "failed", "killed"]

MAX_TABLE_ROWS = 2_000_000
_SORT_COLUMNS = ("step", "rollout_id", "position", "update_index", "time")
_STATUS_BY_EVENT: dict[str, Status] = {
    "finish": "finished",
    "stop": "stopped",
    "exception": "failed",
}
_INFO = """
    SELECT run_id, name, config, parent_run_id, parent_name, fork_step, changes, source,
           created_at, (SELECT max(step) FROM steps) AS last_step, ending.kind, ending.message,
           ending.details,
           (SELECT json_exists(arg_max_null(launch, attempt), 'command') FROM attempts) IS TRUE
               AS recorded
    FROM run LEFT JOIN (
        SELECT kind, message, details FROM events
        WHERE attempt = (SELECT max(attempt) FROM attempts)
          AND kind IN ('finish', 'stop', 'exception')
        ORDER BY time LIMIT 1
    ) ending ON true"""


@dataclass(frozen=True)
class RunInfo:
    run_id: str
    name: str
    """The directory name, as in run lists. The `run` table has the name at creation."""
    config: dict[str, Any]
    parent_run_id: str | None
    parent_name: str | None
    fork_step: int | None
    changes: dict[str, list[Any]]
    source: str
    created_at: datetime
    last_step: int
    status: Status
    ending: str | None
    """The message of the event that ended the latest attempt, if any."""
    stop_reason: StopReason | None = None
    """None unless the run is `stopped`, and for a stop that recorded no reason."""
    recorded: bool = False
    """Whether an external trainer wrote it under `rollscope record`, so that its command is known.
    """

    @property
    def forkable(self) -> bool:
        """Whether it can be forked, resumed and replayed."""
        return self.source == "rollscope" or (self.recorded and self.source in ("trl", "verl"))


class Run:
    """A handle on a run directory. It holds no connection between calls, so it blocks no writer."""

    def __init__(
        self,
        path: str | Path,
        *,
        database: SharedDatabase | None = None,
        selection: SliceSelection | None = None,
    ) -> None:
        """With `selection`, the views hold one slice, or are regrouped by a dataset column."""
        self.selection = selection or SliceSelection()
        path = Path(path).expanduser()
        self.path = (path.parent if path.name == run_directory.STORE else path).absolute()
        self._thread_state = threading.local()
        self._database = database
        self._series_cache = SeriesCache()
        if not run_directory.is_run(self.path):
            problem = f"has no {run_directory.STORE}" if path.exists() else "does not exist"
            raise InputError(f"{path} {problem}. Pass a run directory, such as runs/NAME.")
        # Ingest the spool of a killed or blocked trainer. Reads work without this, and a write by
        # another user would leave files that the owner cannot modify.
        with contextlib.suppress(OSError):
            live_heartbeat, store = self.get_heartbeat(), self.path / run_directory.STORE
            owner = (store if store.exists() else self.path / run_directory.SPOOL).stat().st_uid
            if not (live_heartbeat and live_heartbeat.ingests) and owner == os.geteuid():
                ingest.ingest_pending(self.path)

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """Run the enclosed queries on one connection, for speed and a consistent view."""
        if getattr(self._thread_state, "db", None):
            yield
            return
        # Before connecting, so that no change is missed.
        self._thread_state.revision = compute_revision(self.path)
        with connection.connect_read_only([self.path], self._database, self.selection) as db:
            self._thread_state.db = db
            try:
                yield
            except duckdb.Error as error:
                if connection.is_store_corrupt(db, error):
                    raise connection.build_corruption_error(self.path, error) from error
                raise
            finally:
                self._thread_state.db = None

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> pd.DataFrame:
        """Run SQL over the public views. Pandas shows NULL and NaN alike; `rows` does not."""
        with self.snapshot():
            return self._thread_state.db.execute(sql, parameters).df()

    def arrow(self, sql: str, parameters: Sequence[Any] = ()) -> pa.Table:
        with self.snapshot():
            return self._thread_state.db.sql(sql, params=parameters).to_arrow_table()

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[dict[str, Any]]:
        with self.snapshot():
            result = self._thread_state.db.execute(sql, parameters)
            names = [column[0] for column in result.description]
            return [dict(zip(names, row, strict=True)) for row in result.fetchall()]

    def table(self, name: str, /, **filters: Any) -> pd.DataFrame:
        """Return the rows of table `name` matching `filters`: a value or list for each column."""
        if name not in VIEWS:
            raise InputError(f"There is no table '{name}'. Choose one of: {', '.join(VIEWS)}.")
        columns, conditions = VIEWS[name].table.column_names, ["true"]
        values: list[Any] = []
        for column, expected in filters.items():
            if column not in columns:
                raise InputError(f"{name} has no column '{column}'. It has: {', '.join(columns)}.")
            options = list(expected) if pd.api.types.is_list_like(expected) else [expected]
            values += [option.item() if hasattr(option, "item") else option for option in options]
            condition = f'"{column}" IN ({", ".join("?" * len(options)) or "NULL"})'
            has_null = any(option is None for option in options)
            conditions.append(f'({condition} OR "{column}" IS NULL)' if has_null else condition)
        order = ", ".join(f'"{c}"' for c in columns if c in _SORT_COLUMNS) or "1"
        rows = f'FROM "{name}" WHERE {" AND ".join(conditions)}'
        with self.snapshot():
            try:
                row_count = self.rows(f"SELECT count(*) AS n {rows}", values)[0]["n"]
            except (duckdb.ConversionException, duckdb.BinderException) as error:
                cause = str(error).splitlines()[0]
                raise InputError(f"{cause}. Give each column a value of its type.") from error
            if row_count > MAX_TABLE_ROWS:
                raise InputError(
                    f"The result has {row_count:,} rows, and table() returns at most "
                    f"{MAX_TABLE_ROWS:,}. Filter by step, as in step=range(10, 20), or "
                    "aggregate with query()."
                )
            return self.query(f"{rows} ORDER BY {order}", values)

    def curves(self, table: Literal["signals", "metrics"] = "signals") -> pd.DataFrame:
        """Return `table` with a row for each step and a column for each name.

        Duplicates keep the last value.
        """
        if table not in ("signals", "metrics"):
            raise InputError(f"Curves come from 'signals' or 'metrics', not '{table}'.")
        columns = {
            name: series[~series.index.duplicated(keep="last")]
            for name, series in self.read_series(table).items()
        }
        return pd.DataFrame(columns).sort_index().rename_axis("step")

    def signals(self) -> dict[str, pd.Series]:
        """Return a series by step for each signal.

        NULLs are omitted, so a NaN was recorded as NaN.
        """
        return self.read_series("signals")

    def read_series(self, table: str, sql: str = "SELECT name, step, value FROM {rows}") -> Curves:
        """Return a series by step for each `name` in the result of `sql`, without NULLs.

        `{rows}` in `sql` is replaced by a step range of `table`, so no result row may combine
        steps. On a live run, a repeated call reads only new steps.
        """
        with self.snapshot():
            return self._series_cache.read(
                self._thread_state.db, self._thread_state.revision, table, sql
            )

    @property
    def cached_bytes(self) -> int:
        """The size of the cache of `read_series`."""
        return self._series_cache.nbytes

    def checkpoints(self) -> dict[int, Path]:
        """Return the paths of the checkpoints that are still on disk, by ascending step."""
        rows = self.rows("SELECT step, path FROM checkpoints ORDER BY step")
        # Native checkpoints are inside the run, whatever path is stored. External ones can be
        # anywhere.
        is_native = self.rows("SELECT source FROM run")[0]["source"] == "rollscope"
        paths = {
            row["step"]: self.path / run_directory.CHECKPOINTS / Path(row["path"]).name
            if is_native
            else self.path / row["path"]
            for row in rows
        }
        return {step: path for step, path in paths.items() if path.is_dir()}

    def get_latest_attempt(self) -> int:
        """Return the number of the latest attempt."""
        return self.rows("SELECT max(attempt) AS latest FROM attempts")[0]["latest"]

    def info(self) -> RunInfo:
        alive = self.get_heartbeat()  # Before the query: a trainer records its end before it exits.
        row = self.rows(_INFO)[0]
        kind, message = row.pop("kind"), row.pop("message")
        details = json.loads(row.pop("details") or "{}")
        reason = details.get("reason") if isinstance(details, dict) else None
        if kind is None and not alive:
            alive = self.get_heartbeat()  # A resume that began during the query.
        for name in ("config", "changes"):
            row[name] = json.loads(row[name] or "{}")
            if not isinstance(row[name], dict):
                raise connection.build_corruption_error(self.path, f"its {name} is no JSON object")
        row["name"] = Path(os.path.normpath(self.path)).name or row["name"]
        row["last_step"] = row["last_step"] or row["fork_step"] or 0
        status = _STATUS_BY_EVENT[kind] if kind else "running" if alive else "killed"
        return RunInfo(
            **row,
            status=status,
            ending=message,
            stop_reason=reason if reason in get_args(StopReason) else None,
        )

    def get_heartbeat(self) -> heartbeat.Heartbeat | None:
        """Return the heartbeat of the run's writer, or None if no writer is alive."""
        return liveness.read_live_heartbeat(self.path)

    def request_stop(self) -> None:
        """Ask the trainer, on any host, to stop at a checkpoint after its current step."""
        try:
            (self.path / run_directory.STOP_REQUEST).touch()
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Send the trainer SIGTERM instead."
            ) from error
