"""Job scheduling and the files of a sweep, with a stubbed trainer."""

import os
import shutil
import subprocess

import pytest

from rollscope import InputError
from tests.workbench.page_driver import get_text
from tests.workbench.stores import write_scripted_run
from workbench.jobs import job_set, launch, launch_specs, queue, slurm, sweep

SECRET = "zq0zq0zq0zq0"


@pytest.fixture
def launched_arguments(monkeypatch):
    """Record the arguments of each launch, and finish the run immediately."""
    calls = []

    def record_launch(run, arguments, **_):
        calls.append(arguments)
        shutil.rmtree(run)
        write_scripted_run(run, ())

    monkeypatch.setattr(launch, "start_trainer", record_launch)
    return calls


def create_single_job_set(path, *settings):
    job_set.create_job_set(
        path, [job_set.Job(name="job", arguments=["pocket-grpo", *settings])], job_set.Resources()
    )
    return path / "job"


@pytest.mark.parametrize(
    ("reason", "by_cancel", "state"),
    [
        ("request", False, "stopped"),
        ("request", True, "done"),
        ("time_limit", False, "done"),
        ("reward", False, "failed"),
    ],
)
def test_queue_resumes_only_what_was_interrupted(
    tmp_path, launched_arguments, reason, by_cancel, state
):
    run = create_single_job_set(tmp_path / "grid")
    write_scripted_run(run, (), ending="stop", stop_reason=reason)
    if by_cancel:
        queue._stop_job(run)

    assert queue.run_queue(run.parent, print) == {"job": state}
    assert len(launched_arguments) == (state == "done")


def test_secret_is_passed_to_every_job_start_and_stored_in_no_file(tmp_path, launched_arguments):
    secret_overrides = [
        f"task.options.api_key={SECRET}",
        f"retrieval.url=http://me:{SECRET}@127.0.0.1:1",
    ]
    run = create_single_job_set(tmp_path / "grid", *secret_overrides)
    assert SECRET not in (run.parent / job_set.JOB_SET_FILE).read_text()
    with pytest.raises(InputError, match=r"Give it again, as task\.options\.api_key=VALUE"):
        queue.run_queue(run.parent, print)

    queue.run_queue(run.parent, print, secret_overrides)
    shutil.rmtree(run)
    write_scripted_run(run, (), ending=None)
    queue.run_queue(run.parent, print, secret_overrides)

    assert [call[0] for call in launched_arguments] == ["pocket-grpo", "--resume"]
    assert all(set(secret_overrides) <= set(call) for call in launched_arguments)


def test_secret_is_absent_from_trainer_argv(tmp_path, monkeypatch):
    calls = []

    def fail_popen(command, env, **_):
        calls.append((command, env))
        raise OSError("enough")

    monkeypatch.setattr("subprocess.Popen", fail_popen)
    with pytest.raises(InputError, match="enough"):
        launch.start_trainer(tmp_path / "run", ["pocket-grpo", f"task.options.api_key={SECRET}"])

    ((command, environment),) = calls
    assert SECRET not in str(command) and SECRET in environment["ROLLSCOPE_SECRET_SETTINGS"]


def test_secret_cannot_be_a_grid_axis():
    with pytest.raises(InputError, match="holds a secret"):
        sweep.expand_grid(
            launch_specs.create_new_run_template("pocket-grpo"),
            [],
            [f"task.options.api_key={SECRET},b"],
            [],
        )


def test_sweep_form_secret_is_absent_from_the_url(app):
    page = app("experiments", mode="sweep", seed_list="1")
    page.text_area(key="link-set").set_value(f"steps=3\ntask.options.api_key={SECRET}").run()

    assert SECRET not in str(dict(page.query_params)) and "steps=3" in str(dict(page.query_params))
    assert SECRET in page.run().text_area(key="link-set").value


def test_url_distinguishes_sweeps_with_the_same_job_names(app, tmp_path):
    write_scripted_run(create_single_job_set(tmp_path / "older"), (1,))
    write_scripted_run(create_single_job_set(tmp_path / "a-newer"), (1, 2))

    assert app("timing", run="job").selectbox(key="link-run").value == "older/job"
    assert app("sql", run="job").multiselect(key="sql-runs").value == ["older/job"]
    assert app("compare", runs="job").multiselect(key="link-runs").value == ["older/job"]


def test_corrupt_job_set_does_not_hide_the_others(app, tmp_path):
    create_single_job_set(tmp_path / "whole")
    create_single_job_set(tmp_path / "torn")
    (tmp_path / "torn" / job_set.JOB_SET_FILE).write_text("{")
    page = app("experiments", folder=tmp_path / "torn")
    assert "is damaged" in get_text(page)

    assert "1 waiting" in get_text(
        page.selectbox(key="link-folder").set_value(str(tmp_path / "whole")).run()
    )


def test_selecting_another_run_clears_the_selected_finding(app, tmp_path):
    write_scripted_run(tmp_path / "healthy", ())
    page = app("experiments", mode="test", run="failing", rule="negative-kl", arms="kl.coef=0")

    page.selectbox(key="link-run").set_value("healthy").run()
    assert "Name a change to test" in get_text(page) and "--" not in get_text(page)

    page.text_area(key="link-arms").set_value("kl.coef=0.3").run()
    page.number_input(key="link-seeds").set_value(2).run()
    assert "judged by validation reward" in get_text(page) and "Too few seeds" in get_text(page)


def test_slurm_job_has_its_own_error_file(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "require_slurm", lambda: None)
    monkeypatch.setattr(slurm, "submit_job", lambda _, command, *__: subprocess.run(command))
    monkeypatch.setattr(os, "environ", os.environ.copy())
    job = job_set.Job(name="job", arguments=["pocket-grpo", "no.such=1"])
    job_set.create_job_set(tmp_path / "grid", [job], job_set.Resources(slurm={}))

    queue._start_job(
        tmp_path / "grid/job", job, job_set.read_job_set(tmp_path / "grid"), None, False
    )

    state, reason = job_set.get_job_state(tmp_path / "grid/job")
    assert state == "failed" and "no.such" in reason
    assert launch.ERROR_VARIABLE not in os.environ
