"""Running `rollscope` as a user does, in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROLLSCOPE = [sys.executable, "-P", "-c", "from workbench.cli import main; main()"]
TRL_SCRIPT = Path(__file__).parent / "trainers" / "scripts" / "train_trl.py"


def run(*arguments, cwd, **variables):
    return subprocess.run(
        [str(word) for word in arguments],
        cwd=cwd,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def run_rollscope(*arguments, cwd, **variables):
    return run(*ROLLSCOPE, *arguments, cwd=cwd, **variables)


def run_record(out, *command, cwd, **variables):
    return run_rollscope("record", "--out", out, "--", *command, cwd=cwd, **variables)
