"""Browser tests that share one `streamlit run` server and one signed-in tab."""

import csv
import itertools
import re
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect

from rollscope.records import Attempt, RunHeader, StepRecord
from store.write.writer import RunWriter
from tests.conftest import ROOT
from tests.e2e.conftest import TIMEOUT_MS
from tests.workbench import external_runs, stores
from workbench.server import launcher
from workbench.server.workspace import SAMPLES

pytestmark = [pytest.mark.browser, pytest.mark.slow]
RUN_PAGES = ("overview", "trajectories", "timing", "diagnosis", "replay", "launch", "sql")
EXPECTED = {
    "negative-kl": (
        *("Training-inference mismatch", "Rollout 928", "Slowest rollouts", "padding-after-eos"),
        *("has not been replayed", "No overrides", "31 rows"),
    ),
    "imported": (
        *("actor/pg_loss", external_runs.FORMULA, "no breakdown by phase", "Suggested fixes"),
        *("Nothing to replay", "cannot be continued here", "24 rows"),
    ),
    "empty": (
        *("No steps", "No rollouts yet", "No step has been timed", "skipped"),
        *("Nothing to replay", "No overrides", "0 rows"),
    ),
    "live": (
        *("PID", "Rollout 300", "Step 3: 300 ms", "skipped"),
        *("has not been replayed", "No overrides", "3 rows"),
    ),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("every-page")
    shutil.copytree(SAMPLES / "negative-kl", root / "negative-kl")
    shutil.copytree(SAMPLES / "task-regression", root / "task-regression")
    external_runs.write_imported_run(root / "imported")
    external_runs.write_long_rollout(root / "long")
    stores.write_scripted_run(root / "empty", (), ending=None)
    return root


@pytest.fixture(scope="module")
def live(runs):
    with RunWriter(runs / "live") as writer:
        writer.create_run(RunHeader("live", stores.make_config()), Attempt(0, stores.make_config()))
        for step in (1, 2, 3):
            writer.commit_steps(stores.make_step_record(writer.path, step, False))
        yield writer


@pytest.fixture(scope="module")
def server(runs, live):
    port = launcher.find_free_port(launcher.LOOPBACK, 8820)
    options = [f"--server.port={port}", "--server.headless=true"]
    with subprocess.Popen(
        [sys.executable, "-m", "streamlit", "run", "workbench/app.py", *options, "--", runs],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process, next(line.split()[-1] for line in process.stdout if "http" in line)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def tab(browser, server):
    context = browser.new_context(viewport={"width": 1280, "height": 720}, base_url=server[1])
    context.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
    context.set_default_timeout(TIMEOUT_MS)
    expect.set_options(timeout=TIMEOUT_MS)
    tab = context.new_page()
    tab.hosts = set()
    tab.on("request", lambda request: tab.hosts.add(urlsplit(request.url).hostname))
    tab.goto(server[1])
    wait_for_text(tab, "Worst finding")
    yield tab
    context.close()


def wait_for_text(tab, expected):
    """Wait for `expected` text. An exception also ends the wait, and fails the test."""
    exception = tab.get_by_test_id("stException")
    fresh = tab.locator('[data-stale="false"] .rs', has_text=expected)
    fresh.or_(exception).first.wait_for(state="attached")
    tab.wait_for_selector('[data-test-script-state="notRunning"]')
    assert exception.all_inner_texts() == []
    assert tab.locator(".rs img").count() == 0


def navigate_to(tab, link, expected):
    """Navigate to `link` through the history API, which avoids reloading the app."""
    script = (
        "link => { history.pushState({}, '', link); dispatchEvent(new PopStateEvent('popstate')) }"
    )
    tab.evaluate(script, f"/{link}")
    wait_for_text(tab, expected)


def test_plain_streamlit_listens_on_loopback_only(server):
    sockets = psutil.Process(server[0].pid).net_connections()

    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {launcher.LOOPBACK}


def test_access_requires_the_token(tab, server, page):
    page.goto(server[1].partition("?")[0])

    expect(page.get_by_text("This workbench needs its token")).to_be_visible()
    assert "negative-kl" not in page.content()
    assert "token=" in server[1] and "token=" not in tab.url


@pytest.mark.parametrize("run", EXPECTED)
def test_every_page_of_a_run(tab, run):
    # Charts dominate the cost, so only the sample run plots its default eight.
    chart_query = "" if run == "negative-kl" else "&signals=kl&metrics=actor/pg_loss"
    for page, expected in zip(RUN_PAGES, EXPECTED[run], strict=True):
        navigate_to(tab, f"{page}?run={run}&mode=fork{chart_query}", expected)


def test_multi_run_pages_render(tab):
    navigate_to(tab, "", "Negative KL")
    navigate_to(
        tab,
        "compare?" + "&".join(f"runs={run}" for run in EXPECTED) + "&signals=kl",
        "A run fails if",
    )
    navigate_to(tab, "experiments", "No experiment or sweep yet")


def test_finding_links_to_token_and_prefilled_fork(tab):
    navigate_to(tab, "?search=negative", "Negative KL")
    tab.locator("td.finding").click()
    tab.locator(".suspects tr").first.click()
    expect(tab.locator(".st-key-token-numbers")).to_contain_text("padding")

    tab.reload()  # The link restores the token, and the browser is still signed in.
    expect(tab.locator(".st-key-token-numbers")).to_contain_text("padding")
    tab.get_by_text("Fork from step 1").click()

    wait_for_text(tab, "Changed setting")
    expect(tab.locator(".rs td", has_text="faults.score_padding_after_eos")).to_be_visible()
    expect(tab.get_by_role("button", name="Start the fork")).to_be_enabled()


def test_playback_runs_to_the_last_step_and_stops(tab):
    navigate_to(tab, "timing?run=negative-kl&step=29", "Step 29")
    tab.get_by_text("Play", exact=True).click()

    expect(tab).to_have_url(re.compile("step=30"))
    expect(tab.locator(".st-key-playing input")).not_to_be_checked()


def test_table_downloads_with_its_formulas_as_text(tab):
    navigate_to(tab, "trajectories?run=imported", "3 rollouts")
    with tab.expect_download() as download:
        tab.locator(".st-key-save-rollouts button").click()

    with download.value.path().open(newline="") as file:
        rows = {row["rollout_id"]: row for row in csv.DictReader(file)}
    assert (rows["3"]["response"], rows["3"]["reward"]) == (f"'{external_runs.FORMULA}", "1.0")


def test_list_of_runs_downloads_as_values(tab):
    navigate_to(tab, "?search=imported", "from")
    with tab.expect_download() as download:
        tab.locator(".st-key-runs .save").click()

    (row,) = csv.DictReader(download.value.path().read_text().splitlines())
    assert row["Run"] == "imported" and row["Step"].isdigit() and row["Started"].endswith("Z")


def test_long_rollout_scrolls_to_its_end_with_few_tokens_drawn(tab):
    navigate_to(tab, "trajectories?run=long&position=0", "Token 0")
    view = tab.locator(".st-key-tokens .rs")
    view.evaluate("view => view.scrollTop = view.scrollHeight")
    view.locator(".token", has_text="w31990").click()

    wait_for_text(tab, "Token 31990")
    expect(view.locator(".selected")).to_be_in_viewport()
    assert view.locator(".token").count() < 2000


def test_back_button_undoes_one_click(tab):
    navigate_to(tab, "?search=negative", "Negative KL")
    clicks = {
        "td.finding": "Suggested fixes",
        ".suspects tr": "Rollout",
        "text=Fork from step 1": "Changed setting",
        "a:has-text('Timing')": "Slowest rollouts",
    }
    history = []
    for target, expected in clicks.items():
        history.append(tab.url)
        if "Timing" in target:
            tab.get_by_text("Analyze", exact=True).first.click()
        tab.locator(target).first.click()
        tab.wait_for_url(lambda url: urlsplit(url).path != urlsplit(history[-1]).path)
        wait_for_text(tab, expected)

    for url, expected in reversed([*zip(history, ["Negative KL", *clicks.values()], strict=False)]):
        tab.go_back()
        assert tab.url == url
        wait_for_text(tab, expected)


@pytest.mark.long
def test_back_from_a_failed_launch_restores_the_form(tab, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    navigate_to(tab, "launch?recipe=pocket-grpo", "No overrides")
    tab.get_by_role("textbox", name="model.name").fill(str(tmp_path))
    tab.get_by_role("button", name="Start the run").click()
    wait_for_text(tab, "The launch failed")

    tab.go_back()

    expect(tab.get_by_role("textbox", name="model.name")).to_have_value(str(tmp_path))


def download_csv(tab, button):
    with tab.expect_download() as download:
        tab.locator(button).click()
    return list(csv.DictReader(download.value.path().read_text().splitlines()))


def test_sql_downloads_the_query_in_the_editor_and_shows_small_numbers(tab):
    navigate_to(tab, "sql?run=negative-kl&query=SELECT 1.4e-6::DOUBLE AS small", "1 row")
    expect(tab.get_by_test_id("glide-cell-0-0")).to_have_text("0.0000014")
    tab.get_by_role("textbox", name="Query").fill("SELECT 2 AS newer")
    tab.get_by_test_id("stDataFrame").hover()

    assert download_csv(tab, ".st-key-save-query button") == [{"newer": "2"}]


def test_timing_downloads_numbers(tab):
    navigate_to(tab, "timing?run=live&step=2", "Step 2: 300 ms")

    first = download_csv(tab, ".st-key-one-step .save")[0]

    # One group in three is dropped, and its generation counts as discarded.
    kept_seconds = 0.2 * 2 / 3
    assert (float(first["Time (s)"]), float(first["Fraction"])) == pytest.approx(
        (kept_seconds, kept_seconds / 0.3)
    )


@pytest.fixture(scope="module")
def grow(runs):
    """Return a function that appends a step to a live run of over 1,000 steps."""
    with RunWriter(runs / "growing") as writer:
        settings, steps = stores.make_config("steps=5000"), itertools.count(1)
        writer.create_run(RunHeader("growing", settings), Attempt(0, settings))

        def add_step(rollouts=True):
            step = next(steps)
            signals, timings = {"reward": step / 1000, "entropy": 2.0}, {"generate": 0.1}
            groups = (
                stores.make_step_record(writer.path, 10 * step + 1, False).groups
                if rollouts
                else []
            )
            writer.commit_steps(StepRecord(step, groups, signals=signals, timings=timings))
            return step

        for _ in range(1001):
            add_step(rollouts=False)
        yield add_step


@pytest.mark.long
def test_timing_follows_a_long_run_and_trajectories_counts_its_steps(tab, grow):
    navigate_to(tab, "timing?run=growing", f"Step {grow()}:")
    for _ in range(2):
        wait_for_text(tab, f"Step {grow()}:")
    tab.wait_for_timeout(3500)
    assert "step=" not in tab.url

    navigate_to(tab, "trajectories?run=growing", "rollouts in")
    expect(tab.locator(".st-key-run-facts")).to_contain_text(f"step {grow():,}")


def test_overview_refresh_preserves_zoom_and_typed_text(tab, grow):
    navigate_to(tab, "overview?run=growing&signals=reward", "Reward")
    plot = tab.locator(".st-key-plot-overview-reward .js-plotly-plot")
    box = plot.locator(".nsewdrag").bounding_box()
    middle = box["y"] + box["height"] / 2
    tab.mouse.move(box["x"] + 0.1 * box["width"], middle)
    tab.mouse.down()
    tab.mouse.move(box["x"] + 0.3 * box["width"], middle, steps=5)
    tab.mouse.up()
    tab.get_by_role("button", name="Standard metrics:").click()
    picker = tab.locator(".st-key-link-signals input")
    picker.click()  # It waits until the popover has opened, which takes the focus.
    picker.press_sequentially("entr")
    expect(picker).to_have_value("entr")

    wait_for_text(tab, f"step {grow():,}")

    assert picker.input_value() == "entr"
    tab.keyboard.press("Escape")
    low, high = plot.evaluate("plot => plot.layout.xaxis.range")
    assert 100 < low < high < 700

    plot.hover()
    plot.locator(".modebar-btn").first.click()
    wait_for_text(tab, f"step {grow():,}")
    assert plot.evaluate("plot => plot.layout.xaxis.range[1]") > 1000


def test_new_signals_preserve_typed_text_and_charts(tab, runs):
    signals = dict.fromkeys(("reward", "entropy", "policy_loss", "clip_fraction"), 1.0)
    with RunWriter(runs / "young") as writer:
        writer.create_run(
            RunHeader("young", stores.make_config()), Attempt(0, stores.make_config())
        )
        writer.commit_steps(StepRecord(1, signals=signals))
        navigate_to(tab, "importing", "Import a run")
        navigate_to(tab, "overview?run=young", "Policy loss")
        titles = tab.locator('[class*="st-key-card-overview"] .line > b:first-child')
        expect(titles).to_have_count(len(signals))
        before = titles.all_inner_texts()
        tab.get_by_role("button", name="Standard metrics:").click()
        picker = tab.locator(".st-key-link-signals input")
        picker.click()
        picker.press_sequentially("gra")

        writer.commit_steps(StepRecord(2, signals=signals | {"policy_loss": 2.0, "grad_norm": 1.0}))
        expect(tab.locator(".st-key-signals")).to_contain_text("of 5")
        wait_for_text(tab, "step 2")

        assert picker.input_value() == "gra"
        assert titles.all_inner_texts()[: len(before)] == before
        tab.keyboard.press("Escape")


def test_show_the_latest_moves_to_the_latest_step(tab, grow):
    navigate_to(tab, "trajectories?run=growing", "Rollout " + str(100 * (10 * grow() + 1)))
    step = grow()

    tab.get_by_role("button", name="Show the latest").click()

    wait_for_text(tab, f"Rollout {100 * (10 * step + 1)}")
    assert f"step={step}" in tab.url


def test_fork_header_links_open_on_first_click(tab, runs):
    parent = stores.write_scripted_run(runs / "origin", (1, 2))
    stores.write_scripted_run(
        runs / "branch", (3,), parent_run_id=parent, parent_name="origin", fork_step=2
    )
    for label, address in (("origin", r"overview\?run=origin"), ("Compare", r"compare\?runs=")):
        navigate_to(tab, "timing?run=branch", "fork of")

        tab.locator(".st-key-run-facts .link", has_text=label).click()

        expect(tab).to_have_url(re.compile(address))
        tab.wait_for_selector('[data-test-script-state="notRunning"]')


def test_error_below_long_form_is_on_screen(tab):
    navigate_to(tab, "importing", "Import a run")
    tab.get_by_text("Advanced options").click()
    tab.get_by_role("button", name="Import", exact=True).click()
    error = tab.locator(".notice", has_text="Enter a path")
    error.wait_for()

    tab.get_by_text("Import a run").scroll_into_view_if_needed()

    expect(error).to_be_in_viewport(ratio=1)


def test_no_request_goes_to_another_host(tab):
    assert tab.hosts - {None} == {launcher.LOOPBACK}


def test_four_clicks_lead_from_the_runs_to_a_rollout_of_the_regressing_task(tab):
    navigate_to(tab, "runs", "Worst finding")

    tab.locator(".runs .name", has_text="task-regression").click()
    tab.locator(".notice.banner", has_text="negative-review regresses").click()
    tab.locator("table.slices .name").first.click()
    wait_for_text(tab, "4 rollouts in 1 group")
    row = tab.locator(".st-key-rollouts tr[data-go]").last
    rollout_id = row.locator("td").first.inner_text()
    row.locator("td").first.click()

    wait_for_text(tab, f"Rollout {rollout_id}")
    assert set(tab.locator(".st-key-rollouts .pill.info").all_inner_texts()) == {"negative-review"}
