"""Writing and reading a run, also while others hold or break its files."""

import math
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np
import pytest
from filelock import FileLock

from rollscope import InputError
from rollscope.errors import StoreBusyError
from rollscope.records import Attempt, Event, StepRecord
from rollscope.spool import commit_files
from store import Run
from store.read import connection
from store.write import ingest
from store.write.writer import RunWriter
from tests.records import make_group, make_step, start_run, write_run

ROOT = Path(__file__).parent.parent.parent
CONTRACT = {
    "run": "run_id name config parent_run_id fork_step format_version",
    "metrics": "step name value",
    "signals": "step name value",
    "groups": "step group_id prompt_id kept drop_reason",
    "rollouts": "step rollout_id group_id prompt response reward kept finish_reason policy_version",
    "tokens": "step rollout_id position token_id text role trained logp_sampler logp_old logp_ref "
    "entropy value advantage",
    "turns": "step rollout_id turn action observation",
    "retrievals": "step rollout_id turn query rank passage_id score seconds",
    "updates": "step update_index model loss grad_norm lr",
    "timings": "step phase seconds",
    "checkpoints": "step path",
    "events": "step time kind message",
    "eval_rollouts": "step rollout_id prompt response reward",
}


def query_with_duckdb(run, sql):
    with duckdb.connect(str(run / "run.duckdb"), read_only=True) as db:
        return db.execute(sql).fetchall()


def list_steps(run):
    return [row["step"] for row in Run(run).rows("SELECT DISTINCT step FROM tokens ORDER BY 1")]


@contextmanager
def open_shell(run, read_only):
    """Another process with the store open, as a user's DuckDB shell has it."""
    script = (
        f"import duckdb, sys; db = duckdb.connect(sys.argv[1], read_only={read_only});"
        "print(flush=True); sys.stdin.read(); db.execute('FROM rollouts').fetchall()"
    )
    arguments = [sys.executable, "-c", script, str(run / "run.duckdb")]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
    assert process.returncode == 0


def test_plain_duckdb_sees_the_public_names_with_comments(tmp_path):
    run = write_run(tmp_path / "it's a run", [make_step(1)])
    for table, columns in CONTRACT.items():
        query_with_duckdb(run, f"SELECT {', '.join(columns.split())} FROM {table}")
    for catalog in ("duckdb_columns", "duckdb_tables", "duckdb_views"):
        assert (
            query_with_duckdb(run, f"FROM {catalog}() WHERE NOT internal AND comment IS NULL") == []
        )
    # Differences to the reference are 0.5, 0 and 1.
    k3 = sum(math.exp(-d) + d - 1 for d in (0.5, 0, 1))
    sums = query_with_duckdb(run, "SELECT kl, kl_k2, kl_k3 FROM rollouts")[0]
    assert sums == pytest.approx((1.5, 0.625, k3))


def test_null_nan_and_infinity_stay_apart(tmp_path):
    group = make_group(0, [None, math.nan, math.inf], value=np.array([math.nan, -math.inf, 0]))
    record = StepRecord(1, [group], signals={"a": None, "b": math.nan})
    run = write_run(tmp_path / "run", [record])
    assert str(query_with_duckdb(run, "SELECT reward FROM rollouts ORDER BY rollout_id")) == (
        "[(None,), (nan,), (inf,)]"
    )
    values = "SELECT value, entropy FROM tokens WHERE rollout_id = 0 ORDER BY position"
    assert str(query_with_duckdb(run, values)) == "[(nan, None), (-inf, None), (0.0, None)]"
    assert list(Run(run).signals()) == ["b"]


def test_resume_supersedes_later_steps_but_keeps_them(tmp_path):
    run = write_run(tmp_path / "run", [make_step(step, reward=1) for step in (1, 2, 3, 4)])
    for start, reward, steps in ((3, 2, (4, 5)), (2, 3, (3,))):
        with RunWriter(run) as writer:
            writer.resume_run(Attempt(start, {"steps": reward}))
            for step in steps:
                writer.commit_steps(make_step(step, reward))
    max_reward_sql = "SELECT step, max(reward) FROM rollouts GROUP BY 1 ORDER BY 1"
    assert query_with_duckdb(run, max_reward_sql) == [(1, 1), (2, 1), (3, 3)]
    assert query_with_duckdb(run, "SELECT count(*) FROM raw.steps") == [(7,)]
    assert Run(run).info().config == {"steps": 3}


@pytest.mark.parametrize("copy_limit", [0, connection.COPY_LIMIT_BYTES])
@pytest.mark.parametrize("read_only", [True, False])
def test_open_shell_neither_stops_writer_nor_loses_step(
    tmp_path, monkeypatch, read_only, copy_limit
):
    monkeypatch.setattr(connection, "COPY_LIMIT_BYTES", copy_limit)
    monkeypatch.setattr(connection, "_LOCK_WAIT_SECONDS", 0)
    monkeypatch.setattr("rollscope.spool.writer._CLOSE_TIMEOUT_SECONDS", 0)
    run = tmp_path / "run"
    writer = start_run(run)
    with open_shell(run, read_only) as holder:
        with writer:
            for step in (1, 2, 3):
                writer.commit_steps(make_step(step))
        if read_only or copy_limit:
            assert list_steps(run) == [1, 2, 3]
        else:
            with pytest.raises(StoreBusyError, match=str(holder.pid)):
                list_steps(run)
    assert list_steps(run) == [1, 2, 3]
    assert query_with_duckdb(run, "SELECT count(*) FROM steps") == [(3,)]
    assert commit_files.list_pending(run) == []


def test_reader_reports_an_ingest_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "COPY_LIMIT_BYTES", 0)
    monkeypatch.setattr(connection, "_INGEST_WAIT_SECONDS", 0.2)
    run = write_run(tmp_path / "run", [make_step(1)])
    ingest_lock = FileLock(run / "ingest.lock")
    with (
        open_shell(run, read_only=False),
        ingest_lock,
        pytest.raises(StoreBusyError, match="backlog"),
    ):
        list_steps(run)


def test_compacting_keeps_every_row(tmp_path):
    run = write_run(tmp_path / "run", [make_step(1), make_step(2)])
    before = [query_with_duckdb(run, f"FROM {table}") for table in CONTRACT]
    size = (run / "run.duckdb").stat().st_size
    ingest.compact_store(run)
    assert [query_with_duckdb(run, f"FROM {table}") for table in CONTRACT] == before
    assert (run / "run.duckdb").stat().st_size < size


def test_spool_file_is_ingested_once(tmp_path):
    run = tmp_path / "run"
    with start_run(run) as writer, connection.get_thread_lock(run):
        writer.commit_steps(make_step(1))
        (file,) = commit_files.list_pending(run)
        content = file.read_bytes()
        assert ingest.ingest_pending(run)
        file.write_bytes(content)  # As if the process had died before removing it.
        assert len(Run(run).rows("FROM steps")) == 1
    assert query_with_duckdb(run, "SELECT count(*) FROM steps") == [(1,)]


_WRITER = """
import sys, pathlib
from store.read import connection
from store.write import ingest
from tests.records import make_step, start_run
connection.COPY_LIMIT_BYTES, ingest._COPY_AT_FILES = int(sys.argv[2]), 2
writer = start_run(pathlib.Path(sys.argv[1]))
for step in range(1, 400):
    writer.commit_steps(make_step(step))
    print(step, flush=True)
    ingest.ingest_pending(writer.path)
"""


def _start_writer(run, copy_limit):
    arguments = [sys.executable, "-c", _WRITER, str(run), str(copy_limit)]
    return subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("copy_limit", "delay", "network"),
    [(0, 0.03, "0"), (0, 0.09, "0"), (2**30, 0.06, "0"), (0, 0.3, "1")],
)
def test_sigkill_leaves_only_whole_steps(tmp_path, monkeypatch, copy_limit, delay, network):
    monkeypatch.setenv("ROLLSCOPE_NETWORK_FILESYSTEM", network)
    run = tmp_path / "run"
    with _start_writer(run, copy_limit) as process:
        assert [process.stdout.readline() for _ in range(3)][-1] == "3\n"
        assert Run(run).info().status == "running"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(delay)
        process.send_signal(signal.SIGKILL)
        committed_count = 3 + len(process.stdout.readlines())
    info = Run(run).info()
    assert info.status == "killed" and info.last_step >= committed_count
    for table, per_step in (("tokens", 6), ("rollouts", 2), ("updates", 1), ("signals", 1)):
        assert query_with_duckdb(run, f"SELECT count(*) FROM {table}") == [
            (per_step * info.last_step,)
        ]


def test_small_store_opens_at_any_moment_while_it_is_written(tmp_path):
    run, seen = tmp_path / "run", set()
    with _start_writer(run, connection.COPY_LIMIT_BYTES) as process:
        process.stdout.readline()
        while len(seen) < 8 and process.poll() is None:
            counts = "SELECT count(*), (SELECT count(*) FROM tokens) FROM steps"
            ((steps, tokens),) = query_with_duckdb(run, counts)
            assert tokens == 6 * steps
            seen.add(steps)
        process.kill()
    assert len(seen) == 8


@pytest.mark.parametrize(
    ("kind", "status"), [("finish", "finished"), ("stop", "stopped"), ("exception", "failed")]
)
def test_status_follows_the_last_attempt(tmp_path, kind, status):
    run = tmp_path / "run"
    with start_run(run) as writer:
        writer.commit_event(Event(kind, "why"))
    assert (Run(run).info().status, Run(run).info().ending) == (status, "why")
    with RunWriter(run) as writer:
        writer.resume_run(Attempt(0, {}))
        assert Run(run).info().status == "running"
        Run(run).request_stop()
        assert writer.stop_requested
    assert Run(run).info().status == "killed"


def test_copy_with_pending_steps_opens_elsewhere(tmp_path):
    with start_run(tmp_path / "run") as writer, connection.get_thread_lock(writer.path):
        writer.commit_steps(make_step(1))
        shutil.copytree(writer.path, tmp_path / "copy")
        assert Run(tmp_path / "copy").info().status == "killed"
    assert list_steps(tmp_path / "copy") == [1]


def test_unreadable_run_is_reported(tmp_path):
    with pytest.raises(InputError, match=r"has no run\.duckdb"):
        Run(tmp_path)
    run = write_run(tmp_path / "run", [make_step(1)])
    with duckdb.connect(str(run / "run.duckdb")) as db:
        db.execute("UPDATE raw.run SET format_version = 99")
    with pytest.raises(InputError, match="Upgrade Rollscope"):
        Run(run).info()
    (run / "run.duckdb").write_bytes(b"not a database" * 1000)
    with pytest.raises(InputError, match="damaged"):
        Run(run).info()
