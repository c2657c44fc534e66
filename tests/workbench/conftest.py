import pytest
import streamlit as st

from tests.workbench.external_runs import write_imported_run, write_metrics_only_run
from tests.workbench.page_driver import visit_page
from tests.workbench.stores import write_scripted_runs
from workbench.server import workspace


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """Return a directory of scripted runs. All tests share it, so none may modify it."""
    root = write_scripted_runs(tmp_path_factory.mktemp("runs"))
    write_imported_run(root / "imported")
    write_metrics_only_run(root / "bare")
    return root


@pytest.fixture
def listen_on():
    before = st.get_option("server.address")
    yield lambda address: st.config.set_option("server.address", address)
    st.config.set_option("server.address", before)


@pytest.fixture
def app(root, tmp_path, monkeypatch, listen_on):
    """Return a function that opens a page on the scripted runs, with launches in `tmp_path`."""
    listen_on("127.0.0.1")
    # Isolate from the checkout's own runs directory.
    monkeypatch.setattr(workspace, "RUNS", tmp_path / "runs")
    monkeypatch.setattr("sys.argv", ["app.py", str(tmp_path), str(root)])
    return visit_page
