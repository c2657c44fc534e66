"""User-written read-only SQL over one or more runs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollscope import InputError
from store.sql import process

TIME_LIMIT_SECONDS = 60.0
RESULT_LIMIT_BYTES = 256 * 2**20
MAX_CHARACTERS, MAX_RUNS = 100_000, 1000
_OPEN_TIMEOUT_SECONDS = 300.0

_EXAMPLES = {
    "Reward and KL by step": """\
SELECT {run}step,
       any_value(value) FILTER (name = 'reward') AS reward,
       any_value(value) FILTER (name = 'kl') AS kl,
       any_value(value) FILTER (name = 'kl_token') AS kl_token
FROM signals
GROUP BY {key}step
ORDER BY {key}step""",
    "Tokens with the most negative KL": """\
SELECT {run}step, rollout_id, position, text, role, kl, logp_sampler, logp_old, logp_ref
FROM tokens
WHERE trained
ORDER BY kl
LIMIT 20""",
    "KL by token role": """\
SELECT {run}step, role, count(*) AS tokens, sum(kl) AS kl
FROM tokens
WHERE trained
GROUP BY {key}step, role
ORDER BY {key}step, role""",
    "Largest training-inference mismatch": """\
SELECT {run}step, rollout_id, position, text, role, logp_sampler - logp_old AS gap
FROM tokens
WHERE trained
ORDER BY abs(gap) DESC
LIMIT 20""",
    "Best rollouts of the last step": """\
SELECT {run}step, rollout_id, reward, kl, prompt, response
FROM rollouts r
WHERE step = (SELECT max(step) FROM rollouts{run_filter})
ORDER BY reward DESC
LIMIT 20""",
    "Dropped groups and their cost": """\
SELECT {run}step, count(*) AS generated,
       count(*) FILTER (NOT kept) AS dropped,
       sum(seconds) FILTER (NOT kept) AS seconds_lost
FROM groups
GROUP BY {key}step
ORDER BY {key}step""",
    "Largest gradients": """\
SELECT {run}step, update_index, model, grad_norm, loss, ratio_max, lr, applied
FROM updates
ORDER BY grad_norm DESC
LIMIT 20""",
    "Time by phase": """\
SELECT {run}phase, sum(seconds) AS total_seconds,
       sum(seconds) / sum(sum(seconds)) OVER ({partition}) AS share
FROM timings
GROUP BY {key}phase
ORDER BY {key}total_seconds DESC""",
}


def get_examples(several_runs: bool = False) -> dict[str, str]:
    """Return example queries by title. With `several_runs`, they group by run name and id."""
    fragments = {
        "run": "run_name, ",
        "key": "run_name, run_id, ",
        "partition": "PARTITION BY run_name, run_id",
        "run_filter": " WHERE run_id = r.run_id",
    }
    fragments = fragments if several_runs else dict.fromkeys(fragments, "")
    return {name: sql.format(**fragments) for name, sql in _EXAMPLES.items()}


EXAMPLES = get_examples()


@dataclass(frozen=True)
class QueryResult:
    columns: list[str]
    """The column names, made distinct so that a row can become a JSON object."""
    rows: list[tuple[Any, ...]]
    """NULL is None, and NaN is NaN."""
    truncated: bool = False


def run_query(
    runs: Sequence[Path],
    sql: str,
    max_rows: int | None = None,
    seconds: float = TIME_LIMIT_SECONDS,
    max_bytes: int = RESULT_LIMIT_BYTES,
) -> QueryResult:
    """Run `sql` on `runs`. With several runs, every table gains `run_id` and `run_name`."""
    if len(sql) > MAX_CHARACTERS:
        raise InputError(f"The query is over {MAX_CHARACTERS:,} characters long. Shorten it.")
    if len(runs) > MAX_RUNS:
        raise InputError(
            f"A query accepts at most {MAX_RUNS:,} runs, and {len(runs):,} were given. Split it."
        )
    rows: list[tuple[Any, ...]] = []
    try:
        with process.acquire_worker() as worker:
            worker.send_request(([run.absolute() for run in runs], sql, max_rows, max_bytes))
            worker.receive_message(time.monotonic() + _OPEN_TIMEOUT_SECONDS)
            deadline = time.monotonic() + seconds
            columns = worker.receive_message(deadline)
            while batch := worker.receive_message(deadline):
                rows += batch
    except TimeoutError as error:
        raise InputError(
            f"The query exceeded its time limit of {seconds:g} s. Narrow it, by step for example."
        ) from error
    return QueryResult(columns, rows[:max_rows], max_rows is not None and len(rows) > max_rows)
