"""Conversion of one process's shard of a classic PPO step into rollouts for the `Recorder`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollscope.hooks.tensors import to_numpy
from rollscope.records import GENERATED, PADDING
from rollscope.token_text import TokenDecoder

_SETTINGS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_length", "min_new_tokens"),
    *("max_new_tokens", "no_repeat_ngram_size", "repetition_penalty", "num_beams"),
    *("eos_token_id", "pad_token_id"),
)
_UNALIGNED = (
    "Some responses are not aligned with the trainer's log-probabilities, so they are "
    "recorded as text, with their rewards."
)


class GenerationSettings:
    """The generation settings common to all calls in a step, including the model's defaults."""

    def __init__(self) -> None:
        self._common: dict[str, Any] = {}
        self._is_open = False

    def record_call(self, defaults: Any, arguments: Mapping[str, Any]) -> None:
        config = arguments.get("generation_config") or defaults
        effective_settings = {
            name: arguments.get(name, getattr(config, name, None)) for name in _SETTINGS
        }
        effective_settings = {
            name: np.asarray(value).tolist() for name, value in effective_settings.items()
        }
        if self._is_open:
            effective_settings = {
                name: value
                for name, value in self._common.items()
                if effective_settings[name] == value
            }
        self._common, self._is_open = effective_settings, True

    def pop_settings(self) -> dict[str, Any]:
        """Return the settings. They also apply to a following step that generates nothing."""
        self._is_open = False
        return self._common


class PpoBatchCollector:
    """After `begin_step`, each listener receives a method's result, followed by its arguments."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._decoder = tokenizer, TokenDecoder(tokenizer)
        self._generation: Mapping[str, Any] = {}
        self.warning: str | None = None
        self._reset_state()

    def _reset_state(self) -> None:
        self.passes: list[Any] = []
        self._samples: list[tuple[Any, Any, float]] = []
        self._inputs: Mapping[str, Any] = {}
        self._rewards = self._advantages = None
        self._minibatches: list[tuple[Any, Any, Any]] = []

    def begin_step(
        self, generation: Any, queries: Any, responses: Any, scores: Any, *_: Any, **__: Any
    ) -> None:
        self._reset_state()
        self._generation = generation
        self._samples = list(zip(queries, responses, map(float, scores), strict=True))

    def on_logprobs(
        self, result: Any, model: Any, queries: Any, responses: Any, inputs: Any, **_: Any
    ) -> None:
        logps, _logits, values, mask = result
        self.passes.append((logps, values, mask))
        self._inputs = inputs

    def on_rewards(self, result: Any) -> None:
        self._rewards = result[0]

    def on_advantages(self, result: Any) -> None:
        self._advantages = result[1]

    def on_loss(self, result: Any, logps: Any, values: Any, rewards: Any, *_: Any) -> None:
        """Before TRL 0.5, the loss computes the advantages, and whitens them in each minibatch."""
        row_count = sum(len(minibatch[0]) for minibatch in self._minibatches)
        if self._advantages is None and row_count < len(self._samples):
            self._minibatches.append((logps, rewards, result[2]["policy/advantages"]))

    def pop_rollouts(self) -> list[dict[str, Any]]:
        try:
            columns = self._collect_columns()
            return [self._build_rollout(columns, row) for row in range(len(self._samples))]
        finally:
            self._reset_state()

    def _collect_columns(self) -> dict[str, Any]:
        """Return the batch's arrays.

        Column t of a metric belongs to the token in column t + 1 of `ids`.
        """
        if not self.passes:
            return {}
        side = "decoder_" if "decoder_input_ids" in self._inputs else ""
        tensors = dict(zip(("logp_old", "value", "trained"), self.passes[0], strict=True)) | {
            "logp_ref": self.passes[1][0] if self.passes[1:] else None,
            "advantage": self._advantages,
            "ids": self._inputs[f"{side}input_ids"],
            "attended": self._inputs[f"{side}attention_mask"],
        }
        columns: dict[str, Any] = {n: to_numpy(t) for n, t in tensors.items() if t is not None}
        if self._minibatches:
            columns["advantage"] = self._unshuffle_advantages(columns["logp_old"])
        return columns

    def _unshuffle_advantages(self, logps: np.ndarray) -> list[np.ndarray | None]:
        """Return the first epoch's advantages in batch order.

        Rows with equal keys are identical for the loss.
        """
        advantages_by_key = defaultdict(list)
        for minibatch in self._minibatches:
            for logp, reward, advantage in zip(*map(to_numpy, minibatch), strict=True):
                advantages_by_key[logp.tobytes(), reward.tobytes()].append(advantage)
        keys = zip(logps, to_numpy(self._rewards), strict=True)
        candidates = (advantages_by_key[logp.tobytes(), reward.tobytes()] for logp, reward in keys)
        return [advantages.pop() if advantages else None for advantages in candidates]

    def _build_rollout(self, columns: dict[str, Any], row: int) -> dict[str, Any]:
        query, response, score = self._samples[row]
        query, ids = to_numpy(query), to_numpy(response)
        rollout = {
            "prompt": self._tokenizer.decode(query.tolist()),
            "prompt_token_ids": query,
            "response": self._tokenizer.decode(ids.tolist(), skip_special_tokens=True),
            "reward": score,
            "length": len(ids),
        }
        if not columns:
            return rollout
        row_arrays = {
            name: values[row] for name, values in columns.items() if values[row] is not None
        }
        padded_ids = row_arrays.pop("ids")
        attended_positions = np.flatnonzero(row_arrays.pop("attended"))
        positions = attended_positions[len(attended_positions) - len(ids) :]
        if "decoder_input_ids" in self._inputs:  # Nothing predicts the decoder's start token.
            positions, ids = positions[1:], ids[1:]
        is_fully_covered = row_arrays["trained"][positions - 1].sum() == row_arrays["trained"].sum()
        if not (
            is_fully_covered and positions.all() and np.array_equal(padded_ids[positions], ids)
        ):
            self.warning = _UNALIGNED
            return rollout
        rollout |= {name: values[positions - 1] for name, values in row_arrays.items()}
        return rollout | {
            "token_ids": ids,
            "tokens": self._decoder.decode_tokens(ids),
            **self._describe_finish(ids),
        }

    def _describe_finish(self, ids: np.ndarray) -> dict[str, Any]:
        """Return the finish reason and roles of `ids`.

        `generate` pads a finished row until all have finished.
        """
        if not {"eos_token_id", "pad_token_id"} <= self._generation.keys():
            return {}
        stops, pad = np.ravel(self._generation["eos_token_id"]), self._generation["pad_token_id"]
        if not len(ends := np.flatnonzero(np.isin(ids, stops))):
            return {"finish_reason": "length"}
        size = int(ends[0]) + 1
        # The script appended tokens.
        if (ids[size:] != (stops[0] if pad is None else pad)).any():
            return {}
        roles = [GENERATED] * size + [PADDING] * (len(ids) - size)
        return {"finish_reason": "stop", "roles": roles}
