import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from store.catalog import LAUNCH_RECORD
from tests.commands import ROLLSCOPE
from trainer.config import resolve_config
from workbench.cli import demo

TIMEOUT_MS = 120_000


@pytest.fixture(scope="module")
def browser():
    """Module-scoped, since Playwright runs an event loop that other tests must not inherit."""
    with sync_playwright() as playwright:
        names = ("chromium", "chromium-browser", "google-chrome")
        candidates = [os.environ.get("ROLLSCOPE_CHROMIUM"), *map(shutil.which, names)]
        path = next(filter(None, candidates), playwright.chromium.executable_path)
        if not Path(path).exists():
            pytest.skip(
                "needs Chromium: put it on PATH, set ROLLSCOPE_CHROMIUM, "
                "or run `playwright install chromium`"
            )
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1500, "height": 950})
    page.set_default_timeout(TIMEOUT_MS)
    expect.set_options(timeout=TIMEOUT_MS)
    yield page
    page.close()


@pytest.fixture
def serve():
    """Return a function that starts `rollscope` and returns the workbench URL."""
    with contextlib.ExitStack() as stack:

        def start_server(*arguments, cwd):
            command = [*ROLLSCOPE, *map(str, arguments), "--no-browser"]
            variables = os.environ | {"OMP_NUM_THREADS": "1"}
            server = subprocess.Popen(command, cwd=cwd, env=variables, stdout=PIPE, text=True)
            stack.enter_context(server)
            stack.callback(server.terminate)
            return next(line.split()[-1] for line in server.stdout if "Rollscope is at" in line)

        yield start_server


@pytest.fixture
def demo_url(tmp_path, serve):
    """`rollscope demo` on a tiny real run. Its runs are in `tmp_path / "runs"`."""
    config = resolve_config(None).config
    if not all(
        demo.is_cached(m) or demo.is_model_downloadable(m)
        for m in (config.model.name, config.reward.model)
    ):
        pytest.skip("needs the default recipe's models, which are neither cached nor in reach")
    settings = ["steps=4", "batch.groups=8", "checkpoint.every_steps=2", "eval.prompts=4"]
    yield serve("demo", *settings, cwd=tmp_path)
    _kill_trainers(tmp_path / "runs")


def _kill_trainers(runs):
    for file in runs.glob(f"*/{LAUNCH_RECORD}"):
        record = json.loads(file.read_text())
        with contextlib.suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(record["pid"])).create_time() == record["created"]:
                process.kill()
