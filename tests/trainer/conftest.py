from functools import cache

import pytest

from tests.trainer_harness import TrainerHarness


@pytest.fixture(scope="session")
def trained(tiny_model, tmp_path_factory):
    """One run for each string of settings, shared among the tests that only read or fork it."""
    return cache(
        lambda settings: TrainerHarness(tiny_model, tmp_path_factory.mktemp("shared"))(settings)
    )
