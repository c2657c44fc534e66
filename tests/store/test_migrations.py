"""Stores and spools of each released format. See tests/fixtures/README.md."""

import hashlib
import json
import shutil
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

from rollscope import InputError
from rollscope.records import Event
from rollscope.spool import commit_files
from rollscope.spool.writer import report_event
from store import Run
from store.write import ingest

FIXTURES = Path(__file__).parents[1] / "fixtures"
LAST_STEPS = {
    "format-1": 12,
    "format-1-extended": 4,
    "spool-1-extended": 1,
    "format-2": 2,
    "format-3": 2,
}
ADDED_SIGNALS = ("reward_min", "reward_max", "advantage_max", "ratio_max", "capped_fraction")


def copy_fixture(name, tmp_path):
    return shutil.copytree(FIXTURES / name / "run", tmp_path / "run")


def read_stored_version(path):
    with duckdb.connect(path / "run.duckdb", read_only=True) as db:
        return db.execute("SELECT format_version FROM run").fetchone()[0]


def write_event(path):
    report_event(path, 1, Event("note", "A write.", 0))
    assert ingest.ingest_pending(path)


def assert_frozen_contents(run, name):
    """Every frozen row is unchanged. Only the version and the migration's additions differ."""
    filters = {"events": "kind != 'note'"}
    if name == "format-1":
        filters["signals"] = f"name NOT IN {ADDED_SIGNALS}"
    for view, frozen in json.loads((FIXTURES / name / "contents.json").read_text()).items():
        columns = ", ".join(f'"{column}"' for column in frozen["columns"].split())
        columns = columns.replace('"format_version"', f"{name.split('-')[1]} AS format_version")
        rows = run.rows(f'SELECT {columns} FROM "{view}" WHERE {filters.get(view, "true")}')
        lines = sorted(json.dumps(list(row.values()), default=str) for row in rows)
        digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]
        assert (view, len(rows), digest) == (view, frozen["rows"], frozen["sha256"])
    assert (run.info().status, run.info().last_step) == ("finished", LAST_STEPS[name])


@pytest.mark.parametrize("name", LAST_STEPS)
def test_run_opens_whole_without_a_write(name, tmp_path, monkeypatch):
    monkeypatch.setattr(
        ingest, "ingest_pending", lambda _: False
    )  # As for a read-only or live run.
    path = copy_fixture(name, tmp_path)
    files = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
    assert_frozen_contents(Run(path), name)
    assert {file: file.read_bytes() for file in path.rglob("*") if file.is_file()} == files


@pytest.mark.parametrize("name", LAST_STEPS)
def test_write_migrates_and_keeps_every_row(name, tmp_path):
    path = copy_fixture(name, tmp_path)
    write_event(path)
    assert read_stored_version(path) == 3
    assert_frozen_contents(Run(path), name)


def test_missing_signals_are_the_same_before_and_after_migration(tmp_path):
    run = Run(copy_fixture("format-1", tmp_path))
    expected = run.query("SELECT max(reward) AS value FROM rollouts GROUP BY step ORDER BY step")
    before = run.curves()
    assert read_stored_version(run.path) == 1
    assert before["reward_max"].dropna().tolist() == expected["value"].tolist()
    write_event(run.path)
    assert Run(run.path).curves().equals(before)


def test_version_1_divergence_gets_its_stop_reason(tmp_path):
    path = copy_fixture("format-1", tmp_path)
    with duckdb.connect(path / "run.duckdb") as db:
        db.execute(
            "UPDATE raw.events SET kind = 'exception', message = 'FloatingPointError: NaN' "
            "WHERE kind = 'finish'"
        )
    assert Run(path).info().stop_reason == "diverged"
    write_event(path)
    assert Run(path).info().stop_reason == "diverged"


def test_newer_spool_format_is_refused_and_kept(tmp_path):
    path = copy_fixture("format-2", tmp_path)
    file = commit_files.list_pending(path)[0]
    table = pa.ipc.open_file(file.read_bytes()).read_all()
    schema = table.schema.with_metadata({commit_files.VERSION_KEY: "4"})
    with pa.ipc.new_file(str(file), schema) as writer:
        writer.write_table(table)
    with pytest.raises(InputError, match=r"spool format 4.*Upgrade Rollscope"):
        Run(path).info()
    assert file.exists()
