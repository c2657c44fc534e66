"""Fork failing runs with their first suggested fix, and check that the failure is gone.

Also forks the negative-KL sample on other seeds, to measure how reliably it fails.
"""

import argparse
import time
from pathlib import Path

from benchmarks import diagnosis_ground_truth as truth
from store import Run
from trainer.config import format_override
from workbench.analysis.fault_fixes import diagnose_with_fault_fixes

SAMPLES = Path(__file__).parent.parent / "sample_runs"
CASES = {
    "negative-kl": "padding-after-eos",
    "starvation": "prompts-solved",
    "gradient-blowup": "value-loss",
}
WITHOUT_FAULTS = ("suppressed-stop", "prompts-solved", "value-loss")


def fork_run(
    parent: Run, out: Path, apply_fix: bool = True, *settings: str
) -> tuple[Run, list[str]]:
    """Fork from the last checkpoint before the first problem, and return the run and overrides."""
    finding = diagnose_with_fault_fixes(parent).problems[0]
    fix = [format_override(*item) for item in finding.remedies[0].overrides.items()] * apply_fix
    start = ("--fork", str(parent.path), "--step", str(finding.clean_checkpoint or 0))
    return truth.train_or_load(out, *start, *fix, *settings), fix


def _measure_fix(name: str, parent: Run, cause: str, seed: int, out: Path) -> str:
    incident = next(incident for incident in truth.INCIDENTS if incident.cause == cause)
    baseline = truth.train_or_load(
        out / f"{incident.baseline}-{seed}", incident.baseline, f"seed={seed}"
    ).signals()
    child, fix = fork_run(parent, out / f"{name}-{seed}-remedied")
    cells = [name, str(seed), f"`{' '.join(fix)}`"]
    for signals in (parent.signals(), child.signals()):
        failed_at = truth.find_failure_step(incident.rule, signals, baseline)
        cells += [
            f"step {failed_at}" if failed_at else "no",
            f"{signals['eval_reward'].iloc[-1]:.2f}",
        ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    parser.add_argument("--out", type=Path, default=Path("runs/remedy-benchmark"))
    options = parser.parse_args()
    print("| Run | Seed | First fix | Failed | Validation reward | Fork failed | Fork's reward |")
    print("| --- " * 7 + "|")
    for name, cause in CASES.items():
        sample = Run(SAMPLES / name)
        print(
            _measure_fix(f"sample {name}", sample, cause, sample.info().config["seed"], options.out)
        )
    for cause in WITHOUT_FAULTS:
        for seed in options.seeds:
            recipe = f"incident-{cause}"
            parent = truth.train_or_load(options.out / f"{recipe}-{seed}", recipe, f"seed={seed}")
            print(_measure_fix(recipe, parent, cause, seed, options.out), flush=True)
    failures, longest = 0, 0.0
    for seed in range(100, 110):
        started, out = time.perf_counter(), options.out / f"reseeded-{seed}"
        signals = fork_run(Run(SAMPLES / "negative-kl"), out, False, f"seed={seed}")[0].signals()
        failures += truth.find_failure_step("negative-kl", signals, {}) is not None
        longest = max(longest, time.perf_counter() - started)
    print(f"\nReseeded forks of negative-kl that failed: {failures}/10. Longest: {longest:.0f} s.")


if __name__ == "__main__":
    main()
