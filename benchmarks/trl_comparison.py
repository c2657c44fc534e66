"""GRPO throughput and peak memory of Rollscope, as ratios to TRL's in the same run."""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.grpo_workload import Workload
from trainer.datafiles import load_rows

_OPENING_WORDS = 6
WORKLOADS = {
    "sentiment": Workload("sentiment", "EleutherAI/pythia-14m", 8, 8, 12, 16, 64, 2048),
    "gsm8k": Workload("math", "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 4, 128, 6, 4, 1024),
}


def write_prompts(workload: Workload, source: str, path: Path) -> None:
    rows = load_rows(source, subset="main" if workload.task == "math" else None)
    with path.open("w") as file:
        for row in rows[: workload.groups * workload.steps]:
            prompt = str(row.prompt)
            if workload.task == "sentiment":
                prompt = " ".join(prompt.split()[:_OPENING_WORDS])
            print(json.dumps({"prompt": prompt, "answer": row.answer}), file=file)


def measure_trainer(trainer_name: str, workload: Workload, prompts: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        arguments = [trainer_name, json.dumps(asdict(workload)), str(prompts), out]
        command = [sys.executable, "-m", "benchmarks.grpo_workload", *arguments]
        subprocess.run(command, check=True, stdout=sys.stderr)
        result = json.loads(Path(out, "result.json").read_text())
    print(trainer_name, result, file=sys.stderr)
    return result


def compare_trainers(name: str, workload: Workload, source: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        prompts = Path(scratch, "prompts.jsonl")
        write_prompts(workload, source, prompts)
        trl_result, rollscope_result = (
            measure_trainer(trainer_name, workload, prompts)
            for trainer_name in ("trl", "rollscope")
        )
    speeds = [side["tokens"] / side["seconds"] for side in (rollscope_result, trl_result)]
    speeds_without_reward = [
        s["tokens"] / (s["seconds"] - s["reward_seconds"]) for s in (rollscope_result, trl_result)
    ]
    peaks = [side["peak_bytes"] / 1e9 for side in (rollscope_result, trl_result)]
    return (
        f"| {name} | {workload.kl_coef:g} | {speeds[0]:.1f} / {speeds[1]:.1f} "
        f"| {speeds[0] / speeds[1]:.2f} "
        f"| {speeds_without_reward[0] / speeds_without_reward[1]:.2f} "
        f"| {peaks[0]:.2f} / {peaks[1]:.2f} | {peaks[0] / peaks[1]:.2f} "
        f"| {rollscope_result['recording_seconds'] / rollscope_result['seconds']:.1%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--imdb", default="stanfordnlp/imdb", help="a file or hub dataset")
    parser.add_argument("--gsm8k", default="openai/gsm8k", help="a file or hub dataset")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--kl-coef", type=float, nargs="+", default=[0.04], help="0: no reference")
    parser.add_argument("--steps", type=int, help="steps per run, of which the first is not timed")
    options = parser.parse_args()
    print(
        "| Workload | KL | Tokens/s, Rollscope / TRL | Ratio | Ratio without the reward "
        "| Peak GB, Rollscope / TRL | Ratio | Recording |\n" + "|---" * 8 + "|"
    )
    for name in options.only:
        for kl_coef in options.kl_coef:
            steps = options.steps or WORKLOADS[name].steps
            workload = replace(WORKLOADS[name], kl_coef=kl_coef, steps=steps)
            source = options.gsm8k if workload.task == "math" else options.imdb
            print(compare_trainers(name, workload, source), flush=True)


if __name__ == "__main__":
    main()
