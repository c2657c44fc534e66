"""Saving and restoring all training state. Nothing is pickled."""

import dataclasses
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rollscope import InputError
from rollscope.errors import as_os_error
from rollscope.secrets import redact_tree
from rollscope_core.mixture_keys import get_base_key
from trainer.algorithms.scores import ScoreStatistics
from trainer.checkpoints import manifest
from trainer.config import RunConfig, build_config, diff_configs
from trainer.config.update_settings import OptimizerSettings
from trainer.optimization.algorithm import Algorithm
from trainer.optimization.learner import Learner
from trainer.runtime.processes import DistributedContext
from trainer.runtime.state import TrainerState

_AFTER_SCORING = ("reward.normalize", "reward.reference_std", "reward.truncated_score")


def save_checkpoint(
    path: Path,
    algorithm: Algorithm,
    state: TrainerState,
    config: RunConfig,
    processes: DistributedContext,
) -> None:
    """Save a checkpoint that any process count can load. All processes must call this."""
    files = {}
    for learner in algorithm.learners:
        files[learner.name] = processes.gather_tensors_to_main(learner.weights)
        files[f"{learner.name}-optimizer"] = processes.gather_tensors_to_main(
            learner.get_optimizer_state()
        )
    if algorithm.warmup_weights:  # The reference model's weights.
        files["warmup"] = algorithm.warmup_weights
    contents = {
        "state": dataclasses.asdict(state),
        "optimizers": {learner.name: learner.settings.name for learner in algorithm.learners},
        "config": redact_tree(config.to_dict()),
    }
    if processes.is_main:
        write_checkpoint_files(path, files, contents)


def write_checkpoint_files(
    path: Path,
    files: dict[str, dict[str, Tensor]],
    contents: dict[str, Any],
    add_files: Callable[[Path], None] = lambda _: None,
) -> None:
    with manifest.stage_directory(path) as staging_directory:
        for name, tensors in files.items():
            _write_tensors(tensors, staging_directory / f"{name}.safetensors")
        add_files(staging_directory)
        manifest.write_manifest(staging_directory, contents)
        for file in staging_directory.glob(
            "*.safetensors"
        ):  # They are created readable by the owner alone.
            shutil.copymode(staging_directory / manifest.MANIFEST, file)


def _write_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file(tensors, file)
    except SafetensorError as error:
        raise as_os_error(error, f"Cannot write {file}: {error}") from error


def restore_checkpoint(path: Path, algorithm: Algorithm, config: RunConfig) -> TrainerState:
    """Restore the checkpoint at `path`. `config` takes precedence over the saved config."""
    saved_manifest = manifest.read_manifest(path)
    if config.warmup.steps:
        algorithm.load_warmup_weights(read_weights(path, "warmup", algorithm.get_policy_weights()))
    for learner in algorithm.learners:
        restore_weights(path, learner)
        restore_optimizer(path, learner)
    state = TrainerState(
        **saved_manifest["state"] | {"scores": ScoreStatistics(**saved_manifest["state"]["scores"])}
    )
    saved_config = build_config(saved_manifest["config"])
    if config.kl.target is None or saved_config.kl.coef != config.kl.coef:
        state.kl_coef = config.kl.coef
    changed_settings = diff_configs(saved_config, config)
    if any(
        get_base_key(key).startswith(("task.", "reward.")) and key not in _AFTER_SCORING
        for key in changed_settings
    ):
        state.scores, state.reward_range, state.solved_streaks = ScoreStatistics(), [], {}
    # The run stopped at this limit, so reset the count.
    if state.empty_steps >= saved_config.filter.max_empty_steps:
        state.empty_steps = 0
    return state


def restore_weights(path: Path, learner: Learner) -> None:
    learner.load_weights(read_weights(path, learner.name, learner.weights))


def restore_optimizer(path: Path, learner: Learner) -> None:
    saved_optimizer = OptimizerSettings(
        name=manifest.read_manifest(path)["optimizers"][learner.name]
    )
    if saved_optimizer.moment_count == learner.settings.moment_count:
        learner.load_optimizer(load_file(path / f"{learner.name}-optimizer.safetensors"))


def read_weights(path: Path, name: str, expected: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weights = load_file(path / f"{name}.safetensors")
    if {k: v.shape for k, v in weights.items()} != {k: v.shape for k, v in expected.items()}:
        raise InputError(
            f"The weights in {path} do not match the model. Its files, or transformers' "
            "layout of it, have changed since: restore the versions in the run's "
            "`attempts` table."
        )
    return weights
