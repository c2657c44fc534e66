"""Whether a run passed, failed or recovered."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from diagnosis import Diagnosis
from diagnosis.failure_criteria import FailureCriterion
from store import RunInfo
from workbench.experiments.decision import evaluate_failure
from workbench.jobs import job_set
from workbench.render.formats import get_rule_title

_RECOVERY_STEPS = 5
_STOP_DESCRIPTIONS = {
    "guard": "stopped early by a finding",
    "reward": "stopped by a failing reward",
    "service": "stopped by a failing service",
    "empty_batches": "stopped by empty batches",
}


@dataclass(frozen=True)
class RunResult:
    kind: Literal["passed", "failed", "recovered", "unmeasured"]
    reason: str | None = None


def classify_by_findings(
    info: RunInfo, result: Diagnosis | None, signals: Mapping[str, pd.Series]
) -> RunResult:
    """Classify a run by its findings: it fails on a warning or a bad exit, and passes only if
    finished.
    """
    worst_finding, exit_description = result and result.worst, _describe_bad_exit(info)
    if result and worst_finding:
        has_recovered = not exit_description and _has_recovered(
            info, result, signals, worst_finding.onset_step
        )
        reason = (
            get_rule_title(worst_finding.rule)
            if not exit_description or worst_finding.rule != "crash"
            else None
        )
        reason = ", ".join(filter(None, (reason, exit_description)))
        return RunResult("recovered" if has_recovered else "failed", reason)
    if exit_description:
        return RunResult("failed", exit_description)
    if info.status != "finished" or not (result and result.has_judged):
        return RunResult("unmeasured", _describe_unfinished(info))
    reward = signals.get("reward", pd.Series(dtype=float)).loc[(info.fork_step or 0) + 1 :]
    if len(reward) > 1 and reward.nunique() == 1:  # Too short for a finding, but no success.
        return RunResult("unmeasured", f"the reward is always {reward.iloc[0]:.3g}")
    return RunResult("passed")


def classify_by_criterion(
    info: RunInfo,
    result: Diagnosis | None,
    signals: Mapping[str, pd.Series],
    measure: FailureCriterion,
    first_step: int = 0,
) -> RunResult:
    """Classify a run by its experiment's criterion. An interrupted run counts as unmeasured."""
    if job_set.has_training_failed(info):
        return RunResult("failed", _describe_bad_exit(info))
    if info.status != "finished":
        return RunResult("unmeasured", _describe_bad_exit(info) or _describe_unfinished(info))
    failure = evaluate_failure(measure, signals, first_step - 1)
    if failure.signal_missing:
        return RunResult("failed", f"no {measure.signal}")
    if (onset := failure.onset_step) is None:
        return RunResult("passed")
    is_failing = measure.flag_failing_steps(signals[measure.signal].loc[first_step:])
    ended_well = not is_failing.iloc[-_RECOVERY_STEPS:].any()
    has_recovered = ended_well and result and _has_recovered(info, result, signals, onset)
    return RunResult("recovered" if has_recovered else "failed")


def format_counts(results: Sequence[RunResult]) -> str:
    counts = Counter(result.kind for result in results)
    if counts["unmeasured"] == len(results):
        return "not measured"
    failed_count = counts["failed"] + counts["recovered"]
    parts = [f"{failed_count} of {len(results) - counts['unmeasured']} failed"]
    if failed_count:
        parts.append(f"{counts['recovered']} recovered")
    if counts["unmeasured"]:
        parts.append(f"{counts['unmeasured']} not measured")
    return ", ".join(parts)


def format_reasons(results: Sequence[RunResult]) -> str:
    counts = Counter(result.reason for result in results if result.reason)
    return "; ".join(
        reason if len(results) == 1 else f"{reason}: {n}" for reason, n in counts.most_common()
    )


def _describe_bad_exit(info: RunInfo) -> str | None:
    return {"killed": "killed", "failed": "crashed"}.get(info.status) or _STOP_DESCRIPTIONS.get(
        info.stop_reason or ""
    )


def _describe_unfinished(info: RunInfo) -> str | None:
    return {"running": "still training", "stopped": "stopped early"}.get(info.status)


def _has_recovered(
    info: RunInfo, result: Diagnosis, signals: Mapping[str, pd.Series], onset: int
) -> bool:
    """Return whether every finding has ended, and the reward is back at its pre-`onset` level."""
    if any(finding.last_step > info.last_step - _RECOVERY_STEPS for finding in result.problems):
        return False
    if (reward := signals.get("reward")) is None or reward.empty:
        return True
    before = reward.loc[: onset - 1].iloc[-_RECOVERY_STEPS:]
    before, latest = before if len(before) else reward.iloc[:1], reward.iloc[-_RECOVERY_STEPS:]
    return bool(latest.mean() >= before.min())
