import shutil

import duckdb
import pytest

from rollscope.records import Attempt, RunHeader
from store import catalog
from store.read.revision import compute_revision
from store.write.writer import RunWriter
from tests.records import make_step, start_run, write_run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("catalog") / "base", [make_step(1), make_step(2)])


def create_fork(parent, path):
    run_id = catalog.read_entry("", parent).info.run_id
    with RunWriter(path) as writer:
        header = RunHeader(path.name, {}, parent_run_id=run_id, parent_name=parent.name)
        writer.create_run(header, Attempt(0, {}))
    return path


def test_finds_nested_runs_and_a_directory_that_is_a_run(original, tmp_path):
    nested = shutil.copytree(original, tmp_path / "sweep" / "seed-0")
    shutil.copytree(original, nested / "inside-a-run")
    shutil.copytree(original, tmp_path / ".hidden" / "run")
    (tmp_path / "notes.txt").touch()

    assert catalog.find([tmp_path, original, tmp_path / "absent"]) == {
        "seed-0": nested,
        "base": original,
    }


def test_run_reached_twice_is_listed_once(original, tmp_path):
    (tmp_path / "alias").symlink_to(original)
    (tmp_path / "loop").symlink_to(tmp_path)

    assert catalog.find([original.parent, original, tmp_path]) == {"base": original}


def test_directories_with_the_same_name_get_distinct_keys(original, tmp_path):
    for relative_path in ("a/runs/base", "b/runs/base", "c/base"):
        shutil.copytree(original, tmp_path / relative_path)

    assert set(catalog.find([tmp_path])) == {"a/runs/base", "b/runs/base", "c/base"}


def test_launch_without_store_is_listed(tmp_path):
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / catalog.LAUNCH_RECORD).write_text("{}")

    assert catalog.scan_directories([tmp_path]) == [catalog.CatalogEntry("new", tmp_path / "new")]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "damaged"),
        ("DROP VIEW steps", "Restore it from a copy"),
        ("UPDATE raw.run SET format_version = 99", "Upgrade Rollscope"),
    ],
)
def test_damaged_run_gets_message_and_hides_no_other(original, tmp_path, damage, message):
    store = shutil.copytree(original, tmp_path / "bad") / "run.duckdb"
    if damage:
        with duckdb.connect(store) as db:
            db.execute(damage)
    else:
        store.write_bytes(b"junk" * 5000)

    bad, good = catalog.scan_directories([tmp_path, original])

    assert bad.info is None and message in bad.error
    assert (good.info.status, good.info.last_step) == ("finished", 2)


def test_listing_reads_no_tokens(original, tmp_path):
    with duckdb.connect(shutil.copytree(original, tmp_path / "run") / "run.duckdb") as db:
        db.execute("DROP TABLE raw.tokens")

    assert catalog.scan_directories([tmp_path])[0].info.last_step == 2


def test_fork_is_listed_once_under_nearest_copy_of_its_parent(original, tmp_path):
    shutil.copytree(original, tmp_path / "far" / "backup")
    parent = shutil.copytree(original, tmp_path / "near" / "parent")
    child = create_fork(parent, tmp_path / "near" / "child")
    create_fork(child, tmp_path / "near" / "a-grandchild")

    rows = [
        (entry.key, depth)
        for entry, depth in catalog.sort_by_lineage(catalog.scan_directories([tmp_path]))
    ]

    assert rows == [("parent", 0), ("child", 1), ("a-grandchild", 2), ("backup", 0)]
    assert [depth for _, depth in catalog.sort_by_lineage(catalog.scan_directories([child]))] == [0]


def test_revision_follows_commits_and_end_but_not_reading(tmp_path):
    run = tmp_path / "run"
    with start_run(run) as writer:
        revisions = [compute_revision(run)]
        writer.commit_steps(make_step(1))
        revisions.append(compute_revision(run))
    revisions.append(compute_revision(run))
    catalog.scan_directories([run])

    assert len(set(revisions)) == 3
    assert compute_revision(run) == revisions[-1]
