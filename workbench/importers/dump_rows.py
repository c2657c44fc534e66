"""The dataset rows and slices of imported rollouts, which only the whole dump can tell."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rollscope import InputError, dataset_rows
from rollscope.records import Group

_MAX_TRACKED_COLUMNS = 200


class DumpDataset:
    """`slice_by` names the column of the slice. Without `has_slices`, no slice is kept."""

    def __init__(self, slice_by: str | None = None, has_slices: bool = True) -> None:
        self.slice_by, self.has_slices = slice_by, has_slices
        self.slices: set[str] = set()
        self.varying_columns: set[str] = set()
        """Columns that differ within a group, and so describe rollouts instead of the dataset."""
        self._columns: set[str] = set()
        self._episode_slices: set[str | None] = set()

    def observe_group(self, group: Group) -> None:
        """Raise `InputError` if the column `slice_by` has too many values."""
        if group.row and len(self._columns) < _MAX_TRACKED_COLUMNS:
            self._columns.update(group.row.metadata)
        if group.rollouts[0].is_episode:
            self._episode_slices.add(group.slice)
        if group.slice is not None and self.has_slices:
            self.slices.add(group.slice)
        if len(self.slices) > dataset_rows.MAX_SLICES:
            if self.slice_by:
                raise InputError(dataset_rows.describe_slice_overflow(self.slice_by))
            self.slices, self.has_slices = set(), False

    def describe_missing_slices(self) -> str | None:
        """Return a message if no rollout had a value in the column `slice_by`."""
        if self.slice_by and not self.slices:
            return dataset_rows.describe_missing_column(self.slice_by, self._columns)
        return None

    def find_varying_columns(self, keyed_groups: Sequence[tuple[str, Group]]) -> None:
        """Compare the rows of `keyed_groups`, which have one rollout each, within each key."""
        first_rows = {}
        for key, group in keyed_groups:
            row = group.row.metadata if group.row else {}
            if (first_row := first_rows.setdefault(key, row)) != row:
                self.varying_columns.update(
                    name
                    for name in {*row, *first_row} - self.varying_columns - {self.slice_by}
                    if _encode_column(row, name) != _encode_column(first_row, name)
                )

    def complete_group(self, group: Group) -> None:
        """A rollout without a call is an episode too, if others of its slice are."""
        for rollout in group.rollouts:
            rollout.is_episode |= group.slice in self._episode_slices
        if group.row and not self.varying_columns.isdisjoint(group.row.metadata):
            metadata = group.row.metadata.items()
            kept_columns = {n: value for n, value in metadata if n not in self.varying_columns}
            group.row = replace(group.row, metadata=kept_columns)
        if not self.has_slices:
            group.slice = None


def _encode_column(row: Mapping[str, Any], name: str) -> str:
    """Unlike its value, the JSON of a column that holds NaN equals itself."""
    return dataset_rows.encode_json(row.get(name))
