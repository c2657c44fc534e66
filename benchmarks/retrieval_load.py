"""A retrieval server subprocess, and a concurrent load generator."""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from trainer.web.server import LOOPBACK, raise_open_file_limit
from trainer.web.tokens import RETRIEVAL_VARIABLE, derive_local_token

_TIMEOUT_SECONDS = 900
ROLLSCOPE = [sys.executable, "-c", "from workbench.cli import main; main()"]


@dataclass(frozen=True)
class ServerProcess:
    process: psutil.Process
    port: int

    @property
    def token(self) -> str:
        return os.environ.get(RETRIEVAL_VARIABLE) or derive_local_token(self.port) or ""

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])


@dataclass(frozen=True)
class BurstResult:
    answers: list[list[str] | None]
    """Each request's passages, or None if it was lost."""
    seconds: float
    server_cpu_seconds: float


@contextmanager
def start_server(index: Path, *options: str) -> Iterator[ServerProcess]:
    command = [*ROLLSCOPE, "serve-retrieval", str(index), "--port=0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            ready = child.stdout.readline() if child.stdout else ""
            if not ready:
                raise SystemExit(f"The server of {index} did not start.")
            yield ServerProcess(psutil.Process(child.pid), int(ready.rpartition(":")[2]))
        finally:
            child.kill()


def send_burst(server: ServerProcess, queries: list[str], top_k: int) -> BurstResult:
    """Send `queries` on connections that are all opened first. Nothing is retried."""
    raise_open_file_limit()
    cpu_seconds, start = server.cpu_seconds(), time.perf_counter()
    answers = asyncio.run(_send_requests(server, queries, top_k))
    return BurstResult(answers, time.perf_counter() - start, server.cpu_seconds() - cpu_seconds)


async def _send_requests(
    server: ServerProcess, queries: list[str], top_k: int
) -> list[list[str] | None]:
    # Raw sockets: an HTTP client's pool would compete with the server for CPU.
    pending_connections = (asyncio.open_connection(LOOPBACK, server.port) for _ in queries)
    connections = await asyncio.gather(*pending_connections, return_exceptions=True)
    token = server.token
    requests = (
        _send_request(c, query, top_k, token) for c, query in zip(connections, queries, strict=True)
    )
    return await asyncio.gather(*requests)


async def _send_request(
    connection: tuple[asyncio.StreamReader, asyncio.StreamWriter] | BaseException,
    query: str,
    top_k: int,
    token: str,
) -> list[str] | None:
    if isinstance(connection, BaseException):
        return None
    reader, writer = connection
    body = json.dumps({"query": query, "top_k": top_k})
    head = f"POST /retrieve HTTP/1.1\r\nHost: {LOOPBACK}\r\nConnection: close\r\n"
    head += f"Authorization: Bearer {token}\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    try:
        response = await asyncio.wait_for(reader.read(), _TIMEOUT_SECONDS)
        answer = json.loads(response.partition(b"\r\n\r\n")[2])
        passages = [result["content"] for result in answer["results"]]
    except (OSError, ValueError, KeyError):
        return None
    finally:
        writer.close()
    return passages if answer["query"] == query and len(passages) == top_k else None
