import re
import sys

import pytest
from playwright.sync_api import expect

from store import Run
from tests.commands import TRL_SCRIPT, run_record

pytestmark = [pytest.mark.browser, pytest.mark.trainers]


@pytest.fixture
def url(serve, tiny_model, tmp_path):
    mistake = ("learning_rate=0.3", "max_steps=8")
    run_record("runs/high", sys.executable, TRL_SCRIPT, tiny_model, "out", *mistake, cwd=tmp_path)
    return serve("ui", "--port=8641", cwd=tmp_path)


def test_trl_finding_leads_to_verdict(page, url, tmp_path):
    page.goto(url.replace("?", "diagnosis?run=high&"))
    expect(page.locator(".headline")).to_contain_text("a single update moved the policy too far")
    page.get_by_text("Test against a control").click()
    expect(page.get_by_role("textbox", name="Fixes to test")).to_contain_text("learning_rate=0.03")
    page.get_by_role("spinbutton", name="Seeds").fill("5")
    page.keyboard.press("Enter")
    expect(page.get_by_text("10 runs from step 0 to 8")).to_be_visible()
    page.screenshot(path=tmp_path / "experiment.png")
    page.get_by_role("button", name="Start the experiment").click()
    expect(page.locator(".verdict .pill")).to_have_text("fixed", timeout=900_000)
    expect(page.locator(".verdict")).to_contain_text("from the weights: 0.03 (control: 0.3)")
    expect(page.get_by_role("button", name="Cancel")).to_have_count(0)
    page.screenshot(path=tmp_path / "verdict.png")


def test_trl_run_is_forked_and_replayed(page, url, tmp_path):
    page.goto(url.replace("?", "launch?mode=fork&run=high&checkpoint=4&set=learning_rate%3D0.001&"))
    expect(page.get_by_role("textbox", name="learning_rate")).to_have_value("0.001")
    expect(page.get_by_text("Changed setting")).to_be_visible()
    page.screenshot(path=tmp_path / "launch.png")
    page.get_by_role("button", name="Start the fork").click()
    expect(page).to_have_url(re.compile("run=high-fork"))
    expect(page.locator(".pill", has_text="finished").first).to_be_visible()
    assert set(Run(tmp_path / "runs/high-fork").table("updates")["lr"]) == {0.001}

    page.goto(url.replace("?", "replay?run=high&step=3&"))
    page.get_by_role("button", name="Replay this update").click()
    expect(page.get_by_text("It matches the recorded norm")).to_be_visible()
    page.screenshot(path=tmp_path / "replay.png")
    expect(page.get_by_test_id("stException")).to_have_count(0)
