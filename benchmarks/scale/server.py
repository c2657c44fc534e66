"""The real server in Chromium: latency, memory and scrolling."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import psutil
from playwright.sync_api import Page, sync_playwright

from benchmarks import tables
from benchmarks.scale.stores import SyntheticStores
from benchmarks.scale.timers import measure_seconds
from store import Run
from workbench.server.launcher import APP, DEFAULT_PORT, LOOPBACK, find_free_port

_PAGES = ("overview", "trajectories", "timing", "diagnosis", "replay", "launch")
_STEPS_VISITED = 20
_FRAMES, _PIXELS_PER_FRAME = 1000, 60
_IS_RENDERED = """() => document.querySelector('[data-test-script-state=notRunning]')
    && document.querySelector('[data-testid=stMain] [data-testid=stElementContainer]')"""
_SCROLL = """async (box, [frames, pixels]) => {
    const times = [];
    for (let i = 0; i <= frames; i++) {
        times.push(await new Promise(requestAnimationFrame));
        const atEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 1;
        box.scrollTop = atEnd ? 0 : box.scrollTop + pixels;
    }
    return times;
}"""


class BrowserSession:
    def __init__(self, page: Page, url: str, pid: int) -> None:
        self.page, self.url, self.pid = page, url, pid

    def open(self, name: str, **link: object) -> None:
        self.page.goto(self.url.replace("?", f"{name}?{urlencode(link, doseq=True)}&"))
        self.page.wait_for_function(_IS_RENDERED)
        if errors := self.page.get_by_test_id("stException").all_inner_texts():
            raise RuntimeError(f"The {name} page failed: {errors[0]}")

    def read_peak_bytes(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0])


@contextmanager
def _start_session(stores: SyntheticStores, *directories: Path) -> Iterator[BrowserSession]:
    port = find_free_port(LOOPBACK, DEFAULT_PORT + 200)
    options = [f"--server.port={port}", f"--server.address={LOOPBACK}", "--server.headless=true"]
    command = [sys.executable, "-m", "streamlit", "run", APP, *options, "--", *directories]
    with stores.create_scratch() as cache, sync_playwright() as playwright:
        environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
        server = subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, text=True, stderr=subprocess.DEVNULL
        )
        try:
            link = next(line.split()[-1] for line in server.stdout or () if "http" in line)
            executables = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
            browser = playwright.chromium.launch(
                executable_path=next(filter(None, executables), None)
            )
            page = browser.new_page(viewport={"width": 1500, "height": 950})
            page.set_default_timeout(300_000)
            yield BrowserSession(page, link, server.pid)
        finally:
            server.terminate()
            server.wait()


def measure_memory(stores: SyntheticStores) -> None:
    """Measure one server across all pages, so that retained memory accumulates."""
    runs = (
        stores.get_small(),
        stores.get_large(),
        stores.get_metrics_only(),
        stores.get_long_rollout(),
    )
    with _start_session(stores, *runs, stores.get_run_collection()) as app:

        def report_peak(title: str) -> None:
            tables.print_row(title, f"{app.read_peak_bytes() / 1e9:.2f}")

        tables.print_header("The server, after", "Peak resident GB")
        app.open("")
        report_peak("The list of all runs")
        for run in runs:
            for page in _PAGES:
                app.open(page, run=run.name)
        app.open("compare", runs=[run.name for run in runs])
        report_peak("Every page of the four stores, and their comparison")
        for step in np.linspace(1, stores.large_steps, _STEPS_VISITED, dtype=int):
            app.open("trajectories", run="large", step=step)
        report_peak(f"{_STEPS_VISITED} steps of the large store")
        mapped_paths = [region.path for region in psutil.Process(app.pid).memory_maps()]
        tables.print_row(
            "Libraries of torch in the process", sum("libtorch" in p for p in mapped_paths)
        )


def measure_scrolling(stores: SyntheticStores) -> None:
    run = stores.get_long_rollout()
    rollouts = Run(run).rows("SELECT rollout_id, response_tokens FROM rollouts ORDER BY 2 DESC")
    tables.print_header("Rollout", "Page load, s", "Median frame, ms", "95th percentile", "Longest")
    with _start_session(stores, run) as app:
        app.open("trajectories", run=run.name, rollout=rollouts[1]["rollout_id"])
        for rollout in (rollouts[2], rollouts[0]):
            link = {"run": run.name, "rollout": rollout["rollout_id"]}
            elapsed = measure_seconds(lambda link=link: app.open("trajectories", **link))
            box = app.page.locator(".st-key-tokens .scrolls")
            app.page.wait_for_timeout(2000)  # The charts beside it are drawn last.
            frames = np.diff(box.evaluate(_SCROLL, [_FRAMES, _PIXELS_PER_FRAME]))
            cells = (f"{value:.1f}" for value in np.percentile(frames, [50, 95, 100]))
            tables.print_row(f"{rollout['response_tokens']:,} tokens", f"{elapsed:.1f}", *cells)
