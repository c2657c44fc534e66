"""Restarting a job from the Experiments page, and keeping its verdict current."""

import pytest

from rollscope.records import Attempt, Event
from store import Run
from store.write.writer import RunWriter
from tests.workbench import stores
from tests.workbench.page_driver import get_link_targets, get_text
from workbench.experiments import design, paired, verdicts
from workbench.jobs import job_set, launch, queue

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("cancelled", [True, False])
def test_sweep_run_that_never_trained_can_be_restarted(app, tmp_path, monkeypatch, cancelled):
    sweep = tmp_path / "grid"
    job_set.create_job_set(
        sweep, [job_set.Job(name="job", arguments=["pocket-grpo"])], job_set.Resources()
    )
    launch.start_trainer(sweep / "job", ["pocket-grpo", *["steps=none"] * (not cancelled)])
    if cancelled:
        launch.stop_run(sweep / "job")
    assert queue.run_queue(sweep, print) == {"job": "stopped" if cancelled else "failed"}
    assert get_link_targets(app("overview", run="job"), "experiments") == [{"folder": str(sweep)}]

    def start_scripted_run(run, arguments, **_):
        run.rmdir()
        stores.write_scripted_run(run, [1])

    monkeypatch.setattr(launch, "start_trainer", start_scripted_run)
    monkeypatch.setattr(
        queue, "start_detached_queue", lambda path, *a, **kw: queue.run_queue(path, print, *a, **kw)
    )
    view = app("experiments", folder=sweep).button(key="restart").click().run()

    assert "1 done" in get_text(view)


@pytest.fixture
def experiment(tmp_path):
    """Judged while the last of its runs was stopped at step 12."""
    stores.write_scripted_run(tmp_path / "parent", failing=True)
    parent, path = Run(tmp_path / "parent"), tmp_path / "trial"
    plan = design.plan_experiment(parent, [{"kl.coef": 0.5}], seeds=1)
    design.create_experiment(path, parent, plan, job_set.Resources())
    control, arm = (path / job.name for job in job_set.read_job_set(path).jobs)
    stores.write_scripted_run(control, failing=True)
    stores.write_scripted_run(arm, range(1, 13), ending="stop", stop_reason="request")
    assert paired.conclude_experiment(path).arms[0].runs == 0
    return path, arm


def test_verdict_follows_resumed_run(app, experiment):
    path, arm = experiment
    with RunWriter(arm) as writer:
        writer.resume_run(Attempt(12, stores.make_config()))
        assert "did not finish" not in get_text(app("experiments", folder=path))
        for step in range(13, stores.STEPS + 1):
            writer.commit_steps(stores.make_step_record(arm, step, False))
        writer.commit_event(Event("finish", "Finished."))

    assert "did not finish" not in get_text(app("experiments", folder=path))
    assert verdicts.ExperimentVerdict.load_json(path / verdicts.FILE).arms[0].runs == 1


def test_verdict_is_withheld_while_added_seeds_train(app, experiment):
    path, _ = experiment
    assert "did not finish" in get_text(app("experiments", folder=path))
    design.add_seeds(path, 1)

    page_text = get_text(app("experiments", folder=path))
    assert "did not finish" not in page_text and "verdict is outdated" in page_text


def test_outdated_verdict_is_not_shown_on_the_parent(experiment, tmp_path):
    parent = Run(tmp_path / "parent")
    arguments = (parent.path, parent.info().run_id, [tmp_path])
    assert len(verdicts.list_verdicts(*arguments)) == 1
    design.add_seeds(experiment[0], 1)
    assert verdicts.list_verdicts(*arguments) == []
