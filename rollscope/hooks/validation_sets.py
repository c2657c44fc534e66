"""The slices of several validation sets, which must not be pooled."""

from collections.abc import Mapping
from typing import Any

from rollscope.dataset_rows import get_slice

Rollouts = list[dict[str, Any]]


def assign_set_slices(sets: Mapping[str, Rollouts], slice_by: str | None) -> Rollouts:
    """Return the rollouts of all `sets`, each with a `slice` that no other set has.

    That is its row's slice, or its set's name if the row has none. If two sets would share a
    slice, the rows' slices are prefixed, as `set/slice`. A single set may have the name "".
    """
    row_slices = {
        name: [r.get("slice") or get_slice(r.get("metadata") or {}, slice_by) for r in rollouts]
        for name, rollouts in sets.items()
    }
    distinct = [{row_slice or name for row_slice in row_slices[name]} for name in sets]
    is_disjoint = sum(map(len, distinct)) == len(set().union(*distinct))
    assigned = []
    for name, rollouts in sets.items():
        prefix = f"{name}/" if name and not is_disjoint else ""
        for rollout, row_slice in zip(rollouts, row_slices[name], strict=True):
            assigned.append(rollout | {"slice": prefix + row_slice if row_slice else name})
    return assigned
