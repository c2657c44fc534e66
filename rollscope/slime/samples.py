"""slime's `Sample`s, as rollouts for the `Recorder`."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from rollscope.dataset_rows import format_slice, get_slice
from rollscope.episodes import TurnFields, detect_error, split_tokens
from rollscope.hooks.validation_sets import assign_set_slices
from rollscope.records import GENERATED, OBSERVATION
from rollscope.slime.source_rows import RowIndex
from rollscope.token_text import TokenDecoder

_FINISH_REASONS = {"completed": "stop", "truncated": "length", "failed": "environment_error"}
"""An aborted or pending sample has not finished."""
_TOKEN_FIELDS = ("token_ids", "tokens", "roles", "trained", "logp_sampler")
_UNALIGNED = (
    "Some samples' tokens, masks and log-probabilities differ in length, so they are recorded as "
    "text, with their rewards."
)


class SampleConverter:
    def __init__(self, args: Any, rows: RowIndex, slice_by: str | None) -> None:
        self._args, self._rows, self._slice_by = args, rows, slice_by
        self._texts: TokenDecoder | None = None
        self._episode_slices: set[str | None] = set()
        """The slices in which a rollout has had an observation, so that tools are available."""
        self.warning: str | None = None

    def set_tokenizer(self, tokenizer: Any) -> None:
        self._texts = TokenDecoder(tokenizer)

    def convert_step(
        self, kept: Any, generated_groups: list[Any], rejected: Mapping[int, str | None]
    ) -> list[dict[str, Any]]:
        """Convert a step's samples.

        `generated_groups` are all finished groups, and `rejected` maps a group's id() to the
        filter's reason.
        """
        samples, kept_flag = list(_flatten_samples(kept)), bool(generated_groups) or None
        rollouts = [rollout | {"kept": kept_flag} for rollout in self._convert_training(samples)]
        trained = set(map(_get_sample_id, samples))
        for group in generated_groups:
            if trained.isdisjoint(map(_get_sample_id, _flatten_samples(group))):
                reason = "filter" if id(group) in rejected else "surplus"
                if (rejected.get(id(group)) or "").startswith("zero_std"):
                    reason = "zero_variance"
                dropped = self._convert_training(list(_flatten_samples(group)))
                rollouts += [rollout | {"drop_reason": reason} for rollout in dropped]
        return self._select_episodes(rollouts)

    def convert_evaluation(self, data: Mapping[str, Any]) -> list[dict[str, Any]]:
        sets = {
            name: self._select_episodes(
                self._convert_samples(dataset["samples"], dataset["rewards"])
            )
            for name, dataset in data.items()
            if dataset.get("samples")
        }
        for rollouts in sets.values():
            for rollout in rollouts:
                del rollout["group_id"]
        return assign_set_slices(sets, self._slice_by)

    def _convert_training(self, samples: list[Any]) -> list[dict[str, Any]]:
        rewards = [None if s.reward is None else s.get_reward_value(self._args) for s in samples]
        return self._convert_samples(samples, rewards)

    def _convert_samples(self, samples: list[Any], rewards: list[Any]) -> list[dict[str, Any]]:
        """Return one rollout for all segments of an episode, which share its id and reward."""
        episodes: dict[Any, tuple[Any, list[Any]]] = {}
        for sample, reward in zip(samples, rewards, strict=True):
            episode_id = getattr(sample, "rollout_id", None)
            key = len(episodes) if episode_id is None else (sample.group_index, episode_id, reward)
            episodes.setdefault(key, (reward, []))[1].append(sample)
        return [
            self._describe_source(segments[0]) | self._join_segments(segments) | {"reward": reward}
            for reward, segments in episodes.values()
        ]

    def _describe_source(self, sample: Any) -> dict[str, Any]:
        row_fields = self._rows.build_row_fields(sample, self._args)
        metadata = sample.metadata if isinstance(sample.metadata, Mapping) else {}
        slice_by, components = self._slice_by, sample.reward
        slice_name = get_slice(row_fields["metadata"], slice_by) or get_slice(metadata, slice_by)
        return row_fields | {
            "group_id": sample.group_index,
            "slice": slice_name
            or (None if slice_by else format_slice(metadata.get("source_name"))),
            "prompt": sample.prompt,
            "answer": sample.label,
            "components": {
                name: value
                for name, value in (components.items() if isinstance(components, dict) else ())
                if isinstance(value, Real)
            },
        }

    def _join_segments(self, segments: list[Any]) -> dict[str, Any]:
        rollout = {
            "response": "\n".join(sample.response for sample in segments),
            "finish_reason": _FINISH_REASONS.get(segments[-1].status.value),
            "length": sum(sample.response_length for sample in segments),
        }
        parts = [self._build_token_fields(sample) for sample in segments if sample.response_length]
        if not (parts and all(parts)):
            return rollout
        rollout["prompt_token_ids"] = parts[0]["prompt_token_ids"]
        for name in _TOKEN_FIELDS:
            if all(part[name] is not None for part in parts):
                rollout[name] = np.concatenate([part[name] for part in parts])
        if self._texts:
            rollout["turns"] = [turn for part in parts for turn in _build_turns(part)]
        return rollout

    def _build_token_fields(self, sample: Any) -> dict[str, Any]:
        """Return the token fields of `sample`, or none if their lengths differ."""
        size, args = sample.response_length, self._args
        mask = np.ones(size) if sample.loss_mask is None else np.array(sample.loss_mask)
        logps = None if sample.rollout_log_probs is None else np.array(sample.rollout_log_probs)
        if len(sample.tokens) < size or any(len(v) != size for v in (mask, logps) if v is not None):
            self.warning = _UNALIGNED
            return {}
        ids = np.array(sample.tokens)
        # The mask may also exclude off-policy tokens. Tool tokens have no log-probability.
        if logps is not None:
            is_observation = (mask == 0) & (logps == 0)
        else:
            masks_off_policy = getattr(args, "mask_offpolicy_in_partial_rollout", False)
            is_observation = (mask == 0) & (mask.any() and not masks_off_policy)
        texts = self._texts and np.array(self._texts.decode_tokens(ids[-size:]), object)
        return {
            "prompt_token_ids": ids[:-size],
            "token_ids": ids[-size:],
            "tokens": texts,
            "roles": np.where(is_observation, OBSERVATION, GENERATED),
            "trained": (mask > 0) & (not sample.remove_sample),
            "logp_sampler": logps,
        }

    def _select_episodes(self, rollouts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Keep the turns of agent `rollouts` in place of their response, which has tool output."""
        for rollout in rollouts:
            turns = rollout.get("turns", ())
            if len(turns) > 1 or any(turn["tool_calls"] for turn in turns):
                self._episode_slices.add(rollout["slice"])
        for rollout in rollouts:
            is_episode = "turns" in rollout and rollout["slice"] in self._episode_slices
            rollout["response" if is_episode else "turns"] = None
        return rollouts


def _build_turns(token_fields: Mapping[str, Any]) -> list[TurnFields]:
    """slime does not name tools, so each observation is the result of the environment's `step`."""
    turns = split_tokens(token_fields["roles"].tolist(), token_fields["tokens"])
    for turn in turns:
        result, turn["tool_calls"] = turn["observation"], []
        if result is not None:
            turn["tool_calls"] = [{"name": "step", "result": result, "error": detect_error(result)}]
    return turns


def _flatten_samples(nested: Any) -> Iterator[Any]:
    for item in nested:
        yield from _flatten_samples(item) if isinstance(item, list) else [item]


def _get_sample_id(sample: Any) -> int:
    return id(sample) if sample.index is None else sample.index
