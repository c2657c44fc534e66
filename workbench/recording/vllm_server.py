"""Keeping two TRL runs off one vLLM server, whose weights each of them would overwrite."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import platformdirs
from filelock import FileLock, Timeout

from rollscope.secrets import REDACTED

_LOOPBACK_HOSTS = ("0.0.0.0", "127.0.0.1", "::1", "localhost")


def get_server_address(settings: Mapping[str, Any]) -> str | None:
    """Return `host:port` if the TRL config `settings` sends its weights to a vLLM server."""
    is_asynchronous = "weight_sync_steps" in settings  # That trainer always uses a server.
    if (
        not (settings.get("use_vllm") or is_asynchronous)
        or settings.get("vllm_mode", "server") != "server"
    ):
        return None
    host, port = settings.get("vllm_server_host"), settings.get("vllm_server_port")
    if url := settings.get("vllm_server_base_url"):
        try:
            parsed_url = urlsplit(url.replace(REDACTED, ""))
            host, port = parsed_url.hostname, parsed_url.port
        except ValueError:
            return url
    return f"{'localhost' if host in _LOOPBACK_HOSTS else host}:{port or 80}"


@contextlib.contextmanager
def lock_server(address: str | None, report: Callable[[str], object]) -> Iterator[None]:
    """Wait until no other fork of this user trains with the server at `address`."""
    with contextlib.ExitStack() as stack:
        if address:
            name = hashlib.sha256(address.encode()).hexdigest()[:16]
            lock = FileLock(platformdirs.user_state_path("rollscope") / f"vllm-{name}.lock")
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except Timeout:
                report(f"Waiting for another fork to release the vLLM server at {address}.")
                stack.enter_context(lock.acquire())
        yield
