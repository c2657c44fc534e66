"""How often KL turns negative in TRL 0.4.4, which scores padding, and in 0.4.7.

It needs the environments that `make test-trainers` builds.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import tables
from diagnosis import diagnose
from store import Run

_ROOT = Path(__file__).parents[1]
_SCRIPTS = _ROOT / "tests" / "trainers" / "scripts"
_VERSIONS = ("0.4.4", "0.4.7")
_KL_THRESHOLD, _LAST_STEPS = -5.0, 10
_EACH_SEED = """
import runpy, sys
seeds, *words = sys.argv[1:]
for seed in range(int(seeds)):
    sys.argv = [*words, f"seed={seed}"]
    try:
        runpy.run_path(words[0])
    except ValueError as error:  # TRL refuses a batch of very short responses.
        if "too short" not in str(error):
            raise
"""
"""One process trains every seed, since importing takes as long as a run."""


def _get_python(version: str) -> Path:
    return _ROOT / ".venv-trainers" / f"trl-{version}" / "bin" / "python"


def _run_command(*argv: object) -> None:
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(list(map(str, argv)), env=environment, stdout=sys.stderr, check=True)


def train_seeds(
    version: str, model: Path, directory: Path, seeds: int, *settings: str
) -> list[Run]:
    script = (_SCRIPTS / "train_classic_ppo.py", model, directory / "output", *settings)
    record = (Path(sys.executable).with_name("rollscope"), "record", "--out", directory / "run")
    _run_command(*record, "--", _get_python(version), "-c", _EACH_SEED, seeds, *script)
    return [Run(path) for path in sorted(directory.glob("run*"))]


def summarize_runs(runs: list[Run], steps: int) -> list[object]:
    curves = [run.signals() for run in runs]
    lowest = sorted(curve["kl"].min() for curve in curves)
    negative_curves = [curve["kl"] for curve in curves if curve["kl"].min() < _KL_THRESHOLD]
    rewards = [curve["reward"].iloc[-_LAST_STEPS:].mean() for curve in curves]
    findings = [f for run in runs for f in diagnose(run).findings if f.rule == "negative-kl"]
    return [
        sum(run.info().last_step < steps for run in runs),
        f"{len(negative_curves)}/{len(runs)}",
        sum(kl.iloc[-_LAST_STEPS:].median() >= 0 for kl in negative_curves),
        f"{lowest[0]:.1f} to {lowest[-1]:.1f}",
        f"{statistics.median(rewards):.2f}",
        len(findings),
        sum(finding.cause == "padding-after-eos" for finding in findings),
        sum(finding.severity == "critical" for finding in findings),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-4])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--out", type=Path, help="a new directory in which to keep the runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = args.out or Path(scratch)
        _run_command(_get_python(_VERSIONS[0]), _SCRIPTS / "pretrain_reviews.py", out / "model")
        tables.print_header(
            *("Rate", "TRL", "Crashed", f"KL below {_KL_THRESHOLD:g}", "Recovered", "Lowest KL"),
            *("Final reward", "`negative-kl`", "Padding named", "Critical"),
        )
        for rate in args.rates:
            for version in _VERSIONS:
                settings = (f"learning_rate={rate}", f"steps={args.steps}")
                directory = out / f"{version}-{rate:g}"
                runs = train_seeds(version, out / "model", directory, args.seeds, *settings)
                tables.print_row(f"{rate:g}", version, *summarize_runs(runs, args.steps))


if __name__ == "__main__":
    main()
