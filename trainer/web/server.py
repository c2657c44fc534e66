"""Serves a Starlette app with uvicorn."""

import errno
import resource
import socket
from collections.abc import AsyncIterator
from contextlib import suppress

import uvicorn
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp

from rollscope import InputError
from trainer.web.addresses import LOOPBACK, format_url_host, is_loopback
from trainer.web.tokens import is_authorized

_BACKLOG = 4096
_OPEN_FILES = 65_536


def reserve_port(address: str, port: int) -> socket.socket:
    """Bind `port` without listening, so that a port conflict surfaces before a slow startup."""
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Connections inherit this. Without it, each small response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        listener.bind((address, port))
    except (OSError, OverflowError, TypeError) as error:
        listener.close()
        raise _build_listen_error(address, port, error) from error
    return listener


def serve_app(app: ASGIApp, listener: socket.socket) -> None:
    """Prints `Listening on URL` on stdout when ready, and runs until SIGINT or SIGTERM."""
    address, port = listener.getsockname()[:2]
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        raise _build_listen_error(address, port, error) from error
    if is_loopback(address):
        # Prevent DNS rebinding: a web page cannot forge the Host header.
        names = ["localhost", LOOPBACK, format_url_host(address)]
        app = TrustedHostMiddleware(app, allowed_hosts=names, www_redirect=False)
    raise_open_file_limit()
    config = uvicorn.Config(
        app,
        log_level="warning",
        backlog=_BACKLOG,
        ws="none",
        timeout_keep_alive=120,  # Above the clients' keep-alive, to avoid a race on reuse.
        timeout_graceful_shutdown=5,
    )
    _AnnouncingServer(config, f"http://{format_url_host(address)}:{port}").run([listener])


def require_token(request: Request, token: str | None, variable: str) -> None:
    if not is_authorized(request.headers.get("authorization", ""), token):
        raise HTTPException(401, f"Set {variable} to the server's token.")


async def read_body(request: Request, limit_bytes: int) -> bytes:
    return b"".join([chunk async for chunk in stream_body(request, limit_bytes)])


async def stream_body(request: Request, limit_bytes: int) -> AsyncIterator[bytes]:
    """Yield the body in chunks. Raise HTTP 413 before yielding more than `limit_bytes`."""
    too_large = HTTPException(413, f"The request is over the limit of {limit_bytes:,} bytes.")
    content_length = request.headers.get("content-length", "")
    if content_length.isdecimal() and int(content_length) > limit_bytes:
        raise too_large
    size = 0
    try:
        async for chunk in request.stream():
            if (size := size + len(chunk)) > limit_bytes:
                raise too_large
            yield chunk
    except ClientDisconnect as error:
        raise HTTPException(400, "The client disconnected during the request.") from error


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files, usually 1,024, since each connection uses one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    desired_limit = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < desired_limit:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (desired_limit, hard))


class _AnnouncingServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, url: str) -> None:
        super().__init__(config)
        self.url = url

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            print(f"Listening on {self.url}", flush=True)


def _build_listen_error(address: str, port: int, error: Exception) -> InputError:
    if getattr(error, "errno", None) == errno.EADDRINUSE:
        return InputError(f"Port {port} is in use. Stop what listens there, or change --port.")
    cause = getattr(error, "strerror", None) or error
    return InputError(f"Cannot listen on {address}, port {port}: {cause}. Check both.")
