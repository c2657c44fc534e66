"""Memory use of one process by component, during updates and during generation."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

from trainer.config import RunConfig, sequence_lengths
from trainer.config.update_settings import OptimizerSettings
from trainer.memory_estimate.model_sizes import ModelSizes, compute_model_sizes, count_parameters
from trainer.models.logprobs import get_tile_logit_count
from trainer.retrieval.corpus import IndexManifest

ComponentBytes = dict[str, int]
_FLOAT32_BYTES = 4
_ENGINE_WORKSPACE = 3 * 10**9
"""vLLM's activations and CUDA graphs."""
_SLEEPING_ENGINE_BYTES = 10**9
_CACHED_ROLLOUTS = 8
"""Full-length sequences in the KV cache. vLLM needs at least one, and is slow with so few."""
MIN_ENGINE_MEMORY_FRACTION, SERVER_MEMORY_FRACTION = 0.3, 0.85


class MemoryLayout:
    """Memory model of a config with resolved strategy and gradient checkpointing."""

    def __init__(self, config: RunConfig, process_count: int) -> None:
        self._config, self._process_count = config, process_count
        self._sharded = config.parallel.strategy == "fsdp" and process_count > 1
        self._dtype_bytes = 2 if config.model.dtype == "bfloat16" else _FLOAT32_BYTES
        self.policy = policy = _get_model_sizes(config, config.model.name, "model.name")
        head = 2 * policy.width * (policy.width + 2) + 1 if config.critic.kind == "head" else 0
        self._learners: list[tuple[ModelSizes, int, int, OptimizerSettings]] = [
            (policy, head, policy.trained + head, config.optimizer)
        ]
        """Per learner: model sizes, value head parameters, trainable parameters and optimizer."""
        if config.critic.kind == "separate":
            critic = _get_model_sizes(
                config, config.critic.model or config.model.name, "critic.model"
            )
            trained = critic.trained - critic.trained_head + critic.width + 1
            self._learners.append((critic, critic.width + 1, trained, config.critic.optimizer))
        self.tokens = sequence_lengths.estimate_max_sequence_tokens(config, policy.context)

    @property
    def checkpoint_bytes(self) -> int:
        warmed_up = self.policy.trained if self._config.warmup.steps else 0
        value_count = sum(n * (1 + optimizer.moment_count) for *_, n, optimizer in self._learners)
        return _FLOAT32_BYTES * (warmed_up + value_count)

    @property
    def spike_bytes(self) -> int:
        return _FLOAT32_BYTES * max(trained for _, _, trained, _ in self._learners)

    def estimate_update(self, device: str = "cuda") -> ComponentBytes:
        """Return bytes by component during an update.

        Learners run in turn, so the larger counts.
        """
        passes = [
            self._estimate_forward_backward(sizes, trained, device)
            for sizes, _, trained, _ in self._learners
        ]
        return self._estimate_resident() | max(
            passes, key=lambda components: sum(components.values())
        )

    def estimate_inference_during_update(self, capacity: int) -> ComponentBytes:
        """Return the inference memory that stays allocated during an update."""
        if self._config.asynchronous.staleness_bound:
            return self._estimate_inference(capacity)
        return {"vLLM, asleep": _SLEEPING_ENGINE_BYTES} if self._has_engine else {}

    def estimate_generation(self, capacity: int) -> ComponentBytes:
        return self._estimate_resident() | self._estimate_inference(capacity)

    def compute_engine_memory_fraction(self, capacity: int) -> float:
        """Return vLLM's memory fraction on a GPU that it shares with the trainer."""
        required = math.ceil(100 * self.estimate_engine_bytes(_CACHED_ROLLOUTS) / capacity) / 100
        return self._config.vllm.memory_fraction or max(MIN_ENGINE_MEMORY_FRACTION, required)

    def estimate_engine_bytes(self, rollout_count: int = 1) -> int:
        """Return vLLM's minimum bytes per GPU, with a KV cache for `rollout_count` sequences."""
        cached = rollout_count * self.tokens
        # Multi-turn runs use the full context.
        if sequence_lengths.may_be_multi_turn(self._config):
            cached = max(
                cached, sequence_lengths.get_context_limit(self._config, self.policy.context) or 0
            )
        values = self.policy.total + cached * self.policy.cached_values
        return self._dtype_bytes * values // self._config.vllm.tensor_parallel + _ENGINE_WORKSPACE

    def get_engine_error(self, capacity: int) -> str | None:
        """Return why a local vLLM engine cannot run on GPUs of `capacity` bytes, or None."""
        vllm = self._config.vllm
        if self._config.sampling.backend != "vllm" or vllm.urls:
            return None
        if not vllm.servers and vllm.tensor_parallel > 1 and self._process_count > 1:
            return "With several training processes, vllm.tensor_parallel needs vllm.servers."
        required = self.estimate_engine_bytes() / 1e9
        available_gb = (vllm.memory_fraction or SERVER_MEMORY_FRACTION) * capacity / 1e9
        problem = (
            f"vLLM needs {required:.1f} GB per GPU, but at most {available_gb:.1f} GB is "
            "available to it."
        )
        return problem if required > available_gb else None

    @property
    def _has_engine(self) -> bool:
        vllm = self._config.vllm
        return self._config.sampling.backend == "vllm" and not (vllm.servers or vllm.urls)

    def _compute_weight_bytes(self, sizes: ModelSizes) -> int:
        downcast_savings = (_FLOAT32_BYTES - self._dtype_bytes) * sizes.frozen_matrices
        return _FLOAT32_BYTES * (sizes.total + sizes.adapters) - downcast_savings

    def _estimate_resident(self) -> ComponentBytes:
        config, policy, components = self._config, self.policy, Counter[str]()
        for sizes, head, trained, optimizer in self._learners:
            components["weights"] += self._compute_weight_bytes(sizes) + _FLOAT32_BYTES * head
            components["optimizer"] += _FLOAT32_BYTES * trained * optimizer.moment_count
            if self._process_count > 1 and not self._sharded:
                components["gradient buffers"] += _FLOAT32_BYTES * trained
        if config.kl.reference:  # It shares the policy's frozen weights.
            unshared_count = policy.trained - (0 if config.warmup.steps else policy.adapters)
            downcast_savings = (_FLOAT32_BYTES - self._dtype_bytes) * (
                policy.matrices - policy.frozen_matrices
            )
            components["reference"] = _FLOAT32_BYTES * unshared_count - downcast_savings
        shard_count = self._process_count if self._sharded else 1
        return {
            name: size // shard_count for name, size in components.items()
        } | self._estimate_auxiliary_models()

    def _estimate_auxiliary_models(self) -> ComponentBytes:
        """Return the bytes of the reward model and encoder, which each process loads in float32."""
        config, retrieval, components = self._config, self._config.retrieval, ComponentBytes()
        if config.uses_classifier:
            components["reward model"] = _FLOAT32_BYTES * count_parameters(
                config.reward.model, "reward.model"
            )
        if config.uses_search and not retrieval.url and retrieval.device != "cpu":
            ordinal = retrieval.device.partition(":")[2]
            copy_count = (
                1
                if not ordinal
                else self._process_count
                if int(ordinal) < self._process_count
                else 0
            )
            manifest = (
                IndexManifest.read_from(Path(retrieval.index).expanduser())
                if retrieval.index
                else None
            )
            encoder = manifest.encoder if manifest else retrieval.encoder
            components["retrieval encoder"] = (
                copy_count * _FLOAT32_BYTES * count_parameters(encoder, "retrieval.encoder")
            )
        return components

    def _estimate_forward_backward(
        self, sizes: ModelSizes, trained: int, device: str
    ) -> ComponentBytes:
        config = self._config
        rollout_count = config.batch.minibatch_size or math.ceil(
            config.batch.groups * config.batch.group_size / config.batch.minibatches
        )
        all_tokens = math.ceil(rollout_count / self._process_count) * self.tokens
        rows = max(1, min(config.batch.micro_tokens, all_tokens) // self.tokens)
        tokens = rows * self.tokens
        layer = sizes.activation_bytes // max(1, sizes.backward_layers)
        saved_bytes = sizes.activation_bytes
        if config.model.gradient_checkpointing:
            saved_bytes = sizes.backward_layers * sizes.width * _FLOAT32_BYTES + layer
        # A layer's backward pass needs about half of its saved activations in addition.
        components = {
            "gradients": _FLOAT32_BYTES * trained,
            "activations": tokens * (saved_bytes + layer // 2),
        }
        logits = tokens * sizes.vocabulary
        tile = min(logits, get_tile_logit_count(device))
        components["logits"] = _FLOAT32_BYTES * (5 * logits if sizes.capped_logits else 3 * tile)
        if self._sharded:
            components["gradients"] //= self._process_count
            # Non-layer weights stay unsharded, and layers are gathered two at a time. The head's
            # gradient comes first. All non-layer gradients are unsharded and copied for reduction
            # only at the end, after the activations are freed.
            first = _FLOAT32_BYTES * (sizes.trained_head if sizes.head else sizes.trained_non_layer)
            last = (
                2 * _FLOAT32_BYTES * sizes.trained_non_layer
                - components["activations"]
                - components["logits"]
            )
            outer = _FLOAT32_BYTES * sizes.non_layer + max(first, last)
            components["gathered weights"] = outer + sizes.layer * (
                2 * self._dtype_bytes + _FLOAT32_BYTES
            )
        elif self._dtype_bytes < _FLOAT32_BYTES:
            components["bfloat16 copies"] = self._dtype_bytes * (trained - sizes.trained_non_layer)
        return components

    def _estimate_inference(self, capacity: int) -> ComponentBytes:
        config, policy = self._config, self.policy
        if config.sampling.backend == "vllm":
            return (
                {"vLLM": int(self.compute_engine_memory_fraction(capacity) * capacity)}
                if self._has_engine
                else {}
            )
        rollout_count = math.ceil(
            config.batch.groups * config.batch.group_size / self._process_count
        )
        rows = min(rollout_count, config.sampling.batch_size)
        components = {
            "generation cache": rows * self.tokens * policy.cached_values * self._dtype_bytes,
            "generation logits": 3 * _FLOAT32_BYTES * rows * policy.vocabulary,
        }
        if self._sharded or config.asynchronous.staleness_bound:
            full_bytes = self._compute_weight_bytes(policy) - (
                _FLOAT32_BYTES - self._dtype_bytes
            ) * (policy.matrices - policy.frozen_matrices)
            components["inference copy"] = (
                full_bytes if self._sharded else _FLOAT32_BYTES * policy.trained
            )
        if self._dtype_bytes < _FLOAT32_BYTES and not (
            self._sharded or config.asynchronous.staleness_bound
        ):
            components["bfloat16 copies"] = self._dtype_bytes * (
                policy.trained - policy.trained_non_layer
            )
        return components


def _get_model_sizes(config: RunConfig, name: str, key: str) -> ModelSizes:
    revision = config.model.revision if name == config.model.name else None
    overrides = {"name": name, "revision": revision, "gradient_checkpointing": None}
    settings: Any = config.model.model_copy(update=overrides)  # It is frozen, and so hashable.
    return compute_model_sizes(settings, key)
