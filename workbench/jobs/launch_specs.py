"""Launch templates, which preview and validate a launch before anything starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from rollscope import InputError, run_directory
from store import Run
from trainer.config import (
    ConfigNote,
    ResolvedConfig,
    RunConfig,
    diff_configs,
    find_missing_files,
    list_recipe_names,
    resolve_config,
)
from workbench.recording.command import RecordedCommand
from workbench.render.formats import format_duration

_EXTRA_STEPS = 20


@dataclass(frozen=True)
class LaunchPreview:
    """The result of applying overrides to a `LaunchTemplate`."""

    settings: dict[str, Any]
    """Equal for two launches that would train identically."""
    changes: dict[str, tuple[Any, Any]]
    """The old and new value of each changed key."""
    code: list[str]
    """The code that the launch would run."""
    code_overrides: list[str] = field(default_factory=list)
    """Overrides of a recorded trainer that may name further code."""
    notes: list[ConfigNote] = field(default_factory=list)
    native_config: RunConfig | None = None


@dataclass(frozen=True)
class LaunchTemplate:
    """A new run, fork or resume, before its `key=value` overrides are applied."""

    arguments: list[str]
    """The arguments for `launch.start_trainer` that precede the overrides."""
    name_stem: str
    base_settings: dict[str, Any]
    preview_launch: Callable[[Sequence[str]], LaunchPreview]
    cli_arguments: list[str] | None = None
    """The equivalent of `arguments` for the `rollscope` command, if there is one."""
    suggested_overrides: dict[str, Any] = field(default_factory=dict)
    accepts_overrides: bool = True
    start: tuple[Path, int] | None = None
    """The run and step that a fork or resume starts from."""
    resumed_directory: Path | None = None
    source_keys: dict[str, str] | None = None
    """A recorded trainer's key for each of Rollscope's config keys."""
    recorded_command: RecordedCommand | None = None

    def validate_overrides(self, overrides: Sequence[str]) -> LaunchPreview:
        """Return the preview of `overrides`, or raise InputError if it cannot train."""
        preview = self.preview_launch(overrides)
        _reject_missing_settings(preview.notes)
        return preview


def create_new_run_template(source: str) -> LaunchTemplate:
    if source not in list_recipe_names():
        source = str(Path(source).expanduser().absolute())
    resolved_config = resolve_config(source)
    return create_native_template(
        [source], resolved_config.name, resolved_config.config, partial(resolve_config, source)
    )


def create_native_template(
    arguments: list[str],
    name_stem: str,
    base: RunConfig,
    resolve_config: Callable[[Sequence[str]], ResolvedConfig],
) -> LaunchTemplate:
    """`resolve_config` applies `key=value` overrides to `base` as the trainer will."""

    def preview_launch(overrides: Sequence[str]) -> LaunchPreview:
        resolved_config = resolve_config(overrides)
        config = resolved_config.config
        return LaunchPreview(
            settings=config.to_dict(),
            changes=diff_configs(base, config),
            code=config.named_code,
            notes=resolved_config.notes + find_missing_files(config),
            native_config=config,
        )

    return LaunchTemplate(
        arguments, name_stem, base.to_dict(), preview_launch, ["train", *arguments]
    )


def require_trainable(resolved: ResolvedConfig) -> None:
    _reject_missing_settings([*resolved.notes, *find_missing_files(resolved.config)])


def _reject_missing_settings(notes: list[ConfigNote]) -> None:
    if missing := dict.fromkeys(note.text for note in notes if note.kind == "missing"):
        raise InputError("The config cannot train as it is. " + " ".join(missing))


def describe_cost(run: Run, start: int, end: int, run_count: int = 1) -> str:
    """Estimate the time and disk space for `run_count` runs from step `start` to `end`."""
    (statistics,) = run.rows(
        "SELECT (SELECT median(value) FROM signals WHERE name = 'step_seconds') AS seconds, "
        "(SELECT max(bytes) FROM checkpoints) AS checkpoint, (SELECT count(*) FROM steps) AS steps"
    )
    if not statistics["steps"] or statistics["seconds"] is None:
        return "The run has no timed step to estimate time and disk space from."
    store_bytes = (run.path / run_directory.STORE).stat().st_size * max(
        1, (end - start) / statistics["steps"]
    )
    total_bytes = run_count * (store_bytes + 2 * (statistics["checkpoint"] or 0))
    training_time = format_duration(run_count * (end - start) * statistics["seconds"])
    return (
        f"At this run's median step time: {training_time} of training, excluding model loading, "
        f"and {total_bytes / 1e6:,.0f} MB of disk."
    )


def suggest_total_steps(key: str, total_steps: int | None, start_step: int) -> dict[str, Any]:
    """Return an override that raises `key` if a run from `start_step` has no steps left."""
    if total_steps is None or total_steps > start_step:
        return {}
    return {key: start_step + max(_EXTRA_STEPS, start_step // 2)}
