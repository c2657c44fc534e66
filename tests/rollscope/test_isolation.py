"""The recorder in a user's process, with minimal dependencies and conflicting module names."""

import shutil
import subprocess
import sys

import duckdb
import numpy as np
import pytest

from rollscope import Recorder
from rollscope.spool import ingester
from store import Run
from tests.conftest import ROOT
from workbench.cli.import_command import open_run_or_log

RECORD = """
import sys
from rollscope import Recorder
with Recorder("run", resume_step=int(sys.argv[1])) as recorder:
    rollout = {"prompt": "p", "tokens": ["a", "b"], "logp_old": [-1, -2], "reward": 1}
    recorder.log_step(int(sys.argv[1]) + 1, {"loss": 2}, rollouts=[rollout])
ours = {"store", "rollscope_core", "diagnosis", "trainer", "workbench", "pages"}
heavy = {"duckdb", "torch", "psutil", "pydantic", "filelock", "yaml"}
sys.exit(", ".join((ours | heavy) & set(sys.modules)) or 0)
"""


def _run_recorder(directory, after):
    subprocess.run([sys.executable, "-c", RECORD, str(after)], cwd=directory, check=True)


def test_it_imports_little_and_ingests_beside_user_modules(tmp_path):
    for name in ("store.py", "trainer.py"):
        (tmp_path / name).write_text("raise SystemExit('the user has one too')")
    _run_recorder(tmp_path, 0)

    with duckdb.connect(tmp_path / "run/run.duckdb", read_only=True) as db:
        assert db.sql("SELECT text, logp_old FROM tokens").fetchall() == [("a", -1), ("b", -2)]


def test_without_the_store_it_records_and_resumes_and_a_reader_ingests(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "rollscope", tmp_path / "rollscope")
    _run_recorder(tmp_path, 0)
    _run_recorder(tmp_path, 1)
    with monkeypatch.context() as another_user:
        another_user.setattr("os.geteuid", lambda: -1)
        assert Run(tmp_path / "run").info().last_step == 2
    assert not (tmp_path / "run/run.duckdb").exists()

    with open_run_or_log([tmp_path / "run"]) as run:
        assert run.info().status == "finished"
    assert (tmp_path / "run/run.duckdb").exists()
    _run_recorder(tmp_path, 2)
    assert Run(tmp_path / "run").table("rollouts").rollout_id.tolist() == [0, 1, 2]


@pytest.mark.slow
def test_run_without_its_counters_resumes_from_its_store(tmp_path):
    _run_recorder(tmp_path, 0)
    (tmp_path / "run/recorder.json").unlink()
    _run_recorder(tmp_path, 1)

    assert Run(tmp_path / "run").table("rollouts")[["rollout_id", "attempt"]].values.tolist() == [
        *([0, 1], [1, 2])
    ]


@pytest.mark.parametrize("ingested", [False, True])
def test_arrays_tensors_and_lists_become_the_same_tokens(tmp_path, monkeypatch, ingested):
    import torch

    monkeypatch.setattr(ingester, "create_ingester", lambda: None)
    if not ingested:
        monkeypatch.setattr("os.geteuid", lambda: -1)
    lists = {"token_ids": [7, 8, 9], "logp_old": [-0.5, -1.0, -2.0]}
    roles = {"roles": ["generated", "observation", "padding"], "response": "r", "advantage": 2}
    kinds = [
        lists,
        {name: np.array(values) for name, values in lists.items()},
        {"token_ids": torch.tensor([7, 8, 9])}
        | {"logp_old": torch.tensor([-0.5, -1, -2], dtype=torch.bfloat16, requires_grad=True)},
    ]
    with Recorder(tmp_path / "run") as recorder:
        recorder.log_step(1, rollouts=[kind | roles for kind in kinds])
    columns = "position, token_id, text, role, trained, logp_old, logp_ref, advantage"
    rows = Run(tmp_path / "run").rows(f"SELECT {columns} FROM tokens ORDER BY rollout_id, position")

    assert [tuple(row.values()) for row in rows] == 3 * [
        (0, 7, "[7]", "generated", True, -0.5, None, 2),
        (1, 8, "[8]", "observation", False, None, None, None),
        (2, 9, "[9]", "padding", False, -2, None, 2),
    ]


@pytest.mark.parametrize("layout", ["rows", "lists"])
def test_frozen_spool_opens_intact_and_resumes(tmp_path, layout):
    shutil.copytree(ROOT / "tests/fixtures/spool-1" / layout, tmp_path / "run")
    _run_recorder(tmp_path, 2)
    tokens = Run(tmp_path / "run").table("tokens")

    assert tokens[["step", "rollout_id", "text", "logp_old"]].values.tolist() == [
        [step, step - 1, *token] for step in (1, 2, 3) for token in (("a", -1), ("b", -2))
    ]
