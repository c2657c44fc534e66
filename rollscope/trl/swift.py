"""Conversion of one process's shard of an ms-swift GRPO batch, whose types differ from TRL's."""

from typing import Any, ClassVar

import numpy as np

from rollscope.hooks.function_wrapper import wrap_attribute
from rollscope.hooks.tensors import to_numpy
from rollscope.records import GENERATED, OBSERVATION
from rollscope.rollout_parser import get_reference_answer
from rollscope.token_text import TokenDecoder
from rollscope.trl.collector import BatchCollector, ErrorGuard, build_reward_fields
from rollscope.trl.source_rows import RowTracker, split_origins

_TOKEN_FIELDS = {
    "logp_sampler": "rollout_per_token_logps",
    "logp_old": "old_per_token_logps",
    "logp_ref": "ref_per_token_logps",
    "advantage": "advantages",
}
_UNALIGNED = (
    "ms-swift's log-probabilities cannot be reliably aligned with its tokens, as with "
    "padding_free or sequence parallelism, so rollouts are recorded as text, with their "
    "rewards and advantages."
)
_ROW_ATTRIBUTE = "_rollscope_row_fields"
_NO_DROPS = "With several processes, the groups that dynamic sampling drops are not recorded."


class SwiftBatchCollector(BatchCollector):
    PHASES: ClassVar = {
        "_generate_and_score_completions": "generate",
        "_compute_rewards_per_func": "reward",
    }

    def __init__(self, trainer: Any, guard_errors: ErrorGuard) -> None:
        super().__init__(trainer, guard_errors)
        self._tokenizer = trainer.template.tokenizer
        self._decoder = TokenDecoder(self._tokenizer)
        self._row_tracker = RowTracker(trainer, "messages")
        self._rounds: list[tuple[Any, Any]] = []
        self._batch_count = 0

    def get_listeners(self) -> dict[str, Any]:
        return {
            "_compute_rewards_per_func": self.on_rewards,
            "_postprocess_batch": self.on_advantages,
        }

    def attach_to_trainer(self) -> None:
        if hasattr(self._trainer, "to_samples"):
            self._row_tracker.attach_to_loaders()
            wrap_attribute(self._trainer, "to_samples", self._copy_rows)

    def on_rewards(self, rewards: Any, samples: Any) -> None:
        """Store one sampling round. With dynamic sampling, a batch has several."""
        self._rounds.append((samples, rewards))

    def on_advantages(self, _: None, samples: Any, micro_batches: Any) -> None:
        trainer, rounds, self._rounds = self._trainer, self._rounds, []
        self._batch_count += 1
        rollouts = self._build_rollouts(samples, trainer._rewards_per_func, f"{self._batch_count}")
        self._finished_rollouts[trainer.model.training] += rollouts
        rows = self._split_rows(micro_batches)
        for index, (sample, rollout) in enumerate(zip(samples, rollouts, strict=True)):
            tokens = (
                self._build_token_fields(sample, rows[index]) if len(rows) == len(samples) else None
            )
            rollout |= tokens or {"advantage": float(sample.advantages)}
            self.warning = self.warning if tokens else _UNALIGNED
        if trainer.dynamic_sample and trainer.model.training:
            self._add_dropped(samples, rollouts, rounds)

    def _copy_rows(self, original: Any, rows: Any) -> Any:
        """Attach each row to its sample, with which it is then copied and sent to other ranks."""
        rows, origins = split_origins(rows)
        samples = original(rows)
        with self._guard_errors("its dataset rows"):
            for sample, row, origin in zip(samples, rows, origins, strict=True):
                if sample is not row:
                    setattr(sample, _ROW_ATTRIBUTE, self._row_tracker.build_row_fields(row, origin))
        return samples

    def _add_dropped(self, samples: Any, kept: list[dict[str, Any]], rounds: Any) -> None:
        # A sample may have moved to another process.
        if self._trainer.accelerator.num_processes > 1:
            self.warning = self.warning or _NO_DROPS
            return
        trained = set(map(id, samples))
        for rollout in kept:
            rollout["kept"] = True
        for round_index, (round_samples, rewards) in enumerate(rounds):
            rollouts = self._build_rollouts(
                round_samples, rewards, f"{self._batch_count}-{round_index}"
            )
            for sample, rollout in zip(round_samples, rollouts, strict=True):
                if id(sample) not in trained:
                    group = {r["reward"] for r in rollouts if r["group_id"] == rollout["group_id"]}
                    reason = "zero_variance" if len(group) == 1 else "surplus"
                    self._finished_rollouts[True].append(rollout | {"drop_reason": reason})

    def _build_rollouts(self, samples: Any, rewards: Any, name: str) -> list[dict[str, Any]]:
        """Return the text fields of `samples`.

        `rewards` has a row for the samples of all processes.
        """
        trainer, table, accelerator = self._trainer, to_numpy(rewards), self._trainer.accelerator
        shards = np.array_split(np.arange(len(table)), accelerator.num_processes)
        size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        weights, rollouts = to_numpy(trainer.reward_weights), []
        for row, sample in zip(shards[accelerator.process_index], samples, strict=True):
            group = sample.prompt_id if trainer.dynamic_num_samples else row // size
            rollout = {
                "group_id": f"{name}-{group}",
                **getattr(sample, _ROW_ATTRIBUTE, {}),
                "prompt": sample.messages[:-1],
                "response": self._decode_content(sample.messages[-1]["content"]),
                "answer": get_reference_answer(sample.extra),
                "finish_reason": sample.finish_reason,
                "length": sum(np.size(turn) for turn in sample.response_token_ids) or None,
                **build_reward_fields(table[row], weights, trainer.reward_func_names),
            }
            rollouts.append(rollout)
        return rollouts

    def _decode_content(self, content: Any) -> str:
        if isinstance(content, str):
            return content
        ids = content["token_ids"] if isinstance(content, dict) else content
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def _split_rows(self, micro_batches: Any) -> list[dict[str, np.ndarray]]:
        """Return each row's arrays. A metric's columns belong to the last columns of `ids`."""
        template, rows = self._trainer.template, []
        if template.padding_free or template.sequence_parallel_size > 1:
            return []
        for micro_batch in micro_batches:
            batch = micro_batch["grpo_batch"]
            tensors = {field: getattr(batch, name) for field, name in _TOKEN_FIELDS.items()}
            tensors["trained"] = batch.completion_mask
            tensors["ids"] = micro_batch["model_inputs"]["input_ids"][:, -batch.logits_to_keep :]
            shape = tensors["ids"].shape
            arrays = {
                n: to_numpy(t) for n, t in tensors.items() if t is not None and t.shape == shape
            }
            rows += [{n: values[row] for n, values in arrays.items()} for row in range(shape[0])]
        return rows

    def _build_token_fields(self, sample: Any, row: dict[str, np.ndarray]) -> dict[str, Any] | None:
        """Return the token fields of `sample`, or None unless `row` has exactly its tokens."""
        encoded = np.array(sample.encoded["input_ids"])
        label_positions = np.flatnonzero(np.array(sample.encoded["labels"]) != -100)
        positions = np.flatnonzero(row.get("trained", []))
        if not len(positions) or not np.array_equal(
            row["ids"][positions], encoded[label_positions]
        ):
            return None
        response_arrays = {
            name: values[positions[0] : positions[-1] + 1] for name, values in row.items()
        }
        ids, is_generated = response_arrays.pop("ids"), response_arrays["trained"] > 0
        return response_arrays | {
            "prompt_token_ids": encoded[: label_positions[0]],
            "token_ids": ids,
            "tokens": self._decoder.decode_tokens(ids),
            "roles": [GENERATED if flag else OBSERVATION for flag in is_generated],
            "trained": is_generated & (not (self._trainer.overlong_filter and sample.is_truncated)),
        }
