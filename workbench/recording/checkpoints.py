"""A recorded run's weights for a replay, as safetensors."""

import contextlib
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from rollscope import InputError
from rollscope_core.code_snapshot import WORKING_DIRECTORY
from rollscope_core.trust import require_trust
from store import Run
from store.replays import ExternalWeights
from trainer.config import get_last_launch
from workbench.recording import command as commands
from workbench.recording import fork_launcher, user_code


def find_nearest_weights(run: Run, step: int) -> ExternalWeights:
    """Return the saved weights closest to those that `step` began with.

    Step 0 is excluded for LoRA, whose initial adapters were never saved.
    """
    fork_launcher.require_not_overwritten(run, step - 1)
    checkpoint_paths, config = fork_launcher.list_intact_checkpoints(run), run.info().config
    settings = config.get("source_config", {})
    lora = get_last_launch(run).get("lora") or settings.get("actor_rollout_ref.model.lora_rank")
    if lora or not config.get("model", {}).get("name"):
        checkpoint_paths.pop(0, None)
    if not checkpoint_paths:
        raise InputError(
            f"No checkpoint of {run.path} is on this disk. Replay it on the machine "
            "that trained it."
        )
    nearest_step = min(
        checkpoint_paths, key=lambda saved_step: (abs(saved_step - step + 1), saved_step)
    )
    return ExternalWeights(
        step=nearest_step, location=checkpoint_paths[nearest_step] or config["model"]["name"]
    )


def build_merge_command(run: Run, weights: ExternalWeights) -> list[str]:
    """Return the command that merges verl's pickled shards, or [] if `weights` needs no merge."""
    actor = Path(weights.location, "actor")
    if not actor.is_dir() or any(actor.glob("*/*.safetensors")):
        return []
    backend = "fsdp" if (actor / "fsdp_config.json").exists() else "megatron"
    python = str(get_last_launch(run).get("python"))
    return [
        python,
        "-m",
        "verl.model_merger",
        "merge",
        f"--backend={backend}",
        f"--local_dir={actor}",
    ]


def list_untrusted_code(run: Run, weights: ExternalWeights) -> list[str]:
    """Return the code that a replay would run and that the user must confirm."""
    merge_command = (
        build_merge_command(run, weights) if fork_launcher.list_untrusted_code(run) else []
    )
    return (
        [f"`{shlex.join(merge_command)}`, which unpickles that checkpoint"] if merge_command else []
    )


@contextlib.contextmanager
def open_as_safetensors(
    run: Run, weights: ExternalWeights, trusted: bool, progress: Callable[[str], object]
) -> Iterator[ExternalWeights]:
    if not (merge_command := build_merge_command(run, weights)):
        yield weights
        return
    command = commands.require_command(run, "a replay")
    require_trust(list_untrusted_code(run, weights), "run", trusted)
    commands.require_runnable(command)
    progress("Merging the checkpoint's shards with verl.")
    original = replace(user_code.get_invocation(command), argv=merge_command)
    snapshot = user_code.load_recorded_code(run, weights.step)
    if not snapshot:
        progress(user_code.NO_SNAPSHOT_NOTE)
        snapshot = user_code.capture_current_code(run, user_code.get_invocation(command))
    with contextlib.ExitStack() as stack:
        temporary_directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="rollscope-"))
        )
        checkout = user_code.check_out_command(
            original, snapshot, temporary_directory / WORKING_DIRECTORY, {}
        )
        isolated_command = stack.enter_context(checkout)[0]
        merged_directory = str(temporary_directory / "merged")
        process = subprocess.run(
            [*merge_command, f"--target_dir={merged_directory}"],
            cwd=isolated_command.directory,
            env=isolated_command.environment,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if process.returncode:
            reason = process.stderr.strip().rpartition("\n")[2]
            raise InputError(
                f"verl could not merge {weights.location}: {reason}. "
                "Add hf_model to actor.checkpoint.save_contents, so that no merge is needed."
            )
        yield weights.model_copy(update={"location": merged_directory})
