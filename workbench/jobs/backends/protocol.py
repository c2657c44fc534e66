"""The operations that differ between native and recorded runs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from store.replays import ExternalWeights, ReplayableUpdate
from workbench.jobs.launch_specs import LaunchTemplate
from workbench.recording.supervisor import StopOn


@dataclass(frozen=True)
class ForkRequest:
    """The arguments of `rollscope fork`."""

    overrides: Sequence[str]
    max_start_step: int | None
    last_step: int | None
    output_directory: Path | None
    stop_on: StopOn
    trusted: bool


class ReplayPreview(NamedTuple):
    weights_description: str
    code: list[str]
    """The code that the replay would run, which the user must confirm."""


class RunBackend(Protocol):
    def require_trainer(self, action: str) -> None:
        """Raise InputError, naming `action`, unless the run's trainer can start on this machine."""
        ...

    def list_start_steps(self) -> list[int]:
        """Return the steps that a fork can start from, in ascending order. Never empty."""
        ...

    def find_start_step(self, max_step: int | None) -> int:
        """Return the last start step at or before `max_step`. None selects the latest."""
        ...

    def parse_overrides(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Parse `key=value` arguments in the keys of the run's trainer."""
        ...

    def build_experiment_arguments(self, start_step: int, last_step: int) -> list[str]:
        """Return the launch arguments, before the overrides, of one run of an experiment."""
        ...

    def create_fork_template(self, max_step: int | None) -> LaunchTemplate:
        """Return the template of a fork from the last checkpoint at or before `max_step`."""
        ...

    def create_resume_template(self, step: int) -> LaunchTemplate:
        """Return the template that resumes the run, whose last checkpoint is at `step`."""
        ...

    def confirm_job_code(self, code: list[str], overrides: Sequence[str], trusted: bool) -> bool:
        """Raise InputError unless `code` may run. Return whether jobs need `--trust-code`."""
        ...

    def run_fork(self, request: ForkRequest) -> int:
        """Train a fork in the foreground, and return the trainer's exit code."""
        ...

    def preview_replay(self, update: ReplayableUpdate, has_snapshot: bool) -> ReplayPreview:
        """Describe the replay of `update`. `has_snapshot` is set if its weights were saved."""
        ...

    def prepare_replay(
        self, update: ReplayableUpdate, trusted: bool, progress: Callable[[str], object]
    ) -> AbstractContextManager[ExternalWeights | None]:
        """Check trust, and yield the weights to load, or None if the trainer restores its own."""
        ...
