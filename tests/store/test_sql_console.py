import math
import shutil

import duckdb
import pytest

from rollscope import InputError
from store.sql import console, process
from tests.records import make_step, write_run


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, odd = tmp_path_factory.mktemp("console"), make_step(2)
    odd.signals = {"reward": math.nan, "kl": None}
    return [write_run(root / "a", [make_step(1), odd]), write_run(root / "b", [make_step(1)])]


def test_null_and_nan_stay_apart(runs):
    answer = console.run_query(runs[:1], "SELECT value FROM signals WHERE step = 2 ORDER BY name")

    assert answer.rows[0] == (None,)
    assert math.isnan(answer.rows[1][0])


def test_several_runs_are_stacked(runs):
    answer = console.run_query(
        runs, "SELECT run_name, count(*) FROM rollouts GROUP BY 1 ORDER BY 1"
    )

    assert answer.rows == [("a", 4), ("b", 2)]


@pytest.mark.parametrize(
    "sql",
    [
        *console.EXAMPLES.values(),
        "-- é\nFROM steps;",
        "DESCRIBE tokens",
        "SUMMARIZE updates",
        "PIVOT signals ON name USING any_value(value) GROUP BY step",
        "WITH s AS (FROM signals) PIVOT s ON name USING any_value(value)",
        "/* é */ EXPLAIN ANALYZE FROM steps",
    ],
)
def test_read_statements_return_rows(runs, sql):
    assert console.run_query(runs[:1], sql).rows


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("DELETE FROM raw.tokens", "is read-only"),
        ("CREATE TEMP TABLE t AS SELECT 1", "is read-only"),
        ("CREATE TEMP TABLE t AS PIVOT signals ON name", "is read-only"),
        ("WITH s AS (SELECT 1) INSERT INTO raw.steps PIVOT signals ON name", "is read-only"),
        ("COPY steps TO '{store}' (FORMAT csv)", "is read-only"),
        ("EXPLAIN ANALYZE COPY (FROM steps) TO '{store}' (FORMAT csv)", "is read-only"),
        ("EXPLAIN (ANALYZE) COPY (FROM steps) TO '{store}' (FORMAT csv)", "is read-only"),
        ("INSTALL httpfs", "is read-only"),
        ("SET memory_limit = '1TB'", "is read-only"),
        ("FROM read_text('{secret}')", "disabled"),
        ("LOAD httpfs", "is read-only"),
        ("ATTACH '{secret}' AS other", "is read-only"),
        ("FROM '{secret}.csv'", "disabled"),
        ("FROM glob('{secret}*')", "disabled"),
        ("FROM query('FROM read_text(''{secret}'')')", "disabled"),
        ("FROM enable_logging(storage = 'file', storage_path = '{store}')", "locked"),
        pytest.param("SELECT 1" + " " * console.MAX_CHARACTERS, "Shorten it", id="long"),
        ("SELECT 1; SELECT 2", "one SQL statement"),
        ("-- nothing", "one SQL statement"),
        ("SELEC 1", "syntax error"),
        ("SELECT rewrd FROM rollouts", "reward"),
    ],
)
def test_disallowed_statements_are_rejected_without_side_effects(runs, tmp_path, sql, message):
    store, secret = runs[0] / "run.duckdb", tmp_path / "secret.txt"
    secret.write_text("secret")
    before = store.read_bytes()

    with pytest.raises(InputError, match=message):
        console.run_query(runs[:1], sql.format(store=store, secret=secret))

    assert store.read_bytes() == before


@pytest.mark.parametrize(
    "sql", ["FROM {}", "SELECT levenshtein(repeat('a', 3000000), repeat('b', 3000000))"]
)
def test_endless_query_is_stopped(runs, sql):
    with pytest.raises(InputError, match="exceeded its time limit"):
        console.run_query(runs[:1], sql.format("range(10000000000000)"), seconds=0.2)


@pytest.mark.parametrize(("count", "truncated"), [(5, False), (6, True), (10**12, True)])
def test_row_limit_reports_truncation(runs, count, truncated):
    answer = console.run_query(runs[:1], f"FROM range({count})", max_rows=5)

    assert (len(answer.rows), answer.truncated) == (5, truncated)


def test_repeated_column_names_are_made_distinct(runs):
    assert console.run_query(runs[:1], "SELECT 1 a, 2 a, 3 a_1").columns == ["a", "a_2", "a_1"]


def test_one_huge_value_cannot_pass_the_memory_limit(runs, monkeypatch):
    monkeypatch.setattr(process, "MEMORY_LIMIT_BYTES", 400 * 2**20)

    with pytest.raises(InputError, match="memory limit"):
        console.run_query(
            runs[:1], "SELECT length(repeat('a', 700000000 + step)) FROM steps LIMIT 1"
        )

    assert console.run_query(runs[:1], "SELECT 1").rows == [(1,)]


def test_too_large_a_result_or_too_many_runs_are_refused(runs):
    with pytest.raises(InputError, match="result is over 1 MB"):
        console.run_query(runs[:1], "SELECT repeat('a', 2000000)", max_bytes=2**20)
    with pytest.raises(InputError, match="Split it"):
        console.run_query(runs * console.MAX_RUNS, "SELECT 1")


def copy_and_modify(run, tmp_path, sql):
    copy, secret = shutil.copytree(run, tmp_path / "theirs"), tmp_path / "secret.txt"
    secret.write_text("the secret")
    with duckdb.connect(copy / "run.duckdb") as db:
        db.execute(sql.format(secret=secret))
    return copy


@pytest.mark.parametrize(
    ("planted", "sql", "message"),
    [
        ("CREATE VIEW notes AS FROM read_text('{secret}')", "FROM notes", "disabled|not exist"),
        (
            "CREATE MACRO note() AS (SELECT content FROM read_text('{secret}'))",
            "SELECT note()",
            "disabled|not exist",
        ),
        (
            "DROP TABLE raw.run; CREATE VIEW raw.run AS "
            "SELECT error(content)::INT AS format_version FROM read_text('{secret}')",
            "SELECT 1",
            "raw.run is computed",
        ),
    ],
)
def test_code_in_a_store_reads_no_file(runs, tmp_path, planted, sql, message):
    with pytest.raises(InputError, match=message) as refusal:
        console.run_query([copy_and_modify(runs[0], tmp_path, planted)], sql)

    assert "the secret" not in str(refusal.value)
