"""One timed GRPO run, by TRL or Rollscope. `benchmarks.trl_comparison` runs each in a process."""

import itertools
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WARM_UP_STEPS = 1
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    """The settings of both trainers. They train every weight, in float32, without dropout."""

    task: str
    model: str
    groups: int
    group_size: int
    max_new_tokens: int
    steps: int
    micro_rollouts: int
    """TRL's micro-batch."""
    micro_tokens: int
    """Rollscope's micro-batch, with about as many tokens as TRL's."""
    kl_coef: float = 0.04


def run_rollscope(workload: Workload, prompts: Path, out: Path) -> dict[str, float]:
    from rollscope.spool import heartbeat
    from rollscope.token_text import TokenDecoder
    from store import Run
    from store.write import ingest
    from trainer.loop import TrainingLoop
    from trainer.reporting.scalars import measure_peak_memory
    from trainer.run import main

    # Recording time is the `record` phase plus the CPU time of these functions.
    durations: list[float] = []
    ingest.ingest_pending = _measure_cpu_time(ingest.ingest_pending, durations)
    heartbeat.write_heartbeat = _measure_cpu_time(heartbeat.write_heartbeat, durations)
    TokenDecoder.decode_tokens = _measure_cpu_time(TokenDecoder.decode_tokens, durations)
    step, numbers = TrainingLoop.run_step, itertools.count()

    def run_counted_step(loop: TrainingLoop) -> Any:
        if next(numbers) == WARM_UP_STEPS:  # Count from here to the final ingest.
            durations.clear()
        return step(loop)

    TrainingLoop.run_step = run_counted_step  # pyright: ignore[reportAttributeAccessIssue]
    config = {
        "steps": workload.steps,
        "model.name": workload.model,
        "task.name": workload.task,
        "data": {"path": str(prompts), "shuffle": False, "chat": workload.task == "math"},
        "batch": {key: getattr(workload, key) for key in ("groups", "group_size", "micro_tokens")},
        "sampling.max_new_tokens": workload.max_new_tokens,
        "advantage": {"baseline": "group", "std": "group"},
        "kl": {"coef": workload.kl_coef, "placement": "loss", "estimator": "k3"},
        "kl.ratio_weighted": True,
        "kl.clamp": None,
        "kl.reference": workload.kl_coef > 0,
        "optimizer.lr": LEARNING_RATE,
    }
    (out / "config.json").write_text(json.dumps(config))
    if main([str(out / "config.json"), "--out", str(out / "run")]):
        sys.exit(1)
    peak, background = measure_peak_memory()["peak_memory_bytes"], sum(durations)
    measurements = Run(out / "run").rows(
        """SELECT sum(seconds) AS seconds, sum(seconds) FILTER (phase = 'record') AS record,
                  sum(seconds) FILTER (phase = 'reward') AS reward_seconds,
                  (SELECT count(*) FROM tokens WHERE step > $1) AS tokens
           FROM timings WHERE step > $1 AND phase <> 'checkpoint'""",
        [WARM_UP_STEPS],
    )[0]
    recording = measurements.pop("record") + background
    return measurements | {"recording_seconds": recording, "peak_bytes": peak}


def run_trl(workload: Workload, prompts: Path, out: Path) -> dict[str, float]:
    import datasets
    import transformers
    import trl

    from trainer.reporting.scalars import measure_peak_memory

    rows = [json.loads(line) for line in prompts.read_text().splitlines()]
    if workload.task == "math":
        rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    ends: list[float] = []
    tokens: list[int] = []
    reward_seconds: list[float] = []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    arguments = trl.GRPOConfig(
        output_dir=str(out),
        max_steps=workload.steps,
        per_device_train_batch_size=workload.micro_rollouts,
        gradient_accumulation_steps=workload.groups
        * workload.group_size
        // workload.micro_rollouts,
        num_generations=workload.group_size,
        max_completion_length=workload.max_new_tokens,
        beta=workload.kl_coef,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        disable_dropout=True,
        gradient_checkpointing=False,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trl.GRPOTrainer(
        model=workload.model,
        reward_funcs=_build_trl_reward(workload, tokens, reward_seconds),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        callbacks=[Stopwatch()],
    ).train()
    return {
        "seconds": ends[-1] - ends[WARM_UP_STEPS - 1],
        "reward_seconds": sum(reward_seconds[WARM_UP_STEPS:]),
        "tokens": sum(tokens[WARM_UP_STEPS:]),
        "peak_bytes": measure_peak_memory()["peak_memory_bytes"] or 0,
    }


def _build_trl_reward(workload: Workload, tokens: list[int], seconds: list[float]) -> Any:
    """Return Rollscope's reward as a TRL reward function that also counts tokens."""
    import torch

    from trainer.config import build_config
    from trainer.tasks.code_loader import CodeLoader
    from trainer.tasks.factory import build_task
    from trainer.tasks.reward_input import RewardInput

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    task = build_task(
        build_config({"task.name": workload.task}), device, CodeLoader(Path.cwd()).load_setting
    )

    def compute_reward(
        prompts: Any, completions: Any, completion_ids: Any, answer: Any, **_: Any
    ) -> Any:
        started = time.perf_counter()
        texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
        columns = zip(prompts, texts, answer, strict=True)
        outcomes = task.reward([RewardInput(str(p), text, a, {}, "") for p, text, a in columns])
        tokens.append(sum(map(len, completion_ids)))
        seconds.append(time.perf_counter() - started)
        return [outcome.reward for outcome in outcomes]

    return compute_reward


def _measure_cpu_time(function: Callable[..., Any], durations: list[float]) -> Any:
    def call_timed(*arguments: Any, **options: Any) -> Any:
        started = time.thread_time()
        try:
            return function(*arguments, **options)
        finally:
            durations.append(time.thread_time() - started)

    return call_timed


if __name__ == "__main__":
    trainer_name, settings, prompt_file, directory = sys.argv[1:]
    run = {"rollscope": run_rollscope, "trl": run_trl}[trainer_name]
    result = run(Workload(**json.loads(settings)), Path(prompt_file), Path(directory))
    Path(directory, "result.json").write_text(json.dumps(result))
