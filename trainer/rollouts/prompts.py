"""Prompt loading, the validation split, prompt order and tokenization."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain
from typing import Any

import numpy as np

from rollscope import InputError
from rollscope.dataset_rows import (
    MAX_SLICES,
    describe_missing_column,
    describe_slice_overflow,
    get_slice,
)
from rollscope_core.readers.disk_list import select_items
from rollscope_core.readers.rows import TableRow as Record
from trainer.config import RunConfig
from trainer.config.sequence_lengths import get_context_limit
from trainer.datafiles import DatasetRow, load_rows
from trainer.datafiles.footers import FooterCheck
from trainer.datafiles.rows import parse_rows
from trainer.rollouts.tool_formats import ToolFormat
from trainer.runtime.state import RandomStream, create_rng
from trainer.tasks.factory import Task


@dataclass(frozen=True)
class PromptDataset:
    train: Sequence[DatasetRow]
    validation: Sequence[DatasetRow]
    footers: tuple[str, ...] = ()
    """Locations of the table footers that were dropped."""
    dropped_count: int = 0
    """Rows that were dropped for exceeding `data.max_prompt_tokens`."""

    def compute_digest(self) -> str:
        digest = hashlib.sha256()
        for row in chain(self.train, self.validation):
            digest.update(json.dumps([row.prompt, row.answer]).encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class RenderedPrompt:
    row: DatasetRow
    prompt_id: str
    text: str
    token_ids: list[int]
    response_limit: int
    messages: list[dict[str, str]] | None = None
    """Set if the row holds chat messages, or if `data.chat` makes it one."""


def load_dataset(config: RunConfig, task: Task, earlier_digest: str | None = None) -> PromptDataset:
    """Load the prompts. Footer rows are kept if `earlier_digest` shows that the run had them."""
    footers: list[str] = []

    def record_footer(location: str) -> bool:
        footers.append(location)
        return True

    dataset = _load_splits(config, task, record_footer)
    if config.data.slice_by:
        _check_slice_column(dataset.train, config.data.slice_by)
    if footers and earlier_digest not in (None, dataset.compute_digest()):
        with contextlib.suppress(InputError):
            with_footers = _load_splits(config, task, lambda _: False)
            if with_footers.compute_digest() == earlier_digest:
                return with_footers
    return replace(dataset, footers=tuple(footers))


def _check_slice_column(rows: Sequence[DatasetRow], column: str) -> None:
    slices = {get_slice(row.fields, column) for row in rows} - {None}
    if not slices:
        raise InputError(describe_missing_column(column, rows[0].fields))
    if len(slices) > MAX_SLICES:
        raise InputError(describe_slice_overflow(column, len(slices)))


def drop_long_prompts(dataset: PromptDataset, tokenizer: Any, max_tokens: int) -> PromptDataset:
    """Return `dataset` without the rows whose last message has more than `max_tokens` tokens."""

    def filter_rows(rows: Sequence[DatasetRow]) -> Sequence[DatasetRow]:
        lengths = [
            len(token_ids)
            for texts in batched((row.text for row in rows), 1024)
            for token_ids in tokenizer(
                list(texts), add_special_tokens=False, verbose=False
            ).input_ids
        ]
        return select_items(rows, np.flatnonzero(np.array(lengths) <= max_tokens))

    train, validation = filter_rows(dataset.train), filter_rows(dataset.validation)
    if not train:
        raise InputError(f"Every prompt exceeds data.max_prompt_tokens={max_tokens}. Raise it.")
    dropped_count = len(dataset.train) + len(dataset.validation) - len(train) - len(validation)
    return replace(dataset, train=train, validation=validation, dropped_count=dropped_count)


def _load_splits(config: RunConfig, task: Task, is_footer: FooterCheck) -> PromptDataset:
    data = config.data
    fields = {"prompt_field": data.prompt_field, "answer_field": data.answer_field}
    if data.path:
        rows = load_rows(
            data.path, subset=data.subset, split=data.split, is_footer=is_footer, **fields
        )
    elif task.prompts:
        rows = _load_task_rows(task, f"The task {config.task.name}", fields)
    else:
        raise InputError("The task has no built-in prompts. Set data.path.")
    if task.needs_answers and all(row.answer is None for row in rows):
        raise InputError(
            f"The {config.task.name} task needs reference answers, and {data.path} has none. Add "
            "an `answer` column, or name yours with data.answer_field."
        )
    if data.eval_path:
        validation = load_rows(
            data.eval_path, subset=data.subset, split=data.eval_split, is_footer=is_footer, **fields
        )
        return PromptDataset(rows, validation)
    return _split_validation(rows, data.holdout) if data.holdout else PromptDataset(rows, [])


def _split_validation(rows: Sequence[DatasetRow], max_count: int) -> PromptDataset:
    """Split off up to `max_count` prompts for validation. Duplicates stay on the same side."""
    ids = np.fromiter((int(compute_prompt_id(row), 16) for row in rows), np.int64, len(rows))
    distinct = ids[np.sort(np.unique(ids, return_index=True)[1])]
    validation_ids = create_rng(0, RandomStream.HOLDOUT).permutation(distinct)[
        : min(max_count, len(distinct) // 5)
    ]
    is_validation = np.isin(ids, validation_ids)
    last_copy = dict(zip(ids[is_validation].tolist(), np.flatnonzero(is_validation), strict=True))
    validation = np.array([last_copy[key] for key in validation_ids.tolist()], np.int64)
    return PromptDataset(
        select_items(rows, np.flatnonzero(~is_validation)), select_items(rows, validation)
    )


def _load_task_rows(task: Task, source: str, fields: dict[str, Any]) -> Sequence[DatasetRow]:
    assert task.prompts
    try:
        items = [{"prompt": i} if isinstance(i, str | list) else dict(i) for i in task.prompts()]
    except Exception as error:  # The user's code.
        raise InputError(
            f"{source} could not list its prompts: {type(error).__name__}: {error}. "
            "Its prompts() must return texts or dictionaries."
        ) from error
    records = [Record(f"row {n}", item) for n, item in enumerate(items, 1)]
    return parse_rows(records, source, **fields)


def compute_prompt_id(row: DatasetRow) -> str:
    return hashlib.sha256(json.dumps(row.prompt).encode()).hexdigest()[:12]


def is_chat_enabled(config: RunConfig, task: Task) -> bool:
    """Return whether plain text prompts are formatted as chat messages."""
    return config.data.chat or bool(task.environment and task.environment.always_chat)


class PromptRenderer:
    def __init__(
        self, config: RunConfig, task: Task, tokenizer: Any, model_context: int | None
    ) -> None:
        self._data, self._sampling, self._tokenizer = config.data, config.sampling, tokenizer
        self.tools: ToolFormat | None = None
        self._listed_tools = None
        if environment := task.environment:
            if environment.tools:
                self.tools = ToolFormat(tokenizer, environment.tools)
                self._listed_tools = list(environment.tools) if self.tools.in_template else None
            instructions = (self.tools or environment).instructions
            has_custom_template = config.data.template != "{prompt}"
            overrides = {
                "chat": is_chat_enabled(config, task),
                "template": config.data.template if has_custom_template else instructions,
                "response_prefix": config.data.response_prefix + environment.prefill,
            }
            self._data = config.data.model_copy(update=overrides)
        self.context = get_context_limit(config, model_context) or 2**31
        self._max_prompt_length = self.context - max(1, config.sampling.min_new_tokens)
        if self._max_prompt_length < 1:
            raise InputError(
                f"A context of {self.context} tokens has no room for a prompt. Lower "
                "sampling.min_new_tokens, or raise sampling.max_total_tokens."
            )

    def render_prompt(
        self, row: DatasetRow, rng: np.random.Generator, initial_observation: str | None = None
    ) -> RenderedPrompt:
        """Render `row`. An environment's `initial_observation` replaces the row's text."""
        data, sampling, source = self._data, self._sampling, row
        if initial_observation is not None:
            row = row.replace_text(initial_observation)
        length, limit = data.max_prompt_tokens, sampling.max_new_tokens
        if length and data.min_prompt_tokens:
            length = int(rng.integers(data.min_prompt_tokens, length + 1))
        if sampling.random_limit_from:
            limit = int(rng.integers(sampling.random_limit_from, limit + 1))
        text, token_ids, messages = self._encode_row(row, length)
        if len(token_ids) > self._max_prompt_length:
            # Cut the question where that is enough, so that the template around it stays whole.
            excess = len(token_ids) - min(
                self._max_prompt_length, self.context - min(limit, self.context // 2)
            )
            question_tokens = self._tokenize_text(row.text)[:length]
            text, token_ids, messages = self._encode_row(row, max(1, len(question_tokens) - excess))
        if len(token_ids) > self._max_prompt_length:
            token_ids = token_ids[-self._max_prompt_length :]
            text = self._tokenizer.decode(token_ids)
        limit = min(limit, self.context - len(token_ids))
        return RenderedPrompt(source, compute_prompt_id(source), text, token_ids, limit, messages)

    def _get_messages(self, row: DatasetRow) -> list[dict[str, str]]:
        if isinstance(row.prompt, str):
            return [{"role": "user", "content": row.prompt}]
        return list(row.prompt)

    def _tokenize_text(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _apply_chat_template(self, messages: list[dict[str, str]]) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=self._listed_tools, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # A template is code that comes with the model.
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(
                f"The model's chat template rejects the messages ({roles}): {error}. "
                "Set data.system_prompt=null, or change the roles in the data."
            ) from error

    def _encode_row(
        self, row: DatasetRow, length: int | None
    ) -> tuple[str, list[int], list[dict[str, str]] | None]:
        data, tokenizer, messages = self._data, self._tokenizer, self._get_messages(row)
        content = messages[-1]["content"]
        if length and len(tokens := self._tokenize_text(content)) > length:
            truncated = tokens[:length] if data.truncation_side == "right" else tokens[-length:]
            content = tokenizer.decode(truncated)
        messages[-1] = messages[-1] | {"content": data.template.replace("{prompt}", content)}
        if data.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": data.system_prompt})
        is_conversational = data.chat or row.is_conversational
        if tokenizer.chat_template and is_conversational:
            text = self._apply_chat_template(messages) + data.response_prefix
            return text, self._tokenize_text(text), messages
        text = "\n\n".join(message["content"] for message in messages) + data.response_prefix
        token_ids = tokenizer(text, verbose=False).input_ids or [tokenizer.eos_token_id or 0]
        return text, token_ids, messages if is_conversational else None
