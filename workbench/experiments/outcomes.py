"""The outcome of one run of an experiment, read from its store."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from store import Run, catalog
from workbench.experiments.decision import evaluate_failure
from workbench.experiments.design import ExperimentDesign
from workbench.jobs import job_set
from workbench.recording import fork_launcher

_CHANGED = """
    WITH answers AS (
        SELECT step, response, row_number() OVER (PARTITION BY step ORDER BY rollout_id) AS place
        FROM eval_rollouts)
    SELECT avg((a.response IS DISTINCT FROM b.response)::INT) AS share
    FROM answers a JOIN answers b USING (place) WHERE a.step = ? AND b.step = ?"""
_VALIDATION_PROMPTS = (
    "SELECT bit_xor(DISTINCT hash(prompt_id, answer)) AS prompts_hash FROM eval_groups"
)
_TRACE = "SELECT step, model, loss, grad_norm, lr, applied FROM updates ORDER BY 1, update_index, 2"


@dataclass(frozen=True)
class RunOutcome:
    failed: bool = False
    signal_missing: bool = False
    """Whether the criterion's signal was not recorded, which counts as a failure."""
    error: str | None = None
    """Why the run did not finish. Its seed is then left out."""
    reward_before: float | None = None
    reward_after: float | None = None
    changed: float | None = None
    """The fraction of validation responses that differ from the first step's, at the same seed."""
    start: dict[str, Any] = field(default_factory=dict)
    """Checksums of the state that it loaded, and its data position."""
    lr: float | None = None
    rate_sum: float = 0.0
    """The sum of a recorded run's learning rates."""
    sampler_gap: float | None = None
    recorded: bool = False
    trace: str = ""
    """Equal in two runs that made the same updates."""
    deterministic: bool = True
    """If false, two runs of the same settings also have different updates."""
    grad_norms: tuple[float, ...] = ()
    validation_id: str | None = None
    """Equal in two runs that have the same validation prompts and code of `eval.reward`."""


def read_outcome(path: Path, design: ExperimentDesign) -> RunOutcome:
    state, reason = job_set.get_job_state(path)
    info = catalog.read_entry("", path).info
    stopped = state == "failed" and info is not None and job_set.has_training_failed(info)
    # A trainer may crash because it diverged.
    if design.recorded and state == "failed" and info:
        failure = evaluate_failure(design.measure, Run(path).signals(), design.start_step)
        stopped = failure.onset_step is not None
    if state != "done" and not stopped:
        return RunOutcome(error=reason or f"It is {state}.")
    run, first, last = Run(path), design.start_step, design.last_step
    with run.snapshot():
        signals = {name: series.loc[first:] for name, series in run.signals().items()}
        attempt = run.rows("SELECT launch, hardware FROM attempts ORDER BY attempt LIMIT 1")[0]
        changed_fraction, updates = run.rows(_CHANGED, [first, last])[0]["share"], run.rows(_TRACE)
        prompts_hash = run.rows(_VALIDATION_PROMPTS)[0]["prompts_hash"]
    launch, hardware = (json.loads(attempt[name] or "{}") for name in ("launch", "hardware"))
    eval_code = (launch.get("code_snapshots") or {}).get("eval.reward")

    def get_value(name: str, step: int) -> float | None:
        return float(signals[name][step]) if step in signals.get(name, ()) else None

    failure = evaluate_failure(design.measure, signals, first)
    outcome = RunOutcome(
        failed=stopped or failure.failed,
        signal_missing=failure.signal_missing and not stopped,
        reward_before=get_value("eval_reward", first),
        reward_after=get_value("eval_reward", last),
        changed=changed_fraction,
        start=launch.get("start", {}),
        lr=next((update["lr"] for update in updates if update["model"] == "policy"), None),
        sampler_gap=get_value("sampler_gap_abs", first + 1),
        trace=repr(updates),
        deterministic=launch.get("deterministic", hardware.get("device") == "cpu"),
        grad_norms=tuple(update["grad_norm"] or 0.0 for update in updates),
        validation_id=None if design.recorded else f"{prompts_hash} {eval_code}",
    )
    if not design.recorded:
        return outcome
    rate, checkpoint = fork_launcher.read_measured_learning_rate(run), launch.get("forked_from")
    rate_sum = sum(update["lr"] or 0 for update in updates if update["model"] == "policy")
    outcome = replace(
        outcome,
        changed=_bound_changed_fraction(signals.get("kl"), first) if rate_sum else 0.0,
        rate_sum=rate_sum,
        start=dict.fromkeys(("weights", "optimizer", "groups_drawn"), checkpoint),
        lr=rate[1] if rate else None,
        recorded=True,
    )
    if design.held_out or "reward" not in signals:
        return outcome
    rewards = signals["reward"].loc[first + 1 :]
    quarter_length = max(1, len(rewards) // 4)
    before = float(rewards.iloc[:quarter_length].mean())
    after = float(rewards.iloc[-quarter_length:].mean())
    return replace(outcome, reward_before=before, reward_after=after)


def _bound_changed_fraction(kl: pd.Series | None, start: int) -> float | None:
    """Bound the fraction of changed responses from `kl`, by the Bretagnolle-Huber inequality.

    It serves evaluations that share no seed, and applies only if the run starts at its reference
    model.
    """
    if start or kl is None or (kl := kl.dropna()).empty:
        return None
    late = float(kl.iloc[-max(1, len(kl) // 4) :].mean())
    return math.sqrt(1 - math.exp(-max(late, 0.0)))
