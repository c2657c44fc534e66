"""A vLLM engine in this process. One thread steps it, so all callers share its batches."""

import importlib.util
import inspect
import itertools
import os
import queue
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rollscope import InputError
from trainer.inference.vllm import weights
from trainer.inference.vllm.messages import (
    Completion,
    CompletionJob,
    EngineArgs,
    EngineDescription,
    TokenizedPrompt,
    WeightsVersion,
)
from trainer.models import checksums

_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


class WrongWeightsError(Exception):
    """The engine does not hold the weights of the trainer that asks."""


def require_vllm() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise InputError(
            'vLLM is not installed. Run pip install ".[vllm]" in the clone (docs/vllm.md covers '
            "machines with no GPU), or set sampling.backend=transformers."
        )


class LocalBackend:
    name = "vLLM"

    def __init__(
        self, engine_args: EngineArgs, under_launcher: bool = False, sleeps: bool = False
    ) -> None:
        """Set `under_launcher` if this process is one of several started by a launcher."""
        self._sleeps, self._asleep = sleeps and torch.cuda.is_available(), False
        self._engine = _start_engine(engine_args, under_launcher, self._sleeps)
        self._sharded = engine_args.tensor_parallel > 1
        config = self._engine.model_config
        self.description = EngineDescription(
            model=engine_args.model,
            dtype=engine_args.dtype,
            context_length=config.max_model_len,
            parameters=weights.get_model_shape(config.hf_text_config),
        )
        self._weights_version: WeightsVersion | None = None
        self._ids = map(str, itertools.count())
        self._pending: dict[str, tuple[Future[Completion], CompletionJob, float]] = {}
        self._work_queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = (
            queue.SimpleQueue()
        )
        self._closed = False
        # The engine's copies wait on the stream that it was built on, and streams are per thread.
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        self._thread = threading.Thread(target=self._run_engine_loop, args=[stream], daemon=True)
        self._thread.start()

    def generate(self, job: CompletionJob) -> list[Completion]:
        return [future.result() for future in self.submit_job(job).result()]

    def submit_job(self, job: CompletionJob) -> Future[list[Future[Completion]]]:
        start_time = time.perf_counter()
        return self._enqueue_work(lambda: self._add_requests(job, start_time))

    def abort_requests(self, completions: list[Future[Completion]]) -> Future[None]:
        return self._enqueue_work(lambda: self._abort_requests(set(completions)))

    def release_memory(self) -> None:
        """Offload the weights to host memory and free the KV cache, until the next load."""
        if self._sleeps and not self._asleep:
            self._enqueue_work(self._offload_weights).result()

    def load_weights(
        self, named_weights: Iterable[tuple[str, Tensor]], weights_version: WeightsVersion
    ) -> dict[str, int]:
        """Wait for running jobs, load `named_weights`, and return the engine's weight checksums."""
        if not self._sharded:
            return self._enqueue_work(
                lambda: self._load_weights(named_weights, weights_version)
            ).result()
        with tempfile.TemporaryDirectory(prefix="rollscope-weights-") as directory:
            for index, bucket in enumerate(weights.iterate_buckets(named_weights)):
                with Path(directory, f"{index:06d}.safetensors").open("wb") as file:
                    file.writelines(bucket)
            return self.load_from_directory(Path(directory), weights_version).result()

    def load_from_directory(
        self, directory: Path, weights_version: WeightsVersion
    ) -> Future[dict[str, int]]:
        return self._enqueue_work(lambda: self._load_weights(str(directory), weights_version))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._work_queue.put((lambda: None, Future()))
            self._thread.join()
            self._engine.engine_core.shutdown()

    def _enqueue_work(self, work: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._work_queue.put((work, future))
        if self._closed:
            future.cancel()
        return future

    def _run_engine_loop(self, stream: Any) -> None:
        if stream is not None:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        while not self._closed or not self._work_queue.empty():
            try:
                work, future = self._work_queue.get(block=not self._pending)
            except queue.Empty:
                self._step_engine()
                continue
            if self._closed:
                future.cancel()
            elif future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)
        self._fail_pending_requests(CancelledError())

    def _add_requests(self, job: CompletionJob, start_time: float) -> list[Future[Completion]]:
        if self._weights_version is None or self._weights_version.owner != job.owner:
            raise WrongWeightsError
        futures = []
        for prompt in job.prompts:
            request_id, tokens = next(self._ids), {"prompt_token_ids": prompt.token_ids}
            self._engine.add_request(request_id, tokens, _build_sampling_params(job, prompt))
            futures.append(Future())
            futures[-1].set_running_or_notify_cancel()
            self._pending[request_id] = (futures[-1], job, start_time)
        return futures

    def _abort_requests(self, completions: set[Future[Completion]]) -> None:
        ids = [key for key, (future, *_) in self._pending.items() if future in completions]
        self._engine.abort_request(ids)
        for request_id in ids:
            self._pending.pop(request_id)[0].set_exception(CancelledError())

    def _offload_weights(self) -> None:
        self._drain_requests()
        self._engine.sleep(level=1)  # Level 2 would lose the weights that are not sent again.
        self._asleep = True

    def _drain_requests(self) -> None:
        while self._pending:
            self._step_engine()
        while self._engine.has_unfinished_requests():  # Steps that were scheduled ahead.
            self._engine.step()

    def _step_engine(self) -> None:
        assert self._weights_version
        try:
            outputs = self._engine.step()
        except Exception as error:
            self._fail_pending_requests(error)
            return
        for output in outputs:
            if output.finished and output.request_id in self._pending:
                future, job, start_time = self._pending.pop(output.request_id)
                future.set_result(
                    _build_completion(
                        output.outputs[0], job, start_time, self._weights_version.version
                    )
                )

    def _fail_pending_requests(self, error: BaseException) -> None:
        while self._pending:
            self._pending.popitem()[1][0].set_exception(error)

    def _load_weights(
        self, source: Iterable[tuple[str, Tensor]] | str, weights_version: WeightsVersion
    ) -> dict[str, int]:
        """Drain requests and load `source`, so no response or cached prefix mixes versions."""
        self._drain_requests()
        if self._asleep:
            torch.cuda.empty_cache()
            self._engine.wake_up()
        self._weights_version, self._asleep = None, False
        self._engine.collective_rpc("rollscope_load", args=(source,))
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM could not reset its prefix cache.")
        self._weights_version = weights_version
        shards = self._engine.collective_rpc("rollscope_checksums")
        return checksums.combine_checksums(
            {layer: int(n) for layer, n in shard.items()} for shard in shards
        )


def _start_engine(engine_args: EngineArgs, under_launcher: bool, sleeps: bool) -> Any:
    require_vllm()
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if sys.platform == "linux" and not under_launcher:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Tensors are handed over, not pickled.
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"vllm\.")
    vllm = importlib.import_module("vllm")  # Only now, since it reads the environment.
    options: dict[str, Any] = {}
    if under_launcher:
        options["distributed_executor_backend"] = "external_launcher"
    # From vLLM 0.34, this cache caps torch's allocator for the whole process, the trainer included.
    if "enable_extensible_kv_cache" in inspect.signature(vllm.LLM).parameters:
        options["enable_extensible_kv_cache"] = False
    try:
        return vllm.LLM(
            engine_args.model,
            revision=engine_args.revision,
            tokenizer=engine_args.tokenizer,
            dtype=engine_args.dtype,
            tensor_parallel_size=engine_args.tensor_parallel,
            gpu_memory_utilization=engine_args.memory_fraction,
            max_model_len=engine_args.context_length,
            enforce_eager=engine_args.eager or not torch.cuda.is_available(),
            enable_prefix_caching=True,
            enable_sleep_mode=sleeps,
            language_model_only=True,
            logprobs_mode="processed_logprobs",
            generation_config="vllm",  # Ignore the model's own sampling defaults.
            worker_extension_cls="trainer.inference.vllm.worker.WeightAccess",
            use_tqdm_on_load=False,
            **options,
        ).llm_engine
    except (ValueError, RuntimeError, OSError, AssertionError, KeyError) as error:
        raise InputError(
            f"vLLM could not start on '{engine_args.model}'. Check the model, and the "
            "memory fraction, context length and tensor parallelism; "
            "VLLM_LOGGING_LEVEL=INFO shows more.\nvLLM error: "
            f"{str(error).strip()[:600] or type(error).__name__}"
        ) from error


def _build_sampling_params(job: CompletionJob, prompt: TokenizedPrompt) -> Any:
    params = importlib.import_module("vllm.sampling_params")
    return params.SamplingParams(
        temperature=job.temperature,
        top_k=job.top_k,
        top_p=job.top_p,
        min_tokens=min(job.min_tokens, prompt.max_tokens),
        max_tokens=prompt.max_tokens,
        seed=prompt.seed,
        stop_token_ids=job.stop_token_ids,
        stop=job.stop_texts,
        detokenize=bool(job.stop_texts),
        skip_special_tokens=False,
        logprobs=0,
        output_kind=params.RequestOutputKind.FINAL_ONLY,
    )


def _build_completion(
    output: Any, job: CompletionJob, start_time: float, version: int
) -> Completion:
    pairs = zip(output.token_ids, output.logprobs, strict=True)
    return Completion(
        token_ids=list(output.token_ids),
        # A greedy token is certain, whatever the model's own probability of it.
        logp=[step[token].logprob if job.temperature else 0.0 for token, step in pairs],
        stopped=output.finish_reason == "stop",
        seconds=time.perf_counter() - start_time,
        version=version,
    )
