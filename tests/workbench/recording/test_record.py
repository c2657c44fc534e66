"""`rollscope record` with commands that no hook supports."""

import signal
import subprocess
import sys

import pytest
import torch

from rollscope.hooks import optimizers
from store import Run
from tests.commands import ROLLSCOPE, run_record, run_rollscope
from workbench.recording import command

_LOOP = """
import sys, store
print("own" if store.OWN and sys.own_sitecustomize else "", "numpy" in sys.modules)
for step in range(1, 6):
    print({"loss": 0.5, "reward": step / 10, "grad_norm": 1.0, "epoch": step / 5}, flush=True)
print("key " + sys.argv[1], file=sys.stderr)
sys.exit(7)
"""
_SECRET = "hf_" + "a1B2" * 9


def test_unsupported_trainer_is_recorded_from_its_console_with_its_exit_code(tmp_path):
    (tmp_path / "loop.py").write_text(_LOOP)
    (tmp_path / "store.py").write_text("OWN = True")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.own_sitecustomize = True")
    path = {"PYTHONPATH": str(tmp_path / "site")}
    done = run_record("run", sys.executable, "loop.py", _SECRET, cwd=tmp_path, **path)
    run = Run(tmp_path / "run")

    assert done.returncode == 7 and done.stdout.startswith("own False")
    assert f"key {_SECRET}" in done.stderr
    assert list(run.signals()["reward"]) == [0.1, 0.2, 0.3, 0.4, 0.5]
    assert run.info().ending == "The command exited with 7."
    files = (file for file in run.path.rglob("*") if file.is_file())
    assert not any(_SECRET.encode() in file.read_bytes() for file in files)
    rejected_process = run_rollscope("fork", "run", cwd=tmp_path)
    assert rejected_process.returncode == 2 and "rollscope record" in rejected_process.stderr


def test_signal_reaches_command(tmp_path):
    wait_script = "trap 'exit 5' TERM; echo ready; while :; do sleep 0.1; done"
    arguments = [*ROLLSCOPE, "record", "--out=run", "--", "sh", "-c", wait_script]
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 5


def test_command_secrets_are_not_stored():
    arguments = [
        "sh",
        "--hub_token",
        "hunter2hunter2",
        "--api-key=swordfish99",
        "--eos_token",
        "</s>",
    ]

    assert command.create_command(arguments).command[1:] == [
        *("--hub_token", "[hidden]", "--api-key=[hidden]", "--eos_token", "</s>")
    ]


def test_learning_rate_override_survives_checkpoint_loading():
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(500))

    def create_optimizer(rate):
        optimizer = torch.optim.AdamW([weight], rate, weight_decay=0.1)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (n + 1))

    def step(optimizer, scheduler):
        weight.grad, check = torch.randn(500), optimizers.EffectiveLrEstimator(optimizer)
        optimizer.step()
        scheduler.step()
        return check.measure_lr()

    saved_optimizer, restored_optimizer = create_optimizer(1e-2), create_optimizer(1e-4)
    step(*saved_optimizer)
    for old, new in zip(saved_optimizer, restored_optimizer, strict=True):
        new.load_state_dict(old.state_dict())

    assert step(*restored_optimizer) == pytest.approx(1e-2 / 2, rel=1e-3)
    optimizers.override_settings(*restored_optimizer, {"lr": 1e-4})
    assert [step(*restored_optimizer), step(*restored_optimizer)] == pytest.approx(
        [1e-4 / 3, 1e-4 / 4], rel=1e-2
    )
