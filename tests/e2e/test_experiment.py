import pytest
from playwright.sync_api import expect

from tests.conftest import ROOT
from tests.trainer_harness import GRPO


@pytest.fixture
def url(train, serve):
    faulty = "advantage.std=none faults.outlier_reward=900 faults.from_step=7"
    train(f"{GRPO} {faulty} steps=8 checkpoint.every_steps=6")
    return serve("ui", train.directory, "--port=8611", cwd=ROOT)


@pytest.mark.browser
@pytest.mark.slow
def test_from_a_finding_to_a_verdict(page, url):
    page.goto(url.replace("?", "diagnosis?run=run&"))
    page.get_by_text("Test against a control").click()
    arms = page.get_by_role("textbox", name="Fixes to test")
    expect(arms).to_contain_text("reward.clip=")
    arms.fill("reward.clip=2")
    page.get_by_role("spinbutton", name="Seeds").fill("1")
    page.get_by_text("I trust this code").click()
    expect(page.get_by_text("2 runs from step 6 to 8")).to_be_visible()
    page.get_by_role("button", name="Start the experiment").click()
    expect(page.locator(".verdict")).to_contain_text(
        "It failed in 0 of 1 run, and the control in 1 of 1"
    )

    page.goto(f"{url.partition('?')[0]}diagnosis?run=run")
    expect(page.locator(".remedy", has_text="more seeds")).to_contain_text("inconclusive")
    expect(page.get_by_test_id("stException")).to_have_count(0)
