"""The dataset rows that verl has dispatched to its agent loops."""

import json
from typing import Any

from rollscope.field_parser import MAX_INTEGER
from rollscope.hooks.hook_config import HookConfig
from rollscope.verl.agent_loop import get_failure_path

FAILURE_REASON = "rollout_failure"
"""The `drop_reason` of an episode that raised, and of a group that verl evicts because one did."""

_DERIVED_COLUMNS = ("uid", "raw_prompt", "index", "tools_kwargs", "interaction_kwargs")
"""verl adds these to each row."""


class DispatchedPrompts:
    """Rows are read at dispatch, since a trajectory mixes them with the agent loop's outputs."""

    def __init__(self, config: Any, hook_config: HookConfig) -> None:
        self._prompt_key = config.data.get("prompt_key", "prompt")
        rollout = config.actor_rollout_ref.rollout
        self._group_sizes = {"train": rollout.n, "val": rollout.val_kwargs.n}
        self._hook_config = hook_config
        self._rows: dict[str, dict[str, Any]] = {}

    def add_batch(self, batch: Any) -> None:
        """Keep the rows of the TensorDict `batch`, whose dataset columns are NonTensorStacks."""
        columns = {
            name: [column[index].data for index in range(len(batch))]
            for name, column in batch.items()
            if type(column).__name__ == "NonTensorStack"
        }
        for index, uid in enumerate(columns["uid"]):
            self._rows[uid] = {name: values[index] for name, values in columns.items()}

    def attach_rows(self, rollouts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return `rollouts` with their dataset rows, and release those rows."""
        uids = {rollout["group_id"] for rollout in rollouts} & self._rows.keys()
        fields = {uid: self._convert_row(self._rows.pop(uid)) for uid in uids}
        return [fields.get(rollout["group_id"], {}) | rollout for rollout in rollouts]

    def list_failed_rollouts(
        self, uid: str, partition: str, episode_keys: set[str]
    ) -> list[dict[str, Any]]:
        """Return a rollout for each episode of the failed group `uid` not among `episode_keys`."""
        rollouts = []
        group_size = self._rows.get(uid, {}).get("__rollout_n__", self._group_sizes[partition])
        for key in (f"{uid}_{index}" for index in range(int(group_size))):
            if key in episode_keys:
                continue
            rollout: dict[str, Any] = {
                "group_id": uid,
                "response": "",
                "drop_reason": FAILURE_REASON,
            }
            if (path := get_failure_path(self._hook_config, key)).exists():
                trace = json.loads(path.read_text())
                path.unlink()
                rollout |= {n: trace.get(n) for n in ("finish_reason", "generation_seconds")}
                rollout["turns"] = [
                    {name: turn[name] for name in ("seconds", "tool_calls")}
                    for turn in trace["turns"]
                ]
            else:
                rollout["reward_error"] = "verl raised after the agent loop returned. See its log."
            rollouts.append(rollout)
        return rollouts

    def _convert_row(self, row: dict[str, Any]) -> dict[str, Any]:
        prompt = row.get(self._prompt_key, row.get("raw_prompt"))
        excluded = (*_DERIVED_COLUMNS, self._prompt_key)
        metadata = {name: value for name, value in row.items() if name not in excluded}
        if metadata.get("extra_info") == {}:  # It replaces a missing value.
            del metadata["extra_info"]
        index = (metadata.get("extra_info") or {}).get("index")
        return {
            "prompt": prompt,
            "prompt_columns": {self._prompt_key: prompt},
            "metadata": metadata,
            "row_index": index if isinstance(index, int) and abs(index) <= MAX_INTEGER else None,
        }
