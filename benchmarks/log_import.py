"""Time and memory of importing a synthetic log of 0.1 GB and of 1 GB.

python -m benchmarks.log_import [verl|trl|jsonl|csv]...
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import tables
from store import Run

_SIZES = (10**8, 10**9)
_METRIC_NAMES = {
    "verl": ("critic/score/mean", "actor/grad_norm", "actor/entropy", "response_length/mean"),
    "trl": ("reward", "grad_norm", "entropy", "completions/mean_length", "loss", "epoch"),
}
_COMMAND = (sys.executable, "-c", "from workbench.cli import main; main()", "import")


def write_log(path: Path, style: str, size: int) -> int:
    """Write `size` bytes with about 80 metrics per step and no other text: the worst case."""
    names = [
        *_METRIC_NAMES.get(style, _METRIC_NAMES["verl"]),
        *(f"perf/figure_{n}/mean" for n in range(76)),
    ]
    rng, step = random.Random(0), 0
    with path.open("w") as file:
        if style == "csv":
            file.write(f"step,{','.join(names)}\n")
        while file.tell() < size:
            step += 1
            values = {name: step / 1e6 if name == "epoch" else rng.random() for name in names}
            if style == "verl":
                pairs = " - ".join(f"{name}:{value}" for name, value in values.items())
                file.write(f"\x1b[36m(TaskRunner pid=1)\x1b[0m step:{step} - {pairs}\n")
            elif style == "csv":
                file.write(f"{step},{','.join(map(str, values.values()))}\n")
            else:
                file.write(f"{values if style == 'trl' else json.dumps({'step': step} | values)}\n")
    return step


def main() -> None:
    tables.print_header("Log", "GB", "Steps", "CPU seconds", "Per GB", "Wall seconds", "Peak MB")
    for style in sys.argv[1:] or ["verl"]:
        for size in _SIZES:
            with tempfile.TemporaryDirectory() as directory:
                log, out = Path(directory, "log"), Path(directory, "run")
                steps, started = write_log(log, style, size), time.perf_counter()
                child = subprocess.Popen([*_COMMAND, log, "--out", out], stdout=subprocess.DEVNULL)
                usage, wall = os.wait4(child.pid, 0)[2], time.perf_counter() - started
                if Run(out).info().last_step != steps:
                    sys.exit(f"The import of {style} lost steps.")
                cpu = usage.ru_utime + usage.ru_stime
                peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
                cells = (f"{value:.0f}" for value in (cpu, cpu * 1e9 / size, wall, peak))
                tables.print_row(style, size / 1e9, f"{steps:,}", *cells)


if __name__ == "__main__":
    main()
