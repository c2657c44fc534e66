"""The processes of a run, through Accelerate."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import gather_object
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from rollscope import InputError
from trainer.config import RunConfig, build_config
from trainer.memory_estimate.forecast import MemoryEstimate, estimate_memory, format_memory_note
from trainer.models.sharding import gather_full_tensor
from trainer.reporting.environment import get_launch_variables
from trainer.runtime.determinism import configure_kernels
from trainer.web.client import ServiceError

# Ranks wait for each other through generation, rewards and saves.
_MIN_COLLECTIVE_TIMEOUT = timedelta(hours=2)


class DistributedContext:
    """Every process holds the whole batch and the same state; only the computing is split."""

    def __init__(self, config: RunConfig) -> None:
        for engine in ("DEEPSPEED", "MEGATRON_LM"):
            if _is_env_flag_set(f"ACCELERATE_USE_{engine}"):
                raise InputError(
                    f"Accelerate is set up for {engine.lower()}, which Rollscope does not use. "
                    "Choose multi-GPU or FSDP in `accelerate config`."
                )
        self.launch_variables = get_launch_variables()
        config = _apply_accelerate_config(config)
        # The learner shards for itself; Accelerate and transformers must not do it as well.
        os.environ.pop("ACCELERATE_USE_FSDP", None)
        attempt_count = config.vllm.retries + 2 if config.sampling.backend == "vllm" else 0
        request_timeout = timedelta(seconds=min(attempt_count * config.vllm.timeout_seconds, 1e7))
        self.accelerator = Accelerator(
            cpu=_is_env_flag_set("ACCELERATE_USE_CPU") or _should_use_cpu(config.parallel.device),
            mixed_precision="no",  # model.dtype decides, so that the config alone fixes a run.
            gradient_accumulation_steps=1,
            kwargs_handlers=[
                DistributedDataParallelKwargs(find_unused_parameters=True),
                InitProcessGroupKwargs(timeout=max(_MIN_COLLECTIVE_TIMEOUT, request_timeout)),
            ],
        )
        self.rank: int = self.accelerator.process_index
        self.count: int = self.accelerator.num_processes
        self.device = (
            torch.device("cpu")
            if self.accelerator.device.type == "cpu"
            else self.accelerator.device
        )
        configure_kernels(self.device, config.parallel.deterministic)
        self.memory = _estimate_gpu_memory(config, self.count, self.device)
        """On a GPU, what the run is expected to need of it."""
        self.memory_note = format_memory_note(self.memory, config) if self.memory else None
        config = self.memory.config if self.memory else config
        self.gradient_checkpointing = bool(config.model.gradient_checkpointing)
        self.sharded = config.parallel.strategy == "fsdp" and self.count > 1
        self.mesh = init_device_mesh(self.device.type, (self.count,)) if self.sharded else None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def get_local_items[T](self, items: Sequence[T]) -> list[T]:
        """Return this process's contiguous slice of `items`, which keeps a group together."""
        start, end = (len(items) * rank // self.count for rank in (self.rank, self.rank + 1))
        return list(items[start:end])

    def gather_items[T](self, items: list[T]) -> list[T]:
        """Return the `items` of all processes in rank order: the inverse of `get_local_items`."""
        gathered_items: Any = gather_object(items)
        return gathered_items

    def broadcast_from_main[T](self, value: T) -> T:
        """Return the main process's `value` on every process."""
        return self.gather_items([value])[0]

    def gather_tensors_to_main(
        self, tensors: Mapping[str, Tensor], copy: bool = False
    ) -> dict[str, Tensor]:
        """Return `tensors` unsharded on the CPU of the main process, and nothing on the others."""
        gathered_items = ((name, gather_full_tensor(tensor)) for name, tensor in tensors.items())
        return {
            name: tensor.to("cpu", copy=copy) for name, tensor in gathered_items if self.is_main
        }

    def raise_on_any_failure(self, failure: ServiceError | None) -> None:
        """Raise on every process if `failure` is set on any of them."""
        if first := next(filter(None, self.gather_items([failure])), None):
            raise first

    def close(self) -> None:
        self.accelerator.end_training()


def _apply_accelerate_config(config: RunConfig) -> RunConfig:
    """Return `config` with its automatic settings resolved from the Accelerate config."""
    overrides: dict[str, Any] = {}
    if config.parallel.strategy == "auto" and _is_env_flag_set("ACCELERATE_USE_FSDP"):
        overrides["parallel.strategy"] = "fsdp"
    if config.model.gradient_checkpointing is None and _is_env_flag_set(
        "FSDP_ACTIVATION_CHECKPOINTING"
    ):
        overrides["model.gradient_checkpointing"] = True
    return build_config(config.to_dict(), overrides)


def _estimate_gpu_memory(
    config: RunConfig, count: int, device: torch.device
) -> MemoryEstimate | None:
    if device.type != "cuda":
        return None
    capacity = min(gather_object([torch.cuda.get_device_properties(device).total_memory]))
    try:
        return estimate_memory(config, count, capacity)
    except InputError:  # Loading the model reports the error.
        return None


def _should_use_cpu(device: str) -> bool:
    """Return whether to use the CPU. Accelerate would also select untested accelerators."""
    if device == "mps" and torch.backends.mps.is_available():
        return False
    return device == "cpu" or not torch.cuda.is_available()


def _is_env_flag_set(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("true", "1")
