"""Train every fault recipe and healthy baseline on several seeds, and score each diagnosis.

Runs are kept in --out, so a second call only diagnoses them again.
"""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks import diagnosis_ground_truth as truth
from benchmarks import rldoctor_baseline as peer
from benchmarks.diagnosis_ground_truth import BASELINES, INCIDENTS, Incident, Signals
from diagnosis import RULES, Finding, diagnose
from diagnosis.evidence import Evidence
from store import Run

Row = dict[str, Any]
_FAST_SETTINGS = ("checkpoint.every_steps=null", "eval.before_training=false")


def train_recipe(out: Path, recipe: str, seed: int) -> Run:
    return truth.train_or_load(out / f"{recipe}-{seed}", recipe, f"seed={seed}", *_FAST_SETTINGS)


def score_incident(incident: Incident, run: Run, baseline: Signals) -> Row:
    signals, rule = run.signals(), incident.rule
    row: Row = {"cause": incident.cause, "rule": rule}
    if (failed_at := truth.find_failure_step(rule, signals, baseline)) is None:
        return row | {"failed": False}
    problems, steps = diagnose(run).problems, signals["reward"].index
    row |= {"failed": True, "detected": False, "right_cause": False, "first": False}
    if matching_finding := next((finding for finding in problems if finding.rule == rule), None):
        warned_at = _find_first_step(steps, lambda step: has_warning(run, rule, step))
        row |= {
            "detected": True,
            "named": matching_finding.cause,
            "right_cause": matching_finding.cause == incident.cause,
            "first": matching_finding is problems[0],
            "onset_error": abs(
                matching_finding.onset_step - truth.find_true_onset(rule, run, baseline, failed_at)
            ),
            "warned_at": warned_at,
            "lead": failed_at - warned_at,
        }
    if incident.cause == "prompts-solved":
        row["time_doubled_at"] = truth.find_doubling_step(signals["rollout_seconds"])
        row["draws_doubled_at"] = truth.find_doubling_step(signals["refill_rounds"])
    if peer.is_installed():
        config, detector = run.info().config, peer.DETECTORS[rule]
        alarms = peer.list_alarms(signals, config)
        row |= {"peer_detected": detector in alarms, "peer_any": bool(alarms)}
        if detector in alarms:
            warned_at = _find_first_step(
                steps, lambda step: detector in peer.list_alarms(signals, config, step)
            )
            row["peer_lead"] = failed_at - warned_at
    return row


def score_baseline(recipe: str, run: Run) -> Row:
    signals = run.signals()
    rules = [rule for rule, name in truth.SIGNALS.items() if name in signals]
    row: Row = {
        "twin": recipe,
        "healthy": all(truth.find_failure_step(rule, signals, signals) is None for rule in rules),
        "alarms": " ".join(finding.rule for finding in diagnose(run).problems),
    }
    if peer.is_installed():
        row["peer_alarms"] = " ".join(peer.list_alarms(signals, run.info().config))
    return row


def has_warning(run: Run, name: str, step: int) -> bool:
    rule = next(rule for rule in RULES if rule.name == name)
    outcome = rule.check(Evidence(run, through_step=step))
    return isinstance(outcome, Finding) and outcome.severity != "info"


def _find_first_step(steps: Iterable[int], warns: Callable[[int], bool]) -> int:
    return next(step for step in steps if warns(step))


def _format_count(flags: pd.Series | None) -> str:
    return "" if flags is None else f"{int(flags.sum())}/{len(flags)}"


def _format_median(values: pd.Series | None) -> str:
    return "" if values is None or values.isna().all() else f"{values.dropna().median():g}"


def _format_table(header: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [header.split(", "), ["---"] * len(header.split(", ")), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"


def format_report(incidents: pd.DataFrame, baselines: pd.DataFrame) -> str:
    rows = []
    for name, runs in [*incidents.groupby("cause", sort=False), ("All", incidents)]:
        failed_runs = runs.loc[runs["failed"]]
        rollscope_cells = [
            _format_count(failed_runs.get(column))
            for column in ("detected", "right_cause", "first")
        ]
        rollscope_cells += [
            _format_median(failed_runs.get(column)) for column in ("onset_error", "lead")
        ]
        peer_cells = [
            _format_count(failed_runs.get(column)) for column in ("peer_detected", "peer_any")
        ]
        rows.append([str(name), _format_count(runs["failed"]), *rollscope_cells, *peer_cells])
        rows[-1].append(_format_median(failed_runs.get("peer_lead")))
    header = "Incident, Failed, Detected, Right cause, Listed first, Onset error, Lead, "
    tables = [_format_table(header + "rldoctor: detected, Any alarm, Lead", rows)]
    rows = []
    for name, runs in [*baselines.groupby("twin", sort=False), ("All", baselines)]:
        warned_runs = [
            _format_count(runs[c] != "") if c in runs else "" for c in ("alarms", "peer_alarms")
        ]
        rows.append([str(name), _format_count(runs["healthy"]), *warned_runs])
    return "\n".join([*tables, _format_table("Baseline, Healthy, Warned, rldoctor: warned", rows)])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(200, 210)))
    parser.add_argument("--only", nargs="+", choices=[i.cause for i in INCIDENTS], metavar="CAUSE")
    parser.add_argument("--out", type=Path, default=Path("runs/diagnosis-benchmark"))
    parser.add_argument("--train-only", action="store_true", help="do not diagnose")
    options = parser.parse_args(arguments)
    selected = [i for i in INCIDENTS if not options.only or i.cause in options.only]
    incidents, baselines = [], []
    for seed in options.seeds:
        for recipe in (
            baseline for baseline in BASELINES if any(i.baseline == baseline for i in selected)
        ):
            baseline = train_recipe(options.out, recipe, seed)
            pairs = [
                (i, train_recipe(options.out, i.recipe, seed))
                for i in selected
                if i.baseline == recipe
            ]
            if options.train_only:
                continue
            baselines.append({"seed": seed} | score_baseline(recipe, baseline))
            for incident, run in pairs:
                with run.snapshot():
                    incidents.append(
                        {"seed": seed} | score_incident(incident, run, baseline.signals())
                    )
    if not options.train_only:
        for name, rows in (("incidents", incidents), ("twins", baselines)):
            pd.DataFrame(rows).to_csv(options.out / f"{name}.csv", index=False)
        print(format_report(pd.DataFrame(incidents), pd.DataFrame(baselines)))


if __name__ == "__main__":
    main()
