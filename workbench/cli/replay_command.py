"""The `replay` command."""

import sys
from functools import partial
from typing import Annotated

import typer

from rollscope_core import command_line
from rollscope_core.formatting import printable
from store import Run, replays
from store.replays import RolloutContribution
from store.sql.console import QueryResult
from trainer.config import require_train_extra
from workbench.cli import terminal
from workbench.jobs import replay_job

_LISTED_ROLLOUT_COUNT, _LISTED_TOKEN_COUNT = 10, 3


def main(
    path: command_line.RunPath,
    step: Annotated[int, typer.Option(help="The training step to replay.")],
    update: Annotated[
        int | None,
        typer.Option(help="The update_index within the step [default: the largest grad norm]."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="The updated model: policy or critic.")] = None,
    without: Annotated[
        list[int] | None,
        typer.Option(
            metavar="ROLLOUT",
            help=(
                "Recompute the gradient without this rollout; repeatable [default: the top "
                "contributing rollouts]."
            ),
        ),
    ] = None,
    processes: Annotated[
        str | None,
        typer.Option(
            metavar="N",
            help=(
                "Number of processes, or `recorded` for the run's own [default: 1, or one per "
                "GPU of an FSDP run]."
            ),
        ),
    ] = None,
    as_json: command_line.AsJson = False,
    trust_code: command_line.TrustCode = False,
) -> None:
    """Replay an optimizer update, and attribute its gradient to rollouts and tokens."""
    require_train_extra("Replay")
    run = Run(path)
    target = replays.select_update(run, step, model, update)
    result = replay_job.run_replay(
        run, target, without or [], partial(print, file=sys.stderr), trust_code, processes
    )
    if as_json:
        print(result.model_dump_json())
        return
    print(f"Step {step}, {result.model} update {result.update_index}.")
    print(printable("\n".join(replay_job.summarize_replay(result))), end="\n\n")
    rows = [
        (
            r.rollout_id,
            f"{r.share:.1%}" if r.finite else "not finite",
            r.reward,
            _format_top_tokens(r),
        )
        for r in result.rollouts[:_LISTED_ROLLOUT_COUNT]
        if r.share is not None or not r.finite
    ]
    if rows:
        terminal.print_table(
            QueryResult(["rollout", "gradient contribution", "reward", "top tokens"], rows)
        )


def _format_top_tokens(rollout: RolloutContribution) -> str:
    ranked_tokens = sorted(enumerate(rollout.token_shares), key=lambda pair: -abs(pair[1]))[
        :_LISTED_TOKEN_COUNT
    ]
    return ", ".join(
        f"{rollout.token_texts[position]!r} at {position}: {contribution:.1%}"
        for position, contribution in ranked_tokens
    )
