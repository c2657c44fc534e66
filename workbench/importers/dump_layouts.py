"""Converters from trainer-specific rollout dump layouts to the standard fields."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rollscope import episodes
from rollscope_core.readers.rows import TableRow
from workbench.importers import dump_episodes, verifiers_traces
from workbench.importers.dump_episodes import Fields, convert_alternating_texts

ASYNCHRONOUS = "_asynchronous"
"""A field that marks the rollouts of a dump whose steps are interleaved."""
_RESULT_KEYS = {"example_id", "prompt", "completion", "reward"}
_AREAL_KEYS = {"task_id", "head_version", "completion"}


def convert_layout(fields: Fields) -> Fields:
    """Convert `fields` to the standard layout.

    An unknown or damaged record is returned unchanged.
    """
    for required_keys, convert in _LAYOUTS:
        if required_keys <= fields.keys():
            with contextlib.suppress(TypeError, ValueError, LookupError, AttributeError):
                return convert(fields)
    return fields


def align_areal_groups(rows: Iterable[TableRow], path: Path) -> Iterator[TableRow]:
    """Give each AReaL group its highest `tail_version`, after which its directory is named."""

    def get_task_id(row: TableRow) -> Any:
        return row.fields["task_id"] if row.fields.keys() >= _AREAL_KEYS else None

    directory = path.absolute().parent
    is_versioned = directory.name.isdecimal() and directory.parent.name.endswith("rollout")
    for task_id, group in itertools.groupby(rows, get_task_id):
        if task_id is None:
            yield from group
            continue
        members = list(group)
        versions = [row.fields.get("tail_version") for row in members]
        versions += [int(directory.name)] if is_versioned else []
        version = max((v for v in versions if isinstance(v, int)), default=None)
        yield from (TableRow(row[0], row.fields | {"tail_version": version}) for row in members)


def _convert_nemo_rl(fields: Fields) -> Fields:
    """Convert a NeMo-RL line: a batch of one, with alternating environment and model messages."""
    row = {name: v[0] for name, v in fields.items() if isinstance(v, list) and len(v) == 1}
    content = row["content"]
    prompt, *turns = (m["content"] if isinstance(m, dict) else m for m in content)
    turns = turns[: len(turns) - (len(turns) % 2 == 0)]  # The last may be the grader's remark.
    rollout = {"prompt": prompt, "reward": row["rewards"]}
    rollout |= convert_alternating_texts(turns if any(turns) else [])  # NeMo Gym empties them all.
    if "token_ids" not in row:
        return rollout
    if not prompt:
        rollout["prompt_id"] = _hash_prompt_tokens(row["token_ids"], row["token_loss_mask"])
    names = {"logp_sampler": "generation_logprobs", "logp_old": "prev_logprobs"}
    lists = {"token_ids": row["token_ids"], "advantage": row.get("advantages")}
    lists |= {field: row.get(source_field) for field, source_field in names.items()}
    if not any(lists["logp_old"] or ()):  # A placeholder of zeros, under force_on_policy_ratio.
        del lists["logp_old"]
    # Under dynamic sampling, `rewards` is not that of the kept batch.
    rollout |= {"reward": row.get("filtered_rewards", row["rewards"])}
    is_kept = bool(row.get("sample_loss_mask", 1))
    return rollout | {"kept": is_kept} | _slice_response_tokens(row["token_loss_mask"], lists)


def _convert_prime_rl_tokens(fields: Fields) -> Fields:
    """Convert a prime-rl token export, which has no text and no reward."""
    names = {"logp_sampler": "inference_logprobs", "logp_old": "trainer_logprobs"}
    names |= {"token_ids": "token_ids", "advantage": "advantages", "entropy": "entropy"}
    lists = {field: fields.get(source_field) for field, source_field in names.items()}
    prompt_id = _hash_prompt_tokens(fields["token_ids"], fields["loss_mask"])
    rollout = {"step": fields["step"], "prompt": "", "response": "", "prompt_id": prompt_id}
    return rollout | _slice_response_tokens(fields["loss_mask"], lists)


def _convert_verifiers(convert: Callable[[Fields], Fields], fields: Fields) -> Fields:
    return {ASYNCHRONOUS: True, "step": fields.get("step")} | convert(fields)


def _hash_prompt_tokens(token_ids: list[int], loss_mask: list[Any]) -> int:
    length = next((index for index, value in enumerate(loss_mask) if value), len(token_ids))
    return hash(tuple(token_ids[:length]))


def _slice_response_tokens(mask: list[Any], lists: Fields) -> Fields:
    """Slice `lists`, which include prompt and padding, from the first to the last trained token."""
    trained = [index for index, value in enumerate(mask) if value]
    if not trained:
        return {}
    span = slice(trained[0], trained[-1] + 1)
    rollout = {name: values[span] for name, values in lists.items() if isinstance(values, list)}
    roles = ["generated" if value else "observation" for value in mask[span]]
    return rollout | {"roles": roles, "trained": [bool(value) for value in mask[span]]}


def _convert_tinker(fields: Fields) -> Fields:
    """Convert a tinker-cookbook record, which has text only if the environment logs it."""
    logs = {name: text for step in fields["steps"] for name, text in step["logs"].items()}
    prompt, version = logs.get("prompt", logs.get("question")), fields.get("sampling_client_step")
    turns, tags = (
        [_convert_tinker_turn(step["logs"]) for step in fields["steps"]],
        fields.get("tags"),
    )
    is_episode = len(turns) > 1 or turns[0]["tool_calls"]
    return ({"turns": turns} if is_episode else {"response": turns[0]["action"]}) | {
        "step": fields["iteration"],
        "group_id": fields["group_idx"],
        "prompt": prompt or "",
        "prompt_id": None if prompt else f"{fields['iteration']}-{fields['group_idx']}",
        "slice": tags[-1] if tags else None,
        "answer": logs.get("reference", logs.get("answer")),
        "reward": fields["total_reward"],
        "length": sum(step["ac_len"] for step in fields["steps"]),
        # Iterations count from 0, so client N has the weights from after iteration N - 1.
        "policy_version": None if version is None else version - 1,
        "components": fields["steps"][-1].get("metrics") or {},
    }


def _convert_tinker_turn(logs: Fields) -> Fields:
    """A call is logged as `name(arguments)`."""
    calls, results = (
        [str(text) for name, text in logs.items() if re.fullmatch(rf"tool_{kind}_\d+", name)]
        for kind in ("call", "result")
    )
    text = str(logs.get("assistant_content", logs.get("response", "")))
    tool_calls = [
        {
            "name": call.partition("(")[0],
            "arguments": call.partition("(")[2].removesuffix(")"),
            "result": result,
            "error": result and episodes.detect_error(result),
        }
        for call, result in zip(calls, itertools.chain(results, itertools.repeat(None)))  # noqa: B905
    ]
    return {"action": "\n".join(filter(None, [text, *calls])), "tool_calls": tool_calls}


def _convert_areal(fields: Fields) -> Fields:
    """Convert an AReaL record.

    It lacks the step that trained on it, so the earliest possible is used.
    """
    texts, length = [fields["completion"]], fields["seqlen"] - fields["prompt_len"]
    if segments := [part for part in fields.get("segments") or () if part["role"] != "prompt"]:
        runs = itertools.groupby(segments, lambda part: part["role"] == "gen")
        texts = ["".join(part["text"] for part in parts) for _, parts in runs]
        texts = texts if segments[0]["role"] == "gen" else ["", *texts]
        length = sum(part["len"] for part in segments if part["role"] == "gen")
    raw_reward = fields.get("original_reward")  # If it is present, `reward` is normalized.
    return convert_alternating_texts(texts) | {
        ASYNCHRONOUS: True,
        "step": fields["tail_version"] + 1,
        "group_id": fields["task_id"],
        "prompt": fields["prompt"],
        "reward": fields["reward"] if raw_reward is None else raw_reward,
        "length": length,
        "policy_version": fields["head_version"],
    }


def _convert_trajectory(fields: Fields) -> Fields:
    """Convert an agent's episode, given as steps with an observation and an action."""
    first, *turns = (s[name] for s in fields["steps"] for name in ("observation", "action"))
    return convert_alternating_texts(turns) | {
        "step": fields.get("global_step"),
        "group_id": fields.get("uid", fields.get("traj_id")),
        "prompt": first,
        "reward": fields["episode_reward"],
    }


_LAYOUTS: tuple[tuple[set[str], Callable[[Fields], Fields]], ...] = (
    ({"content", "rewards", "idx"}, _convert_nemo_rl),
    ({"token_ids", "loss_mask", "trainer_logprobs"}, _convert_prime_rl_tokens),
    ({"group_idx", "traj_idx", "total_reward"}, _convert_tinker),
    ({"id", "traces"}, partial(_convert_verifiers, verifiers_traces.convert_episode)),
    ({"id", "nodes", "rewards"}, partial(_convert_verifiers, verifiers_traces.convert_episode)),
    *(
        ({*_RESULT_KEYS, key}, partial(_convert_verifiers, verifiers_traces.convert_result))
        for key in ("timing", "generation_ms")
    ),
    ({"sample_index", "group_index", "status", "messages"}, dump_episodes.convert_miles),
    ({"group_index", "trajectory_index", "messages"}, dump_episodes.convert_art),
    (_AREAL_KEYS, _convert_areal),
    ({"steps", "episode_reward"}, _convert_trajectory),
)
