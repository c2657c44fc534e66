"""Retrain the sample runs in place: all of them, or those named as arguments."""

import shutil
import subprocess
import sys
from pathlib import Path

from rollscope import run_directory
from rollscope.records import Event
from rollscope.spool.writer import report_event
from store import Run
from store.schema.views import CHECKPOINT_REMOVED
from store.write import ingest
from trainer.config import format_override
from workbench.analysis.fault_fixes import diagnose_with_fault_fixes

SAMPLES_DIRECTORY = Path(__file__).parent
RECIPES = {
    "sentiment-ppo": "sentiment-ppo steps=30 eval.every_steps=15",
    "sentiment-grpo": "sentiment-grpo steps=30 eval.every_steps=15 "
    "batch.groups=8 batch.group_size=8",
    "reward-hacking": "incident-reward-hacking",
    "sentiment-a2c": "sentiment-a2c checkpoint.every_steps=1",
    "search-grpo": "search-grpo",
    "negative-kl": "pocket-ppo faults.score_padding_after_eos=true advantage.whiten=none "
    "reward.bias=-1 sampling.max_new_tokens=14 checkpoint.every_steps=1",
    "task-regression": "pocket-mixture",
    "starvation": "incident-prompts-solved checkpoint.every_steps=1",
    "gradient-blowup": "incident-value-loss checkpoint.every_steps=1",
}
FIXES = {"negative-kl-fixed": "negative-kl"}
HEALTHY_CHECKPOINT = 20
"""The search run ends before this step, and keeps none: its checkpoints are too large."""


def _build_arguments(name: str) -> list[str]:
    if name in RECIPES:
        return RECIPES[name].split()
    finding = diagnose_with_fault_fixes(Run(SAMPLES_DIRECTORY / FIXES[name])).problems[0]
    fix = [format_override(*item) for item in finding.remedies[0].overrides.items()]
    return ["--fork", FIXES[name], "--step", str(finding.clean_checkpoint), *fix]


def _prune_run(run: Run) -> None:
    """Delete all checkpoints but the one to fork from, and all spike data but the blowup's."""
    kept_step = run.info().fork_step or HEALTHY_CHECKPOINT
    if problems := diagnose_with_fault_fixes(run).problems:
        kept_step = max(step for step in run.checkpoints() if step < problems[0].onset_step)
    for step, path in run.checkpoints().items():
        if step != kept_step:
            report_event(
                run.path, 1, Event(CHECKPOINT_REMOVED, f"Removed checkpoint {step}.", step)
            )
            shutil.rmtree(path)
    if run.path.name != "gradient-blowup":
        shutil.rmtree(run.path / run_directory.SPIKES, ignore_errors=True)
    ingest.ingest_pending(run.path)
    ingest.compact_store(run.path)
    (run.path / run_directory.SPOOL).rmdir()
    for lock in run.path.glob("*.lock"):
        lock.unlink()


def main(names: list[str]) -> None:
    for name in names or [*RECIPES, *FIXES]:
        command = [sys.executable, "-m", "trainer.run", *_build_arguments(name), "--out", name]
        shutil.rmtree(SAMPLES_DIRECTORY / name, ignore_errors=True)
        subprocess.run(
            command, cwd=SAMPLES_DIRECTORY, check=False
        )  # A starved run stops with exit code 1.
        _prune_run(Run(SAMPLES_DIRECTORY / name))


if __name__ == "__main__":
    main(sys.argv[1:])
