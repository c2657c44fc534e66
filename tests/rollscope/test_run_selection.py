"""Which run a trainer records into when its command is started again."""

import pytest

from rollscope.hooks.hook_config import HookConfig
from rollscope.hooks.session import RecordingSession
from rollscope.spool import ingester
from rollscope.spool.counters import RunCounters


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr(ingester, "create_ingester", lambda: None)

    def record_attempt(output_dir, start_step, **plan_fields):
        recording = RecordingSession(HookConfig(str(tmp_path / "run"), **plan_fields), "trl")
        recording.begin_attempt({"output_dir": output_dir}, start_step, {})
        recording.close(None)
        return {path.name: RunCounters.load_from(path).attempt for path in tmp_path.iterdir()}

    return record_attempt


def test_restart_before_the_first_checkpoint_is_a_new_attempt(train):
    train("first", 0)

    assert train("first", 0, unfinished_attempt=1) == {"run": 2}
    assert train("second", 0, unfinished_attempt=1) == {"run": 2, "run-2": 1}


def test_second_model_resumes_its_separate_run(train):
    train("first", 0)
    train("second", 0)

    assert train("second", 50) == {"run": 1, "run-2": 2}
    assert train("first", 50) == {"run": 2, "run-2": 2}
