"""Replay a recorded update, printing progress lines and then its attribution as JSON."""

import os
import sys
from typing import Any

import typer

from rollscope_core import command_line
from rollscope_core.replay_request import ReplayRequest
from store import Run, replays
from trainer.config import build_config, require_train_extra
from trainer.config.code_trust import confirm_code, get_last_launch
from trainer.runtime import launcher
from trainer.tasks.code_loader import open_recorded_loss


def run_replay(
    run: Run,
    step: int,
    model: str | None = None,
    index: int | None = None,
    without: list[int] | None = None,
    weights: replays.ExternalWeights | None = None,
    trusted: bool = False,
) -> replays.Replay:
    """Replay an update of `step`. `weights` applies only to a run of an external trainer."""
    require_train_extra("Replay")
    target = replays.select_update(run, step, model, index)
    if weights:
        from trainer.replay import recorded_run

        return recorded_run.analyze_recorded_update(run, target, weights, without)
    config, launch = build_config(run.info().config), get_last_launch(run)
    if config.loss.function and target.model == "policy":
        confirm_code(run, [config.loss.function], [], trusted)
    launcher.reuse_gpus(launch)
    from trainer.replay.attribution import analyze_update
    from trainer.replay.restore import restore_update

    with open_recorded_loss(run) as code:
        return analyze_update(restore_update(run, config, target, _print_status, code), without)


def _has_recorded_gpus(launch: dict[str, Any]) -> bool:
    import torch

    launcher.reuse_gpus(launch)
    return torch.cuda.device_count() >= int(launch["processes"])


def _print_status(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


def _print_replay(context: typer.Context, request_json: str) -> None:
    request = ReplayRequest.model_validate_json(request_json)
    run, parsed_weights, processes = Run(request.run_directory), request.weights, request.processes
    launch = {} if parsed_weights else get_last_launch(run)
    if processes is None and launch.get("strategy") == "fsdp" and _has_recorded_gpus(launch):
        processes = launcher.RECORDED  # The model may not fit on one GPU.
    if not parsed_weights and (count := launcher.resolve_process_count(processes, launch)) > 1:
        launcher.reuse_gpus(launch)
        launcher.relaunch_distributed(count, launch, "trainer.replay.runner", context.obj)
    update = request.step, request.model, request.update_index
    result = run_replay(
        run, *update, request.excluded_rollout_ids or None, parsed_weights, request.trusted
    )
    _print_status(result.model_dump_json())


if __name__ == "__main__":
    sys.exit(command_line.invoke_command(_print_replay, "replay", None))
