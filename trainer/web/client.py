"""An HTTP client with bounded retries. One instance serves any number of threads."""

import json
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import httpx

from rollscope import InputError
from trainer.web.addresses import is_loopback

ServiceErrorKind = Literal["timeout", "server_error", "unreachable"]

_INITIAL_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 8.0
_CHUNK_BYTES = 2**19


class ServiceError(Exception):
    """A request failed after its retries. `status` is the HTTP status, if there was a response."""

    def __init__(self, kind: ServiceErrorKind, message: str, status: int | None = None) -> None:
        super().__init__(kind, message, status)
        self.kind: ServiceErrorKind = kind
        self.message = message
        self.status = status

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class BufferList:
    """A request body that is sent from existing buffers, without copying."""

    views: list[memoryview]


class HttpClient:
    """Tries each request `1 + retries` times, so requests must be safe to repeat."""

    def __init__(
        self,
        url: str,
        timeout_seconds: float,
        retries: int,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        base = parse_url(url)
        self.url = str(base.copy_with(username=None, password=None)).rstrip("/")
        self.timeout_seconds = timeout_seconds
        self.retries = retries
        self._http = httpx.Client(
            base_url=base,
            headers=headers,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=64),
            trust_env=not is_loopback(base.host),
        )

    def get_json(self, path: str, **limits: Any) -> Any:
        """Return the JSON response. `limits` are `timeout_seconds` and `retries`."""
        return self._parse_json(self.send_request("GET", path, **limits), path)

    def post_json(self, path: str, body: Any, **limits: Any) -> Any:
        """Post `body`, as raw bytes or else as JSON, and return the JSON response."""
        return self._parse_json(self.send_request("POST", path, body, **limits), path)

    def send_request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        timeout_seconds: float | None = None,
        retries: int | None = None,
    ) -> bytes:
        max_attempts = 1 + (self.retries if retries is None else retries)
        attempt = 1
        while True:
            try:
                return self._send_once(method, path, body, timeout_seconds or self.timeout_seconds)
            except ServiceError as error:
                if attempt == max_attempts or not _is_retryable(error):
                    count = f" ({attempt} attempts)" if attempt > 1 else ""
                    raise ServiceError(error.kind, f"{error}{count}.", error.status) from error
            time.sleep(
                min(_INITIAL_BACKOFF_SECONDS * 2 ** min(attempt - 1, 9), _MAX_BACKOFF_SECONDS)
            )
            attempt += 1

    def close(self) -> None:
        self._http.close()

    def _send_once(self, method: str, path: str, body: Any, seconds: float) -> bytes:
        url, headers = self.url + path, {}
        if isinstance(body, bytes | BufferList):
            buffers = body.views if isinstance(body, BufferList) else [memoryview(body)]
            headers["content-type"] = "application/octet-stream"
            headers["content-length"] = str(sum(map(len, buffers)))
            body = _iterate_chunks(buffers)
        elif body is not None:
            body, headers["content-type"] = json.dumps(body).encode(), "application/json"
        try:
            response = self._http.request(
                method, path, content=body, headers=headers, timeout=seconds
            )
        except httpx.ConnectTimeout as error:
            raise ServiceError("unreachable", f"Cannot reach {url} in {seconds:g} s") from error
        except httpx.TimeoutException as error:
            raise ServiceError("timeout", f"{url} did not respond within {seconds:g} s") from error
        except httpx.RequestError as error:
            cause = str(error).rstrip(".") or type(error).__name__
            raise ServiceError("unreachable", f"Cannot reach {url}: {cause}") from error
        if not response.is_success:
            message = f"{url} returned {response.status_code}: {_extract_error_text(response)}"
            raise ServiceError("server_error", message, response.status_code)
        return response.content

    def _parse_json(self, content: bytes, path: str) -> Any:
        try:
            return json.loads(content)
        except (ValueError, RecursionError) as error:
            message = f"{self.url}{path} returned a response that is not JSON."
            raise ServiceError("server_error", message, 200) from error


def _iterate_chunks(buffers: list[memoryview]) -> Iterator[Any]:
    """Yield `buffers` in chunks, since httpcore copies the rest after each partial write."""
    for buffer in buffers:
        for start in range(0, len(buffer), _CHUNK_BYTES):
            yield buffer[start : start + _CHUNK_BYTES]


def parse_url(url: str) -> httpx.URL:
    try:
        base = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except httpx.InvalidURL:
        base = httpx.URL()
    if base.scheme not in ("http", "https") or not base.host or not 0 < (base.port or 1) < 2**16:
        raise InputError(f"'{url}' is not a server's URL. Write it like http://127.0.0.1:8000.")
    return base


def _is_retryable(error: ServiceError) -> bool:
    return error.status is None or error.status >= 500 or error.status in (408, 429)


def _extract_error_text(response: httpx.Response) -> str:
    try:
        text = str(response.json()["error"])
    except (ValueError, KeyError, TypeError):
        text = response.text
    text = "".join(c if c.isprintable() else " " for c in text[:300])
    return " ".join(text.split()).rstrip(".") or response.reason_phrase
