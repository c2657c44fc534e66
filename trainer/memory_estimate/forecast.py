"""Estimate peak GPU memory, resolve automatic settings, and suggest settings that fit."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainer.config import ConfigNote, RunConfig, build_config
from trainer.config.overrides import format_override
from trainer.memory_estimate.memory_layout import ComponentBytes, MemoryLayout

_RUNTIME_BYTES, _FRAGMENTATION = 15 * 10**8, 0.05
_MAX_OVERRIDES, _MAX_GPUS = 3, 1024


@dataclass(frozen=True)
class MemoryEstimate:
    config: RunConfig
    """The config with `parallel.strategy` and `model.gradient_checkpointing` resolved."""
    process_count: int
    capacity: int
    layout: MemoryLayout
    phases: dict[str, ComponentBytes]

    @property
    def components(self) -> ComponentBytes:
        """Bytes by component in the phase with the highest memory use."""
        return max(self.phases.values(), key=lambda components: sum(components.values()))

    @property
    def peak_bytes(self) -> int:
        return sum(self.components.values())

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.capacity and not self.problem

    @property
    def problem(self) -> str | None:
        return self.layout.get_engine_error(self.capacity)

    @property
    def setup(self) -> str:
        gpus = f"{self.process_count} GPUs under {self.config.parallel.strategy.upper()}"
        checkpointing_text = (
            " with gradient checkpointing" if self.config.model.gradient_checkpointing else ""
        )
        return f"{gpus if self.process_count > 1 else '1 GPU'}{checkpointing_text}"


def estimate_memory(config: RunConfig, process_count: int, capacity: int) -> MemoryEstimate:
    """Resolve automatic settings to the fastest values within `capacity`, else the smallest."""
    strategy, gradient_checkpointing = config.parallel.strategy, config.model.gradient_checkpointing
    strategies = [strategy] if strategy != "auto" else ["ddp", "fsdp"][: min(process_count, 2)]
    options = itertools.product(
        [False, True] if gradient_checkpointing is None else [gradient_checkpointing], strategies
    )
    keys = ("model.gradient_checkpointing", "parallel.strategy")
    resolved_configs = (
        build_config(config.to_dict(), dict(zip(keys, o, strict=True))) for o in options
    )
    forecasts = [
        _estimate_resolved_config(option, process_count, capacity) for option in resolved_configs
    ]
    return next(
        (f for f in forecasts if f.peak_bytes <= capacity),
        min(forecasts, key=lambda f: f.peak_bytes),
    )


def _estimate_resolved_config(
    config: RunConfig, process_count: int, capacity: int
) -> MemoryEstimate:
    layout = MemoryLayout(config, process_count)
    phases = {
        "update": layout.estimate_update() | layout.estimate_inference_during_update(capacity),
        "generation": layout.estimate_generation(capacity),
    }
    for components in phases.values():
        trainer_bytes = sum(
            size for name, size in components.items() if not name.startswith("vLLM")
        )
        components["CUDA and fragmentation"] = _RUNTIME_BYTES + int(_FRAGMENTATION * trainer_bytes)
    phases = {
        phase: {k: v for k, v in components.items() if v} for phase, components in phases.items()
    }
    return MemoryEstimate(config, process_count, capacity, layout, phases)


def find_minimal_overrides(
    config: RunConfig, process_count: int, capacity: int
) -> list[str] | None:
    """Return the fewest overrides that fit `capacity`, preferring those that preserve results."""
    equivalent = list(_list_equivalent_overrides(config, process_count))
    servers, others = list(_list_server_overrides(config)), list(_list_numerical_overrides(config))
    for additional in ([], servers, others, servers + others):
        changes = [*equivalent, *additional]
        for size in range(1, _MAX_OVERRIDES + 1):
            for combination in itertools.combinations(changes, size):
                settings = dict(combination)
                modified_config = build_config(config.to_dict(), settings)
                if (
                    len(settings) == size
                    and estimate_memory(modified_config, process_count, capacity).fits
                ):
                    return [format_override(key, value) for key, value in combination]
    return None


def find_min_gpu_count(config: RunConfig, process_count: int, capacity: int) -> int | None:
    counts = (2**power for power in range(process_count.bit_length(), _MAX_GPUS.bit_length()))
    return next((n for n in counts if estimate_memory(config, n, capacity).fits), None)


def _list_equivalent_overrides(config: RunConfig, process_count: int) -> Iterator[tuple[str, Any]]:
    if config.parallel.strategy == "ddp" and process_count > 1:
        yield "parallel.strategy", "fsdp"
    if config.model.gradient_checkpointing is False:
        yield "model.gradient_checkpointing", True
    if config.vllm.memory_fraction and config.sampling.backend == "vllm":
        yield "vllm.memory_fraction", None
    for divisor in (2, 8):
        yield "batch.micro_tokens", max(1, config.batch.micro_tokens // divisor)
    rows = min(config.sampling.batch_size, config.batch.groups * config.batch.group_size)
    if config.sampling.backend == "transformers":
        for divisor in (2, 4, 16):
            yield "sampling.batch_size", max(1, rows // divisor)


def _list_server_overrides(config: RunConfig) -> Iterator[tuple[str, Any]]:
    vllm = config.vllm
    if config.sampling.backend == "vllm" and not (vllm.urls or vllm.gpus):
        yield from [] if vllm.servers else [("vllm.servers", 1)]
        yield from (("vllm.tensor_parallel", n) for n in (2, 4, 8) if n > vllm.tensor_parallel)


def _list_numerical_overrides(config: RunConfig) -> Iterator[tuple[str, Any]]:
    if config.model.dtype == "float32":
        yield "model.dtype", "bfloat16"
    if not config.model.lora.rank:
        yield "model.lora.rank", 16


def format_memory_suggestions(config: RunConfig, process_count: int, capacity: int) -> str:
    """Return suggestions for a `config` that exceeds `capacity`."""
    alternatives = []
    if change := find_minimal_overrides(config, process_count, capacity):
        alternatives.append(f"with {' '.join(change)}")
    if gpus := find_min_gpu_count(config, process_count, capacity):
        alternatives.append(f"on {gpus} GPUs")
    text = f"It would fit {', or '.join(alternatives)}."
    if not alternatives:
        text = "No small change makes it fit. Try more or larger GPUs, or shorter responses."
    elif any(setting.startswith("vllm.servers") for setting in change or ()):
        text += " A vLLM server needs additional GPUs."
    return " ".join(filter(None, (estimate_memory(config, process_count, capacity).problem, text)))


def format_memory_note(result: MemoryEstimate, config: RunConfig) -> ConfigNote:
    """Format `result`, the estimate for `config`, as a note or a warning."""
    components = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in result.components.items())
    text = (
        f"Memory: about {result.peak_bytes / 1e9:.1f} of {result.capacity / 1e9:.0f} GB on "
        f"{'each of ' if result.process_count > 1 else ''}{result.setup}, at "
        f"{result.layout.tokens:,} tokens ({components})."
    )
    if result.fits:
        return ConfigNote("note", text)
    return ConfigNote(
        "warning",
        f"{text} {format_memory_suggestions(config, result.process_count, result.capacity)}",
    )
