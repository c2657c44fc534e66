import os
import socket

import pytest
from huggingface_hub import constants

from rollscope_core import command_line
from trainer.config import resolve_config
from workbench.cli import demo, demo_command
from workbench.jobs import launch
from workbench.server import launcher


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Simulate an unreachable hub and an empty cache. Return what the command starts and serves."""
    calls = {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(launch, "TRAINER_COMMAND", ("true",))
    monkeypatch.setattr(
        launcher, "serve_workbench", lambda *_, **options: calls.update(options) or 0
    )
    return calls


def populate_cache(root, model, files):
    repository = root / "cache" / f"models--{model.replace('/', '--')}"
    (repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    for file in files:
        (repository / "snapshots" / "abc" / file).touch()


def test_demo_without_models_serves_the_sample_runs(offline, tmp_path, capsys):
    populate_cache(tmp_path, resolve_config(None).config.model.name, ["config.json"])
    assert command_line.invoke_command(demo_command.main, "demo", []) == 0

    assert "No live run: EleutherAI/pythia-14m and" in capsys.readouterr().out
    assert offline["view"] == ""
    assert not (tmp_path / "runs").exists()


def test_demo_with_cached_models_trains_offline_in_a_new_directory(offline, tmp_path):
    config = resolve_config(None).config
    for model in (config.model.name, config.reward.model):
        populate_cache(tmp_path, model, ["config.json", "model.safetensors", "tokenizer.json"])
    (tmp_path / "runs" / "demo").mkdir(parents=True)
    assert command_line.invoke_command(demo_command.main, "demo", []) == 0

    assert offline["view"] == "overview?run=demo-2"
    assert os.environ["HF_HUB_OFFLINE"] == "1"


def test_unresponsive_hub_times_out(monkeypatch):
    with socket.create_server((launcher.LOOPBACK, 0)) as silent:
        url = f"http://{launcher.LOOPBACK}:{silent.getsockname()[1]}/"
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(demo.hub, "hf_hub_url", lambda *_: url)

        assert not demo.is_model_downloadable("any/model", timeout_seconds=0.3)
