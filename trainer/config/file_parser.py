"""Reads one YAML or JSON config file as plain data, within limits."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf._utils import get_yaml_loader

from rollscope import InputError
from rollscope_core.readers.text import read_text
from trainer.config.trees import Tree, expand_dotted_keys

LIMIT_BYTES = 256 * 1024
LIMIT_DEPTH = 40
LIMIT_VALUES = 50_000
_TOO_DEEP = f"it is nested more than {LIMIT_DEPTH} levels deep"

# OmegaConf's loader reads 1e-5 as a number and dates as text. `OmegaConf.load` would also expand
# aliases without limit, and reject a whole file over one `${` in a prompt template.
_Loader = get_yaml_loader()
_Loader.yaml_constructors = yaml.SafeLoader.yaml_constructors | {  # Without OmegaConf's paths.
    "tag:yaml.org,2002:python/tuple": yaml.SafeLoader.construct_yaml_seq
}


def read_config(path: Path) -> Tree:
    """Read the config file `path`, with its dotted keys expanded into sections."""
    data = read_yaml(path)
    if data is not None and not isinstance(data, dict):
        raise InputError(f"{path} is not a config. Write it as lines of `key: value`.")
    return expand_dotted_keys(data or {})


def read_yaml(path: Path, limit_bytes: int = LIMIT_BYTES) -> Any:
    """Read the YAML or JSON file `path` as plain data, without resolving interpolations."""
    text = read_text(path, limit_bytes=limit_bytes)
    # Text copied from a web page is indented with no-break spaces.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=:)\xa0", lambda match: " " * len(match[0]), text)
    try:
        return parse_text(text)
    except yaml.MarkedYAMLError as error:
        raise InputError(_format_yaml_error(error, text, path)) from error
    except (yaml.YAMLError, ValueError, RecursionError, LookupError, AttributeError) as error:
        cause = _TOO_DEEP if isinstance(error, RecursionError) else str(error).partition("\n")[0]
        raise InputError(f"Cannot read {path}: {cause}. Correct the file.") from error


def parse_text(text: str) -> Any:
    if text.lstrip().startswith("{"):  # YAML rejects JSON's tabs, and splits its surrogate pairs.
        with contextlib.suppress(json.JSONDecodeError):
            if (
                _compute_depth(data := json.loads(text, object_pairs_hook=_build_unique_mapping))
                > LIMIT_DEPTH
            ):
                raise ValueError(_TOO_DEEP)
            return data
    loader = _Loader(text)
    if (root := loader.get_single_node()) is None:
        return None
    _check_limits(root)
    return loader.construct_document(root)


def _check_limits(root: yaml.Node) -> None:
    """Count what the aliases expand to, before anything is built from them."""
    queue: list[tuple[yaml.Node, tuple[yaml.Node, ...]]] = [(root, ())]
    for node, parents in queue:
        if node in parents:
            raise ValueError("an alias refers to the section that holds it")
        if len(parents) >= LIMIT_DEPTH:
            raise ValueError(_TOO_DEEP)
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            _reject_duplicate_keys([key for key, _ in node.value])
            children = [child for pair in node.value for child in pair]
        queue += [(child, (*parents, node)) for child in children]
        if len(queue) > LIMIT_VALUES:
            raise ValueError(f"with its aliases expanded, it holds over {LIMIT_VALUES:,} values")


def _compute_depth(data: Any) -> int:
    children = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return 1 + max(map(_compute_depth, children), default=0)


def _build_unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key '{key}' appears twice")
        mapping[key] = value
    return mapping


def _reject_duplicate_keys(keys: list[yaml.Node]) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            line = key.start_mark.line + 1
            if key.value in lines:
                raise ValueError(
                    f"the key '{key.value}' appears twice, on lines {lines[key.value]} "
                    f"and {line}; remove one, or check the indentation"
                )
            lines[key.value] = line


def _format_yaml_error(error: yaml.MarkedYAMLError, text: str, path: Path) -> str:
    mark = error.problem_mark or error.context_mark
    location = f"{path}, line {mark.line + 1}" if mark else str(path)
    if len(re.findall(r"(?m)^\s*\|\s*$", text)) > 1:
        return (
            f"{location}: not valid YAML. Stray '|' table borders suggest that it was "
            "pasted from a web page, which also loses the indentation. Download the "
            "raw file."
        )
    suggestion = "Check the indentation, brackets and quotes there."
    if "\\t" in str(error.problem):
        suggestion = "Indent with spaces, not tabs."
    elif isinstance(error, yaml.constructor.ConstructorError):
        suggestion = "Write plain values, with no tags, and put quotes around text in braces."
    elif "single document" in str(error.context):
        suggestion = "Keep one config in a file."
    elif text.lstrip().startswith("```"):
        suggestion = "Delete the ``` lines."
    return f"{location}: not valid YAML ({error.problem}). {suggestion}"
