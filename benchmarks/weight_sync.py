"""Weight transfer time, as a ratio to a raw loopback copy of the same size.

The real server runs in its own process, with an engine that discards the weights.
"""

import argparse
import multiprocessing
import os
import secrets
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainer.config.rollout_settings import VllmSettings
from trainer.inference.vllm.messages import EngineDescription, WeightsVersion
from trainer.inference.vllm.remote import RemoteBackend, load_on_servers
from trainer.inference.vllm.server import VllmRoutes
from trainer.models.checksums import compute_layer_checksums
from trainer.web import server
from trainer.web.addresses import LOOPBACK
from trainer.web.tokens import VLLM_VARIABLE

_MATRIX_BYTES = 5 * 10**7


class _NoEngine:
    description = EngineDescription(model="none", dtype="bfloat16", context_length=2, parameters={})

    def load_from_directory(self, directory: Path, _: WeightsVersion) -> Future[dict[str, int]]:
        checksums_future: Future[dict[str, int]] = Future()
        checksums_future.set_result(
            {"bytes": sum(file.stat().st_size for file in directory.iterdir())}
        )
        return checksums_future


def _run_server(listener: socket.socket, staging: str, token: str) -> None:
    engine: Any = _NoEngine()
    os.dup2(2, 1)
    server.serve_app(VllmRoutes(engine, Path(staging), token).build_app(), listener)


def _receive_bytes(listener: socket.socket) -> None:
    """Receive raw bytes into new memory: the baseline."""
    while True:
        with listener.accept()[0] as peer:
            size = int.from_bytes(peer.recv(8, socket.MSG_WAITALL))
            buffer = torch.empty(size, dtype=torch.uint8).numpy().data
            while len(buffer):
                buffer = buffer[peer.recv_into(buffer) :]
            peer.sendall(b"!")


def _send_bytes(address: Any, tensors: list[torch.Tensor]) -> None:
    with socket.create_connection(address) as peer:
        peer.sendall(sum(tensor.nbytes for tensor in tensors).to_bytes(8))
        for tensor in tensors:
            peer.sendall(tensor.view(torch.uint8).numpy().data)
        assert peer.recv(1)


def _sync_weights(backend: RemoteBackend, named: list[tuple[str, torch.Tensor]]) -> None:
    (result,) = load_on_servers([backend], named, WeightsVersion(owner="0" * 32, version=0))
    assert result["bytes"] > sum(tensor.nbytes for _, tensor in named)


def _measure_seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, nargs="+", default=[0.25, 0.5, 1, 2])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    token = os.environ[VLLM_VARIABLE] = secrets.token_hex(16)
    server_socket, plain = (socket.create_server((LOOPBACK, 0)) for _ in range(2))
    with tempfile.TemporaryDirectory() as staging_directory, suppress(KeyboardInterrupt):
        start = partial(multiprocessing.get_context("spawn").Process, daemon=True)
        start(target=_run_server, args=(server_socket, staging_directory, token)).start()
        start(target=_receive_bytes, args=(plain,)).start()
        backend = RemoteBackend(
            f"http://{LOOPBACK}:{server_socket.getsockname()[1]}", VllmSettings()
        )
        print(
            "| GB | Sync, s | Plain copy, s | Ratio | Checksums on a CPU, s |\n" + "|---" * 5 + "|"
        )
        for size in options.gb:
            count = round(size * 1e9 / _MATRIX_BYTES)
            tensors = [torch.ones(_MATRIX_BYTES // 2, dtype=torch.bfloat16) for _ in range(count)]
            named_weights = [(f"layers.{n}.weight", tensor) for n, tensor in enumerate(tensors)]
            methods = (
                partial(_sync_weights, backend, named_weights),
                partial(_send_bytes, plain.getsockname(), tensors),
            )
            rounds = [
                [_measure_seconds(method) for method in methods] for _ in range(options.repeats)
            ]
            sync, copy = map(statistics.median, zip(*rounds, strict=True))
            sums = _measure_seconds(partial(compute_layer_checksums, named_weights))
            print(f"| {size:g} | {sync:.2f} | {copy:.2f} | {sync / copy:.2f} | {sums:.2f} |")


if __name__ == "__main__":
    main()
