"""Nested mappings addressed by dotted keys."""

from collections.abc import Mapping
from typing import Any

from rollscope import InputError
from rollscope.trees import flatten_tree, unflatten_tree
from rollscope_core.mixture_keys import get_base_key

Tree = dict[str, Any]
_LIMIT_SECTIONS = 40
_VERBATIM = "task.options"


def expand_dotted_keys(mapping: Mapping[Any, Any], prefix: str = "") -> Tree:
    """Expand the dotted keys of `mapping` into sections. Raise if a key is then set twice."""
    tree: Tree = {}
    for name, value in mapping.items():
        if prefix.count(".") > _LIMIT_SECTIONS:
            raise InputError(f"The key {prefix[:60]}... has too many parts. Correct it.")
        head, dot, remainder = str(name).partition(".")
        if get_base_key(prefix).startswith(_VERBATIM + ".") or not (head and remainder):
            head = str(name)
        elif dot:
            value = {remainder: value}
        if isinstance(value, Mapping):
            value = expand_dotted_keys(value, f"{prefix}{head}.")
        _insert_unique(tree, head, value, prefix)
    return tree


def _insert_unique(tree: Tree, name: str, value: Any, prefix: str) -> None:
    if name not in tree:
        tree[name] = value
    elif isinstance(tree[name], dict) and isinstance(value, dict):
        for inner, item in value.items():
            _insert_unique(tree[name], inner, item, f"{prefix}{name}.")
    else:
        raise InputError(f"{prefix}{name} is set twice, nested and dotted. Keep one of them.")


def merge_trees(base: Tree, overlay: Tree) -> Tree:
    merged_tree = dict(base)
    for name, value in overlay.items():
        base_value = merged_tree.get(name)
        if isinstance(base_value, dict) and isinstance(value, dict):
            value = merge_trees(base_value, value)
        merged_tree[name] = value
    return merged_tree


def nest_under_key(key: str, value: Any) -> Any:
    return unflatten_tree({key: value}) if key else value


def remove_key(tree: Tree, key: str) -> Tree:
    head, dot, remainder = key.partition(".")
    if not dot:
        return {name: value for name, value in tree.items() if name != head}
    return (
        tree | {head: remove_key(tree[head], remainder)}
        if isinstance(tree.get(head), dict)
        else tree
    )


def list_leaf_keys(tree: Tree) -> list[str]:
    return list(flatten_tree(tree))


def is_within(key: str, section: str) -> bool:
    return key == section or key.startswith(section + ".")
