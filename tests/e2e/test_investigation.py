import re

import pytest
from playwright.sync_api import expect

from store import Run


def locate_markers(page, signal):
    chart = f".st-key-plot-overview-{signal}:not([data-retained])"
    return page.locator(f"{chart} .trace:has(.js-line) .point")


def wait_until_idle(page):
    page.wait_for_selector('[data-test-script-state="notRunning"]')
    expect(page.get_by_test_id("stException")).to_have_count(0)


@pytest.mark.browser
@pytest.mark.long
def test_curve_links_to_token_and_fork_trains(page, demo_url, tmp_path):
    page.goto(demo_url)
    expect(page.locator(".pill", has_text="finished")).to_be_visible()
    page.get_by_role("link", name="Runs").click()
    page.locator(".runs .name", has_text="demo").click()
    expect(locate_markers(page, "kl")).to_have_count(4)
    wait_until_idle(page)

    locate_markers(page, "kl").nth(2).click(
        force=True
    )  # Plotly's drag layer lies over the markers.
    expect(page).to_have_url(re.compile(r"/trajectories\?.*step=3"))
    row = page.locator(".st-key-rollouts tbody tr").nth(2)
    rollout = int(row.locator("td").first.inner_text())
    row.locator(".token").first.click()
    expect(page).to_have_url(re.compile(f"rollout={rollout}&position=0"))

    page.reload()
    (token,) = Run(tmp_path / "runs" / "demo").rows(
        "FROM tokens WHERE step = 3 AND rollout_id = ? AND position = 0", [rollout]
    )
    expect(page.locator(".st-key-token-numbers")).to_contain_text(
        f"logp_old{token['logp_old']:.4g}"
    )
    wait_until_idle(page)

    page.locator(".st-key-open-fork button").click()
    page.get_by_role("textbox", name="optimizer.lr").fill("3e-5")
    page.get_by_role("button", name="Start the fork").click()
    expect(page).to_have_url(re.compile(r"/overview\?run=demo-fork"))
    expect(page.locator(".st-key-run-facts")).to_contain_text(re.compile(r"step ([6-9]|\d\d) /"))
    expect(page.locator(".st-key-run-facts")).to_contain_text("fork of demo after step 4")
    expect(locate_markers(page, "reward").nth(6)).to_be_attached()
    wait_until_idle(page)

    page.get_by_role("link", name="Trajectories").click()
    expect(page.locator(".st-key-rollouts .token").first).to_be_visible()
    expect(page.get_by_role("combobox", name="Run")).to_have_value("demo-fork")

    child = Run(tmp_path / "runs" / "demo-fork")
    assert child.rows("SELECT DISTINCT lr FROM updates") == [{"lr": 3e-5}]
