"""Relaunching the current command under Accelerate, with several processes."""

import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

from rollscope import InputError
from trainer.config import ConfigNote
from trainer.launch_spec import LaunchSpec
from trainer.runtime.shutdown_grace import SHUTDOWN_TIMEOUT_SECONDS, SHUTDOWN_TIMEOUT_VARIABLE

RECORDED = "recorded"


def resolve_process_count(requested: str | None, launch: dict[str, Any]) -> int:
    """Return how many processes to launch for `requested`; 1 if a launcher already started them."""
    if requested is None or "RANK" in os.environ:
        return 1
    if requested == RECORDED:
        variables = launch.get("environment", {})
        if variables.get("WORLD_SIZE") != variables.get("LOCAL_WORLD_SIZE"):
            raise InputError(
                "The run was launched on several machines. Use accelerate launch on each, or "
                "give --processes N for this one."
            )
        return int(launch.get("processes", 1))
    if not requested.isdecimal() or not 0 < int(requested) <= 1024:
        raise InputError(f"--processes takes a number from 1, or '{RECORDED}', not '{requested}'.")
    return int(requested)


def reuse_gpus(launch: dict[str, Any]) -> None:
    """Use an earlier launch's GPUs, unless CUDA_VISIBLE_DEVICES is set."""
    if devices := launch.get("environment", {}).get("CUDA_VISIBLE_DEVICES"):
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", str(devices))


def get_process_count_notes(plan: LaunchSpec) -> list[ConfigNote]:
    count = plan.previous_launch.get("processes", 1)
    if count == 1 or "RANK" in os.environ:
        return []
    return [
        ConfigNote(
            "note", f"The run had {count} processes. Add --processes {RECORDED} to match it."
        )
    ]


def relaunch_distributed(
    count: int, launch: dict[str, Any], module: str, arguments: Sequence[str]
) -> None:
    """Replace this process with an Accelerate launch of `module` on `count` processes."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    is_sharded = launch.get("strategy") == "fsdp"
    options = ["--use_fsdp", "--fsdp_version=2"] if is_sharded else ["--multi_gpu"]
    options += [f"--num_processes={count}", "--num_machines=1", f"--main_process_port={port}"]
    options += ["--mixed_precision=no", "--dynamo_backend=no"]
    launcher = [sys.executable, "-P", "-m", "accelerate.commands.launch", *options]
    # The launcher would kill its processes 30 s after a signal, before they have saved.
    timeout = {SHUTDOWN_TIMEOUT_VARIABLE: str(SHUTDOWN_TIMEOUT_SECONDS)}
    environment = {**timeout, **os.environ, "PYTHONSAFEPATH": "1"}
    os.execve(sys.executable, [*launcher, "-m", module, *arguments], environment)
