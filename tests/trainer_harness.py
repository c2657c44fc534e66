"""Running the real trainer on a tiny model, in this process or as a command."""

import os
import subprocess
import sys
from pathlib import Path

from safetensors.numpy import load_file

from store import Run
from trainer.run import main

ROOT = Path(__file__).parent.parent
PPO = "critic.kind=head kl.coef=0.05 kl.target=1 batch.epochs=2 advantage.whiten=batch"
GRPO = "advantage.baseline=group advantage.std=group kl.coef=0.05 kl.placement=loss kl.estimator=k3"
_BASE = """
steps: 4
model: {{name: "{model}", tokenizer: "{model}/tokenizer"}}
task: {{name: "tests.tiny_models:Letters"}}
batch: {{groups: 4, group_size: 4}}
sampling: {{max_new_tokens: 8}}
optimizer: {{lr: 0.003}}
"""
_CLOCKED = ("_seconds", "_bytes")


class TrainerHarness:
    def __init__(self, model, directory):
        self.model, self.directory = model, directory
        self.config = directory / "tiny.yaml"
        self.config.write_text(_BASE.format(model=model))

    def build_arguments(self, settings, name):
        return [str(self.config), *settings.split(), "--out", str(self.directory / name)]

    def __call__(self, settings="", name="run", exit_code=0):
        assert main(self.build_arguments(settings, name)) == exit_code
        return Run(self.directory / name)

    def resume_run(self, run, settings="", exit_code=0):
        assert main(["--resume", str(run.path), *settings.split()]) == exit_code
        return Run(run.path)

    def fork_run(self, run, step, settings="", name="child"):
        out = self.directory / name
        arguments = ["--fork", str(run.path), "--step", str(step), "--out", str(out)]
        assert main([*arguments, *settings.split()]) == 0
        return Run(out)


def run_trainer_process(arguments, launcher=(sys.executable,), **environment):
    return subprocess.run(
        [*launcher, "-m", "trainer.run", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )


def read_column(run, sql):
    return [next(iter(row.values())) for row in run.rows(sql)]


def read_history(run, after=0):
    """All that training decides, which leaves out times and attempts."""
    queries = (
        "SELECT step, rollout_id, prompt, response, reward, score, kept FROM rollouts",
        "SELECT * EXCLUDE attempt FROM tokens",
        "SELECT * EXCLUDE attempt FROM updates",
        "SELECT step, rollout_id, response FROM eval_rollouts",
        "SELECT step, name, value FROM signals",
    )
    with run.snapshot():
        tables = [run.rows(f"{query} WHERE step > ? ORDER BY ALL", [after]) for query in queries]
    tables[-1] = [row for row in tables[-1] if not row["name"].endswith(_CLOCKED)]
    assert tables[0] and tables[2]
    return tables


def load_tensors(run, step=None):
    checkpoints = run.checkpoints()
    files = sorted(checkpoints[step or max(checkpoints)].glob("*.safetensors"))
    return {f"{file.stem}:{k}": v for file in files for k, v in load_file(file).items()}


def assert_same_tensors(first, second):
    assert first.keys() == second.keys() and first
    assert [name for name in first if first[name].tobytes() != second[name].tobytes()] == []
