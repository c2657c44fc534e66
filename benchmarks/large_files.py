"""Peak memory of reading large prompt files and trainer states, compared with `json`.

python -m benchmarks.large_files [prompts|state]...
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import tables

_PROMPTS = """
import sys
from trainer.config import build_config
from trainer.rollouts.mixture import DataSource, PromptOrder
from trainer.rollouts.prompts import load_dataset
from trainer.tasks.factory import Task
config = build_config({"data": {"path": sys.argv[1], "holdout": 500}})
dataset = load_dataset(config, Task(None, None))
dataset.compute_digest()
order = PromptOrder([DataSource(None, 1.0, config, None, dataset)], config)
assert all(order[position].answer for position in range(10_000))
"""
_IMPORT = """
import sys
from workbench.cli import main
sys.argv[1:] = ["import", sys.argv[1], "--out", sys.argv[1] + ".run"]
main()
"""
_JSONL_BASELINE = "import json, sys; rows = [json.loads(line) for line in open(sys.argv[1])]"
_JSON_BASELINE = "import json, sys; json.load(open(sys.argv[1]))"


def write_prompts(path: Path, size: int) -> int:
    """Write `size` bytes of rows of about 500 bytes, like GSM8K's, and return their count."""
    rng, rows = random.Random(0), 0
    with path.open("w") as file:
        while size > 0:
            rows += 1
            row = {"question": rng.randbytes(200).hex(" ", 4), "answer": rows, "level": rows % 5}
            size -= file.write(json.dumps(row) + "\n")
    return rows


def write_state(path: Path, size: int) -> int:
    """Write `size` bytes in transformers' trainer_state.json layout, and return the steps."""
    names = ["reward", "loss", "grad_norm", "kl", "entropy", *(f"perf/f{n}" for n in range(25))]
    rng, steps = random.Random(0), 0
    with path.open("w") as file:
        file.write('{\n  "epoch": 1.0,\n  "log_history": [\n')
        while size > 0:
            steps += 1
            record = {name: rng.random() for name in names} | {"step": steps}
            size -= file.write((",\n" if steps > 1 else "") + json.dumps(record, indent=6))
        file.write(f'\n  ],\n  "max_steps": {steps}\n}}\n')
    return steps


_CASES: dict[str, tuple[str, Callable[[Path, int], int], tuple[int, ...], str, str]] = {
    "prompts": ("prompts.jsonl", write_prompts, (1, 400, 1200), _PROMPTS, _JSONL_BASELINE),
    "state": ("trainer_state.json", write_state, (1, 200, 400), _IMPORT, _JSON_BASELINE),
}


def _measure_program(program: str, path: Path) -> tuple[float, float]:
    """Run `program` on `path`, and return its peak megabytes and CPU seconds."""
    child = subprocess.Popen([sys.executable, "-c", program, path], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"Reading {path.name} failed.")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return peak, usage.ru_utime + usage.ru_stime


def main() -> None:
    tables.print_header(
        *("File", "MB", "Rows", "CPU seconds", "Peak MB"),
        *("Added per MB of file", "The same for `json`"),
    )
    for case in sys.argv[1:] or _CASES:
        name, write, sizes, program, baseline_program = _CASES[case]
        base_peaks: list[float] = []
        for megabytes in sizes:
            with tempfile.TemporaryDirectory() as directory:
                rows = write(path := Path(directory, name), megabytes * 10**6)
                (peak, seconds), (baseline_peak, _) = (
                    _measure_program(program, path),
                    _measure_program(baseline_program, path),
                )
            added = [
                f"{(now - base_peak) / (megabytes - sizes[0]):.2f}"
                for now, base_peak in zip((peak, baseline_peak), base_peaks, strict=False)
            ]
            base_peaks = base_peaks or [peak, baseline_peak]
            cells = (f"{rows:,}", f"{seconds:.0f}", f"{peak:.0f}", *(added or ["", ""]))
            tables.print_row(f"`{name}`", megabytes, *cells)


if __name__ == "__main__":
    main()
