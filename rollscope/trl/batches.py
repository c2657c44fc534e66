"""Conversion of one process's shard of a GRPO or RLOO batch into rollouts for the `Recorder`."""

import time
from collections import defaultdict
from typing import Any, ClassVar

import numpy as np
import torch

from rollscope.hooks import updates
from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.hooks.tensors import to_numpy
from rollscope.records import GENERATED
from rollscope.rollout_parser import get_reference_answer
from rollscope.token_text import TokenDecoder
from rollscope.trl.collector import BatchCollector, ErrorGuard, build_reward_fields
from rollscope.trl.generation import GenerationObserver
from rollscope.trl.importance_weights import compute_importance_weights
from rollscope.trl.source_rows import RowTracker, split_origins

_LOGPROB_KEYS = {
    "logp_sampler": "sampling_per_token_logps",
    "logp_old": "old_per_token_logps",
    "logp_ref": "ref_per_token_logps",
}
_TOKEN_FIELDS = (*_LOGPROB_KEYS, "tokens", "token_ids", "roles", "trained", "entropy")
_WEIGHTS_KEY = "importance_sampling_ratio"
"""In the batch of a release that computes the correction before the loss."""
_MAX_SUPPORT_IDS = 2**23
"""The maximum number of support token ids per process and update."""
UNALIGNED = (
    "This trainer's log-probabilities cannot be reliably aligned with its tokens, as under "
    "Unsloth, so rollouts are recorded as text, with their rewards and advantages."
)


class TrlBatchCollector(BatchCollector):
    PHASES: ClassVar = {
        "_generate_and_score_completions": "generate",
        "_generate_single_turn": "generate",
        "_tool_call_loop": "tools",
        "_calculate_rewards": "reward",
    }

    def __init__(self, trainer: Any, guard_errors: ErrorGuard) -> None:
        super().__init__(trainer, guard_errors)
        self._tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        self._decoder = TokenDecoder(self._tokenizer)
        self._pending_rollouts: list[dict[str, Any]] = []
        self._generation = GenerationObserver(trainer, self._tokenizer, self._decoder)
        self._row_tracker = RowTracker(trainer, "prompt")
        self._rows_by_group: dict[int, dict[str, Any]] = {}
        self._reward_seconds: float | None = None
        self._rollouts_by_key: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._logprob_passes: list[Any] = []
        """Log-probabilities that were computed for the open batch."""
        self._loss_inputs: dict[str, Any] | None = None
        self._gradients: list[tuple[dict[str, Any], dict[str, Any], float]] = []
        self._batch_count = 0
        self._tensor_parallel_size = getattr(trainer, "_tp_size", 1)
        self._batch_entropies: Any = None
        self._batch_version = 0
        self._trained_versions: list[int] = []

    def get_listeners(self) -> dict[str, Any]:
        return {
            "_calculate_rewards": self.on_rewards,
            "_generate_and_score_completions": self.on_batch,
            "_prepare_inputs": self.on_loss_inputs,
            "_get_per_token_logps_and_entropies": self.on_logprobs,
        }

    def attach_to_trainer(self) -> None:
        trainer = self._trainer
        self._row_tracker.attach_to_loaders()
        self._generation.attach_to_trainer()
        wrap_attribute(trainer, "_generate_and_score_completions", self._begin_batch)
        wrap_attribute(trainer, "_calculate_rewards", self._time_rewards)
        wrap_attribute(trainer, "_get_per_token_logps_and_entropies", self._score_with_entropy)

    def on_rewards(
        self, rewards: Any, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any
    ) -> None:
        """`rewards` has a row for every process's rollouts, and a column for each function."""
        trainer, self._pending_rollouts = self._trainer, []
        self._batch_count += 1
        first = trainer.accelerator.process_index * len(prompts)
        table, weights = to_numpy(rewards), to_numpy(trainer.reward_weights)
        stop_ids = self._get_stop_ids()
        group_indices, rollouts = self._list_group_indices(len(prompts)), []
        for index, ids in enumerate(completion_ids_list):
            row_fields = self._rows_by_group.get(group_indices[index], {})
            rollouts.append(
                {
                    "group_id": f"{self._batch_count}-{group_indices[index]}",
                    **row_fields,
                    "prompt": prompts[index],
                    "response": completions[index],
                    "answer": get_reference_answer(row_fields.get("metadata", {}) | inputs[index]),
                    **build_reward_fields(table[first + index], weights, trainer.reward_func_names),
                    "token_ids": np.array(ids, np.int64),
                    "tokens": self._decoder.decode_tokens(ids),
                    "finish_reason": "stop" if len(ids) and int(ids[-1]) in stop_ids else "length",
                    "policy_version": trainer.state.global_step,
                    "reward_seconds": self._reward_seconds and self._reward_seconds / len(prompts),
                }
            )
        self._generation.complete_rollouts(rollouts, completions)
        self._pending_rollouts = rollouts

    def on_batch(self, batch: dict[str, Any], *_: Any, **__: Any) -> None:
        rollouts = self._pending_rollouts
        scores = self._logprob_passes
        self._pending_rollouts = []
        self._logprob_passes = []
        entropies, self._batch_entropies = self._batch_entropies, None
        if self._trainer.model.training:
            self._batch_version = self._trainer.state.global_step
        if self._trainer.accelerator.process_index % self._tensor_parallel_size:
            return  # The first rank of its tensor-parallel group has the same rollouts.
        self._finished_rollouts[self._trainer.model.training] += rollouts
        arrays = {
            name: to_numpy(value) for name, value in batch.items() if _is_per_rollout(name, value)
        }
        if entropies is not None and entropies.shape == batch["completion_ids"].shape:
            arrays["entropy"] = to_numpy(entropies)
        if "old_logps" in arrays:
            arrays |= _find_rloo_logprobs(scores, arrays)
        for row, rollout in enumerate(rollouts):
            row_arrays = {name: values[row] for name, values in arrays.items()}
            if not row_arrays["advantages"].ndim:
                rollout["advantage"] = row_arrays["advantages"]
            if "max_left_pad" in batch or not _is_aligned(row_arrays, rollout["token_ids"]):
                self._drop_token_fields(rollout)
                continue
            size = len(rollout["token_ids"])
            is_generated = row_arrays.get("tool_mask", np.ones(size))[:size] > 0
            rollout["trained"] = (row_arrays["completion_mask"][:size] > 0) & is_generated
            rollout["prompt_token_ids"] = row_arrays["prompt_ids"][row_arrays["prompt_mask"] > 0]
            if row_arrays["advantages"].ndim:
                rollout["advantage"] = row_arrays["advantages"][:size]
            if not rollout["trained"].any():  # Its tokens are masked out of the forward pass.
                continue
            if _WEIGHTS_KEY in row_arrays:  # It has one column if it is by sequence.
                rollout["importance_weight"] = np.resize(row_arrays[_WEIGHTS_KEY], size)
            rollout |= {
                field: row_arrays[name][:size]
                for field, name in _LOGPROB_KEYS.items()
                if name in row_arrays
            }
            if "entropy" in row_arrays:
                rollout["entropy"] = row_arrays["entropy"][:size]
            if "logp_sampler" in rollout and np.isnan(logps := rollout["logp_sampler"]).any():
                # TRL writes NaN for a token that vLLM did not score, and leaves that token out.
                rollout["logp_sampler"] = np.ma.masked_array(logps, np.isnan(logps))
            self._rollouts_by_key[_compute_row_key(row_arrays)].append(rollout)

    def on_loss_inputs(self, inputs: Any, *_: Any, **__: Any) -> None:
        """Store `inputs`, on which the loss is computed next."""
        self._loss_inputs = inputs if isinstance(inputs, dict) and "advantages" in inputs else None
        if self._trainer.model.training:
            self._trained_versions.append(self._batch_version)

    def _score_with_entropy(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Have TRL's pass for the old log-probabilities return entropies too, where needed.

        A batch that serves several steps is recorded before most of its rows reach the loss.
        """
        trainer, config = self._trainer, self._trainer.args
        is_first_pass = (
            not self._logprob_passes and model is trainer.model and not torch.is_grad_enabled()
        )
        is_split = config.gradient_accumulation_steps % config.steps_per_generation
        is_trl = original.__module__.startswith("trl.") and "compute_entropy" not in kwargs
        if not (is_first_pass and is_split and is_trl and model.training):
            return original(model, *args, **kwargs)
        logps, self._batch_entropies, *other_outputs = original(
            model, *args, compute_entropy=True, **kwargs
        )
        return logps, None, *other_outputs

    def pop_policy_version(self) -> int | None:
        """Return the oldest version of the weights that sampled what this step trained on."""
        versions, self._trained_versions = self._trained_versions, []
        return min(versions, default=None)

    def on_logprobs(self, result: Any, *_: Any, sampling_mask: Any = None, **__: Any) -> None:
        """Capture the loss's forward pass, since TRL saves no old log-probabilities if that pass
        equals them.
        """
        logps, entropies = result[:2]
        if entropies is None:
            self._logprob_passes = [*self._logprob_passes[-1:], logps]
            return
        inputs, self._loss_inputs = self._loss_inputs, None
        if self.warning or inputs is None or logps.shape != inputs["completion_ids"].shape:
            return
        captured_tensors = {"logp_old": logps.detach(), "entropy_old": entropies.detach()}
        if self._trainer.accelerator.process_index % self._tensor_parallel_size:
            return
        if self._trainer.model.training:
            captured_tensors["support"] = sampling_mask
        self._gradients.append((inputs, captured_tensors, _get_loss_scale(self._trainer)))
        for name, tensor in zip(updates.OUTPUTS, (logps, entropies), strict=True):
            if tensor.requires_grad:
                tensor.register_hook(
                    lambda grad, name=name: captured_tensors.__setitem__(name, grad)
                )

    def pop_gradients(self) -> list[dict[str, Any]]:
        """Return the loss gradients of the update.

        It completes the rollouts, so call it before `pop_rollouts`.
        """
        passes, self._gradients, rows = self._gradients, [], []
        support_count = 0
        for inputs, captured_tensors, scale in passes:
            support = captured_tensors.pop("support", None)
            support_count += 0 if support is None else int((support >= 0).sum())
            tensors = {
                name: value for name, value in inputs.items() if _is_per_rollout(name, value)
            }
            arrays = {
                name: to_numpy(v)
                for name, v in (tensors | captured_tensors).items()
                if v is not None
            }
            # The gradients of the data-parallel ranks are averaged.
            scale *= self._trainer.accelerator.num_processes // self._tensor_parallel_size
            for row in range(len(arrays["advantages"])):
                row_arrays = {name: values[row] for name, values in arrays.items()}
                if not (size := int(row_arrays["completion_mask"].sum())):
                    continue
                for rollout in self._rollouts_by_key.pop(key := _compute_row_key(row_arrays), ()):
                    rollout.setdefault("logp_old", row_arrays["logp_old"][:size])
                    rollout.setdefault("entropy", row_arrays["entropy_old"][:size])
                if gradients := {
                    n: row_arrays[n][:size] / scale for n in updates.OUTPUTS if n in row_arrays
                }:
                    if support is not None:
                        kept_size = size if support_count <= _MAX_SUPPORT_IDS else 0
                        gradients |= _encode_support(support[row, :kept_size])
                    rows.append({"key": key, **gradients})
        return rows

    def pop_rollouts(self, training: bool) -> list[dict[str, Any]]:
        """Return the collected rollouts.

        A batch that serves several steps is recorded under the first.
        """
        rollouts = super().pop_rollouts(training)
        self._rollouts_by_key.clear()
        with self._guard_errors("its importance weights"):
            self._add_importance_weights(rollouts)
        return rollouts

    def _begin_batch(self, original: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Copy the row of each group first, since TRL and reward functions modify `inputs`."""
        inputs, origins = split_origins(inputs)
        self._generation.reset_batch()
        self._rows_by_group = rows = {}
        with self._guard_errors("its dataset rows"):
            group_indices = self._list_group_indices(len(inputs))
            for group_index, row, origin in zip(group_indices, inputs, origins, strict=True):
                if group_index not in rows:
                    rows[group_index] = self._row_tracker.build_row_fields(row, origin)
        return original(inputs, *args, **kwargs)

    def _time_rewards(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        start_time = time.perf_counter()
        rewards = original(*args, **kwargs)
        self._reward_seconds = time.perf_counter() - start_time
        return rewards

    def _list_group_indices(self, rollout_count: int) -> list[int]:
        """Return the group of each rollout of this process. A group may span processes."""
        trainer, size = self._trainer, self._trainer.num_generations
        size = size if trainer.model.training else getattr(trainer, "num_generations_eval", size)
        first = trainer.accelerator.process_index * rollout_count
        return [(first + index) // size for index in range(rollout_count)]

    def _add_importance_weights(self, rollouts: list[dict[str, Any]]) -> None:
        trainer = self._trainer
        has_bounds = hasattr(trainer, "vllm_importance_sampling_clip_max")
        if not (has_bounds and trainer.use_vllm and trainer.vllm_importance_sampling_correction):
            return
        for rollout in rollouts:
            if {
                "logp_old",
                "logp_sampler",
            } <= rollout.keys() and "importance_weight" not in rollout:
                difference = np.ma.filled(rollout["logp_old"] - rollout["logp_sampler"], 0)
                rollout["importance_weight"] = compute_importance_weights(
                    np.where(rollout["trained"], difference, 0),
                    trainer.vllm_importance_sampling_mode,
                    trainer,
                )

    def _drop_token_fields(self, rollout: dict[str, Any]) -> None:
        roles = rollout.get("roles")
        self.warning = UNALIGNED
        rollout["length"] = roles.count(GENERATED) if roles else len(rollout["token_ids"])
        for name in _TOKEN_FIELDS:
            rollout.pop(name, None)

    def _get_stop_ids(self) -> set[int]:
        """Return the stop token ids.

        A chat model's end-of-turn token may differ from the tokenizer's EOS.
        """
        trainer, tokenizer = self._trainer, self._tokenizer
        generation = getattr(trainer, "generation_config", None)
        ids = (
            *(getattr(trainer, "eos_token_ids", None), getattr(generation, "eos_token_id", None)),
            *(tokenizer.eos_token_id, tokenizer.pad_token_id),
        )
        return {
            int(token)
            for candidates in ids
            if candidates is not None
            for token in np.ravel(candidates)
        }


def _get_loss_scale(trainer: Any) -> float:
    """Return the factor of the loss in fp16 training. DeepSpeed keeps it in its own optimizer."""
    if getattr(trainer, "is_deepspeed_enabled", False):
        return float(getattr(trainer.model_wrapped.optimizer, "loss_scale", 1.0))
    scaler = getattr(trainer.accelerator, "scaler", None)
    return scaler.get_scale() if scaler else 1.0


def _encode_support(support: Any) -> dict[str, np.ndarray]:
    """`support` has the candidate ids of each position, padded with -1."""
    columns = ((support >= 0).sum(1), support[support >= 0])
    return {n: to_numpy(c).astype(np.int32) for n, c in zip(updates.SUPPORT, columns, strict=True)}


def _is_per_rollout(name: str, value: Any) -> bool:
    """Return whether the batch entry `name` has a row for each rollout.

    Images do not, and are large.
    """
    is_text_field = (
        name.startswith(("prompt_", "completion_", "tool_", "advantages", _WEIGHTS_KEY))
        or "logps" in name
    )
    return is_text_field and getattr(value, "ndim", 0) > 0


def _is_aligned(row_arrays: dict[str, np.ndarray], ids: np.ndarray) -> bool:
    padded_ids = row_arrays["completion_ids"]
    same_width = all(
        row_arrays[name].shape == padded_ids.shape
        for name in _LOGPROB_KEYS.values()
        if name in row_arrays
    )
    return same_width and np.array_equal(padded_ids[: len(ids)], ids)


def _compute_row_key(row_arrays: dict[str, np.ndarray]) -> str:
    prompt, tokens = (
        row_arrays[f"{p}_ids"][row_arrays[f"{p}_mask"] > 0] for p in ("prompt", "completion")
    )
    return updates.compute_rollout_key(prompt, tokens, row_arrays["advantages"])


def _find_rloo_logprobs(scores: list[Any], batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Find per-token policy and reference log-probabilities in `scores`; RLOO keeps only sums."""
    arrays, mask = [to_numpy(score) for score in scores], batch["completion_mask"]
    for first in range(len(arrays)):
        sums = (arrays[first] * mask).sum(1) if arrays[first].shape == mask.shape else np.nan
        if np.allclose(sums, batch["old_logps"], rtol=2e-2):
            names = (_LOGPROB_KEYS["logp_old"], _LOGPROB_KEYS["logp_ref"])
            return dict(zip(names, arrays[first:], strict=False))
    return {}
