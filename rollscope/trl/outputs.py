"""Keeping a forked script from saving models over its parent's, on disk or on the hub.

The fork's own working directory takes what the script writes to a relative path.
"""

import contextlib
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import PushToHubMixin

from rollscope.hooks.function_wrapper import wrap_attribute

_SAVERS = ("PreTrainedModel", "PreTrainedTokenizerBase", "ProcessorMixin")


def redirect_outputs(script_output: str | None, fork_output: str) -> None:
    """`script_output` is the `output_dir` that the script gave, which `fork_output` replaces."""
    if hasattr(transformers.Trainer, "_rollscope_output"):
        return
    transformers.Trainer._rollscope_output = fork_output  # pyright: ignore[reportAttributeAccessIssue]
    mapper = _OutputMapper(Path(script_output or "trainer_output"), Path(fork_output))
    savers = [getattr(transformers, name) for name in _SAVERS]
    with contextlib.suppress(ImportError):
        import peft

        savers.append(peft.PeftModel)
    for saver in savers:
        wrap_attribute(saver, "save_pretrained", partial(_save_model, mapper, "save_directory"))
    wrap_attribute(transformers.Trainer, "save_model", partial(_save_model, mapper, "output_dir"))
    for pusher in (*savers, PushToHubMixin, transformers.Trainer):
        wrap_attribute(
            pusher, "push_to_hub", lambda *_, **__: print("rollscope: a fork pushes nothing.")
        )
    wrap_attribute(torch, "save", partial(_save_tensors, mapper))
    mapper.isolate_script_output()


class _OutputMapper:
    def __init__(self, script_output: Path, fork_output: Path) -> None:
        self._script_output, self._fork_output = script_output.resolve(), fork_output.resolve()
        self._run = self._fork_output.parent

    def isolate_script_output(self) -> None:
        """Link the script's `output_dir` to the fork's, or protect it if it is the parent's."""
        self._fork_output.mkdir(parents=True, exist_ok=True)
        if self._script_output.is_relative_to(self._run):
            with contextlib.suppress(FileExistsError):
                self._script_output.parent.mkdir(parents=True, exist_ok=True)
                target = os.path.relpath(self._fork_output, self._script_output.parent)
                self._script_output.symlink_to(target)
        elif not Path.home().is_relative_to(self._script_output):
            sys.addaudithook(self._refuse_parent_write)

    def map_path(self, path: Any) -> Any:
        """Return where a model that is meant for `path` is saved."""
        if not isinstance(path, str | os.PathLike):
            return path
        if (resolved_path := Path(path).resolve()).is_relative_to(self._run):
            return path
        inside = resolved_path.is_relative_to(self._script_output)
        name = resolved_path.relative_to(self._script_output) if inside else resolved_path.name
        (self._fork_output / name).parent.mkdir(parents=True, exist_ok=True)
        return str(self._fork_output / name)

    def is_parent_output(self, path: Any) -> bool:
        if not isinstance(path, str | os.PathLike):
            return False
        resolved_path = Path(path).resolve()
        return resolved_path.is_relative_to(
            self._script_output
        ) and not resolved_path.is_relative_to(self._run)

    def _refuse_parent_write(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write and self.is_parent_output(arguments[0]) and Path(arguments[0]).is_file():
            raise PermissionError(
                f"A fork must not overwrite {arguments[0]}, which is its parent's. Have the script "
                "derive that path from the output_dir of its config."
            )


def _save_model(
    mapper: _OutputMapper, parameter: str, original: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    kwargs.pop("push_to_hub", None)
    if args or parameter in kwargs:
        path = mapper.map_path(args[0] if args else kwargs.pop(parameter))
        return original(model, path, *args[1:], **kwargs)
    return original(model, **kwargs)


def _save_tensors(
    mapper: _OutputMapper, original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(obj, mapper.map_path(f) if mapper.is_parent_output(f) else f, *args, **kwargs)
