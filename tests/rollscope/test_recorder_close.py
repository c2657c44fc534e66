"""`Recorder.close` does not wait for a long ingest."""

import numpy as np

from rollscope import Recorder
from rollscope.spool import commit_files, ingester
from store import Run


def test_large_spool_is_left_to_the_next_reader(tmp_path):
    rollouts = [{"token_ids": np.arange(2**15), "logp_old": np.zeros(2**15)}] * 96
    with Recorder(tmp_path / "run") as recorder:
        recorder.log_step(1, rollouts=rollouts)

    assert sum(path.stat().st_size for path in commit_files.list_pending(recorder.path)) > 2**24
    assert not list(recorder.path.glob("heartbeat*"))


def test_hung_ingest_is_killed_and_loses_nothing(tmp_path, monkeypatch):
    with Recorder(tmp_path / "run") as recorder:
        monkeypatch.setattr(ingester, "_BOOTSTRAP_CODE", "import signal; signal.pause()")
        monkeypatch.setattr(ingester, "_CLOSE_TIMEOUT_SECONDS", 0.2)
        recorder.log_step(1, {"loss": 1})
    info = Run(recorder.path).info()

    assert (info.status, info.last_step) == ("finished", 1)
