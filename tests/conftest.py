import gc
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest

from tests import tiny_models
from tests.trainer_harness import TrainerHarness

ROOT = Path(__file__).parent.parent
EXPECTED_SKIP_REASONS = ("CUDA device", "needs vLLM", "../shared", "needs root")
"""Skip reasons for resources that a CI machine may lack."""


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Fail on an unexpected skip.")


def pytest_collection_finish():
    gc.freeze()  # Later garbage collections then skip the objects of torch and other imports.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_unexpected_skip((yield), collector.config)


def fail_unexpected_skip(report, config):
    is_expected = any(reason in str(report.longrepr) for reason in EXPECTED_SKIP_REASONS)
    if report.skipped and not is_expected and config.getoption("fail_on_skip"):
        report.outcome, report.longrepr = "failed", f"Unexpected skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Isolate the cache of embedded corpora. The hub's cache path was fixed at import."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch):
    """Loading a user's code adds its directory, which later tests must not import from."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="session")
def shared():
    path = ROOT.parent / "shared"
    if not path.is_dir():
        pytest.skip("needs the reference material in ../shared, which is absent")
    return path


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny_models.save_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture
def train(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_models, "_calls", 0)
    return TrainerHarness(tiny_model, tmp_path)
