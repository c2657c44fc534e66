"""Inject each fault into real training runs, and check that no committed data is lost."""

import argparse
import contextlib
import io
import logging
import tempfile
from pathlib import Path

from benchmarks import tables
from benchmarks.reliability import concurrent_access, corruption, disk_full, sigkill
from benchmarks.reliability.harness import TrialEnvironment

_STEPS = 20


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reliability", description=__doc__)
    trials = {
        "kills": lambda environment: sigkill.kill_trainers(
            environment, options.kills, options.seed
        ),
        "full-disk": lambda environment: disk_full.fill_disk(environment, 20),
        "shell": concurrent_access.open_shells,
        "two-trainers": lambda environment: concurrent_access.run_concurrent_trainers(
            environment, 5
        ),
        "truncated": concurrent_access.truncate_checkpoints,
        "damaged": lambda environment: corruption.open_corrupt_runs(environment, 20),
        "moved": corruption.move_and_protect_run,
    }
    parser.add_argument("--only", nargs="+", choices=trials, default=list(trials))
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # Streamlit warns of every call made outside a server.
    with tempfile.TemporaryDirectory() as root:
        Path(root).chmod(0o755)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            environment = TrialEnvironment(Path(root), _STEPS)
        tables.print_header("Trial", "Result")
        for name in options.only:
            tables.print_row(f"`{name}`", trials[name](environment))


if __name__ == "__main__":
    main()
