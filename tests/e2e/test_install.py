"""The last commit as users install it, outside the checkout. `make test-install` runs this."""

import json
import os
import subprocess
import sys

import pytest
import uv

from tests.conftest import ROOT
from tests.workbench.importers import logs

PAGES = sorted(page.stem for page in (ROOT / "pages").glob("[a-z]*.py") if page.stem != "runs")
pytestmark = pytest.mark.slow


class Installation:
    """A new environment without a compiler, and a working directory with clashing module names."""

    def __init__(self, directory, source_kind, python):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables |= {"PATH": f"{directory / 'venv/bin'}{os.pathsep}{variables['PATH']}"}
        variables |= {"VIRTUAL_ENV": str(directory / "venv"), "CC": "false", "CXX": "false"}
        (directory / "home").mkdir()
        self.options = {"cwd": directory / "home", "env": variables, "text": True}
        self.run_uv("venv", "--python", python, directory / "venv")
        self.source = f"git+file://localhost{ROOT}"
        if source_kind == "wheel":
            subprocess.run(["git", "clone", "--quiet", ROOT, directory / "clone"], check=True)
            self.run_uv(
                "build", "--wheel", "--python", python, "-o", directory, directory / "clone"
            )
            self.source = next(directory.glob("*.whl")).as_uri()
        for name in ("store.py", "trainer.py"):
            (directory / "home" / name).write_text("MINE = True\n")
        self.install()

    def run_uv(self, *arguments):
        return self.run_command([uv.find_uv_bin(), *arguments])

    def install(self, extra=""):
        self.run_uv(
            "pip", "install", "-c", ROOT / "constraints.txt", f"rollscope{extra} @ {self.source}"
        )

    def run_command(self, command, code=0):
        arguments = command.split() if isinstance(command, str) else command
        done = subprocess.run(arguments, capture_output=True, **self.options)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr * (code == 2)


@pytest.mark.parametrize(
    ("source_kind", "python"),
    [
        ("wheel", "3.15"),
        ("git", "3.14"),
        pytest.param("wheel", "3.14", marks=pytest.mark.long),
        pytest.param("git", "3.15", marks=pytest.mark.long),
    ],
)
def test_base_install_diagnoses_a_log(tmp_path, source_kind, python):
    installation = Installation(tmp_path, source_kind, python)
    (tmp_path / "home/their.log").write_text(logs.make_verl_log(range(1, 9)))
    result = json.loads(installation.run_command("rollscope diagnose their.log --json"))
    assert "non-finite" in result["clear"]
    (sample,) = tmp_path.glob("venv/lib/*/site-packages/workbench/sample_runs/negative-kl")
    output = installation.run_command(f"rollscope diagnose {sample} --json", code=1)
    assert "padding-after-eos" in output


@pytest.mark.long
@pytest.mark.parametrize("source_kind", ["wheel", "git"])
def test_base_install_imports_and_serves_and_train_extra_trains_and_forks(
    tmp_path, source_kind, page
):
    installation = Installation(tmp_path, source_kind, sys.executable)
    run, install, home = installation.run_command, installation.install, installation.options
    assert "torch" not in installation.run_uv("pip", "list")
    (needs,) = run("rollscope train pocket-grpo", code=2).splitlines()
    assert "[train]" in needs
    samples = {entry["run"]: entry["path"] for entry in json.loads(run("rollscope runs --json"))}
    failing_run = samples["negative-kl"]
    assert "site-packages" in failing_run
    assert "padding-after-eos" in run(f"rollscope diagnose {failing_run} --json", code=1)
    (home["cwd"] / "their.log").write_text(logs.make_verl_log(range(1, 9)))
    assert "Read verl" in run("rollscope import their.log --out runs/theirs")
    run(f"rollscope report {failing_run} --out report.html")

    command = ["rollscope", "ui", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **home) as server:
        try:
            url = next(line.split()[-1] for line in server.stdout if "Rollscope is at" in line)
            for name in ("", *PAGES):
                page.goto(url.replace("?", f"{name}?run=negative-kl&"))
                page.locator('.rs, [data-testid="stException"]').first.wait_for(state="attached")
                page.wait_for_selector('[data-test-script-state="notRunning"]')
                assert page.get_by_test_id("stException").all_inner_texts() == [], name
        finally:
            server.terminate()

    install("[train]")
    run("rollscope train pocket-grpo steps=2 --out runs/own")
    fix = "faults.score_padding_after_eos=false"
    run(f"rollscope train --fork {failing_run} --step 1 {fix} --out runs/fixed")
    result = json.loads(run("rollscope diagnose runs/fixed --json"))
    assert "negative-kl" in result["clear"]
