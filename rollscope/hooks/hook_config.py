"""The configuration that `record` and `fork` pass to the hooks in a trainer's processes."""

import contextlib
import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import rollscope
from rollscope import run_directory

_FILE, _FORKED, _ATTACHED, _CHECKOUT = "plan.json", "forked", "attached", "checkout"


@dataclass
class HookConfig:
    run: str
    launch: dict[str, Any] = field(default_factory=dict)
    """Stored with the attempt, so that it can be launched again."""
    relaunched: bool = False
    """Whether Rollscope chooses the starting checkpoint, as in a fork or a resume."""
    checkpoint: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    """Changed settings, under the trainer's keys."""
    output: str | None = None
    """The trainer's output directory in a fork."""
    until: int | None = None
    """The step at which to stop, without changing the learning rate schedule."""
    parent: dict[str, Any] = field(default_factory=dict)
    """Fields of a fork's `RunHeader`."""
    unfinished_attempt: int | None = None
    """The interrupted attempt that this launch follows, as after a requeue."""
    launch_rank: int = 0
    """The index of the `record` command, where a job runs one on each node."""
    checkout: dict[str, str] = field(default_factory=dict)
    """For a fork, the `original` directory of the user's code, and the `copy` that it runs from."""

    @property
    def slice_by(self) -> str | None:
        """The dataset column that holds the slice. As part of `launch`, a fork inherits it."""
        return self.launch.get("slice_by")

    @property
    def directory(self) -> Path:
        return Path(self.run, run_directory.HOOK + self._rank_suffix)

    @property
    def log_path(self) -> Path:
        return Path(self.run, run_directory.LOG + self._rank_suffix)

    @property
    def _rank_suffix(self) -> str:
        return f".{self.launch_rank}" if self.launch_rank else ""

    def prepend_hook(self, python_path: str | None) -> str:
        """Return `python_path` with the hook's directory first, and only once."""
        entries = python_path.split(os.pathsep) if python_path else []
        return os.pathsep.join(dict.fromkeys([str(self.directory), *entries]))

    def restore_paths(self, value: Any) -> Any:
        """Replace paths into the checkout, which is removed when the fork ends, in `value`."""
        if isinstance(value, Mapping):
            return {key: self.restore_paths(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.restore_paths(item) for item in value]
        if isinstance(value, str) and self.checkout:
            original = self.checkout["original"].rstrip("/")
            return value.replace(f"{self.checkout['copy']}/", f"{original}/")
        return value

    @staticmethod
    def load_from(directory: str) -> "HookConfig":
        return HookConfig(**json.loads(Path(directory, _FILE).read_bytes()))

    def install_hooks(self) -> None:
        """Create the hook directory.

        It gets only `rollscope`, since a user may have a `store` or `trainer`.
        """
        shutil.rmtree(self.directory, ignore_errors=True)
        package = Path(rollscope.__file__).parent
        shutil.copytree(
            package, self.directory / package.name, ignore=shutil.ignore_patterns("*.pyc")
        )
        shutil.copy(package / "hooks" / "sitecustomize.py", self.directory)
        (self.directory / _FILE).write_text(json.dumps(asdict(self)))
        if self.relaunched:
            (self.directory / _FORKED).touch()
        if self.checkout:
            paths = (self.checkout["original"], self.checkout["copy"])
            (self.directory / _CHECKOUT).write_bytes(b"\0".join(map(os.fsencode, paths)))

    def mark_attached(self) -> None:
        """Record that a hook will write the steps, so that console output is only logged."""
        with contextlib.suppress(OSError):
            (self.directory / _ATTACHED).touch()

    @property
    def attached(self) -> bool:
        return (self.directory / _ATTACHED).exists()
