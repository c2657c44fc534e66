"""The launch specification of a new run, resume or fork. Imports no torch."""

import contextlib
import glob
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from diagnosis import Thresholds
from rollscope import InputError, run_directory
from rollscope.secrets import REDACTED
from rollscope.spool.writer import check_unused
from rollscope_core.code_snapshot import CodeSnapshot
from rollscope_core.code_snapshot.launch_policy import select_snapshot
from rollscope_core.mixture_keys import get_base_key
from store import Run
from trainer import config as configs
from trainer.checkpoints import manifest
from trainer.config import ConfigNote, RunConfig
from trainer.config.code_trust import get_last_launch
from trainer.runtime import slurm
from trainer.tasks.code_loader import load_recorded_snapshots, snapshot_setting
from trainer.web.tokens import RETRIEVAL_VARIABLE, VLLM_VARIABLE

_TIMESTAMP_SUFFIX = re.compile(r"-\d{8}-\d{6}")
_PATH_KEYS = (
    *("data.path", "data.eval_path", "retrieval.index", "retrieval.corpus"),
    "retrieval.encoder",
    *("model.name", "model.tokenizer", "critic.model", "reward.model"),
)


@dataclass(frozen=True)
class LaunchSpec:
    config: RunConfig
    notes: list[ConfigNote]
    out: Path
    start_step: int = 0
    checkpoint: Path | None = None
    resumed_run: Run | None = None
    parent: Run | None = None
    previous_launch: dict[str, Any] = field(default_factory=dict)
    """The launch metadata of the resumed or forked run's last attempt."""
    replay_after_step: int | None = None
    """The step of `checkpoint`, if reaching `start_step` requires replaying parent updates."""
    code_directory: Path = field(default_factory=Path.cwd)
    """The directory from which the user's modules are imported."""
    code_snapshots: dict[str, CodeSnapshot] = field(default_factory=dict)
    """The code that the run executes, by config key."""
    code_changes: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The old and new version of each key whose value is unchanged but whose code was edited."""
    overridden_keys: tuple[str, ...] = ()
    """The keys overridden on a fork's command line."""
    is_external: bool = False
    """Whether the config was converted from another framework's file."""

    def __post_init__(self) -> None:
        Thresholds.parse(self.config.guards.thresholds)

    @property
    def is_fork(self) -> bool:
        """Whether it starts a fork or resumes one."""
        return bool(self.parent or (self.resumed_run and self.resumed_run.info().parent_run_id))


def build_new_run_spec(
    source: str | None, arguments: Sequence[str], out: Path | None
) -> LaunchSpec:
    resolution = configs.resolve_config(source, arguments)
    out = out or _generate_run_directory(resolution.name)
    return LaunchSpec(resolution.config, resolution.notes, out, is_external=resolution.is_external)


def build_resume_spec(path: Path, arguments: Sequence[str]) -> LaunchSpec:
    run = _open_native_run(path)
    info = run.info()
    resolution = configs.resolve_resume(info.config, configs.parse_overrides(arguments))
    step, checkpoint, corruption_warnings = manifest.find_valid_checkpoint(run, None)
    if step < (info.fork_step or 0):
        raise InputError(
            f"{path} has lost the checkpoint that it was forked from. Fork its parent again."
        )
    if resolution.config.steps is not None and resolution.config.steps < step:
        raise InputError(f"{path} is already at step {step}. Set steps above that, or use --fork.")
    notes = resolution.notes + [ConfigNote("warning", text) for text in corruption_warnings]
    if step < info.last_step:
        message = f"The run reached step {info.last_step}, and resumes from checkpoint {step}."
        notes.append(ConfigNote("note", message))
    notes += _estimate_training_time(run, step, resolution.config)
    return LaunchSpec(
        resolution.config, notes, run.path, step, checkpoint, run, None, get_last_launch(run)
    )


def build_fork_spec(
    path: Path,
    max_step: int | None,
    arguments: Sequence[str],
    out: Path | None,
    exact: bool = False,
) -> LaunchSpec:
    if max_step is not None and max_step < 0:
        raise InputError(f"--step {max_step} is negative. Step 0 is the initial model.")
    parent = _open_native_run(path)
    info = parent.info()
    step, checkpoint, corruption_warnings = manifest.find_valid_checkpoint(parent, max_step)
    if step == 0 and info.fork_step and max_step != 0:
        raise InputError(
            f"{path} begins after step {info.fork_step} and has no earlier checkpoint. "
            f"Fork its parent, {info.parent_name}, instead."
        )
    replay_after_step, requested_step = None, info.last_step if max_step is None else max_step
    if exact and requested_step > info.last_step:
        raise InputError(
            f"{path} has reached only step {info.last_step}. Choose an earlier --step."
        )
    if exact and requested_step > step:
        replay_after_step, step = step, requested_step
    overrides = configs.parse_overrides(arguments)
    resolution = configs.resolve_fork(info.config, overrides, step)
    notes = resolution.notes + [ConfigNote("warning", text) for text in corruption_warnings]
    if checkpoint is None and step == 0 != max_step:
        notes.append(
            ConfigNote("note", "No checkpoint is that early: starting from the initial model.")
        )
    if (
        checkpoint
        and step == 0
        and not configs.has_compatible_weights(info.config, resolution.config)
    ):
        checkpoint = None
        notes.append(
            ConfigNote(
                "note", "The parent's warm-up checkpoint is incompatible with these settings."
            )
        )
    notes += _estimate_training_time(parent, step, resolution.config)
    out = out or _generate_run_directory(f"{parent.path.name}-fork")
    launch = get_last_launch(parent)
    if {"model.name", "model.revision"} & overrides.keys() and not step:
        launch.pop("model_commit", None)
        launch.get("model_versions", {}).pop(resolution.config.model.name, None)
    spec = LaunchSpec(
        resolution.config, notes, out, step, checkpoint, None, parent, launch, replay_after_step
    )
    return replace(spec, overridden_keys=tuple(overrides))


def attach_trusted_code(spec: LaunchSpec, overrides: Sequence[str], trusted: bool) -> LaunchSpec:
    """Check that the code of `spec` is trusted, and return `spec` with its code snapshots."""
    source_run = spec.resumed_run or spec.parent
    if not source_run:
        return _select_code(spec, {}, ())
    if not trusted:
        _confirm_servers(spec.config, source_run, overrides)
    code = spec.config.named_code
    if (
        spec.replay_after_step is not None
    ):  # The parent's updates are replayed with the parent's loss.
        code = [
            *code,
            *filter(None, [configs.build_config(source_run.info().config).loss.function]),
        ]
    if not configs.confirm_code(source_run, list(dict.fromkeys(code)), overrides, trusted):
        return _select_code(spec, {}, spec.config.code_settings)
    directory = spec.previous_launch.get("code_directory")
    if directory and Path(directory).is_dir():
        spec = replace(spec, code_directory=Path(directory))
    recorded = load_recorded_snapshots(source_run, spec.config.code_settings)
    return _select_code(spec, recorded, configs.parse_overrides(overrides))


def _select_code(
    spec: LaunchSpec, recorded: dict[str, CodeSnapshot], overridden_keys: Collection[str]
) -> LaunchSpec:
    """Select snapshots: `recorded` for a fork except `overridden_keys`, else the current code."""
    config, source_run = spec.config, spec.resumed_run or spec.parent
    previous_specs = (
        configs.build_config(source_run.info().config).code_settings if source_run else {}
    )
    notes, snapshots, changes = list(spec.notes), {}, dict[str, tuple[str, str]]()
    for key, specs in config.code_settings.items():
        setting, is_overridden = f"{key}={','.join(specs)}", spec.is_fork and key in overridden_keys
        directories = [Path.cwd(), spec.code_directory] if is_overridden else [spec.code_directory]
        snapshots[key], is_stored, edit_notice = select_snapshot(
            setting,
            recorded.get(key),
            partial(_capture_setting_code, config, key, directories),
            use_stored=spec.is_fork and not is_overridden,
        )
        if is_stored:
            if edit_notice:
                notes.append(
                    ConfigNote("note", f"{edit_notice} To include them, give {key} again.")
                )
        elif edit_notice and specs == previous_specs.get(key):
            old, new = (f"{','.join(specs)} (code {s[key].id[:8]})" for s in (recorded, snapshots))
            changes[key] = old, new
            notes.append(ConfigNote("warning", edit_notice))
        elif spec.parent and key not in overridden_keys:
            text = f"The parent has no code snapshot, so {setting} runs as it is now."
            notes.append(ConfigNote("warning", text))
    for snapshot in snapshots.values():
        snapshot.register_secrets()
    return replace(spec, notes=notes, code_snapshots=snapshots, code_changes=changes)


def _capture_setting_code(config: RunConfig, key: str, directories: list[Path]) -> CodeSnapshot:
    """Snapshot the code that `key` names, from the first of `directories` that contains it."""
    for directory in directories[:-1]:
        if (snapshot := snapshot_setting(config, key, directory)).contents:
            return snapshot
    return snapshot_setting(config, key, directories[-1])


def _confirm_servers(config: RunConfig, source_run: Run, overrides: Sequence[str]) -> None:
    """Refuse to send the user's tokens to a server that an unsigned run names."""
    servers = {
        "retrieval.url": (RETRIEVAL_VARIABLE, config.retrieval.url),
        "vllm.urls": (VLLM_VARIABLE, ", ".join(config.vllm.urls)),
    }
    for key, (variable, urls) in servers.items():
        sends_token = (
            urls and os.environ.get(variable) and key not in configs.parse_overrides(overrides)
        )
        if sends_token and not configs.is_signed_by_user(source_run):
            raise InputError(
                f"Your {variable} would be sent to {urls!r}, and the run has no valid "
                f"signature from your account. Set {key} yourself, or add --trust-code."
            )


def resume_if_requeued(spec: LaunchSpec, has_explicit_output: bool) -> LaunchSpec:
    """In a requeued Slurm job, which repeats its command, return a spec that resumes its run."""
    if spec.resumed_run or not slurm.is_requeued():
        return spec
    stem = _TIMESTAMP_SUFFIX.split(spec.out.name)[0]
    paths = (
        [spec.out]
        if has_explicit_output
        else sorted(spec.out.parent.glob(f"{glob.escape(stem)}-*"))
    )
    requested_settings = configs.flatten_config(make_paths_absolute(spec.config).to_dict())
    for run in (Run(path) for path in paths if run_directory.is_run(path)):
        info, variables = run.info(), get_last_launch(run).get("environment", {})
        same_job = variables.get(slurm.JOB_VARIABLE) == os.environ.get(slurm.JOB_VARIABLE)
        if info.source != "rollscope" or not (has_explicit_output or same_job):
            continue
        stored_settings = configs.flatten_config(info.config)
        requested_config = configs.build_config(
            requested_settings, {"steps": requested_settings["steps"] or stored_settings["steps"]}
        )
        same_parent = info.parent_run_id == (spec.parent and spec.parent.info().run_id)
        if same_parent and not configs.diff_configs(
            configs.build_config(stored_settings), requested_config
        ):
            redacted_keys = [
                key for key, value in stored_settings.items() if REDACTED in str(value)
            ]
            resume_spec = build_resume_spec(
                run.path, [configs.format_override(k, requested_settings[k]) for k in redacted_keys]
            )
            note = ConfigNote("note", f"Slurm requeued this job, so {run.path} is resumed.")
            notes = [note, *resume_spec.notes]
            resume_spec = replace(resume_spec, notes=notes, code_directory=spec.code_directory)
            if not configs.is_signed_by_user(run):
                return replace(resume_spec, code_snapshots=spec.code_snapshots)
            return _select_code(
                resume_spec, load_recorded_snapshots(run, requested_config.code_settings), ()
            )
    return spec


def reserve_output_directory(spec: LaunchSpec) -> None:
    """Check that the output directory is free and pin the start checkpoint, before models load."""
    if not spec.resumed_run:
        check_unused(spec.out)
    elif heartbeat := spec.resumed_run.get_heartbeat():
        raise InputError(
            f"{spec.out} is still training (PID {heartbeat.pid} on {heartbeat.host}). "
            "Stop it, or use --fork."
        )
    retention = spec.parent and configs.build_config(spec.parent.info().config).checkpoint
    if spec.checkpoint and retention and (retention.keep or retention.thin_to):
        with contextlib.suppress(OSError):  # A read-only parent prunes nothing.
            (spec.checkpoint / manifest.PIN_FILE).touch()


def make_paths_absolute(config: RunConfig) -> RunConfig:
    """Make local paths absolute, so that a resume or fork finds them from any working directory."""
    flat = configs.flatten_config(config.to_dict())
    paths = {
        key: Path(value).expanduser()
        for key, value in flat.items()
        if get_base_key(key) in _PATH_KEYS and value not in (None, "pocket")
    }
    absolute_paths = {key: str(path.absolute()) for key, path in paths.items() if path.exists()}
    return configs.build_config(flat, absolute_paths)


def _estimate_training_time(run: Run, start: int, config: RunConfig) -> list[ConfigNote]:
    seconds = run.signals().get("step_seconds")
    if seconds is None or not config.steps or config.steps <= start:
        return []
    duration = timedelta(seconds=round(seconds.median() * (config.steps - start)))
    return [
        ConfigNote(
            "note", f"At the run's median step time, reaching step {config.steps} takes {duration}."
        )
    ]


def _open_native_run(path: Path) -> Run:
    run = Run(path)
    if (info := run.info()).source != "rollscope":
        advice = "Use rollscope fork." if info.forkable else "Continue it with that trainer."
        raise InputError(f"{path} was produced by another trainer ({info.source}). {advice}")
    return run


def _generate_run_directory(stem: str) -> Path:
    stem = _TIMESTAMP_SUFFIX.sub("", stem)
    name = f"{stem}-{datetime.now():%Y%m%d-%H%M%S}"
    candidates = (Path("runs", f"{name}-{n}" if n > 1 else name) for n in range(1, 1000))
    return next(path for path in candidates if not path.exists())
