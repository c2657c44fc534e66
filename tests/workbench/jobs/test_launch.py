import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from rollscope import InputError
from rollscope.records import Attempt, RunHeader
from store import catalog
from store.write.writer import RunWriter
from tests.records import start_run
from tests.workbench.page_driver import get_text
from workbench.jobs import job_set, launch
from workbench.recording import command
from workbench.server import workspace
from workbench.ui.query_params import get_page_file


@pytest.fixture
def trainer(monkeypatch):
    """Replace the trainer with a script."""

    def use_script(script):
        monkeypatch.setattr(launch, "TRAINER_COMMAND", (sys.executable, "-c", script))

    use_script("import json, sys; print(json.dumps(sys.argv[1:]))")
    return use_script


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def find_field(page, label):
    return next(widget for widget in page.text_input if widget.label == label)


def find_start_button(page):
    return next(button for button in page.button if button.key.startswith("start:"))


def get_status(run):
    return launch.get_status(catalog.read_entry(run.name, run))


def test_fork_combines_query_parameter_and_form_overrides(app, trainer, root, tmp_path):
    settings = "kl.coef=0.5\nloss.entropy_coef=0.1"
    page = app("launch", mode="fork", run="failing", checkpoint=15, set=settings)
    find_field(page, "optimizer.lr").set_value("3e-5").run()
    assert "optimizer.lr 0.0002 3e-05" in get_text(page)

    find_start_button(page).click().run()

    child = tmp_path / "failing-fork"
    assert json.loads(wait_until(lambda: launch.read_log_tail(child))) == [
        *("--fork", str(root / "failing"), "--step", "10", "--processes=recorded"),
        *("optimizer.lr=3e-5", "kl.coef=0.5", "loss.entropy_coef=0.1", "--out", str(child)),
    ]


def test_fork_of_a_finished_run_suggests_more_steps(app):
    page = app("launch", mode="fork", run="failing")

    assert int(find_field(page, "steps").value) > 30
    assert not find_start_button(page).disabled


@pytest.mark.parametrize(
    ("link", "message"),
    [
        ({"set": "optimiser.lr=1"}, "Did you mean optimizer.lr"),
        ({"set": "sampling.top_p=7"}, "sampling.top_p=7"),
        ({"set": "--out=elsewhere"}, "Unknown setting"),
        ({"mode": "fork", "run": "failing", "set": "model.name=gpt2"}, "are incompatible"),
        ({"mode": "resume", "run": "crashed", "set": "kl.coef=1"}, "cannot change kl.coef"),
        ({"mode": "resume", "run": "failing", "set": "steps=30"}, "Set steps above"),
    ],
)
def test_bad_settings_block_the_launch(app, link, message):
    page = app("launch", **link)

    assert message in get_text(page)
    assert find_start_button(page).disabled


def test_warning_is_shown_and_does_not_block(app):
    page = app("launch", set="sampling.top_k=5")

    assert "Truncated sampling" in get_text(page)
    assert not find_start_button(page).disabled


@pytest.mark.slow
def test_memory_of_edited_config_is_estimated(app):
    page = app("launch", set="model.name=pocket")
    page.number_input(key="plan-memory").set_value(1)
    page.toggle(key="plan-asked").set_value(True).run(timeout=120)

    assert "It does not fit" in get_text(page) and "optimizer" in get_text(page)


@pytest.mark.parametrize("name", ["../outside", "-x", "taken"])
def test_run_name_must_be_a_new_directory(app, tmp_path, name):
    (tmp_path / "taken").mkdir()
    page = app("launch")

    assert find_start_button(find_field(page, "Name").set_value(name).run()).disabled


@pytest.mark.parametrize("mode", ["fork", "resume"])
def test_config_code_requires_confirmation(app, mode):
    page = app("launch", mode=mode, run="custom-code")
    assert "theirs:score" in get_text(page)
    assert find_start_button(page).disabled

    assert not find_start_button(page.checkbox[0].check().run()).disabled


def test_follower_without_steps_is_listed_stoppable_and_exclusive(app, tmp_path):
    script = "import sys, pathlib, workbench.jobs.launch as launch"
    script += "; launch.register_follower(pathlib.Path(sys.argv[1]))"
    command = [sys.executable, "-c", f"{script}; print(flush=True); input()", tmp_path / "log"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as follower:
        follower.stdout.readline()
        with pytest.raises(InputError, match="already following"):
            launch.register_follower(tmp_path / "log")
        page = app("overview", run="log")
        assert "Waiting for the log's first step" in get_text(page)

        page.button(key="stop-log").click().run()

        assert follower.wait(10) == -15


def test_stop_button_writes_a_stop_request(app, tmp_path):
    with start_run(tmp_path / "live") as writer:
        app("overview", run="live").button(key="stop-live").click().run()

        assert writer.stop_requested


def test_launch_is_detached_and_can_be_cancelled_while_it_loads(trainer, tmp_path):
    trainer("import os, time; print(os.getsid(0)); time.sleep(60)")
    run = tmp_path / "slow"
    launch.start_trainer(run, [])
    assert int(wait_until(lambda: launch.read_log_tail(run))) != os.getsid(0)
    assert get_status(run) == "starting"

    launch.stop_run(run)

    wait_until(lambda: get_status(run) == "cancelled")


@pytest.mark.parametrize("resume", [False, True])
def test_failed_launch_shows_its_error(app, trainer, root, tmp_path, resume):
    trainer(
        "from rollscope_core import command_line; "
        "command_line.print_error('No model <b>x</b>.'); print('Cleaning up.')"
    )
    run = shutil.copytree(root / "crashed", tmp_path / "doomed") if resume else tmp_path / "doomed"
    launch.start_trainer(run, [], resume=resume)
    wait_until(lambda: get_status(run) == "launch failed")

    for page in ("overview", "launch"):
        assert "The launch failed No model <b>x</b>." in get_text(app(page, run="doomed"))


def test_sample_runs_are_read_only(app, trainer, root, tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "SAMPLES", root)
    monkeypatch.chdir(tmp_path)

    assert workspace.open_workspace([root]).output == tmp_path / "runs"
    assert "Fork this one instead" in get_text(app("launch", mode="resume", run="crashed"))
    with pytest.raises(InputError, match="are read-only"):
        launch.start_trainer(root / "crashed", [], resume=True)


def test_word_error_in_log_does_not_fail_job(trainer, tmp_path):
    trainer("print('error: said by a reward'); print('Traceback (most recent call last):')")
    launch.start_trainer(tmp_path / "job", [])
    wait_until(lambda: not launch.is_alive(tmp_path / "job"))

    assert job_set.get_job_state(tmp_path / "job") == ("interrupted", None)


@pytest.mark.parametrize("stop_on", ["importing", "overview"])
def test_follow_without_steps_shows_waiting_state_and_confirms_stop(app, tmp_path, stop_on):
    (log := tmp_path / "none.log").write_text("loading\n")
    page, run = app("importing"), tmp_path / "none"
    page.text_area[0].set_value(str(log))
    page.checkbox[0].check()
    try:
        assert "Waiting for the log's first step" in get_text(page.button[0].click().run())
        assert not launch.is_follower(run)  # The page did not wait even for the process to load.
        wait_until(lambda: launch.is_follower(run))
        page.switch_page(str(get_page_file(stop_on))).query_params["run"] = "none"

        page.run().button(key="stop-none").click().run()
        wait_until(lambda: not run.exists())

        wait_until(lambda: "Stopped following none" in get_text(page) or not page.run())
        assert "There is no run" not in get_text(page)
    finally:
        launch.stop_run(run)


@pytest.mark.parametrize(
    ("page", "link"),
    [
        ("launch", {}),
        ("replay", {"run": "failing"}),
        ("experiments", {"mode": "test", "run": "failing"}),
        ("experiments", {"mode": "sweep", "seed_list": "1"}),
        ("experiments", {}),
    ],
)
def test_pages_without_train_extra_show_error_and_start_nothing(
    app, tmp_path, monkeypatch, page, link
):
    monkeypatch.setattr("trainer.config.train_extra.find_spec", lambda _: None)
    jobs = [job_set.Job(name="job", arguments=["pocket-grpo"])]
    job_set.create_job_set(tmp_path / "grid", jobs, job_set.Resources())

    opened_page = app(page, **link)

    assert get_text(opened_page).count("needs the train extra") == 1
    assert not [b.label for b in opened_page.button if b.proto.type == "primary"]


@pytest.mark.parametrize("is_signed", [True, False])
def test_recorded_run_is_forked_in_its_trainers_keys(app, tmp_path, monkeypatch, is_signed):
    parent, launches = tmp_path / "trl", []
    metadata = command.create_command(["true"]).to_signed_metadata(
        parent if is_signed else tmp_path / "elsewhere"
    )
    config = {
        "source_config": {"learning_rate": 0.3, "max_steps": 8},
        "imported": {"settings": {"optimizer.lr": "learning_rate"}},
    }
    with RunWriter(parent) as writer:
        writer.create_run(RunHeader("trl", config, "trl"), Attempt(0, config, launch=metadata))
    monkeypatch.setattr(
        launch, "start_trainer", lambda _, arguments, **__: launches.append(arguments)
    )

    page = app("launch", mode="fork", run="trl", set="learning_rate=0.001")
    assert "learning_rate 0.3 0.001" in get_text(page)
    assert find_start_button(page).disabled != is_signed
    if not is_signed:
        page.checkbox[0].check().run()
    find_start_button(page).click().run()

    expected = ["--fork", str(parent), "--step", "0", "--recorded", "learning_rate=0.001"]
    expected += ["--out", str(tmp_path / "trl-fork"), *([] if is_signed else ["--trust-code"])]
    assert launches == [expected]
