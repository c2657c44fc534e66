"""Train a recipe on several seeds, and compare each reward gain with the noise."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from diagnosis import diagnose
from store import Run

WINDOW = 5


def train_seed(recipe: str, seed: int, settings: list[str], out: Path) -> str:
    """Train one seed and return its table row. The time includes loading."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "trainer.run", recipe, f"seed={seed}", *settings]
    subprocess.run([*command, "--out", str(out)], check=True, stdout=sys.stderr)
    seconds = time.perf_counter() - started
    run = Run(out)
    signals = run.signals()
    reward, validation = signals["reward"], signals["eval_reward"]
    first, last = reward.iloc[:WINDOW].mean(), reward.iloc[-WINDOW:].mean()
    noise = (
        reward.diff().std() / 2**0.5
    )  # Differences of independent steps have twice the variance.
    findings = ", ".join(finding.rule for finding in diagnose(run).problems) or "none"
    return (
        f"| `{recipe}` | {seed} | {first:.2f} to {last:.2f} | {noise:.2f} | "
        f"{(last - first) / noise:.1f} | {validation.iloc[0]:.2f} to {validation.iloc[-1]:.2f} | "
        f"{seconds:.0f} | {findings} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--keep", type=Path, help="keep the runs in this directory")
    options = parser.parse_args()
    print(
        "| Recipe | Seed | Reward | Noise | Gain / noise | Validation reward | Seconds | Findings |"
    )
    print("|---" * 8 + "|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in options.recipes:
            for seed in options.seeds:
                out = (options.keep or Path(scratch)) / f"{Path(recipe).stem}-{seed}"
                print(train_seed(recipe, seed, options.set, out), flush=True)


if __name__ == "__main__":
    main()
