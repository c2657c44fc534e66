"""Adapts findings to an external trainer: fixes under its setting names, and what else to log."""

import json
import re
from dataclasses import replace
from typing import Any

from diagnosis.analyses.correlated_metrics import find_correlated_metrics
from diagnosis.evidence import Evidence
from diagnosis.findings import Candidate, Finding, Remedy
from diagnosis.rules import BY_NAME

_KEY = re.compile(r"(?<![\w.])[a-z]+(?:\.[a-z_]+)+")
_EPOCHS = "SELECT step, value FROM metrics WHERE name = 'epoch' AND step <= ? ORDER BY step"


def adapt_finding(finding: Finding, evidence: Evidence) -> Finding:
    """Rewrite `finding` for the run's trainer.

    A fix with no known setting there keeps only its text.
    """
    if rollback_step := _find_rollback_step(finding, evidence):
        evidence_line = (
            f"The run restarted from about step {rollback_step}, and the metric returned to its "
            "value at that step."
        )
        return replace(finding, severity="info", cause=None, evidence=[evidence_line], remedies=[])
    names: dict[str, str] = evidence.imported.get("settings", {})
    remedies = [_translate_remedy(remedy, evidence, names) for remedy in finding.remedies]
    covered_keys = {key for remedy in finding.remedies for key in remedy.overrides}
    rule = BY_NAME[finding.rule]
    for key, advice in rule.directions.get(finding.cause, rule.directions.get(None, [])):
        unknown = evidence.get_setting(key) is None or key.startswith("memory.")
        if key in names and key not in covered_keys and unknown:
            remedies.append(Remedy({}, _format_advice(advice, key, evidence)))
    to_log = {} if finding.cause else rule.to_log
    excluded = {
        cause for cause, is_excluded in rule.ruled_out(evidence, finding).items() if is_excluded
    }
    candidates = [Candidate(cause, log) for cause, log in to_log.items() if cause not in excluded]
    evidence_lines = _describe_step_numbering(finding.onset_step, evidence)
    evidence_lines += [_KEY.sub(lambda key: names.get(key[0], key[0]), f) for f in finding.evidence]
    evidence_lines += _describe_source_metric(finding, evidence)
    began_later = len(evidence.logged_steps) and finding.onset_step > evidence.logged_steps[0]
    changes = []
    if began_later and rule.kind != "record":
        changes = find_correlated_metrics(evidence, finding.onset_step, *finding.signals[:1])
    return replace(
        finding,
        evidence=evidence_lines,
        remedies=remedies,
        candidates=candidates,
        changed_with=changes,
    )


def _describe_source_metric(finding: Finding, evidence: Evidence) -> list[str]:
    """Return a line with the trainer's name for the first logged signal of `finding`."""
    sources = evidence.get_source_metrics()
    signal = next((name for name in finding.signals if len(evidence.get_signal(name))), None)
    if signal not in sources or sources[signal] == signal:
        return []
    return [f"The signal {signal} comes from the trainer's metric {sources[signal]}."]


def _format_advice(advice: str, key: str, evidence: Evidence) -> str:
    companion_settings = evidence.imported.get("companions", {}).get(key, {})
    names = " and ".join([evidence.imported["settings"][key], *companion_settings.get("also", [])])
    needs = [
        f"{name}={json.dumps(value)}" for name, value in companion_settings.get("needs", {}).items()
    ]
    return advice.format(names) + (
        f" It has an effect only with {' and '.join(needs)}." if needs else ""
    )


def _describe_step_numbering(step: int, evidence: Evidence) -> list[str]:
    """Return a note that maps `step` to the trainer's step, if the log has no step numbers."""
    if not evidence.imported.get("counted"):
        return []
    if bar := evidence.imported.get("bar"):
        trainer_step = bar["first"] + (step - 1) * bar["stride"]
        evidence_line = (
            f"Step numbers count the log's records. By its progress bar, record {step} is "
            f"step {trainer_step}."
        )
        return [evidence_line] if trainer_step != step else []
    return ["Step numbers count the log's records, and may differ from the trainer's."]


def _find_rollback_step(finding: Finding, evidence: Evidence) -> int | None:
    """Return the step to which a restart rolled back, in a log without step numbers.

    There, the repeated steps are not superseded, so the restart looks like a jump.
    """
    drifts = BY_NAME[finding.rule].kind == "damage"
    if not (drifts and finding.restart_step and evidence.imported.get("counted")):
        return None
    last, epochs = finding.restart_step, evidence.read_rows(_EPOCHS, [finding.restart_step + 1])
    again = next((r["step"] for r in epochs[:-1] if r["value"] >= epochs[-1]["value"]), None)
    if again is None or not finding.signals:
        return None
    series = evidence.get_finite(finding.signals[0])
    then, now = (series.loc[step:].iloc[:3].median() for step in (again, last + 1))
    before = series.loc[:last].iloc[-3:].median()
    return again if abs(now - then) < abs(now - before) / 2 else None


def _translate_remedy(remedy: Remedy, evidence: Evidence, names: dict[str, str]) -> Remedy:
    overrides: dict[str, Any] = {}
    for key, value in remedy.overrides.items():
        spellings = evidence.imported.get("values", {}).get(key, [])
        if key in names:
            translated = next(
                (
                    source_value
                    for rollscope_value, source_value in spellings
                    if rollscope_value == value
                ),
                value,
            )
            companion_settings = evidence.imported.get("companions", {}).get(key, {})
            overrides |= dict.fromkeys(
                [names[key], *companion_settings.get("also", [])], translated
            )
            overrides |= companion_settings.get("needs", {}) if value else {}
        elif evidence.get_setting(f"source_config.{key}") is not None:
            overrides[key] = value
    return Remedy(overrides, remedy.why)
