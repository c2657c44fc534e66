"""The inference engine protocol, and its implementation with transformers."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from trainer.config import RunConfig
from trainer.config.rollout_settings import SamplingSettings
from trainer.models import sharding, trainable_parameters
from trainer.models.decoding import CachedDecoder, UncachedDecoder, prepack_linear_layers
from trainer.models.network import Network
from trainer.optimization.learner import Learner

_BLOCK_SIZE = 256
_STOP_CHECK_INTERVALS = {"cuda": 16}
"""Decode steps between stop-token checks. Each check synchronizes with the device."""
_BANNED_LOGIT = -1e9
"""A finite logit, so that a row in which every token is banned can still be sampled."""


@dataclass(frozen=True)
class GenerationRequest:
    prompt: list[int]
    draws: np.ndarray
    """One uniform random number per allowed token: the only source of sampling randomness."""
    affinity: int = 0
    """Requests with the same number go to the same engine, which has their prefix cached."""


@dataclass(frozen=True)
class GenerationResponse:
    token_ids: np.ndarray
    logp: np.ndarray
    """Log-probabilities of the sampling distribution, after temperature and all constraints."""
    stopped: bool
    seconds: float = 0.0
    """From the request to its last token."""
    version: int = 0
    """The policy version (completed steps) that generated the response."""


class TransformersSampler:
    """Computes each distinct prompt once, and drops rows as they finish."""

    def __init__(
        self,
        policy: Network,
        settings: SamplingSettings,
        stop_ids: list[int],
        has_stop_text: Callable[[np.ndarray], bool] | None = None,
    ) -> None:
        """`has_stop_text` returns whether a response without a stop token is complete."""
        self._policy, self._settings, self._has_stop_text = policy, settings, has_stop_text
        self.cancelled = False
        self._stop_list = stop_ids
        self._stop_ids = torch.tensor(stop_ids, dtype=torch.long, device=policy.device)
        self._stop_check_interval = _STOP_CHECK_INTERVALS.get(policy.device.type, 1)

    def generate(
        self, requests: list[GenerationRequest], temperature: float
    ) -> list[GenerationResponse]:
        """Generate a response for each of `requests`. A `temperature` of 0 is greedy."""
        batch_size, start_time = self._settings.batch_size, time.perf_counter()
        with torch.no_grad(), self._policy.autocast(), prepack_linear_layers(self._policy.model):
            return [
                response
                for start in range(0, len(requests), batch_size)
                for response in self._generate_batch(
                    requests[start : start + batch_size], temperature, start_time
                )
            ]

    def _generate_batch(
        self, requests: list[GenerationRequest], temperature: float, start_time: float
    ) -> list[GenerationResponse]:
        if self.cancelled:
            raise CancelledError
        device, model = self._policy.device, self._policy.model
        limits = np.array([len(request.draws) for request in requests])
        draws = torch.nn.utils.rnn.pad_sequence(
            [torch.from_numpy(request.draws).float() for request in requests], batch_first=True
        ).to(device)
        tokens, logps = torch.zeros_like(draws, dtype=torch.long), torch.zeros_like(draws)
        lengths, stopped = limits.copy(), np.zeros(len(requests), bool)
        elapsed: list[float] = []

        capabilities = self._policy.capabilities
        decoder = UncachedDecoder(model)
        if capabilities.cached_decoding:
            decoder = CachedDecoder(model, capabilities.shared_row_limit)
        index_by_prompt: dict[tuple[int, ...], int] = {}
        prompt_indices = [
            index_by_prompt.setdefault(tuple(r.prompt), len(index_by_prompt)) for r in requests
        ]
        rows = torch.tensor(prompt_indices, device=device)
        logits = decoder.prefill_prompts([list(prompt) for prompt in index_by_prompt])[rows]
        request_indices = np.arange(len(requests))
        active_rows = torch.arange(len(requests), device=device)
        for position in range(draws.shape[1]):
            if self.cancelled:
                raise CancelledError
            logits = logits.float()
            if ngram_size := self._settings.no_repeat_ngram_size:
                sequences = [
                    requests[i].prompt + tokens[i, :position].tolist() for i in request_indices
                ]
                ban_repeated_ngrams(logits, sequences, ngram_size)
            logits = self._process_logits(logits, position, temperature)
            next_tokens, logp = sample_tokens(logits, draws[active_rows, position])
            tokens[active_rows, position], logps[active_rows, position] = next_tokens, logp
            checked_count, generated_count = len(elapsed), position + 1
            if (
                not position
                or generated_count - checked_count >= self._stop_check_interval
                or generated_count == limits[request_indices].min()
            ):
                _require_finite(logps[active_rows, checked_count:generated_count])
                ends = self._find_stop_lengths(
                    tokens[active_rows, :generated_count].cpu().numpy(), checked_count
                )
                elapsed += [time.perf_counter() - start_time] * (generated_count - checked_count)
                done = request_indices[ends > 0]
                lengths[done], stopped[done] = ends[ends > 0], True
                is_active = (ends == 0) & (limits[request_indices] > generated_count)
                if not is_active.any():
                    break
                if not position or not is_active.all():
                    active_indices = torch.as_tensor(is_active.nonzero()[0], device=device)
                    decoder.select_rows(active_indices if position else rows[active_indices])
                    request_indices = request_indices[is_active]
                    active_rows = active_rows[active_indices]
                    next_tokens = next_tokens[active_indices]
            logits = decoder.decode_step(next_tokens)

        columns = (tokens.cpu().numpy(), logps.cpu().numpy(), lengths.tolist(), stopped.tolist())
        return [
            GenerationResponse(ids[:length], logp[:length], complete, elapsed[length - 1])
            for ids, logp, length, complete in zip(*columns, strict=True)
        ]

    def _find_stop_lengths(self, token_ids: np.ndarray, checked_count: int) -> np.ndarray:
        """Return each row's length if it ended after `checked_count` tokens, otherwise 0."""
        stops = np.isin(token_ids[:, checked_count:], self._stop_list)
        for end in range(max(checked_count, self._settings.min_new_tokens), token_ids.shape[1]):
            if self._has_stop_text:
                stops[:, end - checked_count] |= [
                    self._has_stop_text(row[: end + 1]) for row in token_ids
                ]
        return np.where(stops.any(1), checked_count + 1 + stops.argmax(1), 0)

    def _process_logits(self, logits: Tensor, position: int, temperature: float) -> Tensor:
        settings = self._settings
        if position < settings.min_new_tokens:
            logits.index_fill_(1, self._stop_ids, -torch.inf)
        if temperature == 0:
            max_logit, argmax = logits.max(-1, keepdim=True)
            return torch.full_like(logits, -torch.inf).scatter_(1, argmax, max_logit)
        if temperature != 1:
            logits /= temperature
        return apply_top_k_top_p(logits, settings.top_k, settings.top_p)


def _require_finite(logp: Tensor) -> None:
    if not logp.isfinite().all():
        raise FloatingPointError(
            "The policy's logits are not finite. Fork from an earlier checkpoint with a lower "
            "optimizer.lr."
        )


def ban_repeated_ngrams(logits: Tensor, sequences: list[list[int]], ngram_size: int) -> None:
    """Mask in `logits` the tokens that would repeat an n-gram of `size` in each row's sequence."""
    for row, token_ids in enumerate(sequences):
        start = token_ids[len(token_ids) - ngram_size + 1 :]
        ends = range(ngram_size - 1, len(token_ids))
        banned_ids = {
            token_ids[end] for end in ends if token_ids[end - ngram_size + 1 : end] == start
        }
        logits[row, list(banned_ids)] = _BANNED_LOGIT


def apply_top_k_top_p(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """Apply `top_k` and then `top_p` to `logits`, in the order of transformers and vLLM."""
    if 0 < top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        sorted_probabilities, order = logits.softmax(-1).sort(descending=True, stable=True)
        outside_nucleus = sorted_probabilities.cumsum(-1) - sorted_probabilities >= top_p
        logits = logits.masked_fill(outside_nucleus.scatter(1, order, outside_nucleus), -torch.inf)
    return logits


def sample_tokens(logits: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Sample each row's token by inverse CDF, with its log-probability. Overwrites `logits`.

    It selects a block of the vocabulary, then a token: two short cumulative sums are faster and
    more accurate than one over all logits.
    """
    exp_logits = logits.sub_(logits.amax(1, keepdim=True)).exp_()
    vocabulary_size = exp_logits.shape[1]
    aligned_size = vocabulary_size // _BLOCK_SIZE * _BLOCK_SIZE
    blocks = (
        exp_logits[:, :aligned_size].unflatten(1, (aligned_size // _BLOCK_SIZE, _BLOCK_SIZE)).sum(2)
    )
    blocks = torch.cat([blocks, exp_logits[:, aligned_size:].sum(1, keepdim=True)], 1)
    total = blocks.sum(1, keepdim=True)
    block, offset = _locate_interval(blocks, uniform[:, None] * total)
    candidates = block * _BLOCK_SIZE + torch.arange(_BLOCK_SIZE, device=exp_logits.device)
    block_masses = exp_logits.gather(1, candidates.clamp(max=vocabulary_size - 1)) * (
        candidates < vocabulary_size
    )
    next_tokens = candidates.gather(1, _locate_interval(block_masses, offset)[0])
    return next_tokens[:, 0], (exp_logits.gather(1, next_tokens) / total).log()[:, 0]


def _locate_interval(masses: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
    """Return the last nonempty interval that starts at or before `point`, and the offset in it."""
    starts = torch.nn.functional.pad(masses[:, :-1].cumsum(1), (1, 0))
    interval_indices = torch.arange(masses.shape[1], device=masses.device)
    index = (interval_indices * ((starts <= point) & (masses > 0))).amax(1, keepdim=True)
    return index, point - starts.gather(1, index)


@dataclass(frozen=True)
class StopConditions:
    """The tokens and texts that end a turn before its length limit."""

    token_ids: list[int]
    texts: tuple[str, ...] = ()


class InferenceEngine(Protocol):
    version: int
    """The policy version (completed steps) of its weights."""
    interleaves: bool
    """Whether it batches together the calls of several threads."""

    def generate(
        self, requests: list[GenerationRequest], temperature: float
    ) -> list[GenerationResponse]:
        """Generate a response for each of `requests`. Thread-safe; `temperature` 0 is greedy."""
        ...

    def sync_weights(self, version: int) -> list[str]:
        """Load the policy's weights after the running calls finish, and return any warnings."""
        ...

    def release_memory(self) -> None:
        """Release memory for the updates, until the next `sync_weights`."""
        ...

    def close(self) -> None: ...


class TransformersEngine:
    """Generates with the policy, or with a copy if it is sharded or the sampler lags behind it."""

    interleaves = False

    def __init__(
        self, config: RunConfig, learner: Learner, tokenizer: Any, stops: StopConditions
    ) -> None:
        self.version = -1
        self._frozen = config.faults.frozen_sampler
        is_stale = bool(config.asynchronous.staleness_bound or self._frozen)
        sampler_network = policy = learner.network
        if policy.skeleton:
            sampler_network = trainable_parameters.copy_with_weights(
                policy.skeleton[0], lambda data: data
            )
        elif is_stale:
            sampler_network = trainable_parameters.create_frozen_copy(policy, learner.weights)
        low_precision_weights = (
            trainable_parameters.get_frozen_matrices(sampler_network.model)
            if policy.skeleton
            else set()
        )
        self._copies = [
            (copy, weight, policy.dtype if copy in low_precision_weights else weight.dtype)
            for copy, weight in zip(sampler_network.parameters(), policy.parameters(), strict=True)
            if copy is not weight
        ]
        self._sleeps = not is_stale
        has_stop_text = _build_stop_text_check(stops.texts, tokenizer) if stops.texts else None
        self._sampler = TransformersSampler(
            sampler_network, config.sampling, stops.token_ids, has_stop_text
        )
        self._lock = threading.Lock()

    def generate(
        self, requests: list[GenerationRequest], temperature: float
    ) -> list[GenerationResponse]:
        with self._lock:
            responses = self._sampler.generate(requests, temperature)
            return [replace(response, version=self.version) for response in responses]

    @torch.no_grad()
    def sync_weights(self, version: int) -> list[str]:
        with self._lock:
            if not self._frozen or self.version < 0:
                for copy, weight, dtype in self._copies:
                    if copy.numel():
                        copy.copy_(sharding.gather_full_tensor(weight, dtype))
                    else:
                        copy.data = sharding.gather_full_tensor(weight, dtype)
            self.version = version
        return []

    def release_memory(self) -> None:
        if self._sleeps:
            for copy, _, _ in self._copies:
                copy.data = copy.new_empty(0)

    def close(self) -> None:
        self._sampler.cancelled = True
        with self._lock:  # A thread that is still inside torch would crash the exit.
            pass


def _build_stop_text_check(texts: tuple[str, ...], tokenizer: Any) -> Callable[[np.ndarray], bool]:
    """Return a predicate for whether tokens end in one of `texts`, which the last may overrun."""
    # A token has at least one byte; the first may lose its space.
    tail_length = max(len(text.encode()) for text in texts) + 1

    def has_stop_text(token_ids: np.ndarray) -> bool:
        tail = tokenizer.decode(token_ids[-tail_length:].tolist())
        return any(text in tail for text in texts)

    return has_stop_text
