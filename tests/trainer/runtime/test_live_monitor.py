"""The rules during training."""

import json

import pytest
import typer
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from tests.trainer.retrieval.corpora import serve_in_thread
from tests.trainer_harness import read_column
from workbench.cli import watch_command

OUTLIER = "steps=10 advantage.baseline=group faults.outlier_reward=900 faults.from_step=7"


@pytest.fixture
def webhook(monkeypatch):
    posts = []

    async def handle_webhook(request):
        posts.append(await request.json())
        return JSONResponse({}, 200 if request.path_params["name"] == "good" else 500)

    def set_webhook_variable(name):
        monkeypatch.setenv("ROLLSCOPE_WEBHOOK", f"{url}/{name}")
        return posts

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serve_in_thread(
        Starlette(routes=[Route("/{name}", handle_webhook, methods=["POST"])])
    ) as url:
        yield set_webhook_variable


def get_actions(run):
    details = read_column(run, "SELECT details FROM events WHERE kind = 'guard' ORDER BY time")
    return [json.loads(text) for text in details]


@pytest.mark.slow
def test_monitor_alerts_and_stops_once(train, webhook):
    posts = webhook("good")
    settings = f"{OUTLIER} guards.every_steps=7 guards.on_warning=stop"
    run = train(settings, exit_code=1)
    assert (run.info().status, list(run.checkpoints())) == ("stopped", [7])
    assert posts[0]["cause"] == "reward-outlier" and get_actions(run)[0]["sent"] == ["webhook"]
    count = len(posts)
    assert train.resume_run(run, "guards.every_steps=9").info().status == "finished"
    assert len(posts) == count


def test_failed_alert_does_not_stop_run_and_spike_is_skipped(train, webhook):
    webhook("secret-path")
    run = train(f"{OUTLIER} guards.every_steps=8 guards.skip_spikes=true")
    assert read_column(run, "SELECT step FROM updates WHERE NOT applied") == [7]
    skip_action, alert, *_ = get_actions(run)
    assert skip_action["action"] == "skip" and alert["failed"] == {"webhook": "status 500"}
    assert "secret" not in str(run.rows("FROM events"))


@pytest.mark.slow
def test_watch_command_sends_alerts(train, webhook, capsys):
    posts, run = webhook("good"), train(OUTLIER)
    with pytest.raises(typer.Exit) as exit_info:
        watch_command.main(run.path)
    assert exit_info.value.exit_code == 1 and "gradient-blowup" in capsys.readouterr().out
    assert [post["rule"] for post in posts] == [a["rule"] for a in get_actions(run)] != []


def test_run_that_ends_between_checks_still_gets_its_alert(train):
    run = train(f"{OUTLIER} guards.on_warning=stop")
    assert run.info().status == "finished"
    assert [(a["rule"], a["action"]) for a in get_actions(run)] == [("gradient-blowup", "alert")]
