"""An engine behind `rollscope serve-vllm`."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from pydantic import ValidationError
from torch import Tensor

from rollscope import InputError
from trainer.config.rollout_settings import VllmSettings
from trainer.inference.vllm import messages, weights
from trainer.inference.vllm.messages import (
    Completion,
    CompletionJob,
    EngineDescription,
    WeightsVersion,
)
from trainer.web.client import BufferList, HttpClient, ServiceError
from trainer.web.tokens import VLLM_VARIABLE, build_auth_headers

_CONNECT_SECONDS = 30.0


class RemoteBackend:
    def __init__(self, url: str, settings: VllmSettings) -> None:
        headers = build_auth_headers(VLLM_VARIABLE, url)
        self._client = HttpClient(url, settings.timeout_seconds, settings.retries, headers)
        self.name = f"The vLLM server at {self._client.url}"
        suggestion = "Start one with rollscope serve-vllm from this release, or correct vllm.urls."
        try:
            response = self._client.get_json("/engine", timeout_seconds=_CONNECT_SECONDS)
            self.description = EngineDescription.model_validate(response)
        except ServiceError as error:
            raise InputError(f"No Rollscope vLLM server responds. {error} {suggestion}") from error
        except ValidationError as error:
            raise InputError(
                f"{self._client.url} is not a Rollscope vLLM server. {suggestion}"
            ) from error
        if self.description.protocol_version != messages.PROTOCOL_VERSION:
            raise InputError(f"{self.name} is from another release of Rollscope. {suggestion}")

    def generate(self, job: CompletionJob) -> list[Completion]:
        with _translate_service_errors("generate"):
            return [
                Completion(**item) for item in self._client.post_json("/generate", job.model_dump())
            ]

    def upload_bucket(
        self, bucket: list[memoryview], index: int, weights_version: WeightsVersion
    ) -> None:
        with _translate_service_errors("load the weights"):
            self._client.send_request(
                "PUT", f"/weights/{weights_version.owner}/{index}", BufferList(bucket)
            )

    def load_staged(self, count: int, weights_version: WeightsVersion) -> dict[str, int]:
        with _translate_service_errors("load the weights"):
            return self._client.post_json(f"/load/{count}", weights_version.model_dump())

    def close(self) -> None:
        self._client.close()


def load_on_servers(
    servers: Sequence[RemoteBackend],
    named_weights: Iterable[tuple[str, Tensor]],
    weights_version: WeightsVersion,
) -> list[dict[str, int]]:
    """Load `named_weights` on all `servers`, and return each server's checksums.

    Each bucket is uploaded to all servers concurrently while the next is prepared.
    """
    count, uploads = 0, []
    with ThreadPoolExecutor(len(servers)) as pool:
        for count, bucket in enumerate(weights.iterate_buckets(named_weights), 1):
            for future in uploads:
                future.result()
            uploads = [
                pool.submit(server.upload_bucket, bucket, count - 1, weights_version)
                for server in servers
            ]
        for future in uploads:
            future.result()
        return list(pool.map(lambda server: server.load_staged(count, weights_version), servers))


@contextmanager
def _translate_service_errors(task: str) -> Iterator[None]:
    try:
        yield
    except ServiceError as error:
        message = f"The vLLM server failed to {task}. {error}"
        raise ServiceError(error.kind, message, error.status) from error
