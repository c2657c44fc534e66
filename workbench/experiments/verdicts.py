"""An experiment's result, as it is stored and shown."""

from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from rollscope import InputError, run_directory
from store import Run
from workbench.experiments.decision import VerdictKind
from workbench.experiments.design import format_overrides
from workbench.jobs import job_set
from workbench.jobs.job_set import VersionedDocument
from workbench.render.formats import format_number

FILE = "verdict.json"
DIRECTORY = "verdicts"
"""The directory in which the parent run keeps a copy of each verdict."""
Interval = tuple[float, float, float]
"""A mean, and the bounds of its 95% confidence interval."""


class ArmSummary(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    runs: int
    failures: int
    held_out_reward: Interval | None
    held_out_gain: Interval | None
    """The gain in validation reward since the fork."""


class ArmVerdict(ArmSummary):
    overrides: dict[str, Any]
    verdict: VerdictKind
    reason: str
    p_value: float
    """The p-value for outperforming the control, corrected for the arm count and added seeds."""
    more_seeds: int | None
    checks: list[str]
    """Evidence that the arm started like the control, and that its change took effect."""


class ExperimentVerdict(VersionedDocument):
    created: str
    parent_run_id: str
    rule: str | None
    measure: str
    start_step: int
    last_step: int
    control: ArmSummary
    arms: list[ArmVerdict]
    notes: list[str]


def list_verdicts(run: Path, run_id: str, directories: Iterable[Path]) -> list[ExperimentVerdict]:
    """Return the verdicts on `run`, newest first, without unreadable and outdated ones."""
    verdicts_by_content: dict[str, ExperimentVerdict] = {}
    experiments, outdated = list(job_set.find_job_sets(directories)), set[str]()
    for file in (*(run / DIRECTORY).glob("*.json"), *(path / FILE for path in experiments)):
        try:
            verdict = ExperimentVerdict.load_json(file)
        except InputError:
            continue
        if verdict.parent_run_id == run_id:
            verdicts_by_content[verdict.model_dump_json()] = verdict
            if file.parent in experiments and is_outdated(verdict, file.parent):
                outdated.add(verdict.model_dump_json())
    current = (verdict for key, verdict in verdicts_by_content.items() if key not in outdated)
    return sorted(current, key=lambda verdict: verdict.created, reverse=True)


def is_outdated(verdict: ExperimentVerdict, experiment: Path) -> bool:
    """Whether a run of `experiment` was added or started again after `verdict` was saved."""
    try:
        runs = [experiment / job.name for job in job_set.read_job_set(experiment).jobs]
        if verdict.control.runs + sum(arm.runs for arm in verdict.arms) == len(runs):
            return False
        saved_at = datetime.fromtimestamp((experiment / FILE).stat().st_mtime, UTC)
        return any(
            job_set.get_job_state(run)[0] not in job_set.TERMINAL_STATES
            or (run_directory.is_run(run) and _read_last_start(Run(run)) > saved_at)
            for run in runs
        )
    except (InputError, OSError):
        return False


def _read_last_start(run: Run) -> datetime:
    return run.rows("SELECT max(started_at) AS time FROM attempts")[0]["time"].replace(tzinfo=UTC)


def select_best_tested(
    tested: Iterable[ExperimentVerdict], rule: str | None
) -> dict[str, ArmVerdict]:
    """Return each fix's result with the most seeds.

    Experiments on one run share their first seeds.
    """
    arms = [arm for verdict in tested if verdict.rule == rule for arm in verdict.arms]
    best_verdicts: dict[str, ArmVerdict] = {}
    for arm in sorted(arms, key=lambda arm: (-arm.runs, arm.verdict == "inconclusive")):
        best_verdicts.setdefault(format_overrides(dict(sorted(arm.overrides.items()))), arm)
    return {format_overrides(arm.overrides): arm for arm in best_verdicts.values()}


def format_interval(interval: Interval | None) -> str:
    if interval is None:
        return format_number(None)
    return (
        f"{format_number(interval[0])} ({format_number(interval[1])} to "
        f"{format_number(interval[2])})"
    )
