"""Short versions of `python -m benchmarks.reliability`, whose trials raise on a violation."""

import shutil

import pytest

from benchmarks.reliability import concurrent_access, corruption, disk_full, sigkill
from benchmarks.reliability.harness import InvariantError, TrialEnvironment
from rollscope.records import Attempt
from store import Run
from store.write.writer import RunWriter


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return TrialEnvironment(tmp_path_factory.mktemp("reliability"), steps=6)


@pytest.mark.slow
def test_checks_detect_lost_step_and_truncated_checkpoint(bench, tmp_path):
    bench.check_intact(bench.reference, {(1, 6)})
    with pytest.raises(InvariantError, match="lost"):
        bench.check_intact(bench.reference, {(1, 7)})
    path = shutil.copytree(bench.reference, tmp_path / "run")
    (Run(path).checkpoints()[2] / "policy.safetensors").write_bytes(b"")
    with pytest.raises(InvariantError, match="checkpoint is damaged"):
        bench.check_intact(path, set())
    with RunWriter(path) as writer:
        writer.resume_run(Attempt(4, {}))
    with pytest.raises(InvariantError, match="did not finish"):
        bench.check_finished(path)


@pytest.mark.slow
def test_kills_lose_no_committed_step(bench):
    assert "in a commit" in sigkill.kill_trainers(bench, 3)


@pytest.mark.long
def test_full_disk_is_reported_without_data_loss(bench):
    assert "file size limits" in disk_full.fill_disk(bench, 2, mount=False)


@pytest.mark.long
def test_second_trainer_is_rejected(bench):
    assert "2 races" in concurrent_access.run_concurrent_trainers(bench, 1)


@pytest.mark.long
def test_corrupt_runs_are_reported_without_affecting_others(bench):
    assert "no exception" in corruption.open_corrupt_runs(bench, overwrites=0, pages=["overview"])
