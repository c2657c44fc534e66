"""A parser of the configs that trainers print."""

import ast
import contextlib
import re
import warnings
from typing import Any

from workbench.importers.items import ConfigItem, as_config

_TREE = re.compile(
    r"(?:^|[Cc]onfig:? ?)(\{'(?:actor_rollout_ref|data|actor|method|algorithm|checkpointing)':)"
)
_CALL = re.compile(r"\b(?:(?:GRPO|PPO|RLOO)Config|(?:Training|RLHF)Arguments|Namespace)(\()")
_KEYWORD = re.compile(r"(?:^ *|[(,] ?)([a-z_]\w{0,80}) ?= ?('[^']{0,500}'|[^,()\s]{0,200})", re.M)
_COMMAND = re.compile(
    r"\b(?:python[\d.]*|torchrun|deepspeed|accelerate|swift) .{0,400}?"
    r"(?:verl|openrlhf|recipe|train|grpo|rlhf|ppo)"
)
_OVERRIDE = re.compile(r"(?<!\S)\+{0,2}([a-z_][\w.]{0,200})=(\S{1,500})")
_FLAG = re.compile(r"(?<!\S)--([a-z][\w.-]{0,200})(?:[ =](?!--)(\S{1,500}))?")
_MEGATRON = re.compile(r" {2}(\w{1,80}) \.{3,80} (.{0,500})")
_MAX_LINES, _MAX_CHARACTERS = 4000, 2**19


class ConfigFinder:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._stream: str | None = None
        self._depth = self._size = 0
        self._arguments: dict[str, Any] = {}

    def feed_line(self, text: str, stream: str | None) -> ConfigItem | None:
        """Parse one line of `stream`, and return a config if it completes one.

        Streams may interleave.
        """
        if self._lines:
            return self._append_line(text) if stream == self._stream else None
        if start := ("{'" in text and _TREE.search(text)) or ("(" in text and _CALL.search(text)):
            self._stream, self._depth, self._size = stream, 0, 0
            return self._append_line(text[start.start(1) :])
        if " ..." in text and (row := _MEGATRON.fullmatch(text)):
            if len(self._arguments) < _MAX_LINES:
                self._arguments[row[1]] = _parse_literal(row[2])
        elif "end of arguments" in text:
            arguments, self._arguments = self._arguments, {}
            return as_config(arguments)
        elif ("=" in text or " --" in text) and (command := _COMMAND.search(text[:2000])):
            command_text = text[command.start() :].replace("'", "").replace('"', "")
            pairs = [*_FLAG.findall(command_text), *_OVERRIDE.findall(command_text)]
            if len(pairs) >= 3:
                return as_config({key: _parse_literal(value or "True") for key, value in pairs})
        return None

    def _append_line(self, text: str) -> ConfigItem | None:
        self._lines.append(text)
        open_bracket, close_bracket = "{}" if self._lines[0][:1] == "{" else "()"
        self._depth += text.count(open_bracket) - text.count(close_bracket)
        self._size += len(text)
        if self._depth > 0 and len(self._lines) < _MAX_LINES and self._size < _MAX_CHARACTERS:
            return None
        config_text, self._lines = "\n".join(self._lines)[:_MAX_CHARACTERS], []
        if open_bracket == "(":
            return as_config(
                {key: _parse_literal(value) for key, value in _KEYWORD.findall(config_text)}
            )
        tree = _parse_literal(re.sub(r"(?<=: )-?(inf|nan)(?=[,}])", r"'\g<0>'", config_text))
        return as_config(tree) if isinstance(tree, dict) else None


def _parse_literal(text: str) -> Any:
    """Return `text` as a Python literal, without executing code, or unchanged if it is not one."""
    text = {"true": "True", "false": "False", "null": "None"}.get(text.strip(), text.strip())
    errors = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
    with contextlib.suppress(*errors), warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)
    return text
