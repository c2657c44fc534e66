"""The meaning of a dump's columns: rollout fields, reward components or dataset columns."""

import contextlib
import re
from typing import Any

from rollscope import episodes, rollout_parser
from rollscope.dataset_rows import SLICE_COLUMNS
from rollscope.field_parser import MAX_INTEGER
from workbench.importers import dump_episodes
from workbench.importers.dump_episodes import Fields
from workbench.importers.number_parsing import CellParser, is_blank, parse_json, parse_number

_SYNONYMS = {
    "input": "prompt",
    "query": "prompt",
    "output": "response",
    "completion": "response",
    "score": "reward",
    **dict.fromkeys(rollout_parser.ANSWER_COLUMNS, "answer"),
    "uid": "group_id",
    "advantages": "advantage",
    "global_step": "step",
}
_NUMBERS = ("reward", "advantage", "entropy", "length", "policy_version", "row_index")
_VOLATILE_COLUMNS = {
    *("step", "global_step", "micro_step", "epoch", "time", "timestamp", "rank", ""),
    *("score", "pred", "num_turns", "uid", "uuid", "request_id", "traj_id", "trajectory_id"),
}
"""Columns that describe a rollout, and so are neither rewards nor part of the dataset."""
_DATASET_COLUMNS = {"index", "id", "seed", "level", "difficulty", *rollout_parser.ANSWER_COLUMNS}
"""Columns that are not rewards, even if they hold numbers."""
_IDENTIFIER_SUFFIXES = ("_id", "_idx", "_index")
_MEASUREMENT = re.compile(
    r"reward|score|penalty|bonus|format|acc|correct|success|tokens|step|turns|calls|length", re.I
)


def rename_fields(fields: Fields) -> Fields:
    """Return `fields` with the names of rollout fields where they apply, and messages parsed."""
    names_by_lowercase = {name.strip().lower(): name for name in fields}
    renamed_fields = {}
    for plain, name in names_by_lowercase.items():
        canonical_name = _SYNONYMS.get(plain, plain)
        usable = canonical_name in (*rollout_parser.FIELDS, "step", "messages") and (
            canonical_name == plain or canonical_name not in names_by_lowercase
        )
        renamed_fields[canonical_name if usable else name] = fields[name]
    with contextlib.suppress(TypeError, AttributeError):  # Damaged messages stay as they are.
        return _convert_messages(renamed_fields)
    return renamed_fields


def has_response(renamed_fields: Fields) -> bool:
    response = renamed_fields.get("response", renamed_fields.get("tokens"))
    return isinstance(response, str | list) or _is_turn_list(renamed_fields.get("turns"))


def is_text_column(name: str) -> bool:
    """Whether the column holds a prompt or a response, whose whitespace is data."""
    name = name.strip().lower()
    return _SYNONYMS.get(name, name) in ("prompt", "response")


class ColumnParser:
    """With `cells`, values are spreadsheet text. `slice_by` names the column of the slice."""

    def __init__(self, cells: CellParser | None, slice_by: str | None) -> None:
        self._cells, self._slice_by = cells, slice_by

    def build_rollout(self, fields: Fields, renamed_fields: Fields, location: str) -> Fields:
        """Return the rollout of a record. A component that it lacks is None, to keep the order."""
        rollout = {
            name: value
            for name, value in renamed_fields.items()
            if name in rollout_parser.FIELDS and self._is_field(name, value, location)
        }
        self._parse_values(rollout, location)
        metadata = {
            name: value
            for name, value in fields.items()
            if _SYNONYMS.get(name.strip().lower()) == "answer" and not is_blank(value)
        }
        components = {}
        for name, value in renamed_fields.items():
            if name in rollout or name.strip().lower() in _VOLATILE_COLUMNS:
                continue
            if is_blank(value):
                components[name] = None
            elif (
                self._is_dataset_column(name, value)
                or (number := self._parse_number(value, location)) is None
            ):
                plain = name.strip().lower().replace(" ", "_")
                metadata[plain if plain in SLICE_COLUMNS and name != self._slice_by else name] = (
                    value
                )
            else:
                components[name] = number
                # It may be either. `DumpDataset` removes it from the rows if it varies in a group.
                if _is_integer(value) and not _MEASUREMENT.search(name):
                    metadata[name] = value
        for name, value in (rollout.get("metadata") or {}).items():
            if name not in _VOLATILE_COLUMNS:
                metadata[name] = value
        if self._slice_by and (name := rollout.pop("slice", None)):
            metadata.setdefault("slice", name)
        _drop_unaligned_turns(rollout)
        return rollout | {
            "components": rollout.get("components") or components,
            "metadata": metadata,
        }

    def _is_field(self, name: str, value: Any, location: str) -> bool:
        """Whether the column `name` is that rollout field, since a user's column may share it."""
        if name == "turns":
            return _is_turn_list(value)
        if name in ("metadata", "prompt_columns"):
            return isinstance(_decode_object(value), dict)
        if name in ("slice", "reward_error"):
            return isinstance(value, str) and self._parse_number(value, location) is None
        if name == "row_index" or name.endswith("_seconds"):
            number = self._parse_number(value, location)
            return number is not None and (name != "row_index" or _is_index(number))
        return True

    def _is_dataset_column(self, name: str, value: Any) -> bool:
        plain = name.strip().lower()
        is_task_number = plain in SLICE_COLUMNS and type(value) is int
        is_known = plain in _DATASET_COLUMNS or plain.endswith(_IDENTIFIER_SUFFIXES)
        return is_task_number or is_known or name == self._slice_by

    def _parse_values(self, rollout: Fields, location: str) -> None:
        for name, value in rollout.items():
            if name in ("metadata", "prompt_columns"):
                rollout[name] = _decode_object(value)
            elif not self._cells or not isinstance(value, str):
                continue
            elif name != "response" and is_blank(value):
                rollout[name] = None
            elif name in _NUMBERS or name.endswith("_seconds"):
                number = self._parse_number(value, location)
                rollout[name] = value if number is None else number
            elif name == "kept":
                rollout[name] = value.lower() not in ("false", "0", "no")
        for (
            name
        ) in rollout_parser.TOKEN_LISTS:  # Such a column may hold one number, such as a count.
            if name not in rollout_parser.MEAN_FIELDS and not isinstance(rollout.get(name), list):
                count = (
                    self._parse_number(rollout.get(name), location) if name == "tokens" else None
                )
                rollout[name] = None
                rollout |= {"length": count} if count and rollout.get("length") is None else {}

    def _parse_number(self, value: Any, location: str) -> float | None:
        if not isinstance(value, str):
            return parse_number(value)
        return self._cells.parse_cell(value, location) if self._cells else None


def _convert_messages(fields: Fields) -> Fields:
    """Convert a prompt and a response as messages, or a whole conversation in `messages`."""
    prompt, response, messages = (
        dump_episodes.parse_messages(fields.get(name))
        for name in ("prompt", "response", "messages")
    )
    fields = fields | ({"prompt": prompt} if prompt else {})
    has_tools = isinstance(fields.get("tools"), list) and bool(fields["tools"])
    if _is_turn_list(fields.get("turns")):
        return fields
    if response:
        return _omit_keys(fields, "response") | dump_episodes.convert_completion(
            response, has_tools
        )
    if messages and (not has_response(fields) or messages[-1].get("role") == "assistant"):
        conversation = dump_episodes.split_messages(messages, fields.get("prompt"), has_tools)
        return _omit_keys(fields, "response", "messages") | conversation
    if messages and "prompt" not in fields:
        return _omit_keys(fields, "messages") | {"prompt": messages}
    return fields


def _omit_keys(fields: Fields, *names: str) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}


def _is_turn_list(value: Any) -> bool:
    if not isinstance(value, list) or not value or not all(isinstance(t, dict) for t in value):
        return False
    return all("role" in turn for turn in value) or all(
        turn.keys() <= set(episodes.TURN_FIELDS) for turn in value
    )


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, str) and value.strip().isdecimal())


def _is_index(number: float) -> bool:
    return number.is_integer() and abs(number) <= MAX_INTEGER


def _decode_object(value: Any) -> Any:
    return parse_json(value) if isinstance(value, str) and value.startswith("{") else value


def _drop_unaligned_turns(rollout: Fields) -> None:
    """Keep the tokens and the model's text of an episode whose tokens do not match its turns."""
    turns = rollout.get("turns") or ()
    has_tokens = any(isinstance(rollout.get(name), list) for name in rollout_parser.TOKEN_LISTS)
    if len(turns) < 2 or not has_tokens or "role" in turns[0] or "token_count" in turns[0]:
        return
    if len(episodes.count_turn_tokens(rollout.get("roles") or ())) != len(turns):
        texts = (turn.get(name) for turn in turns for name in ("reasoning", "action"))
        rollout["response"] = rollout.get("response") or "\n".join(map(str, filter(None, texts)))
        del rollout["turns"]
