"""verl's trajectories, read from its TransferQueue, as rollouts for the `Recorder`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import transfer_queue  # pyright: ignore[reportMissingImports]

from rollscope import episodes
from rollscope.hooks.tensors import to_numpy
from rollscope.records import GENERATED, OBSERVATION
from rollscope.token_text import TokenDecoder
from rollscope.verl.agent_loop import TRACE_FIELD

_TOKEN_FIELDS = {
    "logp_sampler": "rollout_log_probs",
    "logp_old": "old_log_probs",
    "logp_ref": "ref_log_prob",
    "entropy": "entropy",
    "value": "values",
    "advantage": "advantages",
}
_FIELDS = [
    *("prompts", "responses", "response_mask", "loss_mask", "rollout_is_weights"),
    *("rm_scores", "extra_fields", "reward_model", "metrics"),
    *_TOKEN_FIELDS.values(),
]

Output = dict[str, Any]
"""One output of an agent loop, by field. An episode may have several."""


class TrajectoryReader:
    def __init__(self, trainer: Any) -> None:
        self._tokenizer, self._decoder = trainer.tokenizer, TokenDecoder(trainer.tokenizer)
        self._max_response_length = trainer.config.actor_rollout_ref.rollout.response_length
        correction = trainer.config.algorithm.get("rollout_correction") or {}
        # In bypass mode old_log_probs is a copy of the sampler's, so the trainer's is not measured.
        unmeasured_fields = {"old_log_probs"} if correction.get("bypass_mode") else set()
        self._fields = [name for name in _FIELDS if name not in unmeasured_fields]
        self._rejects_tokens = bool(correction.get("rollout_rs"))

    def read_rollouts(
        self,
        tags: Mapping[str, Any],
        partition: str,
        drop_reason: str | None = None,
        dequeued_at: float | None = None,
    ) -> list[dict[str, Any]]:
        """Return a rollout for each episode in `tags`, which is keyed by UID_SAMPLE_OUTPUT.

        `dequeued_at` is the Unix time at which they left the queue, for `queue_seconds`.
        """
        keys = [key for key, tag in tags.items() if not tag.get("is_padding")]
        if not keys:
            return []
        data = transfer_queue.kv_batch_get(
            keys=keys, partition_id=partition, select_fields=self._fields
        )
        columns = {name: _split_rows(data[name]) for name in self._fields if name in data.keys()}  # noqa: SIM118
        outputs_by_episode: defaultdict[str, dict[int, Output]] = defaultdict(dict)
        for index, key in enumerate(keys):
            episode_key, _, number = key.rpartition("_")
            row = {name: values[index] for name, values in columns.items()}
            outputs_by_episode[episode_key][int(number)] = row | {"tag": tags[key]}
        prompts: dict[bytes, str] = {}
        rollouts = []
        for key, numbered_outputs in sorted(outputs_by_episode.items()):
            outputs = [numbered_outputs[number] for number in sorted(numbered_outputs)]
            if (prompt := outputs[0]["prompts"].tobytes()) not in prompts:
                prompts[prompt] = self._tokenizer.decode(outputs[0]["prompts"].tolist())
            group_fields = {"group_id": key.split("_")[0], "prompt": prompts[prompt]}
            filter_fields = {"kept": not drop_reason, "drop_reason": drop_reason}
            rollout = self._build_rollout(outputs) | _get_times(outputs, dequeued_at)
            rollouts.append(rollout | group_fields | filter_fields)
        return rollouts

    def _build_rollout(self, outputs: list[Output]) -> dict[str, Any]:
        """The last of `outputs` has the episode's reward."""
        last, token_lists = outputs[-1], [self._get_token_lists(output) for output in outputs]
        trace, ids = _get_trace(last), last["responses"]
        components = (last.get("extra_fields") or {}).get("reward_extra_info") or {}
        is_truncated = (
            len(ids) >= self._max_response_length and ids[-1] != self._tokenizer.eos_token_id
        )
        versions = [v for o in outputs if (v := o["tag"].get("min_global_steps")) is not None]
        rollout: dict[str, Any] = {
            name: np.concatenate([lists[name] for lists in token_lists])
            for name in token_lists[0]
            if all(name in lists for lists in token_lists)
        }
        rollout |= {
            "prompt_token_ids": outputs[0]["prompts"],
            "tokens": self._decoder.decode_tokens(rollout["token_ids"]),
            "reward": last["rm_scores"].sum() if "rm_scores" in last else None,
            "components": {
                name: value
                for name, value in components.items()
                if name != "score" and isinstance(value, int | float | np.number | np.bool_)
            },
            "answer": (last.get("reward_model") or {}).get("ground_truth"),
            "finish_reason": trace.get("finish_reason") or ("length" if is_truncated else "stop"),
            "policy_version": min(versions, default=None),
        }
        is_observation = rollout.pop("is_observation")
        rollout["response"] = self._decode_text(rollout["token_ids"][~is_observation])
        if not (len(outputs) > 1 or trace.get("is_episode") or is_observation.any()):
            return rollout
        return rollout | {"roles": _list_roles(is_observation), "turns": self._list_turns(outputs)}

    def _get_token_lists(self, output: Output) -> dict[str, np.ndarray]:
        ids, trained = output["responses"], _get_loss_mask(output)
        lists = {"token_ids": ids, "trained": trained, "is_observation": _mask_observations(output)}
        for field, name in _TOKEN_FIELDS.items():
            if len(output.get(name, ())) == len(ids):
                lists[field] = output[name]
        # The correction is applied with the advantages, and only if it has both log-probabilities.
        is_corrected = {"advantage", "logp_old", "logp_sampler"} <= lists.keys()
        if is_corrected and (self._rejects_tokens or "rollout_is_weights" in output):
            weights = output.get("rollout_is_weights", 1.0)
            lists["importance_weight"] = np.where(output["response_mask"] > 0, weights, 0.0)
        return lists

    def _list_turns(self, outputs: list[Output]) -> list[dict[str, Any]]:
        turns: list[dict[str, Any]] = []
        for index, output in enumerate(outputs):
            ids, is_observation = output["responses"], _mask_observations(output)
            if index and turns and not turns[-1]["observation"]:
                previous, action = outputs[index - 1], turns[-1]["action"].strip()
                turns[-1]["observation"] = self._decode_added_context(previous, output, action)
            traced_turns = _get_trace(output).get("turns") if len(outputs) == 1 else None
            if not traced_turns:
                counts = episodes.count_turn_tokens(_list_roles(is_observation))
                traced_turns = [{"offset": int(n)} for n in np.cumsum([0, *counts])[:-1]]
            starts = [0, *(min(turn["offset"], len(ids)) for turn in traced_turns[1:])]
            for turn, start, end in zip(traced_turns, starts, [*starts[1:], len(ids)], strict=True):
                turn_ids, mask = ids[start:end], is_observation[start:end]
                fields: dict[str, Any] = {
                    name: value for name, value in turn.items() if name != "offset"
                }
                fields |= _split_reasoning(self._decode_text(turn_ids[~mask]))
                # Results that exceed the response length never reach the model.
                is_observed = mask.any() or turn.get("tool_calls")
                observation = self._decode_text(turn_ids[mask]) if is_observed else None
                turns.append(fields | {"observation": observation, "token_count": end - start})
        return turns

    def _decode_added_context(self, previous: Output, output: Output, action: str) -> str | None:
        """Return what the prompt of `output` adds to the `previous` sequence.

        If it renders the conversation differently, the previous action is found by its text.
        """
        sequence = np.concatenate([previous["prompts"], previous["responses"]])
        prompt = output["prompts"]
        size = min(len(sequence), len(prompt))
        differences = np.flatnonzero(sequence[:size] != prompt[:size])
        if not len(differences):
            return self._decode_text(prompt[size:]) or None
        text = self._decode_text(prompt[differences[0] :])
        return (text.partition(action)[2] if action and action in text else text) or None

    def _decode_text(self, ids: np.ndarray) -> str:
        return self._tokenizer.decode(ids.tolist(), skip_special_tokens=True)


def _get_trace(output: Output) -> dict[str, Any]:
    return (output.get("extra_fields") or {}).get(TRACE_FIELD) or {}


def _get_times(outputs: list[Output], dequeued_at: float | None) -> dict[str, float | None]:
    """An agent loop's timings may be cumulative over its outputs, so only a lone one is used."""
    trace, metrics = _get_trace(outputs[-1]), outputs[-1].get("metrics") or {}
    times = {
        "generation_seconds": trace.get("generation_seconds"),
        "tool_seconds": metrics.get("tool_calls") if len(outputs) == 1 else None,
        "reward_seconds": metrics.get("compute_score"),
    }
    if dequeued_at is not None and "finished_at" in trace:
        times["queue_seconds"] = max(dequeued_at - trace["finished_at"], 0.0)
    return times


def _get_loss_mask(output: Output) -> np.ndarray:
    """Return the mask before rollout correction, which removes tokens from `response_mask`."""
    return output.get("loss_mask", output["response_mask"]) > 0


def _mask_observations(output: Output) -> np.ndarray:
    """An agent loop may also mask generated tokens, but these have a log-probability."""
    is_masked, log_probs = ~_get_loss_mask(output), output.get("rollout_log_probs", ())
    return is_masked & (log_probs == 0) if len(log_probs) == len(is_masked) else is_masked


def _split_reasoning(text: str) -> dict[str, str | None]:
    """A chat template may open the reasoning in the prompt, so only its closing tag is required."""
    reasoning, tag, action = text.partition("</think>")
    if not tag:
        return {"action": text}
    return {
        "reasoning": reasoning.strip().removeprefix("<think>").strip() or None,
        "action": action,
    }


def _list_roles(is_observation: np.ndarray) -> list[str]:
    return [OBSERVATION if flag else GENERATED for flag in is_observation.tolist()]


def _split_rows(column: Any) -> Sequence[Any]:
    if not hasattr(column, "is_nested"):
        return column.tolist() if hasattr(column, "tolist") else list(column)
    return [to_numpy(row) for row in column.unbind()]
