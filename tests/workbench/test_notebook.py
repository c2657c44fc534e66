import re

import numpy as np
import pytest

from rollscope import InputError
from store import Run
from tests.conftest import ROOT


def test_notebook_page_runs_as_written(monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/notebook.md").read_text(), re.S):
        exec(block, names)

    assert names["by_role"].idxmin() == "padding"
    assert names["curves"].loc[3, "kl"] == pytest.approx(names["by_role"].sum() / 32, rel=1e-4)


def test_table_filters_by_values_and_lists(root):
    run = Run(root / "failing")

    frame = run.table("rollouts", step=np.array([2, 1]), kept=False)

    assert frame["rollout_id"].tolist() == [104, 105, 204, 205]
    assert run.table("tokens", step=[]).empty
    null_reason_rows = run.rows("SELECT 1 FROM rollouts WHERE drop_reason IS NULL")
    assert len(run.table("rollouts", drop_reason=None)) == len(null_reason_rows) > 0


@pytest.mark.parametrize(
    ("name", "equal", "message"),
    [
        ("rollout", {}, "Choose one of"),
        ("steps", {"stp": 1}, "It has: step"),
        ("tokens", {}, "900 rows"),
        ("tokens", {"step": "x"}, "a value of its type"),
    ],
)
def test_invalid_or_oversized_request_is_rejected(root, monkeypatch, name, equal, message):
    monkeypatch.setattr("store.run.MAX_TABLE_ROWS", 100)

    with pytest.raises(InputError, match=message):
        Run(root / "failing").table(name, **equal)
