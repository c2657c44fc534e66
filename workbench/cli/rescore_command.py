"""The `rescore` command, which scores recorded rollouts with another reward. Imports no torch."""

import contextlib
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer
from tqdm import tqdm

from diagnosis.evidence import Evidence
from diagnosis.text.reward_comparison import DEFAULT_LISTED_COUNT, RescoreResult, compare_rewards
from rollscope import InputError
from rollscope.records import Turn
from rollscope_core import command_line
from rollscope_core.formatting import printable
from store import Run
from store.read import slices
from trainer.config import get_last_launch
from trainer.config.rollout_settings import RewardSettings
from trainer.tasks.reward_input import RewardInput, join_actions
from trainer.tasks.rewards import RewardFunction
from trainer.tasks.user_code import load_object
from workbench.cli.slice_options import SliceColumn, SliceName

_PROBE_COUNT = 8
_BATCH_SIZE, _LISTED_STEP_COUNT, _LISTED_FLIP_COUNT = 2048, 12, 5
_ROLLOUTS_QUERY = """
    SELECT step, rollout_id, group_id, r.prompt, response, answer, finish_reason, reward, metadata
    FROM rollouts r LEFT JOIN groups g USING (step, group_id)
    WHERE step BETWEEN ? AND ? AND r.drop_reason IS DISTINCT FROM 'tool_error'
    ORDER BY step, rollout_id"""
_TURNS_QUERY = """
    SELECT rollout_id, action, observation, outcome, reward FROM turns
    WHERE step BETWEEN ? AND ? ORDER BY rollout_id, turn"""


def main(
    path: command_line.RunPath,
    reward: Annotated[
        str,
        typer.Option(
            metavar="MODULE:NAME",
            help="The reward function, with Rollscope's, TRL's or verl's signature.",
        ),
    ],
    concurrency: Annotated[
        int, typer.Option(min=1, help="Maximum concurrent calls of an async reward function.")
    ] = RewardSettings().concurrency,
    timeout: Annotated[
        float, typer.Option(min=0.001, help="Timeout of each async call, in seconds.")
    ] = RewardSettings().timeout_seconds,
    limit: Annotated[
        int,
        typer.Option(
            min=1, help="Number of changed rollouts to list with --json, largest change first."
        ),
    ] = DEFAULT_LISTED_COUNT,
    slice_name: SliceName = None,
    slice_by: SliceColumn = None,
    as_json: command_line.AsJson = False,
) -> None:
    """Score a run's rollouts with another reward function, and compare. The run is not changed."""
    run = slices.select_slice(Run(path), slice_name, slice_by)
    settings = RewardSettings(concurrency=concurrency, timeout_seconds=timeout)
    with contextlib.redirect_stdout(sys.stderr):  # The reward may print.
        function = RewardFunction(load_object(reward, "--reward", Path.cwd()), reward, settings)
        result = rescore_run(run, function, limit)
    if as_json:
        print(result.model_dump_json())
    else:
        _print_rescoring(result)


def rescore_run(
    run: Run, function: RewardFunction, listed_count: int = DEFAULT_LISTED_COUNT
) -> RescoreResult:
    scored_rollouts, first_error, is_conversational = [], None, None
    rollout_counts = run.query(
        "SELECT step, count(*) AS n FROM rollouts GROUP BY step ORDER BY step"
    )
    if rollout_counts.empty:
        raise InputError(f"{run.path} has no rollouts. Import its rollout dumps with its log.")
    with tqdm(desc="Scoring", total=int(rollout_counts["n"].sum()), delay=1, leave=False) as bar:
        for _, steps in rollout_counts.groupby(rollout_counts["n"].cumsum() // _BATCH_SIZE)["step"]:
            step_range = [int(steps.min()), int(steps.max())]
            rows = run.rows(_ROLLOUTS_QUERY, step_range)
            samples = list(_build_reward_inputs(rows, run.rows(_TURNS_QUERY, step_range)))
            if is_conversational is None and samples:
                is_conversational = _detect_conversational(run, function, samples[:_PROBE_COUNT])
            pairs = zip(
                rows, map(_add_messages, samples) if is_conversational else samples, strict=True
            )
            # One call per step, as in training.
            by_step = groupby(pairs, lambda pair: pair[0]["step"])
            outcomes = [
                outcome for _, step in by_step for outcome in function([s for _, s in step])
            ]
            for row, outcome in zip(rows, outcomes, strict=True):
                first_error = first_error or outcome.error
                rewards = (
                    _coerce_to_finite_or_nan(row["reward"]),
                    _coerce_to_finite_or_nan(outcome.reward),
                )
                scored_rollouts.append((row["step"], row["rollout_id"], row["group_id"], *rewards))
            if all(math.isnan(new) for *_, new in scored_rollouts):
                raise InputError(f"The reward failed on every rollout. The first: {first_error}")
            bar.update(len(rows))
    columns = ["step", "rollout_id", "group_id", "reward", "new_reward"]
    with run.snapshot():
        evidence = Evidence(run, through_step=int(rollout_counts["step"].max()))
        return compare_rewards(
            evidence, pd.DataFrame(scored_rollouts, columns=columns), first_error, listed_count
        )


def _detect_conversational(run: Run, function: RewardFunction, samples: list[RewardInput]) -> bool:
    """Return whether a TRL reward expects chat messages.

    If the run does not record that, test it on `samples`.
    """
    if not function.has_trl_signature:
        return False
    if (recorded_value := get_last_launch(run).get("conversational")) is not None:
        return recorded_value
    return all(outcome.error for outcome in function(samples))


def _add_messages(sample: RewardInput) -> RewardInput:
    return replace(sample, messages=[{"role": "user", "content": sample.prompt}])


def _build_reward_inputs(
    rows: list[dict[str, Any]], turns: list[dict[str, Any]]
) -> Iterator[RewardInput]:
    """Yield the reward inputs for `rows`, with the dataset columns that the run stored."""
    episodes: dict[int, list[Turn]] = {}
    for turn in turns:
        stored_turn = Turn(
            turn["action"], turn["outcome"], 0, 0, 0.0, turn["observation"], turn["reward"]
        )
        episodes.setdefault(turn["rollout_id"], []).append(stored_turn)
    for row in rows:
        prompt = row["prompt"] or ""
        answer = row["answer"]
        episode = episodes.get(row["rollout_id"], [])
        fields = {"prompt": prompt, "answer": answer} | json.loads(row["metadata"] or "{}")
        has_observations = any(turn.observation for turn in episode)
        response = join_actions(episode) if has_observations else row["response"] or ""
        yield RewardInput(prompt, response, answer, fields, row["finish_reason"] or "stop", episode)


def _coerce_to_finite_or_nan(reward: float | None) -> float:
    return reward if reward is not None and math.isfinite(reward) else math.nan


def _print_rescoring(result: RescoreResult) -> None:
    print(f"{'step':>8}{'reward':>10}{'new':>10}")
    for step_summary in result.steps[:: -(-len(result.steps) // _LISTED_STEP_COUNT)]:
        print(
            f"{step_summary.step:>8}{_coerce_to_finite_or_nan(step_summary.reward):>10.3g}{_coerce_to_finite_or_nan(step_summary.new_reward):>10.3g}"
        )
    print("", *map(printable, result.format_summary_lines()), sep="\n")
    for flip in result.flips[:: -(-len(result.flips) // _LISTED_FLIP_COUNT) or 1]:
        reference = f"  (reference: {flip.answer!r})" if flip.answer else ""
        change = f"{flip.reward:.3g} to {flip.new_reward:.3g}"
        print(f"\nStep {flip.step}, rollout {flip.rollout_id}, from {change}:")
        print(f"  {flip.text!r}{reference}")
