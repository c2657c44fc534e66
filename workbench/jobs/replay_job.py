"""Running a replay in a subprocess, since it imports torch, and summarizing its result."""

from collections.abc import Callable, Sequence

from rollscope_core.replay_request import ReplayRequest
from store import Run
from store.replays import Replay, ReplayableUpdate
from workbench.jobs import subcommands
from workbench.jobs.backends import get_backend
from workbench.render.formats import format_number

_TOLERANCE, _RECORDED_TOLERANCE = 1e-4, 3e-2
_MAX_SLICES = 8


def run_replay(
    run: Run,
    update: ReplayableUpdate,
    without: Sequence[int],
    progress: Callable[[str], object],
    trusted: bool = False,
    processes: str | None = None,
) -> Replay:
    with get_backend(run).prepare_replay(update, trusted, progress) as weights:
        request = ReplayRequest(
            run_directory=run.path,
            step=update.step,
            model=update.model,
            update_index=update.update_index,
            excluded_rollout_ids=list(without),
            processes=processes,
            weights=weights,
            trusted=True,  # prepare_replay has checked.
        )
        command = ["-m", "trainer.replay.runner", request.model_dump_json()]
        return Replay.model_validate_json(subcommands.run_json_command(command, progress))


def matches_recorded_norm(result: Replay) -> bool:
    """Return whether the replay reproduces the recorded gradient norm.

    Recorded runs have a wider tolerance, since they mostly compute in bfloat16.
    """
    tolerance = _RECORDED_TOLERANCE if result.recorded else _TOLERANCE
    return not result.approximate and result.mismatch <= tolerance


def summarize_replay(result: Replay) -> list[str]:
    """Return the replay's conclusions, most important first."""
    top_rollout, without, lines = result.rollouts[0], result.without, []
    if non_finite_ids := [r.rollout_id for r in result.rollouts if not r.finite]:
        lines.append(
            f"The gradient is not finite in {_format_rollout_ids(non_finite_ids)} of "
            f"{len(result.rollouts)}."
        )
    elif top_rollout.share is not None:
        rollout_count = len(result.rollouts)
        lines.append(
            f"Rollout {top_rollout.rollout_id} contributes {top_rollout.share:.0%} of "
            f"the gradient, in a batch of {rollout_count}."
        )
    else:
        lines.append(
            f"The gradient norm is {format_number(result.grad_norm)}, so contributions "
            "are undefined."
        )
    if without:
        change = f"{format_number(result.grad_norm)} to {format_number(without.grad_norm)}"
        lines.append(
            (
                f"Without {_format_rollout_ids(without.rollout_ids)}, the gradient norm "
                f"goes from {change}."
            )
            + (" The other rollouts keep their advantages." if result.recorded else "")
        )
    if len(slices := result.slices) > 1:
        listed = slices if len(slices) <= _MAX_SLICES else [*slices[:3], *slices[-3:]]
        shares = ", ".join(f"{item.slice or 'no slice'} {item.share:.0%}" for item in listed)
        lines.append(f"By slice{'' if listed is slices else ', first and last'}: {shares}.")
        if slices[-1].share < 0:
            lines.append(f"The gradient of {slices[-1].slice or 'no slice'} opposes the update.")
    if len(result.terms) > 1:
        terms = (f"{name} {contribution:.0%}" for name, contribution in result.terms.items())
        lines.append(f"By loss term: {', '.join(terms)}.")
    accuracy_note = f"It matches the recorded norm to {result.mismatch:.0e}."
    if not result.mismatch:
        accuracy_note = "It matches the recorded norm."
    if result.approximate:
        accuracy_note = (
            "The result is approximate: exact weights exist only for the first update "
            f"after a checkpoint. The gradient norm is {format_number(result.grad_norm)}, and "
            f"the run recorded {format_number(result.recorded_grad_norm)}."
        )
    elif result.recorded and not matches_recorded_norm(result):
        accuracy_note = (
            f"The gradient norm is {format_number(result.grad_norm)}, and the run recorded "
            f"{format_number(result.recorded_grad_norm)}, so the contributions are "
            "approximate. Dropout, quantized weights, images and an MoE router's loss "
            "are not replayed."
        )
    elif not matches_recorded_norm(result):
        accuracy_note = (
            f"The run recorded a gradient norm of {format_number(result.recorded_grad_norm)}, "
            f"a relative difference of {result.mismatch:.0e}. Another device, precision "
            "or library version rounds differently, and replayed updates compound "
            "that. With loss.function, first check that its code is unchanged."
        )
    return [*lines, f"Replayed from {result.origin}. {accuracy_note}"]


def _format_rollout_ids(rollout_ids: list[int]) -> str:
    if len(rollout_ids) > 5:
        return f"{len(rollout_ids)} rollouts"
    noun = "rollouts" if len(rollout_ids) > 1 else "rollout"
    return f"{noun} {', '.join(map(str, rollout_ids))}"
