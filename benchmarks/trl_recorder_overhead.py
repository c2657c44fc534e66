"""The overhead of `rollscope record`, as a fraction of a TRL GRPO step."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks import grpo_workload, tables
from benchmarks.trl_comparison import WORKLOADS, write_prompts

_TRAINING = "import sys; from benchmarks.trl_recorder_overhead import train; train(*sys.argv[1:])"


class _OverheadMeter:
    """Measures the trainer's blocked time, and the CPU time of the other processes."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, float]] = []
        self._waited, self._depth = 0.0, 0

    def instrument_method(self, owner: type, name: str) -> None:
        function: Callable[..., Any] = getattr(owner, name)

        def call_timed(*args: Any, **kwargs: Any) -> Any:
            if name == "on_step_end":
                self.marks.append((self._waited, _get_other_cpu_seconds()))
            started, self._depth = time.perf_counter(), self._depth + 1
            try:
                return function(*args, **kwargs)
            finally:
                self._depth -= 1
                self._waited += 0 if self._depth else time.perf_counter() - started

        setattr(owner, name, call_timed)


def _get_other_cpu_seconds() -> float:
    current = psutil.Process()
    supervisor = psutil.Process(current.ppid())
    others = [p for p in (supervisor, *supervisor.children(recursive=True)) if p != current]
    return sum(sum(process.cpu_times()[:4]) for process in others)


def train(settings: str, prompts: str, out: str) -> None:
    from rollscope.trl.batches import TrlBatchCollector
    from rollscope.trl.callback import RollscopeCallback

    meter = _OverheadMeter()
    for name in (
        "_commit_step",
        *(name for name in vars(RollscopeCallback) if name.startswith("on_")),
    ):
        meter.instrument_method(RollscopeCallback, name)
    for name in ("on_rewards", "on_batch", "on_loss_inputs", "on_logprobs"):
        meter.instrument_method(TrlBatchCollector, name)
    workload = grpo_workload.Workload(**json.loads(settings))
    seconds = grpo_workload.run_trl(workload, Path(prompts), Path(out))["seconds"]
    first, last = meter.marks[grpo_workload.WARM_UP_STEPS - 1], meter.marks[-1]
    result = [seconds, *(after - before for before, after in zip(first, last, strict=True))]
    Path(out, "result.json").write_text(json.dumps(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("prompts", help="a file or hub dataset")
    parser.add_argument("--steps", type=int, default=16, help="the first is not timed")
    options = parser.parse_args()
    workload = replace(WORKLOADS[options.workload], steps=options.steps)
    with tempfile.TemporaryDirectory() as directory:
        write_prompts(workload, options.prompts, prompts := Path(directory, "prompts.jsonl"))
        record = [
            Path(sys.executable).with_name("rollscope"),
            "record",
            "--out",
            f"{directory}/run",
        ]
        script = [sys.executable, "-c", _TRAINING, json.dumps(asdict(workload)), prompts, directory]
        subprocess.run([*record, "--", *script], check=True, stdout=sys.stderr)
        seconds, wait_seconds, other_cpu = json.loads(Path(directory, "result.json").read_text())
    step = seconds / (workload.steps - grpo_workload.WARM_UP_STEPS)
    tables.print_header("Workload", "Step time, s", "Training waits", "CPU time in other processes")
    tables.print_row(
        options.workload,
        f"{step:.1f}",
        f"{wait_seconds / seconds:.2%}",
        f"{other_cpu / seconds:.1%}",
    )


if __name__ == "__main__":
    main()
