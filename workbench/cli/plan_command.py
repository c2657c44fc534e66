"""The `plan` command."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rollscope import InputError
from rollscope_core import command_line
from rollscope_core.formatting import printable
from trainer.checkpoints import retention
from trainer.config import RunConfig, require_train_extra, resolve_config
from trainer.config.sequence_lengths import ASSUMED_PROMPT_TOKENS
from trainer.run import ConfigAndSettings, split_config

if TYPE_CHECKING:
    from trainer.memory_estimate.forecast import MemoryEstimate

_LARGEST_GPU_GB = 10_000


def main(
    arguments: ConfigAndSettings = None,
    gpus: Annotated[int, typer.Option(min=1, max=65_536, help="Number of training GPUs.")] = 1,
    gpu_memory: Annotated[
        float, typer.Option(metavar="GB", help="Memory of each GPU, in GB.")
    ] = 80,
    as_json: command_line.AsJson = False,
) -> None:
    """Estimate a run's memory per GPU and its disk usage. Reads only the model's config.json."""
    if not 0.001 <= gpu_memory <= _LARGEST_GPU_GB:
        raise InputError(f"--gpu-memory is in GB, such as 80, and cannot be {gpu_memory:g}.")
    config = resolve_config(*split_config(arguments or [])).config
    require_train_extra("Planning")
    report = _build_report(config, gpus, int(gpu_memory * 1e9))
    print(json.dumps(report) if as_json else printable(_format_report(report)))


def _build_report(config: RunConfig, gpu_count: int, capacity_bytes: int) -> dict[str, Any]:
    from trainer.memory_estimate import forecast

    result = forecast.estimate_memory(config, gpu_count, capacity_bytes)
    sizes = (result.layout.checkpoint_bytes, result.layout.spike_bytes)
    steps = range(1, (config.steps or 0) + 1)
    disk = retention.estimate_disk_usage(config, steps, None, *sizes) if steps else None
    return {
        "fits": result.fits,
        "peak_gb": result.peak_bytes / 1e9,
        "parts": _convert_to_gb(result.components),
        "phases": {
            phase: _convert_to_gb(component_sizes)
            for phase, component_sizes in result.phases.items()
        },
        "gpus": gpu_count,
        "gpu_memory_gb": capacity_bytes / 1e9,
        "strategy": result.config.parallel.strategy if gpu_count > 1 else "single",
        "gradient_checkpointing": result.config.model.gradient_checkpointing,
        "parameters": result.layout.policy.total,
        "tokens": result.layout.tokens,
        "checkpoint_gb": sizes[0] / 1e9,
        "disk_gb": disk.total / 1e9 if disk else None,
        "change": None
        if result.fits
        else forecast.find_minimal_overrides(config, gpu_count, capacity_bytes),
        "summary": _format_summary(result)
        + (
            ""
            if result.fits
            else f" {forecast.format_memory_suggestions(config, gpu_count, capacity_bytes)}"
        ),
        "notes": [
            *_list_assumptions(result),
            f"{disk.text}. {disk.details} Without timed saves, {disk.total / 1e9:.1f} GB in all."
            if disk
            else f"Disk: a checkpoint takes {sizes[0] / 1e9:.1f} GB. Set steps=N for the total.",
        ],
    }


def _format_summary(result: "MemoryEstimate") -> str:
    return (
        f"{'It fits' if result.fits else 'It does not fit'}: about "
        f"{result.peak_bytes / 1e9:.1f} of {result.capacity / 1e9:g} GB on "
        f"{'each of ' if result.process_count > 1 else ''}{result.setup}."
    )


def _list_assumptions(result: "MemoryEstimate") -> list[str]:
    config, layout = result.config, result.layout
    text = f"{layout.policy.total:,} parameters, with sequences of {layout.tokens:,} tokens."
    if not config.data.max_prompt_tokens:
        text += (
            f" Prompts are assumed to be up to {ASSUMED_PROMPT_TOKENS:,} tokens long; "
            "set data.max_prompt_tokens to change that."
        )
    notes = [text]
    if ":" in (config.task.name or "") and not (
        config.task.tools or config.sampling.max_total_tokens
    ):
        notes.append(
            "The task is assumed to have one turn. For more, set sampling.max_total_tokens."
        )
    if config.sampling.max_new_tokens >= layout.tokens:
        notes.append(
            f"The context length of {layout.tokens:,} tokens limits sampling.max_new_tokens."
        )
    if config.sampling.backend == "vllm" and config.vllm.urls:
        notes.append("The servers in vllm.urls are not checked.")
    elif config.sampling.backend == "vllm" and config.vllm.servers:
        gpus = config.vllm.servers * config.vllm.tensor_parallel
        engine_bytes = layout.estimate_engine_bytes()
        notes.append(
            f"Additional GPUs for vLLM: {gpus}, each with at least {engine_bytes / 1e9:.1f} GB."
        )
    return notes


def _convert_to_gb(component_sizes: dict[str, int]) -> dict[str, float]:
    return {name: size / 1e9 for name, size in component_sizes.items()}


def _format_report(report: dict[str, Any]) -> str:
    phases = report["phases"]
    names = dict.fromkeys(name for component_sizes in phases.values() for name in component_sizes)
    rows = [["GB on each GPU", *phases]]
    for name in sorted(names, key=lambda name: name.startswith("CUDA")):
        rows.append([name, *(f"{p[name]:.1f}" if name in p else "" for p in phases.values())])
    rows.append(
        ["total", *(f"{sum(component_sizes.values()):.1f}" for component_sizes in phases.values())]
    )
    table = [f"{name:<24}{''.join(f'{c:>12}' for c in cells)}".rstrip() for name, *cells in rows]
    return "\n".join([report["summary"], "", *table, "", *report["notes"]])
