"""Detection of steps that are missing from a store."""

from itertools import pairwise
from typing import NamedTuple

from rollscope.records import GAP
from rollscope.spool import heartbeat
from store.run import Run

_JUMPS = """
    SELECT before + 1 AS first, step - 1 AS last, step - before AS width
    FROM (SELECT step, lag(step, 1, ?) OVER (ORDER BY step) AS before FROM steps)
    WHERE width > 1 ORDER BY first"""
_COMMIT_NAMES = "SELECT name FROM raw.commits WHERE regexp_full_match(name, '\\d+-\\d+')"
_GAP_EVENTS = f"SELECT step, message FROM events WHERE kind = '{GAP}' ORDER BY step, time"


class Gap(NamedTuple):
    first_step: int
    last_step: int
    message: str
    lost_in_copy: bool = True
    """Whether the steps were committed and lost in a copy, so that the original run has them."""


def find_gaps(run: Run) -> list[Gap]:
    """Return the missing steps of `run`.

    Copying a live run can lose steps that are ingested between the copy of `run.duckdb` and the
    copy of the spool.
    """
    last_heartbeat = None if run.get_heartbeat() else heartbeat.read_last_heartbeat(run.path)
    with run.snapshot():
        info = run.info()
        if info.source == "rollscope":  # The native trainer commits every step.
            jumps = run.rows(_JUMPS, [info.fork_step or 0])
        else:
            jumps = _select_widest(run.rows(_JUMPS, [None]), _count_commit_gaps(run))
        spans = [(jump["first"], jump["last"]) for jump in jumps]
        # The heartbeat's step was not yet committed.
        if last_heartbeat and info.status == "killed" and last_heartbeat.step - 1 > info.last_step:
            spans.append((info.last_step + 1, last_heartbeat.step - 1))
        gaps = [Gap(first, last, _format_gap(first, last)) for first, last in spans]
        gap_events = run.rows(_GAP_EVENTS)
    gaps += [
        Gap(r["step"] or 0, r["step"] or 0, r["message"], lost_in_copy=False) for r in gap_events
    ]
    return sorted(gaps)


def _count_commit_gaps(run: Run) -> int:
    """Count the breaks in commit numbers, which are consecutive even if a trainer skips steps."""
    names = (row["name"].partition("-") for row in run.rows(_COMMIT_NAMES))
    commits = sorted((int(attempt), int(number)) for attempt, _, number in names)
    return sum(b > 0 and b != a + 1 for (_, a), (_, b) in pairwise([(0, -1), *commits]))


def _select_widest(jumps: list[dict[str, int]], count: int) -> list[dict[str, int]]:
    return sorted(jumps, key=lambda jump: -jump["width"])[:count]


def _format_gap(first: int, last: int) -> str:
    return f"Step {first} is missing." if first == last else f"Steps {first} to {last} are missing."
