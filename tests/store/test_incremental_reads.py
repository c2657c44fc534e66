"""Caching and pruning for large and live runs do not change any result."""

import math
import shutil
import subprocess
import sys

import duckdb
import numpy as np
import pytest

from benchmarks.scale import synthetic
from rollscope import InputError
from rollscope.records import Attempt, StepRecord
from rollscope.spool import commit_files
from store import Run, RunInfo
from store.read import connection, history, top_kl_tokens, user_cache
from store.read.connection import SharedDatabase
from store.write import ingest
from store.write.writer import RunWriter
from tests.records import make_step, start_run, write_run
from workbench.ui.cache import SizedCache


@pytest.fixture
def fetched(monkeypatch):
    """The steps of each result that a handle takes from DuckDB."""
    steps, split = [], history._split_by_name

    def record_steps(rows):
        steps.append(sorted(rows["step"].to_pylist()))
        return split(rows)

    monkeypatch.setattr(history, "_split_by_name", record_steps)
    return steps


def read_rewards(run):
    return run.signals()["reward"].to_dict()


def test_live_run_is_read_from_its_last_step_on(tmp_path, fetched):
    with start_run(tmp_path / "run") as writer:
        for step in (1, 2, 3):
            writer.commit_steps(make_step(step, 2 * step))
        run = Run(writer.path)
        rewards_series = run.signals()["reward"]
        rewards_series.iloc[0] = -1  # The cache is unaffected.
        writer.commit_steps(make_step(4, 8))
        ingest.ingest_pending(writer.path)
        writer.commit_steps(make_step(5, 10))
        assert read_rewards(run) == {1: 1, 2: 2, 3: 3, 4: 4, 5: 5}
    assert fetched == [[1, 2, 3], [3, 4, 5]]


def test_late_rows_a_resume_and_an_edit_are_all_seen(tmp_path):
    with start_run(tmp_path / "run") as writer:
        for step in (1, 3, 4):
            writer.commit_steps(make_step(step, 2))
        run = Run(writer.path)
        assert list(read_rewards(run)) == [1, 3, 4]
        writer.commit_steps(make_step(2, 2))
        assert list(read_rewards(run)) == [1, 2, 3, 4]
    with RunWriter(run.path) as writer:
        writer.resume_run(Attempt(1, {}))
        writer.commit_steps(make_step(2, 6))
        assert read_rewards(run) == {1: 1, 2: 3}
    with duckdb.connect(run.path / "run.duckdb") as db:
        db.execute("UPDATE raw.signals SET value = 7 WHERE step = 1")
    assert read_rewards(run) == {1: 7, 2: 3}


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    records = [synthetic.make_step(step, 6, 2000, faulty=step == 3) for step in (1, 2, 3)]
    first, second, third = records[0].groups[0].rollouts[:3]
    first.logp_old[0], second.logp_old[0] = math.nan, -math.inf
    third.logp_old[0], third.drop_reason = -500, "surplus"
    return Run(write_run(tmp_path_factory.mktemp("noisy") / "run", records))


@pytest.mark.parametrize("order", ["kl-low", "kl-high"])
@pytest.mark.parametrize(
    ("limit", "most"), [(1, 512), (20, 512), (20, 8), (3, 20), (5, 0), (9000, 512)]
)
def test_top_kl_tokens_match_a_full_sort(noisy, monkeypatch, order, limit, most):
    monkeypatch.setattr(top_kl_tokens, "_FIRST_ROLLOUTS", 1)
    monkeypatch.setattr(top_kl_tokens, "_MAX_LOOKUPS", most)
    kl = noisy.query("SELECT kl FROM tokens WHERE trained")["kl"].to_numpy()
    sign = -1 if order == "kl-low" else 1
    expected = sign * np.sort(sign * kl)[::-1][:limit]
    actual = [token["kl"] for token in top_kl_tokens.worst_tokens(noisy, order, limit)]
    np.testing.assert_array_equal(actual, expected)


def test_unknown_order_is_rejected(noisy):
    with pytest.raises(InputError, match="kl-low"):
        top_kl_tokens.worst_tokens(noisy, "reward")


def test_run_without_tokens_has_no_top_tokens(tmp_path):
    assert top_kl_tokens.worst_tokens(Run(write_run(tmp_path / "run", [StepRecord(1)]))) == []


def test_user_cache_holds_until_run_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run = Run(write_run(tmp_path / "run", [make_step(1)]))
    info = user_cache.get_or_compute(run.path, RunInfo, run.info)
    assert user_cache.get_or_compute(run.path, RunInfo, pytest.fail) == info
    (file,) = (tmp_path / "cache").glob("*/*/*")
    file.write_bytes(file.read_bytes()[:-9])
    assert user_cache.get_or_compute(run.path, RunInfo, run.info) == info
    with RunWriter(run.path) as writer:
        writer.resume_run(Attempt(1, {}))
    assert user_cache.get_or_compute(run.path, RunInfo, run.info).status == "killed"


def test_cache_evicts_by_size_and_age():
    answers = SizedCache(limit_bytes=25_000)
    for name in "abc":
        answers.put(name, {"rows": [name * 1000 for _ in range(10)]})
        answers.get("a")
    assert [answers.get(name) is not None for name in "abc"] == [True, False, True]


def test_long_spool_is_ingested_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(ingest, "_TRANSACTION_BYTES", 1)
    monkeypatch.setattr(connection, "COPY_LIMIT_BYTES", 0)
    with start_run(tmp_path / "run") as writer, connection.get_thread_lock(writer.path):
        for step in (1, 2, 3):
            writer.commit_steps(make_step(step))
        last = commit_files.list_pending(writer.path)[-1]
        last.write_text("?")
        with pytest.raises(InputError, match="damaged"):
            ingest.ingest_pending(writer.path)
        assert commit_files.list_pending(writer.path) == [last]
        last.unlink()
    assert Run(writer.path).info().last_step == 2


def test_moving_a_live_run_is_reported(tmp_path):
    with start_run(tmp_path / "run") as writer:
        writer.commit_steps(make_step(1))
        handle = Run(writer.path)
        moved_path = shutil.move(writer.path, tmp_path / "moved")
        with pytest.raises(InputError, match="Resume it at its new path"):
            writer.commit_steps(make_step(2))
    with pytest.raises(InputError, match="moved or deleted"):
        handle.info()
    assert Run(moved_path).info().last_step == 1


def test_shared_database_holds_no_store_and_reaches_no_other_file(tmp_path):
    path, database = write_run(tmp_path / "it's a run", [make_step(1)]), SharedDatabase()
    (tmp_path / "notes.txt").write_text("private")
    (tmp_path / "link").symlink_to(path)
    run = Run(path, database=database)
    assert read_rewards(run) == read_rewards(Run(tmp_path / "link", database=database)) == {1: 0.5}
    with pytest.raises(duckdb.PermissionException):
        run.rows("FROM read_text(?)", [str(tmp_path / "notes.txt")])
    with RunWriter(path) as writer, connection.get_thread_lock(path):
        writer.resume_run(Attempt(1, {}))
        writer.commit_steps(make_step(2))
        assert commit_files.list_pending(path) and read_rewards(run) == {1: 0.5, 2: 0.5}
    edit = "import duckdb, sys; duckdb.connect(sys.argv[1]).execute(sys.argv[2])"
    arguments = [path / "run.duckdb", "UPDATE raw.signals SET value = 7"]
    subprocess.run([sys.executable, "-c", edit, *arguments], check=True)
    assert read_rewards(run) == {1: 7, 2: 7}
