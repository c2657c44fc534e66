"""The settings common to all arms of an experiment on a recorded run, under its trainer's keys."""

from collections.abc import Sequence
from typing import Any

from rollscope import InputError
from store import Run
from workbench.jobs.secret_settings import reject_varying_secrets
from workbench.recording import fork_launcher


def build_common_settings(
    run: Run, arms: Sequence[dict[str, Any]], start: int, last_step: int
) -> tuple[dict[str, Any], list[str]]:
    """Return the common settings and notes. Raise `InputError` for an arm that cannot be tested."""
    info, notes = run.info(), []
    trainer = fork_launcher.TRAINER_KEYS[info.source]
    settings = fork_launcher.get_source_settings(info)
    common = dict(trainer.experiment_overrides)
    if last_step > (info.config.get("steps") or last_step):
        common[trainer.total_steps_key] = last_step
    if has_validation_reward(run):
        common[trainer.evaluate_at_start_key] = True
    else:
        notes.append("The run has no validation reward, so the training reward is used instead.")
    if not start:
        notes.append("The arms start from the initial model.")
    seen: list[dict[str, Any]] = []
    for arm in arms:
        reject_varying_secrets(f"{key}={value}" for key, value in arm.items())
        changed_settings = fork_launcher.resolve_overrides(info, common | arm, start)
        arm_settings = fork_launcher.resolve_overrides(info, arm, -1)
        if fixed_keys := arm_settings.keys() & {
            trainer.total_steps_key,
            *trainer.seed_keys,
            *common,
        }:
            raise InputError(f"{min(fixed_keys)} must be the same in every arm. Leave it out.")
        if changed_settings in seen:
            raise InputError(f"The arm with {', '.join(arm)} repeats an earlier one. Remove it.")
        if all(settings.get(key) == value for key, value in arm_settings.items()):
            notes.append(f"The run's config has that {', '.join(arm)} already.")
        seen.append(changed_settings)
    return common, notes


def has_validation_reward(run: Run) -> bool:
    return "eval_reward" in run.signals()


def get_parent_seed(run: Run) -> int:
    info = run.info()
    seed = fork_launcher.get_source_settings(info).get(
        fork_launcher.TRAINER_KEYS[info.source].seed_keys[0]
    )
    return seed if isinstance(seed, int) else 0
