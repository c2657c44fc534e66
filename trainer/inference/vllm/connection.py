"""Creation of vLLM backends from the `vllm` settings. Launched servers exit with the trainer."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from rollscope import InputError
from trainer.config import RunConfig
from trainer.config.rollout_settings import VllmSettings
from trainer.inference.vllm import weights
from trainer.inference.vllm.local import LocalBackend, require_vllm
from trainer.inference.vllm.messages import EngineArgs, VllmBackend
from trainer.inference.vllm.remote import RemoteBackend
from trainer.memory_estimate.memory_layout import MIN_ENGINE_MEMORY_FRACTION, SERVER_MEMORY_FRACTION
from trainer.models.loader import get_adapter_base
from trainer.runtime.processes import DistributedContext

_UNLIMITED = 2**31
_LAUNCHER_VARIABLES = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)$|MASTER_(ADDR|PORT)$|TORCHELASTIC_|ACCELERATE_"
)
_READY = re.compile(r"Listening on (\S+)\n")
_STOP_SECONDS = 10


def connect_backends(
    config: RunConfig, model: Any, context: int, processes: DistributedContext, stack: ExitStack
) -> list[VllmBackend]:
    settings, urls = config.vllm, list(config.vllm.urls)
    base = get_adapter_base(
        config.model.name, config.model.revision
    )  # The first sync brings the rest.
    engine_args = EngineArgs(
        model=base or config.model.name,
        revision=None if base else config.model.revision,
        tokenizer=config.model.tokenizer,
        dtype=config.model.dtype,
        tensor_parallel=settings.tensor_parallel,
        memory_fraction=settings.memory_fraction
        or _get_default_memory_fraction(settings, processes),
        context_length=context if context < _UNLIMITED else None,
        eager=settings.eager,
    )
    if not (urls or settings.servers):
        if settings.tensor_parallel > 1 and processes.count > 1:
            raise InputError(
                "Each training process runs its own engine on one GPU. For "
                "vllm.tensor_parallel above 1, set vllm.servers=1 or more."
            )
        return [
            LocalBackend(engine_args, processes.count > 1, not config.asynchronous.staleness_bound)
        ]
    if not urls:
        local_process_count = int(os.environ.get("LOCAL_WORLD_SIZE", processes.count))
        if local_process_count != processes.count:
            raise InputError(
                "vllm.servers starts servers that only one machine can reach. Start them with "
                "rollscope serve-vllm --address, and list them in vllm.urls."
            )
        urls = (
            launch_servers(settings, engine_args, local_process_count, stack)
            if processes.is_main
            else []
        )
        urls = processes.broadcast_from_main(urls)
    backends: list[VllmBackend] = [RemoteBackend(url, settings) for url in dict.fromkeys(urls)]
    for backend in backends:
        _check_compatibility(backend, model, context)
    return backends


def _get_default_memory_fraction(settings: VllmSettings, processes: DistributedContext) -> float:
    if settings.servers or not processes.memory:  # On a CPU, a variable sets the cache's size.
        return SERVER_MEMORY_FRACTION if settings.servers else MIN_ENGINE_MEMORY_FRACTION
    return min(
        processes.memory.layout.compute_engine_memory_fraction(processes.memory.capacity),
        SERVER_MEMORY_FRACTION,
    )


def _check_compatibility(backend: VllmBackend, model: Any, context: int) -> None:
    server_description = backend.description
    if server_description.parameters != weights.get_model_shape(model.config.get_text_config()):
        raise InputError(
            f"{backend.name} runs {server_description.model}, whose architecture differs from "
            "model.name. Start it with the trainer's model."
        )
    if server_description.context_length < context:
        raise InputError(
            f"{backend.name} has a context of {server_description.context_length} "
            "tokens, less than this run's. Set "
            f"vllm.context_length={server_description.context_length}, or start it with "
            "more."
        )


def launch_servers(
    settings: VllmSettings, engine_args: EngineArgs, trainer_gpus: int, stack: ExitStack
) -> list[str]:
    """Start the vLLM servers, and return their URLs once all are ready."""
    require_vllm()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    count = torch.cuda.device_count()
    names = visible[:count] if visible[0] else [str(index) for index in range(count)]
    logs = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollscope-vllm-")))
    servers = {
        logs / f"{index}.log": stack.enter_context(
            _run_server(engine_args, gpus, logs / f"{index}.log")
        )
        for index, gpus in enumerate(assign_gpus(settings, names, trainer_gpus))
    }
    deadline = time.monotonic() + settings.timeout_seconds
    return [_wait_for_url(process, log, deadline) for log, process in servers.items()]


def assign_gpus(settings: VllmSettings, visible: list[str], trainer_gpus: int) -> list[str]:
    """Return each server's CUDA_VISIBLE_DEVICES. If `visible` is empty, they use the CPU."""
    if not visible:
        return [""] * settings.servers
    size = settings.tensor_parallel
    gpu_indices = settings.gpus or range(trainer_gpus, trainer_gpus + settings.servers * size)
    if max(gpu_indices) >= len(visible):
        raise InputError(
            f"The vLLM servers need GPUs {', '.join(map(str, gpu_indices))}, and "
            f"{len(visible)} are visible. Lower vllm.servers, choose vllm.gpus, or set "
            "vllm.servers=0 to share the trainer's."
        )
    names = [visible[index] for index in gpu_indices]
    return [",".join(names[first : first + size]) for first in range(0, len(names), size)]


@contextlib.contextmanager
def _run_server(engine_args: EngineArgs, gpus: str, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    inherited_environment = {
        k: v for k, v in os.environ.items() if not _LAUNCHER_VARIABLES.match(k)
    }
    command = [
        "-P",
        "-m",
        "trainer.inference.vllm.serve_command",
        engine_args.model,
        "--port=0",
        "--end-with-stdin",
    ]
    for name, value in engine_args._asdict().items():
        if value and name != "model":
            option = f"--{name.replace('_', '-')}"
            command.append(option if value is True else f"{option}={value}")
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, *command],
            env=inherited_environment | {"CUDA_VISIBLE_DEVICES": gpus},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C lets the step finish, which needs the server.
        )
    with process:
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def _wait_for_url(process: subprocess.Popen[bytes], log: Path, deadline: float) -> str:
    while True:
        has_exited = process.poll() is not None
        output = log.read_text(errors="replace")
        if ready := _READY.search(output):
            return ready[1]
        if has_exited or time.monotonic() > deadline:
            failure = (
                "exited during startup"
                if has_exited
                else "was not ready within vllm.timeout_seconds"
            )
            tail = output.rpartition("\nerror: ")[2].removeprefix("error: ")[-1500:].strip()
            raise InputError(f"A vLLM server {failure}. Its output: {tail or '(empty)'}")
        time.sleep(0.2)
