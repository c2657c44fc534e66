"""Conversion between nested mappings and flat mappings with dotted keys."""

import itertools
from collections.abc import Container, Iterator, Mapping
from typing import Any


def flatten_tree(
    tree: Mapping[Any, Any],
    separator: str = ".",
    *,
    opaque_keys: Container[str] = (),
    max_depth: int | None = None,
    max_keys: int | None = None,
) -> dict[str, Any]:
    """Return the leaves of `tree`, keyed by their paths joined with `separator`.

    A mapping whose path is in `opaque_keys` is a leaf. Entries below `max_depth` nested mappings,
    or after `max_keys` visited keys, are omitted: YAML aliases can make a small file a huge tree.
    """
    budget = itertools.islice(itertools.count(), max_keys)

    def iterate_leaves(node: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[Any]:
        for (name, value), _ in zip(node.items(), budget, strict=False):
            key = f"{prefix}{name}"
            if not isinstance(value, Mapping) or key in opaque_keys:
                yield key, value
            elif depth != max_depth:
                yield from iterate_leaves(value, key + separator, depth + 1)

    return dict(iterate_leaves(tree, "", 0))


def unflatten_tree(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested form of `flat`, whose keys are dotted paths."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, leaf = key.split(".")
        node = tree
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        node[leaf] = value
    return tree
