"""Files written by TensorBoard and W&B, and W&B's client against a mock server."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import wandb

from rollscope import InputError

HISTORY = [
    {"_step": step, "critic/score/mean": step / 8, "actor/grad_norm": "NaN" if step == 3 else 2}
    for step in range(1, 1203)
]


def test_tensorboard(imported, tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    for steps, rate in ((range(1, 7), 1), (range(5, 9), 2)):
        with SummaryWriter(tmp_path / "tb", filename_suffix=f".{rate}") as writer:
            writer.add_text("args", json.dumps({"num_generations": 8}))
            for step in steps:
                writer.add_scalar("train/reward", rate * step / 8, step)
                writer.add_scalar(
                    "train/completion_length", 0.1, step, new_style=True, double_precision=True
                )
                writer.add_scalar("train/rewards/format/mean", math.inf, step, new_style=True)
            writer.add_text("sample", "text", step)
    last = max((tmp_path / "tb").iterdir(), key=lambda file: file.suffix)
    last.write_bytes(last.read_bytes()[:-9])
    run = imported([tmp_path / "tb"])

    assert run.curve("reward") == {step: step / (8 if step < 5 else 4) for step in range(1, 9)}
    assert (run.curve("response_length")[8], run.curve("reward/format")[8]) == (0.1, math.inf)
    assert (run.info().source, run.info().config["batch"]["group_size"]) == ("trl", 8)
    assert "truncated" in run.notes


@pytest.fixture
def isolated_wandb(monkeypatch, tmp_path):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb.teardown()
    yield
    wandb.teardown()


def test_offline_wandb_run(imported, tmp_path, isolated_wandb):
    with wandb.init(mode="offline", config={"beta": 0.04}) as tracker:
        tracker.config.update({"num_generations": 8, "hub_token": "hunter2hunter2"})
        for step in range(1, 201):
            tracker.log({"profiling/Time taken: generate": 1.5})
            values = {
                "reward": step / 7,
                "completion_length": 9,
                "rewards/a": 1,
                "global_step": step,
            }
            tracker.log({f"train/{name}": value for name, value in values.items()})
        tracker.log({"train/grad_norm": math.nan, "train/global_step": 200, "note": "x" * 70_000})
    run = imported([tmp_path / "wandb"])

    assert run.curve("reward") == {step: step / 7 for step in range(1, 201)}
    assert math.isnan(run.curve("grad_norm")[200])
    assert run.info().config["kl"]["coef"] == 0.04
    assert run.info().config["source_config"]["hub_token"] == "[hidden]"


class MockWandbHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        variables = request.get("variables") or {}
        page = [
            r
            for r in HISTORY
            if variables.get("minStep", 0) <= r["_step"] < variables.get("maxStep", 0)
        ]
        run = {
            "id": "1",
            "name": "abc",
            "state": "finished",
            "sweepName": None,
            "config": json.dumps({"data": {"value": {"train_batch_size": 32}}}),
            "historyKeys": {"lastStep": HISTORY[-1]["_step"]},
            "history": list(map(json.dumps, page)),
            "parquetHistory": {"parquetUrls": [], "liveData": [{"_step": 1}]},
        }
        exists = "missing" not in variables.values()
        viewer = {"id": "1", "entity": "team", "username": "me", "name": "Me", "email": ""}
        data = {"viewer": viewer, "project": {"run": run if exists else None}}
        data["RunType"] = {"fields": []}  # Older clients ask for the schema.
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())

    def log_message(self, *_):
        pass


def test_run_on_wandb_server(imported, monkeypatch, isolated_wandb):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockWandbHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        try:
            run = imported([Path("team/project/abc")])
            with pytest.raises(InputError, match="did not give the run team/project/missing"):
                imported([Path("wandb:team/project/missing")])
        finally:
            server.shutdown()

    assert run.curve("reward") == {row["_step"]: row["critic/score/mean"] for row in HISTORY}
    assert math.isnan(run.curve("grad_norm")[3])
    assert run.info().config["batch"]["groups"] == 32
