"""The datasets of a run, each with its own task, and the order of their prompts."""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from rollscope import InputError
from rollscope_core.readers.disk_list import LazyList
from trainer.config import RunConfig
from trainer.datafiles import DatasetRow
from trainer.models.factory import load_tokenizer
from trainer.rollouts.prompts import PromptDataset, drop_long_prompts, load_dataset
from trainer.runtime.state import RandomStream, create_rng
from trainer.tasks.code_loader import CodeLoader
from trainer.tasks.factory import Task, build_task

_SCHEDULE_LENGTH = 10_080
"""Prompts after which the sequence of datasets repeats. It has many divisors."""


@dataclass(frozen=True)
class DataSource:
    name: str | None
    """Its key in `mixture`. None if the run has no mixture."""
    weight: float
    config: RunConfig
    task: Task
    dataset: PromptDataset


def load_sources(
    config: RunConfig, device: torch.device, code: CodeLoader, earlier_digest: str | None
) -> list[DataSource]:
    """Load the task and the prompts of each dataset in `config`."""
    sources = []
    for name, source_config in config.dataset_configs.items():
        try:
            task = build_task(source_config, device, partial(_load_setting, config, name, code))
            dataset = load_dataset(source_config, task, None if name else earlier_digest)
            data = source_config.data
            if data.long_prompts == "drop" and data.max_prompt_tokens:
                dataset = drop_long_prompts(dataset, load_tokenizer(config), data.max_prompt_tokens)
        except InputError as error:
            if name is None:
                raise
            raise InputError(f"mixture.{name}: {error}") from error
        if name:
            train, validation = (_label_rows(r, name) for r in (dataset.train, dataset.validation))
            dataset = replace(dataset, train=train, validation=validation)
        weight = config.mixture[name].weight if name else 1.0
        sources.append(DataSource(name, weight, source_config, task, dataset))
    return sources


def compute_data_digest(sources: Sequence[DataSource]) -> str:
    digests = [source.dataset.compute_digest() for source in sources]
    return hashlib.sha256("".join(digests).encode()).hexdigest() if digests[1:] else digests[0]


def list_training_rows(sources: Sequence[DataSource]) -> Sequence[DatasetRow]:
    """Return the training rows of the `sources` that have a weight, without loading them."""
    datasets = [source.dataset.train for source in sources if source.weight]
    ends = np.cumsum([len(rows) for rows in datasets])

    def fetch_row(index: int) -> DatasetRow:
        source_index = int(np.searchsorted(ends, index, side="right"))
        return datasets[source_index][index - int(ends[source_index]) + len(datasets[source_index])]

    return LazyList(fetch_row, range(int(ends[-1])))


class PromptOrder:
    """An endless order of the rows, which depends only on the seed and the weights.

    Datasets are interleaved evenly, so that each batch has nearly their exact proportions, and
    each repeats its own epochs. Without a mixture, an epoch drops its partial batch.
    """

    def __init__(self, sources: Sequence[DataSource], config: RunConfig) -> None:
        sources = [source for source in sources if source.weight]
        row_count = sum(len(source.dataset.train) for source in sources)
        self.steps_per_epoch = max(1, row_count // config.batch.groups)
        self.epoch_size = min(row_count, self.steps_per_epoch * config.batch.groups)
        self._streams = [
            _RowStream(source, len(source.dataset.train) if source.name else self.epoch_size)
            for source in sources
        ]
        weights = np.array([source.weight for source in sources])
        weights /= weights.max()
        self._counts = np.rint(weights / weights.sum() * _SCHEDULE_LENGTH).clip(1).astype(int)
        draws = [(i, draw) for i, count in enumerate(self._counts) for draw in range(count)]
        self._schedule = sorted(draws, key=lambda item: (item[1] + 0.5) / self._counts[item[0]])

    def __getitem__(self, position: int) -> DatasetRow:
        cycle, index = divmod(position, len(self._schedule))
        source_index, draw = self._schedule[index]
        return self._streams[source_index][cycle * int(self._counts[source_index]) + draw]


class _RowStream:
    def __init__(self, source: DataSource, epoch_size: int) -> None:
        self._rows, self._config, self._epoch_size = source.dataset.train, source.config, epoch_size
        self._keys = [zlib.crc32(source.name.encode())] if source.name else []
        self._epoch, self._order = -1, np.arange(len(self._rows))

    def __getitem__(self, position: int) -> DatasetRow:
        epoch, index = divmod(position, self._epoch_size)
        if self._config.data.shuffle and epoch != self._epoch:
            rng = create_rng(self._config.seed, RandomStream.ORDER, epoch, *self._keys)
            self._epoch, self._order = epoch, rng.permutation(len(self._rows))
        return self._rows[int(self._order[index])]


def _label_rows(rows: Sequence[DatasetRow], name: str) -> Sequence[DatasetRow]:
    return LazyList(lambda index: replace(rows[index], source=name), range(len(rows)))


def _load_setting(
    config: RunConfig, name: str | None, code: CodeLoader, spec: str, key: str
) -> object:
    return code.load_setting(spec, config.get_dataset_key(name, key))
