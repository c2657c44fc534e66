"""Serve vLLM to a trainer: token ids in, token ids and log-probabilities out."""

import asyncio
import json
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from trainer.inference.vllm.local import LocalBackend, WrongWeightsError, require_vllm
from trainer.inference.vllm.messages import CompletionJob, EngineArgs, WeightsVersion
from trainer.web import server
from trainer.web.tokens import VLLM_VARIABLE, derive_local_token

_MAX_JOB_BYTES = 2**30
_MAX_BUCKET_BYTES = 2**34  # One matrix is never split, and an embedding can take gigabytes.


class VllmRoutes:
    def __init__(self, backend: LocalBackend, staging: Path, token: str | None) -> None:
        self._backend, self._staging, self._token = backend, staging, token
        self._loading = asyncio.Lock()

    def build_app(self) -> Starlette:
        routes = [
            Route("/engine", self._handle_describe),
            Route("/generate", self._handle_generate, methods=["POST"]),
            Route("/weights/{owner:uuid}/{index:int}", self._handle_upload, methods=["PUT"]),
            Route("/load/{count:int}", self._handle_load, methods=["POST"]),
        ]
        kinds = (HTTPException, ValueError, WrongWeightsError, Exception)
        return Starlette(
            routes=routes, exception_handlers=dict.fromkeys(kinds, _build_error_response)
        )

    async def _handle_describe(self, request: Request) -> Response:
        await self._read_authorized_body(request, 0)
        return JSONResponse(self._backend.description.model_dump())

    async def _handle_generate(self, request: Request) -> Response:
        job = CompletionJob.model_validate_json(
            await self._read_authorized_body(request, _MAX_JOB_BYTES)
        )
        futures = await asyncio.wrap_future(self._backend.submit_job(job))
        results = asyncio.gather(*map(asyncio.wrap_future, futures))
        # All that can follow the body.
        disconnect_future = asyncio.ensure_future(request.receive())
        await asyncio.wait([results, disconnect_future], return_when=asyncio.FIRST_COMPLETED)
        disconnect_future.cancel()
        if not results.done():  # The trainer has timed out, and will ask again.
            results.cancel()
            self._backend.abort_requests(futures)
            raise HTTPException(400, "The client disconnected during the request.")
        completions = results.result()
        body = json.dumps([completion.model_dump() for completion in completions])  # Keeps NaN.
        return Response(body, media_type="application/json")

    async def _handle_upload(self, request: Request) -> Response:
        self._authorize_request(request)
        path_params = request.path_params
        async with self._loading:
            if path_params["index"] == 0:
                for stale_file in self._staging.iterdir():
                    stale_file.unlink()
            path = (
                self._staging / f"{path_params['owner'].hex}-{path_params['index']:06d}.safetensors"
            )
            with path.open("wb") as file:
                async for chunk in server.stream_body(request, _MAX_BUCKET_BYTES):
                    file.write(chunk)
        return JSONResponse({})

    async def _handle_load(self, request: Request) -> Response:
        """Load the uploaded weights. The files stay until the next sync, so a retry works."""
        weights_version = WeightsVersion.model_validate_json(
            await self._read_authorized_body(request, 1024)
        )
        count = request.path_params["count"]
        async with self._loading:
            if count == 0:
                for stale_file in self._staging.iterdir():
                    stale_file.unlink()
            owners = [file.name.partition("-")[0] for file in self._staging.iterdir()]
            if len(owners) != count or set(owners) - {weights_version.owner}:
                raise WrongWeightsError
            load_future = self._backend.load_from_directory(self._staging, weights_version)
            return JSONResponse(await asyncio.wrap_future(load_future))

    async def _read_authorized_body(self, request: Request, limit_bytes: int) -> bytes:
        self._authorize_request(request)
        return await server.read_body(request, limit_bytes)

    def _authorize_request(self, request: Request) -> None:
        if "origin" in request.headers:
            raise HTTPException(403, "This server takes no requests from web pages.")
        server.require_token(request, self._token, VLLM_VARIABLE)


def _build_error_response(_: Request, error: Exception) -> Response:
    status, text = 500, f"{type(error).__name__}: {error}"
    if isinstance(error, HTTPException):
        status, text = error.status_code, error.detail
    elif isinstance(error, WrongWeightsError):
        status = 409
        text = (
            "The server no longer holds this run's weights: it was restarted or used by "
            "another run."
        )
    elif isinstance(error, ValueError):
        status = 400
    return JSONResponse({"error": text}, status)


def serve_engine(
    engine_args: EngineArgs, address: str, port: int, token: str | None, end_with_stdin: bool
) -> None:
    require_vllm()
    listener = server.reserve_port(address, port)
    token = token or derive_local_token(listener.getsockname()[1])
    if end_with_stdin:
        threading.Thread(target=_exit_on_stdin_close, daemon=True).start()
    # Uvicorn raises the signal again once it has stopped. Exiting by it would skip the clean-up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    backend = LocalBackend(engine_args)
    try:
        with tempfile.TemporaryDirectory(prefix="rollscope-weights-") as staging_directory:
            server.serve_app(
                VllmRoutes(backend, Path(staging_directory), token).build_app(), listener
            )
    finally:
        backend.close()


def _exit_on_stdin_close() -> None:
    """Exit when stdin closes, so that no server keeps a GPU after the trainer dies."""
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
