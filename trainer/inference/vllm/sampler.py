"""The trainer's vLLM engine: request routing and weight synchronization."""

import itertools
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.config import RunConfig
from trainer.inference.sampling import GenerationRequest, GenerationResponse, StopConditions
from trainer.inference.vllm import weights
from trainer.inference.vllm.connection import connect_backends
from trainer.inference.vllm.local import LocalBackend
from trainer.inference.vllm.messages import (
    Completion,
    CompletionJob,
    TokenizedPrompt,
    WeightsVersion,
)
from trainer.inference.vllm.remote import RemoteBackend, load_on_servers
from trainer.models.checksums import combine_checksums, compute_layer_checksums, get_layer_label
from trainer.optimization.learner import Learner
from trainer.runtime.processes import DistributedContext
from trainer.web.client import ServiceError


class VllmEngine:
    interleaves = True

    def __init__(
        self,
        config: RunConfig,
        policy: Learner,
        stops: StopConditions,
        context_length: int,
        processes: DistributedContext,
        stack: ExitStack,
    ) -> None:
        self._config, self._stops, self._processes = config, stops, processes
        self._model = policy.network.model
        self._backends = connect_backends(config, self._model, context_length, processes, stack)
        uses_servers = bool(config.vllm.urls or config.vllm.servers)
        self._synced_here = self._backends if processes.is_main or not uses_servers else []
        self._owner = processes.broadcast_from_main(uuid.uuid4().hex)
        self._trainable_layers = {
            get_layer_label(name) for name in policy.weights if name.startswith("model.")
        }
        self._expected: dict[str, dict[str, int]] = {}
        self.version = -1

    def generate(
        self, requests: list[GenerationRequest], temperature: float
    ) -> list[GenerationResponse]:
        indices_by_backend: dict[int, list[int]] = {}
        for index, request in enumerate(requests):
            indices_by_backend.setdefault(request.affinity % len(self._backends), []).append(index)

        def generate_on_backend(backend_index: int) -> list[Completion]:
            job = self._build_job(
                [requests[index] for index in indices_by_backend[backend_index]], temperature
            )
            return self._backends[backend_index].generate(job)

        with ThreadPoolExecutor(len(self._backends)) as pool:
            completions = list(
                (pool.map if len(indices_by_backend) > 1 else map)(
                    generate_on_backend, indices_by_backend
                )
            )
        pairs = zip(
            itertools.chain(*indices_by_backend.values()),
            itertools.chain(*completions),
            strict=True,
        )
        return [
            _convert_completion(completion) for _, completion in sorted(pairs, key=lambda p: p[0])
        ]

    def sync_weights(self, version: int) -> list[str]:
        weights_version = WeightsVersion(owner=self._owner, version=version)
        trainer_dtype = self._config.model.dtype
        dtypes = sorted({backend.description.dtype for backend in self._backends})
        warnings = [text for dtype in dtypes for text in self._sync_dtype(dtype, weights_version)]
        warnings += [
            (
                f"{backend.name} computes in {backend.description.dtype} and the "
                f"trainer in {trainer_dtype}, which causes a training-inference "
                f"mismatch. Start it with --dtype {trainer_dtype}, or change "
                "model.dtype."
            )
            for backend in self._backends
            if self.version < 0 and backend.description.dtype != trainer_dtype
        ]
        self.version = version
        return list(dict.fromkeys(warnings))

    def release_memory(self) -> None:
        for backend in self._backends:
            if isinstance(backend, LocalBackend):
                backend.release_memory()

    def close(self) -> None:
        for backend in self._backends:
            backend.close()

    def _sync_dtype(self, dtype: str, weights_version: WeightsVersion) -> list[str]:
        """Sync the backends of `dtype`. After the first sync, only trainable layers are sent."""
        faults, is_first_sync = self._config.faults, self.version < 0
        should_skip = not is_first_sync and (
            faults.frozen_sampler or faults.skip_sync_at_step == weights_version.version
        )
        mismatches = self._send_weights(
            dtype, None if is_first_sync else self._trainable_layers, weights_version, should_skip
        )
        if mismatches and self._send_weights(dtype, None, weights_version, should_skip=False):
            raise ServiceError(
                "server_error",
                f"{mismatches[0]} Sending them again did not help. If vLLM changes this model's "
                "weights as it loads them, set vllm.verify_sync=false.",
            )
        return [f"{mismatch} They were sent again, and now match." for mismatch in mismatches]

    def _send_weights(
        self,
        dtype: str,
        layers: set[str] | None,
        weights_version: WeightsVersion,
        should_skip: bool,
    ) -> list[str]:
        """Send `layers`, and return the checksum mismatches. All processes must call this."""
        backends = [backend for backend in self._synced_here if backend.description.dtype == dtype]
        should_verify = self._config.vllm.verify_sync and not self._config.faults.frozen_sampler
        sent_checksums: list[dict[str, int]] = []

        def export_and_checksum() -> Iterator[tuple[str, Tensor]]:
            for named_weight in weights.export_weights(self._model, getattr(torch, dtype), layers):
                sent_checksums.append(
                    compute_layer_checksums([named_weight]) if should_verify and backends else {}
                )
                yield named_weight

        loaded_checksums, failure, stream = [], None, export_and_checksum()
        try:
            # The second generator is the one that an engine may close.
            loaded_checksums = _load_on_backends(
                backends,
                (named_weight for named_weight in stream if not should_skip),
                weights_version,
            )
        except ServiceError as error:
            failure = error
        # Other ranks need this rank's shards.
        if self._processes.sharded:
            for _ in stream:
                pass
        self._processes.raise_on_any_failure(failure)
        expected = self._expected[dtype] = self._expected.get(dtype, {}) | combine_checksums(
            sent_checksums
        )
        mismatches = [
            (
                f"{backend.name} did not hold the weights of step "
                f"{weights_version.version} after the sync: the checksums of "
                f"{sum(actual.get(layer) != total for layer, total in expected.items())} "
                f"of {len(expected)} layers differed."
            )
            for backend, actual in zip(backends, loaded_checksums, strict=True)
            if should_verify and actual != expected
        ]
        return self._processes.gather_items(mismatches)

    def _build_job(self, requests: list[GenerationRequest], temperature: float) -> CompletionJob:
        sampling = self._config.sampling
        return CompletionJob(
            owner=self._owner,
            prompts=[
                TokenizedPrompt(
                    token_ids=r.prompt, max_tokens=len(r.draws), seed=int(r.draws[0] * 2**53)
                )
                for r in requests
            ],
            temperature=temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_tokens=sampling.min_new_tokens,
            stop_token_ids=self._stops.token_ids,
            stop_texts=list(self._stops.texts),
        )


def _load_on_backends(
    backends: list[Any],
    named_weights: Iterator[tuple[str, Tensor]],
    weights_version: WeightsVersion,
) -> list[dict[str, int]]:
    """Load `named_weights` on `backends`: one local engine, or any number of servers."""
    if backends and isinstance(backends[0], RemoteBackend):
        return load_on_servers(backends, named_weights, weights_version)
    return [backend.load_weights(named_weights, weights_version) for backend in backends]


def _convert_completion(completion: Completion) -> GenerationResponse:
    logp = np.array(completion.logp, np.float32)
    if not np.isfinite(logp).all():
        raise FloatingPointError(
            "vLLM's log-probabilities are not finite. Fork from an earlier checkpoint with a lower "
            "optimizer.lr."
        )
    metadata = (completion.stopped, completion.seconds, completion.version)
    return GenerationResponse(np.array(completion.token_ids), logp, *metadata)
