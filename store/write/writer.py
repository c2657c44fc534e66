"""The writer of the native trainer and the importers, which ingests in a background thread."""

from pathlib import Path

from rollscope.records import Attempt
from rollscope.spool.writer import SpoolWriter
from store.read import connection
from store.write import ingest


class RunWriter(SpoolWriter):
    def __init__(self, run: Path) -> None:
        super().__init__(
            run, lambda path: ingest.ingest_pending(path), "Stop it first, or use --fork."
        )

    def resume_run(self, attempt: Attempt) -> None:
        with connection.connect_read_only([self.path]) as db:
            attempt_number = db.execute("SELECT max(attempt) + 1 FROM attempts").fetchall()[0][0]
        self.begin_attempt(attempt_number, attempt)
