"""The launch environment of a run. Only listed variables are read, so no secret is recorded."""

import contextlib
import os
import platform
import subprocess
from importlib import metadata
from typing import Any

import psutil
import torch

from trainer.runtime import slurm

_LIBRARIES = (
    *("rollscope", "torch", "transformers", "tokenizers", "accelerate", "peft", "datasets"),
    *("numpy", "duckdb", "wandb", "vllm", "sentence-transformers", "faiss-cpu", "faiss-gpu"),
)
_LAUNCH_PREFIXES = ("ACCELERATE_USE_", "FSDP_")
_LAUNCH_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    slurm.JOB_VARIABLE,
)


def get_library_versions() -> dict[str, str]:
    library_versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            library_versions[library] = metadata.version(library)
    return library_versions


def describe_hardware(device: torch.device) -> dict[str, Any]:
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu_features": torch.backends.cpu.get_cpu_capability(),
        "cores": psutil.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "device": device.type,
        "gpus": [{"name": gpu.name, "memory_bytes": gpu.total_memory} for gpu in gpus],
        "cuda": torch.version.cuda,
    }


def get_busy_gpu_warnings(device: torch.device) -> list[str]:
    """Return a warning if other processes use much of `device`. Call before loading models."""
    if device.type != "cuda":
        return []
    free, total = torch.cuda.mem_get_info(device)
    if total - free < max(0.1 * total, 2e9):  # This process's own context takes some.
        return []
    return [f"{device} is busy: {(total - free) / 1e9:.0f} of {total / 1e9:.0f} GB are in use."]


def get_launch_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name in _LAUNCH_VARIABLES or name.startswith(_LAUNCH_PREFIXES)
    }


def get_git_state() -> dict[str, Any] | None:
    """Return the git state of the working directory, or None outside a repository."""

    def run_git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=True, timeout=20
        ).stdout

    try:
        changed_files = run_git("diff", "--name-only", "HEAD").splitlines()
        return {
            "commit": run_git("rev-parse", "HEAD").strip(),
            "branch": run_git("rev-parse", "--abbrev-ref", "HEAD").strip(),
            "dirty": bool(changed_files),
            "changed_files": changed_files[:100],
        }
    except (OSError, subprocess.SubprocessError):
        return None
