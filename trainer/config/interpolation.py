"""Lazy resolution of OmegaConf's `${...}` interpolations.

OmegaConf parses and evaluates them, but with restricted resolvers. Its default ones would run any
resolver that a file names, including `oc.env`, with no limit on the result's size.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from omegaconf import grammar_parser
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from rollscope import InputError
from trainer.config.trees import Tree

ABSENT: Any = object()
_LIMIT_CHAIN = 40
_LIMIT_CHARACTERS = 500_000
_CHARACTERS_PER_VALUE = 25
_parse = lru_cache(1024)(grammar_parser.parse)


class UnresolvedError(InputError):
    """A value that this file alone does not determine."""


class InterpolationResolver:
    def __init__(self, tree: Tree, defaults: Mapping[str, Any] | None = None) -> None:
        self._tree, self._defaults = tree, defaults or {}
        self._chain: list[str] = []
        self._character_count = 0
        self.followed: list[str] = []
        """The keys that the last call went through."""

    def resolve_key(self, key: str) -> Any:
        """Return the resolved value of `key`, or else its default, or else ABSENT."""
        self._chain, self.followed, self._character_count = [], [], 0
        return self._resolve_key(key)

    def expand_value(self, raw: Any, key: str) -> Any:
        """Resolve `raw` as if it were the value of `key`."""
        self._chain, self.followed, self._character_count = [key], [], 0
        return self._expand_value(raw, key)

    def _resolve_key(self, key: str) -> Any:
        if key in self._chain or len(self._chain) > _LIMIT_CHAIN:
            chain = " -> ".join([*self._chain[:6], key])
            raise InputError(
                f"Interpolation of {self._chain[0]} is circular or exceeds the maximum "
                f"depth of {_LIMIT_CHAIN}: {chain}. Set a value."
            )
        self._chain.append(key)
        try:
            resolved_value = self._find_value(key)
            return self._defaults.get(key, ABSENT) if resolved_value is ABSENT else resolved_value
        finally:
            self._chain.pop()

    def _find_value(self, key: str) -> Any:
        node, key_segments, is_resolved = self._tree, key.split("."), False
        for depth, name in enumerate(key_segments):
            if isinstance(node, str) and not is_resolved:  # A whole section may be a reference.
                node, is_resolved = self._expand_value(node, ".".join(key_segments[:depth])), True
            if isinstance(node, dict) and name in node:
                node = node[name]
            elif isinstance(node, list) and name.isdecimal() and int(name) < len(node):
                node = node[int(name)]
            else:
                return ABSENT
        return node if is_resolved else self._expand_value(node, key)

    def _expand_value(self, raw: Any, key: str) -> Any:
        self._character_count += _CHARACTERS_PER_VALUE + (len(raw) if isinstance(raw, str) else 0)
        if self._character_count > _LIMIT_CHARACTERS:
            raise InputError(
                f"Interpolation of {self._chain[0]} exceeds {_LIMIT_CHARACTERS:,} "
                "characters. Set a literal value."
            )
        if isinstance(raw, dict):
            return {name: self._expand_value(item, f"{key}.{name}") for name, item in raw.items()}
        if isinstance(raw, list):
            return [self._expand_value(item, f"{key}.{index}") for index, item in enumerate(raw)]
        if raw == "???":
            raise UnresolvedError(f"{key} is a mandatory value (???). Give it a value.")
        return self._interpolate_string(raw, key) if isinstance(raw, str) and "${" in raw else raw

    def _interpolate_string(self, text: str, key: str) -> Any:
        def look_up_key(name: str, fallback: Any = ABSENT) -> Any:
            dots, path = len(name) - len(name.lstrip(".")), re.findall(r"[^.\[\]]+", name)
            target = ".".join(key.split(".")[:-dots] + path if dots else path)
            if (value := self._resolve_key(target)) is not ABSENT:
                self.followed.append(target)
                return value
            if fallback is ABSENT:
                raise UnresolvedError(
                    f"{key} refers to {target}, which is not set. Set one of them."
                )
            return fallback

        def call_resolver(name: str, args: tuple[Any, ...], **_: Any) -> Any:
            if name != "oc.select" or not args:
                raise UnresolvedError(
                    f"{key} uses the resolver {name}, and a config may neither read the "
                    "environment nor run code. Write the value in, or pass it as an argument."
                )
            return look_up_key(str(args[0]), *args[1:2])

        try:
            return GrammarVisitor(lambda name, _: look_up_key(name), call_resolver, None).visit(
                _parse(text)
            )
        except (OmegaConfBaseException, RecursionError) as error:
            suggestion = "Correct it, or escape it as '\\${'."
            raise UnresolvedError(
                f"{key} contains a '${{' that is not a valid interpolation. {suggestion}"
            ) from error
