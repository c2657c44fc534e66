"""Measured tensor memory of a CPU step, compared with the formulas of `rollscope plan`.

Also measures the peak of replaying that step, as a ratio to the step's peak.
"""

import argparse
import ctypes
import gc
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rollscope.records import Group, Rollout
from store.replays import ReplayableUpdate
from trainer.config import RunConfig, build_config, parse_overrides
from trainer.memory_estimate.memory_layout import MemoryLayout
from trainer.models import sharding, tiny_model
from trainer.models.factory import build_networks
from trainer.optimization.advantage_estimation import assign_scores
from trainer.optimization.algorithm import Algorithm
from trainer.replay.attribution import analyze_update
from trainer.replay.restore import RestoredUpdate
from trainer.reporting.scalars import measure_peak_memory
from trainer.runtime.processes import DistributedContext
from trainer.runtime.state import TrainerState
from trainer.runtime.timers import StepTimer

QWEN_VOCABULARY = 151_936
MODELS = {  # Width, layers and vocabulary of a Qwen2.
    "tiny": (64, 4, 512),
    "12M": (256, 8, 8192),
    "64M": (512, 12, 16_384),
    "long": (128, 4, QWEN_VOCABULARY),
}
GRPO = {
    "task.name": "math",  # The default task has a reward model, which is not loaded here.
    "advantage": {"baseline": "group", "std": "group"},
    "kl": {"coef": 0.05, "placement": "loss", "estimator": "k3"},
    "batch": {"groups": 4, "group_size": 2, "micro_tokens": 256},
    "data.max_prompt_tokens": 16,
    "sampling.max_new_tokens": 240,
    "parallel": {"strategy": "fsdp", "device": "cpu"},
}
LONG = "batch.groups=1 sampling.max_new_tokens=8000 batch.micro_tokens=2048"
ROWS = [
    *((size, count, "") for size in ("12M", "64M") for count in (1, 2)),
    ("12M", 2, "parallel.strategy=ddp"),
    ("12M", 2, "model.dtype=bfloat16 model.gradient_checkpointing=true"),
    ("12M", 1, "model.dtype=bfloat16 model.lora.rank=16"),
    ("12M", 2, "critic.kind=separate advantage.baseline=none advantage.std=none"),
]
RESIDENT_CATEGORIES = ("weights", "gradients", "optimizer", "reference")


def save_model(name: str, directory: Path) -> Path:
    width, layers, vocabulary = MODELS[name]
    config = transformers.AutoConfig.for_model(
        "qwen2",
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 32,
        num_key_value_heads=width // 64,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory / name)
    return directory / name


def measure_memory(model: Path, count: int, settings: str, replays: bool = False) -> dict[str, Any]:
    """Return the measurements of rank 0 of `count` processes, with estimates under `planned`."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*launcher, f"--nproc-per-node={count}"] if count > 1 else []
    command = ["-m", "benchmarks.memory", f"--child={model}", *settings.split()]
    command += ["--replay"] * replays
    output = subprocess.run([sys.executable, *launcher, *command], capture_output=True, text=True)
    if output.returncode:
        raise RuntimeError(output.stderr[-4000:])
    return json.loads(output.stdout.splitlines()[-1])


def _get_storage_sizes(tensors: Iterable[Tensor]) -> dict[int, int]:
    storages = (sharding.get_local_shard(tensor).untyped_storage() for tensor in tensors)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


class _PeakMemoryMonitor(TorchDispatchMode):
    """Polls the allocator after each operation. Torch's profiler misses frees by other threads."""

    def __init__(self) -> None:
        super().__init__()
        self._heap = ctypes.CDLL("libc.so.6").mallinfo2
        self._heap.restype = _HeapInfo
        self.start = self.peak = self._get_allocated_bytes()

    def _get_allocated_bytes(self) -> int:
        counts = self._heap().counts
        return counts[4] + counts[7]  # Mapped blocks, and those of the heap.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.peak = max(self.peak, self._get_allocated_bytes())
        return result


def _measure_peak_increase(work: Callable[[], object]) -> int:
    gc.collect()
    with _PeakMemoryMonitor() as monitor:
        work()
    return monitor.peak - monitor.start


def _make_batch(config: RunConfig, vocabulary: int) -> list[Group]:
    """Return random full-length rollouts: memory depends only on the token count."""
    rng, length = np.random.default_rng(0), config.sampling.max_new_tokens
    size, groups = config.batch.group_size, []
    for group in range(config.batch.groups):
        rollouts = [
            Rollout(
                *(number, rng.integers(vocabulary, size=length), ["generated"] * length),
                *(np.ones(length, bool), "length", 0),
                token_texts=[""] * length,
                reward=rng.random(),
            )
            for number in range(group * size, (group + 1) * size)
        ]
        prompt = rng.integers(vocabulary, size=config.data.max_prompt_tokens or 1).tolist()
        groups.append(Group(group, str(group), "", prompt, rollouts))
    return groups


def _run_child(model: str, settings: list[str], replays: bool) -> None:
    overrides = {"model.name": model, "model.tokenizer": tiny_model.NAME} | parse_overrides(
        settings
    )
    config = build_config(build_config(GRPO).to_dict(), overrides)
    processes, state = DistributedContext(config), TrainerState(kl_coef=config.kl.coef)
    layout = MemoryLayout(config, processes.count)
    algorithm = Algorithm(
        config, build_networks(config, processes.device, processes.mesh), processes
    )
    groups, gradients = _make_batch(config, layout.policy.vocabulary), []

    def record_gradients(learner: Any, *_: Any) -> bool:
        grads = (weight.grad for weight in learner.weights.values() if weight.grad is not None)
        gradients.append(sum(_get_storage_sizes(grads).values()))
        return True

    def run_step() -> None:
        assign_scores(groups, config, state.scores)
        minibatches = algorithm.split_minibatches(groups, 0)
        algorithm.compute_logprobs(groups, len(minibatches), StepTimer())
        algorithm.estimate_advantages(groups, state)
        algorithm.run_updates(groups, minibatches, state, record_gradients)

    run_step()  # The first step allocates the optimizer state.
    learners = algorithm.learners
    weights = _get_storage_sizes(w for learner in learners for w in learner.network.parameters())
    reference = _get_storage_sizes(algorithm.reference.parameters() if algorithm.reference else ())
    slots = _get_storage_sizes(
        t for learner in learners for t in learner.get_optimizer_state().values()
    )
    result: dict[str, Any] = {
        "weights": sum(weights.values()),
        "gradients": max(gradients),
        "optimizer": sum(slots.values()),
        "reference": sum(size for address, size in reference.items() if address not in weights),
        "planned": layout.estimate_update("cpu"),
    }
    resident_bytes = result["weights"] + result["optimizer"] + result["reference"]
    # DDP's buffers are not Python tensors, and were allocated before the measurement.
    result["peak"] = (
        resident_bytes
        + _measure_peak_increase(run_step)
        + result["planned"].get("gradient buffers", 0)
    )
    if replays:
        resident = measure_peak_memory()["peak_memory_bytes"]
        ids = [rollout.rollout_id for group in groups for rollout in group.rollouts]
        target = ReplayableUpdate(1, "policy", 0, 0.0, ids, state.kl_coef)
        update = RestoredUpdate(config, processes, algorithm.policy, groups, target, "")
        results = []
        extra = _measure_peak_increase(lambda: results.append(analyze_update(update, [])))
        result["replay_peak"] = (
            resident_bytes + extra
        )  # Count Adam's state and the reference, as the step does.
        result["resident"] = [resident, measure_peak_memory()["peak_memory_bytes"]]
        result["share_sum"] = sum(rollout.share or 0 for rollout in results[0].rollouts)
    if processes.is_main:
        print(json.dumps(result))
    processes.close()


def _print_replay(scratch: Path) -> None:
    measurement = measure_memory(save_model("long", scratch), 1, LONG, replays=True)
    step, replay, (before, after) = (
        measurement["peak"],
        measurement["replay_peak"],
        measurement["resident"],
    )
    print(
        f"Peak: step {step / 1e6:.0f} MB, replay {replay / 1e6:.0f} MB, {replay / step:.2f} times."
    )
    print(f"Peak resident size: {before / 1e6:.0f} MB, then {after / before:.2f} times that.")
    print(f"The shares sum to {measurement['share_sum']:.6f}.")


def _print_table(scratch: Path) -> None:
    print(
        f"| Model | Processes | Settings | {' | '.join(RESIDENT_CATEGORIES)} | peak | "
        "Held MB | Peak MB |"
    )
    print("|---" * 10 + "|")
    for name, count, settings in ROWS:
        measurement = measure_memory(save_model(name, scratch), count, settings)
        estimate = measurement["planned"] | {"peak": sum(measurement["planned"].values())}
        ratios = (
            f"{estimate[k] / measurement[k]:.2f}" if measurement[k] else "none"
            for k in (*RESIDENT_CATEGORIES, "peak")
        )
        sizes = (
            f"{size / 1e6:.0f}"
            for size in (sum(measurement[k] for k in RESIDENT_CATEGORIES), measurement["peak"])
        )
        print(f"| {' | '.join([name, str(count), settings, *ratios, *sizes])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replay", action="store_true", help="the replay of 8,000 tokens alone")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("settings", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        _run_child(options.child, options.settings, options.replay)
        return
    with tempfile.TemporaryDirectory() as scratch:
        (_print_replay if options.replay else _print_table)(Path(scratch))


if __name__ == "__main__":
    main()
