"""Rollout search by text, finish reason and reward, in one step or across a run."""

import bisect
import itertools
import re
from dataclasses import dataclass, replace

import pandas as pd

from rollscope.records import OBSERVATION
from store import Run
from store.read.generated_text import build_search_sql
from store.read.queries import ORDERS, RolloutFilter, Row
from store.schema.views import quote_literal
from store.sql.console import QueryResult
from workbench.render.formats import to_csv

_PREVIEW_CHARACTERS = 240


@dataclass(frozen=True)
class RolloutSearch:
    scope: RolloutFilter
    finish_reason: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    """`min_reward` and `max_reward` are inclusive."""
    failure: str | None = None
    """A value of `failure` or of `failure_source`."""

    @property
    def table(self) -> str:
        return "eval_rollouts" if self.scope.evaluation else "rollouts"

    @property
    def refines_scope(self) -> bool:
        return self != RolloutSearch(self.scope)

    def expand_to_run(self) -> "RolloutSearch":
        return replace(self, scope=replace(self.scope, step=None, prompt_id=None, order="group"))

    def build_conditions(self) -> list[str]:
        scope = self.scope
        templates = {
            "step = {}": scope.step,
            "prompt_id = {}": scope.prompt_id,
            "kept = {}": scope.kept,
            "finish_reason = {}": self.finish_reason,
            "{} IN (failure, failure_source)": self.failure,
            "reward >= {} AND NOT isnan(reward)": self.min_reward,
            "reward <= {}": self.max_reward,
            build_search_sql("{}", self.table): scope.search or None,
        }
        return [
            template.format(
                quote_literal(value.replace("\0", "")) if isinstance(value, str) else value
            )
            for template, value in templates.items()
            if value is not None
        ]

    def build_where_clause(self) -> str:
        return "\n  AND ".join(self.build_conditions()) or "true"

    def build_rollouts_query(self) -> str:
        return (
            "SELECT step, rollout_id, group_id, kept, finish_reason, reward, kl, advantage,\n"
            f"       prompt, response\nFROM {self.table}\nWHERE {self.build_where_clause()}\n"
            f"ORDER BY {ORDERS[self.scope.order]}"
        )

    def build_counts_query(self) -> str:
        return (
            "SELECT step, count(*) FILTER "
            f"({self.expand_to_run().build_where_clause()}) AS matches\nFROM "
            f"{self.table}\nGROUP BY step\nORDER BY step"
        )


def find_matching_ids(run: Run, search: RolloutSearch) -> set[int]:
    rows = run.rows(f"SELECT rollout_id FROM {search.table} WHERE {search.build_where_clause()}")
    return {row["rollout_id"] for row in rows}


def export_csv(run: Run, search: RolloutSearch) -> str:
    rows = run.rows(search.build_rollouts_query())
    return to_csv(QueryResult(list(rows[0]) if rows else [], [tuple(row.values()) for row in rows]))


def count_matches_by_step(run: Run, search: RolloutSearch) -> pd.Series:
    return run.query(search.build_counts_query()).set_index("step")["matches"]


def mark_matches(tokens: list[Row], search_text: str | None) -> list[Row]:
    """Return `tokens`, with `found` set on each that overlaps a match of `search_text`."""
    if not search_text:
        return tokens
    texts = [
        "\0" if token.get("role") == OBSERVATION else (token["text"] or "").lower()
        for token in tokens
    ]
    ends, matched_indices = list(itertools.accumulate(map(len, texts))), set[int]()
    for match in re.finditer(re.escape(search_text.lower()), "".join(texts)):
        first = bisect.bisect_right(ends, match.start())
        last = bisect.bisect_left(ends, match.end())
        matched_indices.update(range(first, last + 1))
    return [
        token | {"found": True} if i in matched_indices else token for i, token in enumerate(tokens)
    ]


def list_finish_reasons(run: Run, table: str) -> list[str]:
    rows = run.rows(f"SELECT DISTINCT finish_reason FROM {table} ORDER BY 1 LIMIT 20")
    return [row["finish_reason"] for row in rows if row["finish_reason"]]


def read_text_previews(
    run: Run, table: str, rollout_keys: tuple[tuple[int, int], ...]
) -> dict[int, str]:
    """Return the start of each response in `rollout_keys`, for runs without tokens."""
    steps, ids = (", ".join({str(int(pair[i])) for pair in rollout_keys}) for i in (0, 1))
    rows = run.rows(
        f"SELECT rollout_id, left(response, $1) || if(length(response) > $1, '…', '') AS text "
        f"FROM {table} WHERE step IN ({steps}) AND rollout_id IN ({ids})",
        [_PREVIEW_CHARACTERS],
    )
    return {row["rollout_id"]: row["text"] or "" for row in rows}


def read_distinct_responses(run: Run, step: int, best_first: bool, limit: int) -> list[Row]:
    """Return a step's distinct responses with their counts, by reward or round-robin by group."""
    order = "isnan(reward), reward DESC" if best_first else "place, group_id"
    return run.rows(
        f"""
        SELECT step, rollout_id, reward, right(prompt, 160) AS prompt,
               left(response, 600) AS response, count(*) OVER alike AS copies,
               row_number() OVER (PARTITION BY group_id ORDER BY rollout_id) AS place
        FROM rollouts r WHERE step = ? WINDOW alike AS (PARTITION BY r.response)
        QUALIFY rollout_id = min(rollout_id) OVER alike ORDER BY {order}, rollout_id LIMIT ?""",
        [step, limit],
    )
