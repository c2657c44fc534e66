"""Rerunning a recorded run's command, as a fork or to resume it in place."""

import contextlib
import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from diagnosis.evidence import Evidence
from rollscope import InputError, run_directory
from rollscope.hooks import checkpoint_fingerprints
from rollscope.hooks.hook_config import HookConfig
from rollscope.hooks.session import EFFECTIVE_LR_METRIC
from rollscope.spool.writer import check_unused
from rollscope_core.code_snapshot import WORKING_DIRECTORY, CodeSnapshot
from rollscope_core.code_snapshot.launch_policy import select_snapshot
from rollscope_core.trust import require_trust
from store import Run, RunInfo
from trainer.config import get_last_launch, parse_value
from workbench.jobs import launch
from workbench.recording import command as commands
from workbench.recording import output_lock, user_code, vllm_server
from workbench.recording.command import RecordedCommand
from workbench.recording.supervisor import StopOn, print_status, supervise_command
from workbench.recording.user_code import Invocation
from workbench.render.formats import format_number

_SCRIPT_OUTPUT_KEY = "script_output_directory"
"""In a fork's `launch`: the output directory that the command itself names."""
_TRACKER_RUN_VARIABLES = ("WANDB_RUN_ID", "WANDB_RESUME", "MLFLOW_RUN_ID")
"""Variables that would make a tracker continue the parent's run."""


@dataclass(frozen=True)
class TrainerKeys:
    """The config keys of a trainer that forks and experiments need."""

    total_steps_key: str
    output_key: str
    seed_keys: tuple[str, ...]
    reserved_prefixes: tuple[str, ...]
    """Key prefixes that a fork sets itself."""
    experiment_overrides: Mapping[str, Any]
    evaluate_at_start_key: str


TRAINER_KEYS = {
    "trl": TrainerKeys(
        "max_steps",
        "output_dir",
        ("seed",),
        ("output_dir", "resume_from_checkpoint", "logging_dir", "push_to_hub"),
        {"save_strategy": "no", "report_to": "none", "load_best_model_at_end": False},
        "eval_on_start",
    ),
    "verl": TrainerKeys(
        "trainer.total_training_steps",
        "trainer.default_local_dir",
        ("data.seed", "actor_rollout_ref.rollout.seed", "actor_rollout_ref.actor.data_loader_seed"),
        ("trainer.default_local_dir", "trainer.default_hdfs_dir", "trainer.resume_", "hydra."),
        {"trainer.save_freq": -1, "trainer.logger": ["console"]},
        "trainer.val_before_train",
    ),
}


def require_forkable(run: Run, action: str = "a fork") -> RecordedCommand:
    command = commands.require_command(run, action)
    if not run.info().forkable:
        raise InputError(
            f"{run.path} is from a trainer that Rollscope cannot fork. It supports "
            "TRL's GRPO and RLOO, and verl. Train with and without the fix yourself, "
            "and compare with rollscope verdict."
        )
    return command


def get_source_settings(info: RunInfo) -> dict[str, Any]:
    return info.config.get("source_config", {})


def list_untrusted_code(run: Run) -> list[str]:
    """Return a description of the run's command, unless this user signed it at this path."""
    command = require_forkable(run)
    return [] if command.is_signed_by_user(run.path) else [command.describe_execution()]


def may_name_code(setting: str) -> bool:
    """Return whether the `key=value` in `setting` is non-numeric, so may name a reward function."""
    key, _, text = setting.partition("=")
    return not isinstance(parse_value(key, text), int | float | None)


def list_intact_checkpoints(run: Run) -> dict[int, str | None]:
    """Return the paths of the intact checkpoints, by step. The initial model's is None."""
    overwritten = _find_overwritten_checkpoints(run)
    return {
        step: checkpoint_path
        for step, checkpoint_path in _list_checkpoints(run).items()
        if step not in overwritten
    }


def require_not_overwritten(run: Run, step: int | None) -> None:
    """Raise InputError if the last checkpoint up to `step` was overwritten."""
    last_saved_step = max(
        (
            checkpoint_step
            for checkpoint_step in _list_checkpoints(run)
            if step is None or checkpoint_step <= step
        ),
        default=None,
    )
    if last_saved_step is not None and (
        checkpoint_path := _find_overwritten_checkpoints(run).get(last_saved_step)
    ):
        available_steps = ", ".join(map(str, list_intact_checkpoints(run))) or "none"
        raise InputError(
            f"{checkpoint_path} has been overwritten since {run.path} saved it, probably by "
            "another run with the same output directory. Steps that it can still start "
            f"from: {available_steps}."
        )


def _find_overwritten_checkpoints(run: Run) -> dict[int, str]:
    saved = (
        (step, checkpoint_path)
        for step, checkpoint_path in _list_checkpoints(run).items()
        if checkpoint_path
    )
    return {
        s: checkpoint_path
        for s, checkpoint_path in saved
        if checkpoint_fingerprints.is_overwritten(run.path, s, Path(checkpoint_path))
    }


def _list_checkpoints(run: Run) -> dict[int, str | None]:
    command = require_forkable(run)
    first_step = run.rows("SELECT min(start_step) AS step FROM attempts")[0]["step"]
    checkpoints: dict[int, str | None] = {} if first_step else {0: None}
    if command.forked_from and Path(command.forked_from).is_dir():
        checkpoints[first_step] = command.forked_from
    return checkpoints | {step: str(path) for step, path in run.checkpoints().items()}


def find_start_checkpoint(run: Run, step: int | None) -> tuple[int, str | None]:
    """Return the step and path of the last intact checkpoint at or before `step`."""
    require_not_overwritten(run, step)
    checkpoints = list_intact_checkpoints(run)
    if not (
        eligible_steps := [
            checkpoint_step
            for checkpoint_step in checkpoints
            if step is None or checkpoint_step <= step
        ]
    ):
        available_steps = ", ".join(map(str, checkpoints)) or "none"
        raise InputError(
            f"{run.path} has no checkpoint that early. Those still on disk: {available_steps}."
        )
    return max(eligible_steps), checkpoints[max(eligible_steps)]


def resolve_overrides(info: RunInfo, overrides: Mapping[str, Any], start: int) -> dict[str, Any]:
    """Validate `overrides`, and translate `seed` and `steps` into the trainer's keys."""
    trainer, settings, resolved_overrides = TRAINER_KEYS[info.source], get_source_settings(info), {}
    generic_keys = {"seed": trainer.seed_keys, "steps": (trainer.total_steps_key,)}
    for override_key, value in overrides.items():
        for key in generic_keys.get(override_key, [override_key.lstrip("+")]):
            if key.startswith(trainer.reserved_prefixes):
                raise InputError(
                    f"A fork sets {key} itself. Omit it, and set the output directory with --out."
                )
            if key not in settings and not (override_key.startswith("+") and info.source == "verl"):
                raise InputError(_format_unknown_key_error(key, info))
            _check_value_type(key, settings.get(key), value)
            resolved_overrides[key] = value
    total = resolved_overrides.get(trainer.total_steps_key, info.config.get("steps"))
    if isinstance(total, int) and total <= start:
        raise InputError(
            f"The run ends at step {total}, and this starts after step {start}. "
            f"Add {trainer.total_steps_key}=N for more steps, or choose an earlier --step."
        )
    strategy = str(settings.get("actor_rollout_ref.actor.strategy", "fsdp"))
    if (
        start
        and not strategy.startswith("fsdp")
        and any(".optim." in key for key in resolved_overrides)
    ):
        raise InputError(
            f"Under {strategy}, a checkpoint restores its optimizer settings, and "
            "Rollscope can override them only under FSDP. Fork from --step 0."
        )
    return resolved_overrides


def fork_run(
    run: Run,
    step: int | None,
    overrides: Mapping[str, Any],
    out: Path,
    *,
    until: int | None = None,
    trusted: bool = False,
    stop_on: StopOn | None = "never",
) -> int:
    """Fork `run` into `out`, and return the command's exit code."""
    parent, info, out = require_forkable(run), run.info(), out.expanduser().absolute()
    check_unused(out, resumable=False)
    start, checkpoint = find_start_checkpoint(run, step)
    changed_settings = resolve_overrides(info, overrides, start)
    settings = get_source_settings(info)
    if until is not None and until <= start:
        raise InputError(f"The fork starts after step {start}. Set --until above that.")
    commands.require_runnable(parent)
    require_trust(list_untrusted_code(run), "run", trusted)
    fork_fields = {
        "overrides": parent.overrides | changed_settings,
        "forked_from": checkpoint,
        "until": until,
    }
    parent_metadata = {
        "parent_run_id": info.run_id,
        "parent_name": info.name,
        "fork_step": start,
        "changes": {
            k: [settings.get(k), v] for k, v in changed_settings.items() if settings.get(k) != v
        },
        "inherited_signals": Evidence(run).select_inherited_signals(start),
    }
    server = vllm_server.get_server_address(settings | changed_settings)
    if server and server == vllm_server.get_server_address(settings) and run.get_heartbeat():
        raise InputError(
            f"{run.path} is still training with the vLLM server at {server}, whose weights a fork "
            "would overwrite. Give the fork its own, with vllm_server_base_url=URL and "
            "vllm_group_port=PORT, or wait until the run has ended."
        )
    print_status(f"Forking {info.name} after step {start} into {out}: {parent}")
    return _launch_command(
        run,
        parent.model_copy(update=fork_fields),
        out,
        (start, checkpoint),
        parent_metadata,
        stop_on,
    )


def resume_run(run: Run, trusted: bool = False, stop_on: StopOn | None = "never") -> int:
    command = require_forkable(run, "a resume")
    if run.get_heartbeat():
        raise InputError(f"{run.path} is still training. Stop it first, or fork it.")
    start, checkpoint = find_start_checkpoint(run, None)
    resolve_overrides(run.info(), {}, start)
    commands.require_runnable(command)
    require_trust(list_untrusted_code(run), "run", trusted)
    return _launch_command(run, command, run.path, (start, checkpoint), {}, stop_on)


def _select_code(
    source: Run, command: RecordedCommand, start_step: int, is_fork: bool
) -> tuple[CodeSnapshot, list[str]]:
    """Return the code to run, with warnings.

    A resume runs in the user's directory, with any edits.
    """
    recorded_code = user_code.load_recorded_code(source, start_step)
    snapshot, is_stored, edit_notice = select_snapshot(
        "The command",
        recorded_code,
        lambda: user_code.capture_current_code(source, user_code.get_invocation(command)),
        use_stored=bool(recorded_code and (is_fork or not recorded_code.list_modified_files())),
    )
    if not recorded_code:
        edits = [
            f"{name} has changed since the run was recorded."
            for name in command.list_changed_scripts()
        ]
        return snapshot, [user_code.NO_SNAPSHOT_NOTE, *edits]
    if edit_notice and is_stored:
        print_status(edit_notice)
    return snapshot, [edit_notice] if edit_notice and not is_stored else []


@contextlib.contextmanager
def _isolate_fork(
    source: Run, hook_config: HookConfig, invocation: Invocation, snapshot: CodeSnapshot
) -> Iterator[tuple[Invocation, list[str]]]:
    """Yield `invocation` as it runs in the fork's own working directory, with warnings."""
    info = source.info()
    script_output = get_last_launch(source).get(_SCRIPT_OUTPUT_KEY)
    script_output = script_output or get_source_settings(info).get(
        TRAINER_KEYS[info.source].output_key
    )
    hook_config.launch[_SCRIPT_OUTPUT_KEY] = script_output
    model = info.config.get("model", {}).get("name")
    # The model keeps its path, which the fork's checkpoints refer to after the checkout is gone.
    paths = {str(script_output).rstrip("/"): hook_config.output, model: model}
    replacements = {old: new for old, new in paths.items() if old and new and old.startswith("/")}
    if Path(str(invocation.directory)).is_relative_to(str(script_output)):
        replacements.pop(str(script_output).rstrip("/"), None)  # The checkout replaces it.
    environment = {
        k: v for k, v in invocation.environment.items() if k not in _TRACKER_RUN_VARIABLES
    }
    original = replace(invocation, environment=environment)
    # So that the checkout recognizes a run directory.
    hook_config.directory.mkdir(parents=True, exist_ok=True)
    destination = Path(hook_config.run, WORKING_DIRECTORY)
    with user_code.check_out_command(original, snapshot, destination, replacements) as checked_out:
        isolated_command, checkout = checked_out
        hook_config.checkout = {"original": snapshot.manifest.base, "copy": str(checkout.base)}
        for value in hook_config.overrides.values():
            user_code.link_new_file(checkout, value)
        yield isolated_command, checkout.warnings


def _launch_command(
    source: Run,
    command: RecordedCommand,
    out: Path,
    start: tuple[int, str | None],
    parent_metadata: dict[str, Any],
    stop_on: StopOn | None,
) -> int:
    """Run the command of `source` into `out`, from the step and checkpoint in `start`."""
    info = source.info()
    is_fork = bool(parent_metadata or info.parent_run_id)
    snapshot, notes = _select_code(source, command, start[0], is_fork)
    command = command.model_copy(update={"code_snapshot": snapshot.id})
    invocation = user_code.get_invocation(command)
    hook_config = HookConfig(
        str(out),
        command.to_signed_metadata(out),
        relaunched=True,
        checkpoint=start[1],
        overrides=command.overrides,
        output=str(out / run_directory.OUTPUT) if is_fork else None,
        until=command.until,
        parent=parent_metadata,
    )
    server = vllm_server.get_server_address(get_source_settings(info) | command.overrides)
    try:
        with contextlib.ExitStack() as stack:
            lock_fd = stack.enter_context(output_lock.lock_output(out))
            stack.enter_context(vllm_server.lock_server(server, print_status))
            snapshot.save_to_run(out)
            if is_fork:
                isolation = _isolate_fork(source, hook_config, invocation, snapshot)
                invocation, warnings = stack.enter_context(isolation)
                notes += warnings
            for note in notes:
                print_status(f"warning: {note}")
            exit_code = supervise_command(invocation, hook_config, stop_on, notes, [lock_fd])
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another.") from error
    if not run_directory.is_run(out):
        raise InputError(
            f"The command exited with {exit_code} before it trained. Its output is in "
            f"{out / run_directory.LOG}, and says: {_read_last_error_line(out)}"
        )
    if message := describe_measured_learning_rate(Run(out)):
        print_status(message)
    return exit_code


def read_measured_learning_rate(run: Run) -> tuple[int, float, float] | None:
    """Return the first step of the latest attempt, the learning rate inferred from its weight
    change, and the optimizer's.
    """
    rows = run.rows(
        "SELECT m.step, m.value, u.lr FROM metrics m JOIN updates u USING (step) "
        "WHERE m.name = ? AND u.model = 'policy' ORDER BY m.attempt DESC LIMIT 1",
        [EFFECTIVE_LR_METRIC],
    )
    return (rows[0]["step"], rows[0]["value"], rows[0]["lr"]) if rows else None


def describe_measured_learning_rate(run: Run) -> str | None:
    if not (measurement := read_measured_learning_rate(run)):
        return None
    step, inferred_lr, optimizer_lr = measurement
    return (
        f"At step {step}, the weight change implies a learning rate of "
        f"{format_number(inferred_lr)}. The optimizer's was "
        f"{format_number(optimizer_lr)}: the configured value scaled by the schedule."
    )


def _read_last_error_line(out: Path) -> str:
    lines = launch.read_log_tail(out).splitlines()
    errors = [line for line in lines if "Error" in line.partition(":")[0]]
    return (errors or lines or [""])[-1].strip()[:500]


def _format_unknown_key_error(key: str, info: RunInfo) -> str:
    source_key = info.config.get("imported", {}).get("settings", {}).get(key)
    names = list(get_source_settings(info))
    suffix_matches = [name for name in names if name.endswith(f".{key}")]
    suggestions = (
        [source_key]
        if source_key
        else suffix_matches[:3] or difflib.get_close_matches(key, names, 1)
    )
    hint = (
        f"Did you mean {' or '.join(suggestions)}?"
        if suggestions
        else "Use that trainer's own keys."
    )
    return f"{info.source} has no setting '{key}' in this run. {hint}"


def _check_value_type(key: str, old: Any, new: Any) -> None:
    kinds: Sequence[tuple[Any, str]] = ((bool, "true or false"), (int | float, "a number"))
    kind, name = next(((k, n) for k, n in kinds if isinstance(old, k)), (object, ""))
    if new is not None and not isinstance(new, kind):
        raise InputError(f"{key} must be {name}, and '{new}' is not.")
