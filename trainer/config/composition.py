"""Composes a file with the files in its `defaults` list, in the order that Hydra gives them.

Hydra sees only the lists. Its own loader would import the packages that `hydra.searchpath` names,
copy the environment for `hydra.job.env_copy`, and read files without limits.
"""

import re
import sys
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from rollscope import InputError
from rollscope_core.readers.text import read_text
from trainer.config.file_parser import LIMIT_BYTES, read_config
from trainer.config.notes import ConfigNote
from trainer.config.trees import Tree, expand_dotted_keys, merge_trees, nest_under_key, remove_key

_LIMIT_FILES = 100
# RAGEN takes this file from the installed verl. Its reader knows the values that matter.
_FROM_VERL = "ppo_trainer"
_HYDRA_GROUP_PATTERN = re.compile(r"\{'(\w+ )*/?hydra/")


def compose_config(path: Path) -> tuple[Tree, list[ConfigNote]]:
    files = _SandboxedConfigRepository(path)
    try:
        entries = create_defaults_list(files, path.stem, [], False, False).defaults
    except MissingConfigException as error:
        raise InputError(
            f"{path.name} builds on {error.missing_cfg_file}.yaml (a `defaults` list "
            f"names it), which is not in {path.parent}. Copy the whole config directory."
        ) from error
    except (HydraException, ValueError, AssertionError) as error:
        raise InputError(f"{path}: Hydra rejects a `defaults` list. {error} Correct it.") from error
    subtrees = (
        nest_under_key(e.package or "", remove_key(files.trees[e.config_path], "defaults"))
        for e in entries
    )
    return reduce(merge_trees, map(expand_dotted_keys, subtrees), {}), files.notes


class _SandboxedConfigRepository(ConfigRepository):
    def __init__(self, main: Path) -> None:
        self.sources, self.notes, self._loads = [], [], 0
        self.trees: dict[Any, Tree] = {main.stem: read_config(main)}
        self._roots = [
            main.parent,
            *_iterate_search_directories(self.trees[main.stem], main.parent),
        ]
        self._packages: dict[str, str | None] = {}

    def load_config(self, config_path: str) -> ConfigResult | None:
        self._loads += 1
        if self._loads > 2 * _LIMIT_FILES:  # Hydra asks for each file twice.
            raise InputError(
                f"The `defaults` lists are circular at {config_path}, or name more than "
                f"{_LIMIT_FILES} files. Remove an entry."
            )
        if not self.config_exists(config_path):
            return None
        entries = self.trees[config_path].get("defaults") or []
        if not isinstance(entries, list):
            raise ValueError(f"In {config_path}, it is not a list of config names.")
        entries = [entry for entry in entries if not _HYDRA_GROUP_PATTERN.match(str(entry))]
        if "${" in str(entries):  # Hydra would run whichever resolver it names.
            raise ValueError(f"In {config_path}, it holds a ${{...}} in place of a name.")
        header = {"package": self._packages.get(config_path)}
        defaults = self._create_defaults_list(config_path, OmegaConf.create(entries))
        return ConfigResult("main", config_path, OmegaConf.create(), header, defaults)

    def config_exists(self, config_path: str) -> bool:
        if config_path in self.trees:
            return True
        stem = config_path.removesuffix(".yaml").removesuffix(".yml")
        paths = (root / (stem + suffix) for root in self._roots for suffix in (".yaml", ".yml"))
        if path := next((path for path in paths if path.is_file()), None):
            self.trees[config_path] = read_config(path)
            text = read_text(path, limit_bytes=LIMIT_BYTES)
            header = re.match(r"(?:\s*#[^\n]*\n)*?\s*#\s*@package\s+(?!_group_)(\S+)", text)
            self._packages[config_path] = header and header[1]
        elif stem == _FROM_VERL:
            text = f"verl's {stem}.yaml is not beside the file, so verl 0.6's defaults are used."
            self.notes.append(ConfigNote("note", text))
            self.trees[config_path] = {}
        return config_path in self.trees


def _iterate_search_directories(tree: Tree, directory: Path) -> Iterator[Path]:
    """Yield the `hydra.searchpath` directories. `pkg://` entries are located without importing."""
    hydra = tree.get("hydra")
    entries = hydra.get("searchpath") if isinstance(hydra, dict) else None
    if not isinstance(entries, list):
        return
    for entry in entries[:10]:
        scheme, _, name = str(entry).rpartition("://")
        if scheme == "pkg":
            submodule = directory.resolve().parent / name.partition(".")[0]
            yield from (Path(root, *name.split(".")) for root in (submodule, *sys.path))
        else:
            yield from (Path(name), directory.resolve().parent / name)
