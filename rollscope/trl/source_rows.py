"""Tracking of the dataset row behind each input of a transformers `Trainer`.

The data loader adds an origin to each row, which is removed before the trainer reads the row.
Unlike a listener on the sampler, this is correct with workers, sharding and skipped batches.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import datasets

from rollscope.dataset_rows import convert_value
from rollscope.hooks.function_wrapper import wrap_attribute

_ORIGIN_KEY = "__rollscope_origin__"


@dataclass(frozen=True)
class RowOrigin:
    index: int | None = None
    dataset_id: int | None = None
    removed_columns: dict[str, Any] = field(default_factory=dict)
    """The values that `remove_unused_columns` removed from a row of an iterable dataset."""


class _IndexedDataset(datasets.Dataset):
    source_id: int

    def __getitems__(self, keys: list[int]) -> list[Any]:
        rows = super().__getitems__(keys)
        if len(rows) == len(keys):  # A transform may add or remove rows.
            for row, index in zip(rows, keys, strict=True):
                row[_ORIGIN_KEY] = RowOrigin(int(index), self.source_id)
        return rows


class RowTracker:
    def __init__(self, trainer: Any, prompt_column: str) -> None:
        self._trainer, self._prompt_column = trainer, prompt_column
        self._reduced_datasets: dict[int, tuple[Any, list[str]]] = {}
        """Each dataset that lost columns, and their names, by its id()."""

    def attach_to_loaders(self) -> None:
        """Add origins to the rows of the data loaders that the trainer creates from now on."""
        wrap_attribute(self._trainer, "_remove_unused_columns", self._index_dataset)
        wrap_attribute(self._trainer, "_get_collator_with_removed_columns", self._wrap_collator)

    def build_row_fields(self, row: Mapping[str, Any], origin: RowOrigin) -> dict[str, Any]:
        """Return the rollout fields of `row`, with the columns that the trainer removed."""
        removed_columns = origin.removed_columns
        if origin.dataset_id in self._reduced_datasets:
            dataset, names = self._reduced_datasets[origin.dataset_id]
            # A transform may be random, and running it again would change the training.
            removed_columns = dataset.with_format(None, columns=names)[origin.index]
        return copy_row_fields({**row, **removed_columns}, self._prompt_column, origin.index)

    def _index_dataset(self, original: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        reduced = original(dataset, *args, **kwargs)
        if type(reduced) is not datasets.Dataset:
            return reduced
        if names := [name for name in dataset.column_names if name not in reduced.column_names]:
            self._reduced_datasets[id(dataset)] = (dataset, names)
        indexed: Any = copy.copy(reduced)
        indexed.__class__, indexed.source_id = _IndexedDataset, id(dataset)
        return indexed

    def _wrap_collator(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        collator = original(*args, **kwargs)
        is_reducing = self._trainer.args.remove_unused_columns
        return partial(_collate_with_origins, collator) if is_reducing else collator


def copy_row_fields(
    row: Mapping[str, Any], prompt_column: str, index: int | None
) -> dict[str, Any]:
    """Return the rollout fields of `row`, as a copy that has descriptions in place of images."""
    metadata = convert_value(row)
    prompt = {prompt_column: metadata.pop(prompt_column)} if prompt_column in metadata else {}
    return {"prompt_columns": prompt, "metadata": metadata, "row_index": index}


def split_origins(rows: Any) -> tuple[Any, list[RowOrigin]]:
    """Return `rows` as the trainer would have received them, and the origin of each."""
    origins = [row.get(_ORIGIN_KEY) if isinstance(row, dict) else None for row in rows]
    if any(origins):
        rows = [
            {name: value for name, value in row.items() if name != _ORIGIN_KEY} if origin else row
            for row, origin in zip(rows, origins, strict=True)
        ]
    return rows, [origin or RowOrigin() for origin in origins]


def _collate_with_origins(collator: Any, features: list[Any]) -> Any:
    rows = collator(features)
    if isinstance(rows, list):
        for row, feature in zip(rows, features, strict=False):
            if isinstance(row, dict) and row is not feature:
                removed = {name: value for name, value in feature.items() if name not in row}
                row[_ORIGIN_KEY] = RowOrigin(removed_columns=removed)
    return rows
