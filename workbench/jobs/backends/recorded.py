"""The backend for TRL and verl runs that were trained under `rollscope record`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from rollscope_core.trust import require_trust
from store import Run
from store.replays import ExternalWeights, ReplayableUpdate
from workbench.jobs import launch, launch_specs
from workbench.jobs.backends.protocol import ForkRequest, ReplayPreview, RunBackend
from workbench.jobs.launch_specs import LaunchPreview, LaunchTemplate
from workbench.recording import checkpoints, fork_launcher
from workbench.recording import command as commands
from workbench.recording.settings import parse_settings
from workbench.recording.supervisor import print_status
from workbench.server.workspace import RUNS


class RecordedBackend(RunBackend):
    def __init__(self, run: Run) -> None:
        self._run, self._info = run, run.info()

    def require_trainer(self, action: str) -> None:
        commands.require_runnable(fork_launcher.require_forkable(self._run, action))

    def list_start_steps(self) -> list[int]:
        steps = sorted(fork_launcher.list_intact_checkpoints(self._run))
        fork_launcher.find_start_checkpoint(
            self._run, min(steps, default=None)
        )  # Raises if `steps` is empty.
        return steps

    def find_start_step(self, max_step: int | None) -> int:
        return fork_launcher.find_start_checkpoint(self._run, max_step)[0]

    def parse_overrides(self, arguments: Sequence[str]) -> dict[str, Any]:
        return parse_settings(arguments)

    def build_experiment_arguments(self, start_step: int, last_step: int) -> list[str]:
        fork_arguments = ["--fork", str(self._run.path), "--step", str(start_step)]
        return [*fork_arguments, launch.RECORDED_FLAG, "--no-guards", f"--until={last_step}"]

    def create_fork_template(self, max_step: int | None) -> LaunchTemplate:
        path, config = self._run.path, self._info.config
        step = self.find_start_step(max_step)
        template = self._create_template(["--fork", str(path), "--step", str(step)], step)
        steps_key = fork_launcher.TRAINER_KEYS[self._info.source].total_steps_key
        return replace(
            template,
            cli_arguments=["fork", str(path), f"--step={step}"],
            suggested_overrides=launch_specs.suggest_total_steps(
                steps_key, config.get("steps") or None, step
            ),
        )

    def create_resume_template(self, step: int) -> LaunchTemplate:
        template = self._create_template(["--resume", str(self._run.path)], step)
        return replace(template, resumed_directory=self._run.path, accepts_overrides=False)

    def confirm_job_code(self, code: list[str], overrides: Sequence[str], trusted: bool) -> bool:
        require_trust(code, "run", trusted)
        return bool(code)

    def run_fork(self, request: ForkRequest) -> int:
        default_name = launch.generate_unique_name(RUNS, f"{self._run.path.name}-fork")
        output_directory = request.output_directory or RUNS / default_name
        exit_code = fork_launcher.fork_run(
            self._run,
            request.max_start_step,
            parse_settings(request.overrides),
            output_directory,
            until=request.last_step,
            trusted=request.trusted,
            stop_on=request.stop_on,
        )
        print_status(commands.summarize_recording(output_directory))
        return exit_code

    def preview_replay(self, update: ReplayableUpdate, has_snapshot: bool) -> ReplayPreview:
        weights = checkpoints.find_nearest_weights(self._run, update.step)
        caveat = "" if weights.is_exact_for(update) else ", which makes it approximate"
        code = checkpoints.list_untrusted_code(self._run, weights)
        return ReplayPreview(weights.format_label() + caveat, code)

    def prepare_replay(
        self, update: ReplayableUpdate, trusted: bool, progress: Callable[[str], object]
    ) -> AbstractContextManager[ExternalWeights]:
        weights = checkpoints.find_nearest_weights(self._run, update.step)
        return checkpoints.open_as_safetensors(self._run, weights, trusted, progress)

    def _create_template(self, arguments: list[str], step: int) -> LaunchTemplate:
        command = fork_launcher.require_forkable(self._run)
        base = fork_launcher.get_source_settings(self._info)
        untrusted_code = fork_launcher.list_untrusted_code(self._run)
        source_keys = self._info.config.get("imported", {}).get("settings", {})

        def preview_launch(overrides: Sequence[str]) -> LaunchPreview:
            changed_settings = fork_launcher.resolve_overrides(
                self._info, parse_settings(overrides), step
            )
            return LaunchPreview(
                settings=base | changed_settings,
                changes={key: (base.get(key), value) for key, value in changed_settings.items()},
                code=untrusted_code,
                code_overrides=list(filter(fork_launcher.may_name_code, overrides)),
            )

        return LaunchTemplate(
            arguments=[*arguments, launch.RECORDED_FLAG],
            name_stem=f"{self._run.path.name}-fork",
            base_settings=base,
            preview_launch=preview_launch,
            start=(self._run.path, step),
            source_keys={key: name for key, name in source_keys.items() if name in base},
            recorded_command=command,
        )
