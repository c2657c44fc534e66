"""The backend for runs of Rollscope's own trainer."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rollscope import InputError
from store import Run
from store.replays import ReplayableUpdate
from trainer.config import (
    ResolvedConfig,
    build_config,
    confirm_code,
    parse_overrides,
    require_train_extra,
    resolve_fork,
    resolve_resume,
)
from workbench.jobs import launch, launch_specs
from workbench.jobs.backends.protocol import ForkRequest, ReplayPreview, RunBackend
from workbench.jobs.launch_specs import LaunchTemplate
from workbench.server.workspace import is_sample

_RECORDED_PROCESSES = "--processes=recorded"


class NativeBackend(RunBackend):
    def __init__(self, run: Run) -> None:
        self._run, self._config = run, run.info().config

    def require_trainer(self, action: str) -> None:
        require_train_extra(action[0].upper() + action[1:])

    def list_start_steps(self) -> list[int]:
        return sorted({0, *self._run.checkpoints()})

    def find_start_step(self, max_step: int | None) -> int:
        return max(step for step in self.list_start_steps() if max_step is None or step <= max_step)

    def parse_overrides(self, arguments: Sequence[str]) -> dict[str, Any]:
        return parse_overrides(arguments)

    def build_experiment_arguments(self, start_step: int, last_step: int) -> list[str]:
        return ["--fork", str(self._run.path), "--step", str(start_step), _RECORDED_PROCESSES]

    def create_fork_template(self, max_step: int | None) -> LaunchTemplate:
        path = self._run.path
        step = self.find_start_step(max_step)
        return self._create_template(
            ["--fork", str(path), "--step", str(step)],
            f"{path.name}-fork",
            step,
            lambda overrides: resolve_fork(self._config, parse_overrides(overrides), step),
        )

    def create_resume_template(self, step: int) -> LaunchTemplate:
        path = self._run.path
        if is_sample(path):
            raise InputError("Sample runs are read-only. Fork this one instead.")

        def resolve_config(overrides: Sequence[str]) -> ResolvedConfig:
            resolved_config = resolve_resume(self._config, parse_overrides(overrides))
            if (total_steps := resolved_config.config.steps) is not None and total_steps <= step:
                raise InputError(f"The run is at step {step}. Set steps above that to continue it.")
            return resolved_config

        template = self._create_template(["--resume", str(path)], path.name, step, resolve_config)
        return replace(template, resumed_directory=path)

    def confirm_job_code(self, code: list[str], overrides: Sequence[str], trusted: bool) -> bool:
        return bool(code) and confirm_code(self._run, code, overrides, trusted)

    def run_fork(self, request: ForkRequest) -> int:
        options = {
            "--fork": self._run.path,
            "--step": request.max_start_step,
            "--out": request.output_directory,
            "steps": request.last_step,
            f"guards.on_{request.stop_on}": None if request.stop_on == "never" else "stop",
        }
        arguments = [f"{name}={value}" for name, value in options.items() if value is not None]
        if request.trusted:
            arguments.append(launch.TRUST_CODE_FLAG)
        os.execv(
            launch.TRAINER_COMMAND[0], [*launch.TRAINER_COMMAND, *arguments, *request.overrides]
        )

    def preview_replay(self, update: ReplayableUpdate, has_snapshot: bool) -> ReplayPreview:
        weights = "the weights saved at the spike" if has_snapshot else "the preceding checkpoint"
        return ReplayPreview(weights, self._list_loss_code())

    @contextlib.contextmanager
    def prepare_replay(
        self, update: ReplayableUpdate, trusted: bool, progress: Callable[[str], object]
    ) -> Iterator[None]:
        self.confirm_job_code(self._list_loss_code(), [], trusted)
        yield None

    def _list_loss_code(self) -> list[str]:
        custom_loss = build_config(self._config).loss.function
        return [custom_loss] if custom_loss else []

    def _create_template(
        self,
        arguments: list[str],
        name_stem: str,
        step: int,
        resolve_config: Callable[[Sequence[str]], ResolvedConfig],
    ) -> LaunchTemplate:
        base = build_config(self._config)
        template = launch_specs.create_native_template(
            [*arguments, _RECORDED_PROCESSES], name_stem, base, resolve_config
        )
        suggested_steps = launch_specs.suggest_total_steps("steps", base.steps, step)
        return replace(template, suggested_overrides=suggested_steps, start=(self._run.path, step))
