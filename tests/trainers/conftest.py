"""Other trainers, each in an environment without Rollscope. `make test-trainers` builds them."""

from pathlib import Path

import pytest

from tests import commands
from tests.trainers.scripts import arithmetic_agent

ENVIRONMENTS = Path(__file__).parents[2] / ".venv-trainers"


@pytest.fixture(scope="session")
def get_trainer_python():
    def find_python(name):
        if not (python := ENVIRONMENTS / name / "bin" / "python").exists():
            pytest.skip(f"needs the environment {name}, which `make test-trainers` builds")
        process = commands.run(python, "-c", "import rollscope", cwd=python.parent)
        assert "No module named 'rollscope'" in process.stderr, "Is Rollscope on PYTHONPATH?"
        return python

    return find_python


@pytest.fixture(scope="session")
def record():
    return commands.run_record


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    """A model that calls the tools of `arithmetic_agent`."""
    arithmetic_agent.save_model(path := tmp_path_factory.mktemp("agent-model"))
    return path


def pytest_itemcollected(item):
    """Those that are marked slow use the installed TRL, and run with the other slow tests."""
    if not item.get_closest_marker("slow"):
        item.add_marker(pytest.mark.trainers)
