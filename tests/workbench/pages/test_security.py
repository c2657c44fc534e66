import json
import os
import queue
import subprocess
import sys
from pathlib import Path

import pytest

from rollscope import InputError, run_directory
from store import Run
from store.read import liveness
from tests.conftest import ROOT
from tests.records import start_run
from tests.workbench.page_driver import get_text
from tests.workbench.stores import MARKUP, make_config, write_scripted_run
from workbench.jobs import job_set, launch
from workbench.reports import html_report as report
from workbench.server import launcher
from workbench.ui import access

TOKEN = "a-token-that-is-long-enough"
HANGS = """
import pathlib, sys, time
from tests.records import start_run
writer = start_run(pathlib.Path(sys.argv[1]))
print(flush=True)
time.sleep(120)
"""


def sign_in(page, token):
    page.text_input(key="token").set_value(token)
    return page.button[0].click().run()


def test_token_grants_access_on_a_non_loopback_address(app, listen_on, monkeypatch):
    listen_on("0.0.0.0")  # Only the option: nothing listens.
    monkeypatch.setenv(launcher.TOKEN_VARIABLE, TOKEN)
    monkeypatch.setattr(access, "_RETRY_DELAY_SECONDS", 0)
    page = app("launch", mode="fork", run="failing")
    assert "needs its token" in get_text(page) and not page.selectbox

    assert "token is incorrect" in get_text(sign_in(page, TOKEN[:-1]))
    assert "Changed setting" in get_text(sign_in(page, TOKEN))


def test_url_token_signs_in_and_is_removed_from_the_url(app, monkeypatch):
    monkeypatch.setenv(launcher.TOKEN_VARIABLE, TOKEN)
    assert "failing" not in get_text(app("runs", token=TOKEN[:-1]))

    page = app("runs", token=TOKEN)

    assert "failing" in get_text(page) and "token" not in page.query_params


def test_non_loopback_address_shows_nothing_without_token(app, listen_on):
    listen_on("0.0.0.0")  # Only the option: nothing listens.

    assert "has no token" in (page_text := get_text(app("runs"))) and "failing" not in page_text


def test_browser_is_opened_without_token_on_its_command_line(monkeypatch):
    opened_urls = queue.SimpleQueue()
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setattr("webbrowser.open", opened_urls.put)

    with launcher.announce_url("http://127.0.0.1:1/", TOKEN, browser=True):
        redirect = Path((address := opened_urls.get(timeout=10)).removeprefix("file://"))

        assert TOKEN not in address and f"?token={TOKEN}" in redirect.read_text()
        assert redirect.parent.stat().st_mode & 0o077 == 0


def test_short_token_is_rejected(app, monkeypatch):
    monkeypatch.setenv(launcher.TOKEN_VARIABLE, "1234")

    assert "short enough to guess" in get_text(page := app("runs")) and "failing" not in get_text(
        page
    )
    with pytest.raises(InputError, match="short enough to guess"):
        launcher.serve_workbench([])


@pytest.mark.slow
def test_no_page_runs_the_code_that_a_config_names(app, tmp_path):
    trap, sprung = tmp_path / "trap.py", tmp_path / "sprung"
    trap.write_text(f"open({str(sprung)!r}, 'w')\ndef score(response): return 0")
    write_scripted_run(
        tmp_path / "theirs", (1,), config=make_config(f"reward.function={trap}:score")
    )

    for page in ("diagnosis", "replay", "launch", "experiments"):
        mode = "test" if page == "experiments" else "fork"
        page_text = get_text(app(page, run="theirs", mode=mode, arms="kl.coef=0"))
        assert ("names Python code" in page_text) == (page in ("launch", "experiments"))
    assert not sprung.exists()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["pocket-grpo", "reward.function=theirs:score"], "theirs:score"),
        (["--fork", "{root}/custom-code", "--step", "0", "--processes=recorded"], "theirs:score"),
        (["--resume", "elsewhere"], "unreadable configs"),
        (["pocket-grpo", "seed=1"], None),
    ],
)
def test_resuming_a_sweep_requires_code_confirmation(app, root, tmp_path, arguments, named):
    job = job_set.Job(name="one", arguments=[word.format(root=root) for word in arguments])
    job_set.create_job_set(tmp_path / "theirs", [job], job_set.Resources())

    page = app("experiments")

    assert page.button(key="continue").disabled == bool(named)
    assert (named or "1 waiting") in get_text(page)


def test_launch_form_secret_is_absent_from_the_url(app):
    page = app("launch")
    page.text_area[0].set_value("retrieval.url=http://me:hunter2hunter2@127.0.0.1:1\nkl.clamp=3")

    assert page.run().query_params["set"] in ("kl.clamp=3", ["kl.clamp=3"])


@pytest.mark.long
def test_hung_trainer_can_be_killed(app, tmp_path):
    command = [sys.executable, "-c", HANGS, tmp_path / "hung"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as trainer:
        try:
            trainer.stdout.readline()
            page = app("overview", run="hung").button(key="stop-hung").click().run()
            page.button(key="kill-hung").click().run()
            assert trainer.wait(60) == -9
        finally:
            trainer.kill()

    info = Run(tmp_path / "hung").info()
    assert info.status == "stopped" and "Forced to stop" in info.ending


def test_forged_heartbeat_cannot_kill_another_process(tmp_path):
    with start_run(tmp_path / "run"):
        beat = vars(liveness.read_live_heartbeat(tmp_path / "run"))
    with subprocess.Popen(["sleep", "120"]) as bystander:
        (tmp_path / "run" / run_directory.HEARTBEAT).write_text(
            json.dumps(beat | {"pid": bystander.pid})
        )
        try:
            with pytest.raises(InputError, match="was not killed"):
                launch.kill_trainer(tmp_path / "run")
            assert bystander.poll() is None
        finally:
            bystander.kill()


def test_run_name_and_error_are_escaped_in_app_and_report(app, tmp_path):
    name = MARKUP.replace(os.sep, "")
    write_scripted_run(tmp_path / name, range(1, 3), ending="exception")

    page, html = app("compare", runs=name), report.render_html(Run(tmp_path / name), [])

    assert "<img src=x" in get_text(page) and not page.markdown
    assert "&lt;img src=x" in html and "<img" not in html and "\x1b" not in html
