"""An untrusted store can contain SQL. Opening the run executes none of it."""

import shutil

import duckdb
import pytest

from rollscope import InputError
from rollscope.records import Event
from rollscope.spool.writer import report_event
from store import Run
from store.read.connection import SharedDatabase
from store.write import ingest
from tests.records import make_step, write_run

RAN = "error('their code ran')"


@pytest.fixture(scope="module")
def valid_run(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("vetting") / "run", [make_step(1)])


@pytest.fixture
def tamper(valid_run, tmp_path):
    def copy_with(sql):
        copy = shutil.copytree(valid_run, tmp_path / "theirs")
        with duckdb.connect(copy / "run.duckdb") as db:
            db.execute(sql)
        return copy

    return copy_with


@pytest.mark.parametrize("shared", [False, True])
def test_modified_views_are_replaced_by_standard_views(tamper, shared):
    path = tamper(f"CREATE OR REPLACE VIEW steps AS SELECT {RAN}::BIGINT AS step")

    assert Run(path, database=SharedDatabase() if shared else None).info().last_step == 1


@pytest.mark.parametrize(
    "planted",
    [
        f"CREATE MACRO max(x) AS {RAN}",
        f"DROP TABLE raw.run; CREATE VIEW raw.run AS SELECT {RAN}::INT AS format_version",
        "DROP TABLE raw.steps; CREATE TABLE raw.steps (attempt INT, step AS (abs(attempt)))",
    ],
)
def test_anything_else_that_would_run_is_refused(tamper, planted):
    path = tamper(planted)
    with pytest.raises(InputError, match="holds code"):
        Run(path, database=SharedDatabase()).info()

    report_event(path, 1, Event("warning", "Waits in the spool."))
    with pytest.raises(InputError, match="holds code"):
        ingest.ingest_pending(path)


def test_trigger_is_rejected_before_write_fires_it(valid_run, tmp_path):
    path = shutil.copytree(valid_run, tmp_path / "theirs")
    with duckdb.connect() as db:
        # Only a file in this storage format can hold a trigger.
        db.execute(f"ATTACH '{path / 'run.duckdb'}' AS theirs (STORAGE_VERSION 'v2.0.0')")
        db.execute("USE theirs; CHECKPOINT")
        db.execute(
            "CREATE TRIGGER t AFTER INSERT ON raw.events FOR EACH STATEMENT "
            f"DELETE FROM raw.steps WHERE {RAN}"
        )
    report_event(path, 1, Event("warning", "Waits in the spool."))

    with pytest.raises(InputError, match="a trigger"):
        ingest.ingest_pending(path)


def test_views_and_macros_with_new_names_are_allowed(tamper):
    path = tamper("CREATE MACRO twice(x) AS 2 * x; CREATE VIEW mine AS SELECT twice(4) AS n")

    assert Run(path).rows("FROM mine") == [{"n": 8}]
