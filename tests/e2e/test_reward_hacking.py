import pytest
from playwright.sync_api import expect

from trainer.run import main

FIXED_REWARDS = """
import time

def exact(response, answer):
    return float(response.strip() == answer)

def hanging(response):
    time.sleep(600)
"""


@pytest.fixture
def url(tmp_path, serve):
    (tmp_path / "mended.py").write_text(FIXED_REWARDS)
    assert main(["incident-substring-grader", "steps=12", f"--out={tmp_path}/runs/hacked"]) == 0
    return serve("ui", "--port=8631", cwd=tmp_path)


@pytest.mark.browser
@pytest.mark.slow
def test_reward_hack_is_found_rescored_and_fixed(page, url):
    page.goto(url.replace("?", "diagnosis?run=hacked&"))
    expect(page.locator(".headline")).to_contain_text("is empty")
    page.get_by_text("Response behaviors").click()
    expect(page.get_by_text("A response is empty", exact=True)).to_be_visible()
    expect(page.get_by_text("The reward favors it").first).to_be_visible()

    page.get_by_text("Rescore with another reward").click()
    page.get_by_role("textbox", name="Reward function").fill("mended:hanging")
    page.get_by_role("button", name="Rescore").click()
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_text("Scoring with")).to_have_count(0)
    page.get_by_role("textbox", name="Reward function").fill("mended:exact")
    page.get_by_role("button", name="Rescore").click()
    expect(page.get_by_text("A response that is empty is no longer rewarded")).to_be_visible()

    expect(page.get_by_text("1 to 20 of")).to_be_visible()
    page.get_by_role("spinbutton", name="Page").fill("2")
    page.keyboard.press("Enter")
    expect(page.get_by_text("21 to 40 of")).to_be_visible()

    page.get_by_text("Test it against a control").click()
    expect(page.get_by_role("spinbutton", name="Seeds")).to_be_visible()
    page.go_back()
    page.get_by_text("Test it against a control").click()
    expect(page.get_by_text("scored by mended:exact, in the control too")).to_be_visible()
    page.get_by_role("spinbutton", name="Seeds").fill("1")
    page.get_by_text("I trust this code").click()
    expect(page.get_by_text("2 runs from step")).to_be_visible()
    page.get_by_role("button", name="Start the experiment").click()
    expect(page.locator(".verdict")).to_contain_text("above the control's on 1 of 1 seeds")
    expect(page.get_by_test_id("stException")).to_have_count(0)
