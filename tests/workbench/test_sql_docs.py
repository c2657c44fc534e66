import re

import duckdb
import pytest

from store import catalog
from store.sql.console import EXAMPLES
from tests.conftest import ROOT
from workbench.server.workspace import SAMPLES

BLOCKS = re.findall(r"```sql\n(.*?)\n```", (ROOT / "docs" / "sql.md").read_text(), re.DOTALL)


def test_docs_contain_the_console_examples():
    assert set(EXAMPLES.values()) <= set(BLOCKS)


@pytest.mark.parametrize("sql", BLOCKS, ids=range(len(BLOCKS)))
def test_plain_duckdb_client_runs_each_example(sql):
    def run_examples(run):
        with duckdb.connect(run / "run.duckdb", read_only=True) as db:
            return bool(db.execute(sql).fetchall())

    assert any(run_examples(run) for run in catalog.find([SAMPLES]).values())
