"""The outcomes and differences on the Compare page."""

import pandas as pd
import pytest
from streamlit.testing.v1 import AppTest

from store import Run
from tests.trainer_harness import GRPO
from tests.workbench import stores
from tests.workbench.page_driver import get_text
from trainer.run import main
from workbench.analysis import comparison, run_groups
from workbench.experiments import design
from workbench.jobs import job_set
from workbench.server.launcher import APP


def read_compare_page(*runs):
    page = AppTest.from_file(APP, default_timeout=120).switch_page("../pages/compare.py")
    page.query_params.update({"runs": list(runs)})
    assert not page.run().exception
    return get_text(page)


def test_runs_with_different_evaluation_are_not_seeds(tmp_path):
    stores.write_scripted_run(tmp_path / "a", ())
    stores.write_scripted_run(
        tmp_path / "b", (), config=stores.make_config("eval.temperature=0", "seed=1")
    )
    groups = run_groups.group_runs(
        {name: comparison.read_properties(Run(tmp_path / name)) for name in "ab"}, None
    )
    assert [list(group.differences) for group in groups] == [[], ["eval.temperature"]]


def test_canceled_run_has_not_passed(train, app, monkeypatch):
    monkeypatch.setenv("TINY_SIGNAL", "SIGINT:4")
    train(f"{GRPO} steps=60 reward.function=tests.tiny_models:signalling", "cancelled")
    assert "not measured stopped early" in read_compare_page("cancelled")


def test_rounding_is_not_divergence():
    first = {"kl": pd.Series([0.0, 0.1]), "lr": pd.Series([1e-7, 1e-7])}
    second = {"kl": pd.Series([3e-8, 0.1]), "lr": pd.Series([1e-7, 2e-7])}
    assert comparison.find_first_difference(first, second) == (1, {"lr": 0.5})


@pytest.mark.slow
def test_outcome_depends_on_the_run_alone(train, app, tmp_path):
    parent = train(f"{GRPO} steps=2 faults.dead_reward=true", "parent")
    experiment_plan = design.plan_experiment(
        parent, [{"optimizer.lr": 0.01}], seeds=1, last_step=12
    )
    experiment_plan = experiment_plan.model_copy(update={"rule": None})
    for name in ("first", "second"):
        design.create_experiment(tmp_path / name, parent, experiment_plan, job_set.Resources())
        job = job_set.read_job_set(tmp_path / name).jobs[0]
        assert main([*job.arguments, "--out", str(tmp_path / name / job.name)]) == 0
    assert "1 of 1 failed" in read_compare_page("first/control-seed1")
    assert "2 of 2 failed" in read_compare_page("first/control-seed1", "second/control-seed1")
