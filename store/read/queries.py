"""Queries for the workbench's pages. Rows are dicts, which distinguish NULL from NaN."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from store.read import recomputed_signals
from store.read.generated_text import build_search_sql
from store.run import Run

Row = dict[str, Any]

PREVIEW_TOKENS = 48
"""Tokens in a rollout's preview. A multi-turn rollout has twice as many."""
ORDERS = {
    "group": "step, group_id, rollout_id",
    "kl-low": "isnan(kl) DESC, kl",
    "kl-high": "kl DESC",
    "reward-low": "isnan(reward) DESC, reward",
    "reward-high": "reward DESC",
    "advantage-low": "isnan(advantage) DESC, advantage",
    "advantage-high": "advantage DESC",
    "sampler-gap": "abs(sampler_gap) DESC",
    "longest": "response_tokens DESC",
}
"""DuckDB sorts NaN above every number and NULL last. NaN comes first in either direction here."""
MAX_SOURCE_FILES = 5
_SOURCE_FILES = f"""
    SELECT path, last(format) AS format, count(*) OVER () AS file_count
    FROM (SELECT *, row_number() OVER () AS position FROM imports)
    GROUP BY path ORDER BY min(position) LIMIT {MAX_SOURCE_FILES}"""
_IMPORT_DETAILS = """
    SELECT details FROM imports WHERE json_exists(details, 'signals')
    ORDER BY attempt DESC, len(json_keys(details, 'signals')) DESC, bytes_read DESC LIMIT 1"""
_PREVIEWS = f"""
    SELECT *, if(role = 'observation', count(*) OVER part, 1) AS span
    FROM ({{tokens}}) LEFT JOIN (
        SELECT rollout_id, turn, count(DISTINCT passage_id) AS gold
        FROM {{prefix}}retrievals WHERE {{place}} AND gold GROUP BY ALL
    ) USING (rollout_id, turn)
    WHERE position < {PREVIEW_TOKENS}
       OR rollout_id IN (SELECT rollout_id FROM {{prefix}}turns WHERE {{place}} AND turn > 0)
    WINDOW part AS (PARTITION BY rollout_id, turn, role)
    QUALIFY (role != 'observation' OR position = min(position) OVER part)
        AND count(*) FILTER (role != 'observation')
            OVER (PARTITION BY rollout_id ORDER BY position) <= {2 * PREVIEW_TOKENS}
    ORDER BY position"""


@dataclass(frozen=True)
class RunOverview:
    """The data of a run that is small enough to load at once."""

    signals: dict[str, pd.Series]
    events: list[Row]
    attempts: list[Row]
    checkpoints: dict[int, Path]
    training_steps: list[int]
    eval_steps: list[int]
    source_files: list[Row]
    """The `path` and `format` of the first files that an import read."""
    import_details: Row
    """The metric behind each signal, as `signals`, and the import's `notes`."""


@dataclass(frozen=True)
class RolloutFilter:
    """A rollout filter: by step, or by prompt over all steps."""

    evaluation: bool = False
    step: int | None = None
    prompt_id: str | None = None
    kept: bool | None = None
    search: str = ""
    order: str = "group"


@dataclass(frozen=True)
class RolloutDetail:
    rollout: Row
    tokens: list[Row]
    components: list[Row]
    answer: str | None
    turns: list[Row]
    retrievals: list[Row]
    calls: list[Row]
    caveat: str | None = None
    """Set if its token metrics were recomputed from a checkpoint."""


def read_overview(run: Run) -> RunOverview:
    def list_steps(table: str) -> list[int]:
        sizes = run.read_series(
            table, "SELECT 'size' AS name, step, count(*) AS value FROM {rows} GROUP BY step"
        )
        return sizes["size"].index.tolist() if sizes else []

    with run.snapshot():
        events = run.rows("SELECT * FROM events ORDER BY time DESC LIMIT 500")
        attempts = run.rows("SELECT * FROM attempts ORDER BY attempt")
        return RunOverview(
            signals=run.signals(),
            events=[_parse_json_columns(row, "details") for row in events],
            attempts=[
                _parse_json_columns(row, "versions", "hardware", "git", "launch")
                for row in attempts
            ],
            checkpoints=run.checkpoints(),
            training_steps=list_steps("rollouts"),
            eval_steps=list_steps("eval_rollouts"),
            source_files=run.rows(_SOURCE_FILES),
            import_details=read_import_details(run),
        )


def read_import_details(run: Run) -> Row:
    """Return the latest import report. Following a log adds one for each new signal."""
    rows = run.rows(_IMPORT_DETAILS)
    return json.loads(rows[0]["details"]) if rows else {}


def has_dropped_rollouts(run: Run) -> bool:
    """Return whether `run` has dropped rollouts.

    It is False if a trainer dumps only the kept ones.
    """
    return bool(run.rows("SELECT 1 FROM rollouts WHERE NOT kept LIMIT 1"))


def list_rollouts(run: Run, scope: RolloutFilter) -> list[Row]:
    """Return the rollouts that match `scope`, with group statistics and without response text."""
    prefix = get_table_prefix(scope.evaluation)
    filters = {"step = ?": scope.step, "prompt_id = ?": scope.prompt_id}
    condition = " AND ".join(sql for sql, value in filters.items() if value is not None) or "true"
    parameters = [value for value in filters.values() if value is not None]
    search = build_search_sql("?", f"{prefix}rollouts", "r") if scope.search else "? = ''"
    return run.rows(
        f"""
        SELECT step, rollout_id, group_id, right(prompt, 160) AS prompt,
               length(prompt) > 160 AS prompt_cut, reward, kl, advantage, kept, drop_reason,
               response_tokens, slice, failure, failure_source, g.* EXCLUDE (group_id)
        FROM (SELECT * FROM {prefix}rollouts WHERE {condition}) r LEFT JOIN (
            SELECT group_id, size AS group_size, reward_mean AS group_mean, reward_std AS group_std,
                   drop_reason AS group_drop_reason
            FROM {prefix}groups WHERE {condition}
        ) g USING (group_id)
        WHERE coalesce(kept = ?, true) AND {search}
        ORDER BY {ORDERS[scope.order]}, rollout_id""",
        [*parameters, *parameters, scope.kept, scope.search],
    )


def read_previews(
    run: Run, evaluation: bool, rollout_keys: tuple[tuple[int, int], ...]
) -> dict[int, list[Row]]:
    """Return the first tokens of each (step, rollout_id) in `rollout_keys`, by rollout id.

    An observation is reduced to its first token, with its length as `span` and its `gold` passage
    count.
    """
    tokens: dict[int, list[Row]] = defaultdict(list)
    if not rollout_keys:
        return tokens
    prefix, condition = get_table_prefix(evaluation), build_rollout_condition(rollout_keys)
    with run.snapshot():
        multi_turn_rows = run.rows(
            f"SELECT 1 FROM {prefix}turns WHERE {condition} AND turn > 0 LIMIT 1"
        )
        preview_condition = (
            condition if multi_turn_rows else f"{condition} AND position < {PREVIEW_TOKENS}"
        )
        rows = run.rows(
            _PREVIEWS.format(
                tokens=_build_token_query(prefix, condition, preview_condition),
                prefix=prefix,
                place=condition,
            )
        )
    for row in rows:
        tokens[row["rollout_id"]].append(row)
    return tokens


def read_rollout_detail(
    run: Run, evaluation: bool, step: int, rollout_id: int
) -> RolloutDetail | None:
    return read_rollout_details(run, ((step, rollout_id),), evaluation)[0]


def read_rollout_details(
    run: Run, rollout_keys: tuple[tuple[int, int], ...], evaluation: bool = False
) -> list[RolloutDetail | None]:
    """Return the details of each (step, rollout_id) in `rollout_keys`, or None if unknown."""
    if not rollout_keys:
        return []
    prefix, condition = get_table_prefix(evaluation), build_rollout_condition(rollout_keys)

    def group_rows(source: str, order: str) -> dict[tuple[int, int], list[Row]]:
        rows_by_key = defaultdict(list)
        for row in run.rows(f"FROM {source} WHERE {condition} ORDER BY {order}"):
            rows_by_key[row["step"], row["rollout_id"]].append(row)
        return rows_by_key

    with run.snapshot():
        rollouts = group_rows(f"{prefix}rollouts", "rollout_id")
        tokens = group_rows(f"({_build_token_query(prefix, condition, condition)})", "position")
        components = group_rows(f"{prefix}reward_components", "name")
        turns = group_rows(f"{prefix}turns", "turn")
        retrievals = group_rows(f"{prefix}retrievals", "turn, query, rank")
        calls = group_rows(f"{prefix}tool_calls", "turn, call_index")
        caveats = {} if evaluation else recomputed_signals.read_caveats(run)
        groups = run.rows(
            f"SELECT step, group_id, answer FROM {prefix}groups WHERE step IN "
            f"({_format_integers(step for step, _ in rollout_keys)}) AND answer NOT NULL"
        )
    answers = {(row["step"], row["group_id"]): row["answer"] for row in groups}

    def build_detail(key: tuple[int, int]) -> RolloutDetail:
        rollout = rollouts[key][0]
        answer = answers.get((rollout["step"], rollout["group_id"]))
        fields = (tokens[key], components[key], answer, turns[key], retrievals[key], calls[key])
        return RolloutDetail(rollout, *fields, caveats.get(rollout["step"]))

    return [build_detail(key) if key in rollouts else None for key in rollout_keys]


def build_rollout_condition(rollout_keys: Sequence[tuple[int, int]]) -> str:
    """Return an SQL condition for `rollout_keys`.

    Literals let DuckDB skip other steps' row groups.
    """
    steps, ids = zip(*rollout_keys, strict=True)
    return f"step IN ({_format_integers(steps)}) AND rollout_id IN ({_format_integers(ids)})"


def _format_integers(numbers: Iterable[int]) -> str:
    return ", ".join(str(int(number)) for number in sorted(set(numbers)))


def _build_token_query(prefix: str, condition: str, token_condition: str) -> str:
    """Return a query for the tokens matching `token_condition`; `stop` marks stop tokens."""
    return f"""
        SELECT t.*, last IS NOT NULL AS stop
        FROM (SELECT * FROM {prefix}tokens WHERE {token_condition}) t LEFT JOIN (
            SELECT rollout_id, max(position) AS last FROM {prefix}tokens
            WHERE {condition} AND role = 'generated' AND rollout_id IN (
                SELECT rollout_id FROM {prefix}turns WHERE {condition} AND outcome = 'stop'
            ) GROUP BY rollout_id
        ) s ON s.rollout_id = t.rollout_id AND last = position"""


def get_table_prefix(evaluation: bool) -> str:
    return "eval_" if evaluation else ""


def _parse_json_columns(row: Row, *columns: str) -> Row:
    return row | {name: json.loads(row[name] or "null") or {} for name in columns}
