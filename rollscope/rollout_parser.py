"""Parsing of the rollout dictionaries that external trainers report. Only the text is required."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rollscope import episodes
from rollscope.dataset_rows import SourceRow, format_slice, get_slice
from rollscope.errors import InputError
from rollscope.field_parser import (
    MAX_INTEGER,
    as_text,
    is_conversation,
    parse_integer,
    parse_number,
)
from rollscope.messages import normalize_messages
from rollscope.records import GENERATED, Group, Rollout

TOKEN_METRIC_FIELDS = (
    *("logp_sampler", "logp_old", "logp_ref"),
    *("entropy", "value", "advantage", "importance_weight"),
)
MEAN_FIELDS = ("advantage", "entropy")
"""These may instead be one number for the whole response."""
TOKEN_LISTS = ("tokens", "token_ids", "roles", "trained", *TOKEN_METRIC_FIELDS)
_TIME_FIELDS = ("queue_seconds", "generation_seconds", "tool_seconds", "reward_seconds")
FIELDS = (
    *("prompt", "response", "reward", "components", "group_id", "prompt_id", "answer"),
    *("kept", "drop_reason", "finish_reason", "policy_version", "length", "prompt_token_ids"),
    *("slice", "metadata", "prompt_columns", "row_index", "turns", "reward_error"),
    "group_reward_std",
    *_TIME_FIELDS,
    *TOKEN_LISTS,
)
DATASET_ANSWER_COLUMNS = ("answer", "solution", "target", "ground_truth", "golden_answers")
"""Columns that hold a reference answer in any dataset. `label` may hold a class instead."""
ANSWER_COLUMNS = (*DATASET_ANSWER_COLUMNS, "gts", "reference_answer", "reference", "gold", "label")
"""Common dataset column names for the reference answer, in order of priority."""

_RESPONSE_FIELDS = ("response", "tokens", "token_ids", "turns")


def parse_rollout(
    fields: Mapping[str, Any], rollout_id: int, slice_by: str | None = None
) -> tuple[str, Group]:
    """Return the group key of the rollout `fields`, and a group that holds only that rollout.

    Its slice is `slice`, or else is read from `metadata`, where `slice_by` may name the column.
    Arrays are not copied. An `InputError` names the invalid field.
    """
    if not isinstance(fields, Mapping) or all(
        fields.get(name) is None for name in _RESPONSE_FIELDS
    ):
        raise InputError(
            "a rollout must be a dictionary with `response`, `tokens`, `token_ids` or `turns`"
        )
    if unknown := [name for name in fields if name not in FIELDS]:
        raise InputError(
            f"`{unknown[0]}` is not a rollout field; the fields are {', '.join(FIELDS)}"
        )
    rollout = _build_rollout(fields, rollout_id)
    prompt = rollout.prompt = as_text(fields.get("prompt")) or ""
    digest = hashlib.sha256(prompt.encode()).hexdigest()[:16]
    prompt_id = rollout.prompt_id = as_text(fields.get("prompt_id")) or digest
    group = Group(rollout_id, prompt_id, prompt, [], [rollout], as_text(fields.get("answer")))
    group.refill_round = None
    group.reported_reward_std = parse_number(fields, "group_reward_std")
    if fields.get("prompt_token_ids") is not None:
        group.prompt_token_ids = _parse_token_ids(fields["prompt_token_ids"]).tolist()
    group.drops_recorded = fields.get("kept") is not None or not rollout.kept
    _attach_row(group, fields, slice_by)
    prompt_key = f"{prompt_id}\0{group.slice}\0{group.row_index}"
    return as_text(fields.get("group_id")) or prompt_key, group


def _attach_row(group: Group, fields: Mapping[str, Any], slice_by: str | None) -> None:
    for name in ("metadata", "prompt_columns"):
        if not isinstance(fields.get(name), Mapping | None):
            raise InputError(f"`{name}` must be a dictionary of dataset columns")
    metadata, prompt = fields.get("metadata") or {}, fields.get("prompt")
    group.slice = format_slice(fields.get("slice")) or get_slice(metadata, slice_by)
    group.row_index = parse_integer(fields, "row_index")
    columns = fields.get("prompt_columns")  # Empty if an environment provides the prompt.
    if metadata or columns or (columns is None and is_conversation(prompt)):
        group.row = SourceRow({"prompt": prompt} if columns is None else columns, metadata)


def merge_groups(parsed: Iterable[tuple[str, Group]]) -> list[Group]:
    """Merge the `parsed` groups by key.

    A group has its first rollout's id, and is dropped if all are.
    """
    groups: dict[str, Group] = {}
    for key, single in parsed:
        group = groups.setdefault(key, single)
        if group is not single:
            group.rollouts += single.rollouts
            group.drops_recorded |= single.drops_recorded
    for group in groups.values():
        if not any(rollout.kept for rollout in group.rollouts):
            group.drop_reason = group.rollouts[0].drop_reason
    return list(groups.values())


def get_reference_answer(row: Mapping[str, Any]) -> Any:
    return next((row[name] for name in ANSWER_COLUMNS if row.get(name) is not None), None)


def _build_rollout(fields: Mapping[str, Any], rollout_id: int) -> Rollout:
    lists = _extract_token_lists(fields)
    size = len(next(iter(lists.values()), ()))
    texts, roles = _parse_texts(lists.get("tokens", ())), _parse_texts(lists.get("roles", ()))
    if roles.count(GENERATED) == len(roles):
        roles = []
    if "trained" in lists:
        mask = _parse_array(lists["trained"], bool, "trained")
    else:
        mask = np.array(roles, object) == GENERATED if roles else np.ones(size, bool)
    response, turns = normalize_messages(fields.get("response")), fields.get("turns")
    if is_conversation(response) and _has_several_speakers(response):
        response, turns = None, turns or response
    components = fields.get("components") or {}
    if not isinstance(components, Mapping):
        raise InputError("`components` must be a dictionary of named numbers")
    component_values = {as_text(name) or "": parse_number(components, name) for name in components}
    is_kept = fields.get("kept") is None or bool(fields["kept"])
    rollout = Rollout(
        rollout_id,
        _parse_token_ids(lists.get("token_ids", ())),
        roles,
        mask,
        finish_reason=as_text(fields.get("finish_reason")),
        policy_version=parse_integer(fields, "policy_version"),
        response=as_text(response) or "",
        token_texts=texts,
        reward=parse_number(fields, "reward"),
        reward_components={
            name: value for name, value in component_values.items() if value is not None
        },
        drop_reason=as_text(fields.get("drop_reason")) or (None if is_kept else "filter"),
        reward_error=as_text(fields.get("reward_error")),
        rank=None,
        length=size if lists else parse_integer(fields, "length"),
    )
    for name in TOKEN_METRIC_FIELDS:
        if name in lists:
            values = _parse_array(lists[name], np.float32, name)
            if name == "logp_sampler" and np.ma.is_masked(lists[name]):
                values = np.ma.masked_array(values, np.ma.getmaskarray(lists[name]))
            setattr(rollout, name, values)
        elif (mean := parse_number(fields, name)) is not None:
            rollout.means[name] = mean
    for name in _TIME_FIELDS:
        setattr(rollout, name, parse_number(fields, name))
    episodes.attach_turns(rollout, turns)
    if response is None:
        rollout.response = episodes.join_generated_text(rollout.turns) or "".join(texts)
    return rollout


def _has_several_speakers(messages: Any) -> bool:
    return any(message["role"] != "assistant" or message.get("tool_calls") for message in messages)


def _extract_token_lists(fields: Mapping[str, Any]) -> dict[str, Any]:
    lists = {}
    for name in TOKEN_LISTS:
        value = fields.get(name)
        if (shape := tuple(getattr(value, "shape", ())))[1:] not in ((), (1,)):
            raise InputError(f"`{name}` has the shape {shape}, and must be flat")
        if isinstance(value, list | tuple) or getattr(value, "ndim", 0):
            lists[name] = value
        elif value is not None and name not in MEAN_FIELDS:
            raise InputError(f"`{name}` must be a list with an entry per token")
    sizes = {name: len(values) for name, values in lists.items()}
    if len(set(sizes.values())) > 1:
        raise InputError(f"its per-token lists differ in length: {sizes}")
    return lists


def _parse_array(values: Any, dtype: Any, name: str) -> np.ndarray:
    if hasattr(values, "detach"):  # A tensor may be on a GPU, and NumPy has no bfloat16.
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    try:
        with np.errstate(over="ignore"):
            return np.asarray(values, dtype).reshape(len(values))
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"`{name}` must hold one number per token") from error


def _parse_token_ids(values: Any) -> np.ndarray:
    ids = _parse_array(values, None, "token_ids")
    if ids.dtype.kind not in "iu":
        ids = _parse_array(ids, np.float64, "token_ids")
    is_integral = ids.dtype.kind in "iu" or bool((ids == np.rint(ids)).all())
    if not is_integral or (len(ids) and max(ids.max(), -float(ids.min())) > MAX_INTEGER):
        raise InputError("`token_ids` must hold integers below 2^31")
    return ids


def _parse_texts(values: Any) -> list[str]:
    texts = values.tolist() if hasattr(values, "tolist") else values
    try:
        "".join(texts).encode()
    except (TypeError, UnicodeEncodeError):
        return [as_text(text) or "" for text in texts]
    return texts if isinstance(texts, list) else list(texts)
