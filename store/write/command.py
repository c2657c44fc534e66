"""The subprocess through which a recorder uses the store: `ingest RUN` or `counters RUN`."""

import json
import sys
from pathlib import Path

from rollscope import InputError
from rollscope.spool.ingester import LOCKED
from store.read import connection
from store.write import ingest

_COUNTERS = """
    SELECT source, (SELECT max(attempt) FROM attempts) AS attempt,
           (SELECT coalesce(max(rollout_id) + 1, 0) FROM (
               SELECT rollout_id FROM raw.rollouts UNION ALL
               SELECT rollout_id FROM raw.eval_rollouts)) AS next_rollout
    FROM run"""


def main() -> None:
    action, run = sys.argv[1], Path(sys.argv[2])
    try:
        if action == "ingest":
            sys.exit(0 if ingest.ingest_pending(run) else LOCKED)
        with connection.connect_read_only([run]) as db:
            print(json.dumps(db.sql(_COUNTERS).to_arrow_table().to_pylist()[0]))
    except (InputError, OSError) as error:
        sys.exit(str(error))
