"""Steps whose token metrics were recomputed from checkpoints, on retokenized text."""

import json

from store.run import Run

RECOMPUTED_EVENT = "measured"
"""The event kind of such a step. Its details list the added `signals`."""


def read_caveats(run: Run) -> dict[int, str]:
    """Return the caveat to display for each recomputed step."""
    rows = run.rows("SELECT step, message FROM events WHERE kind = ?", [RECOMPUTED_EVENT])
    return {row["step"]: row["message"] for row in rows}


def read_signal_names(run: Run) -> set[str]:
    """Return the names of the signals that were recomputed, not logged by the trainer."""
    rows = run.rows("SELECT DISTINCT details FROM events WHERE kind = ?", [RECOMPUTED_EVENT])
    return {name for row in rows for name in json.loads(row["details"] or "{}").get("signals", ())}
