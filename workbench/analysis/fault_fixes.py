"""Suggested fixes for runs with an injected fault. The rules never read a fault switch."""

from dataclasses import replace

from diagnosis import Diagnosis, Finding, Thresholds, diagnose
from store import Run

_SWITCH_BY_CAUSE = {
    "padding-after-eos": "score_padding_after_eos",
    "stale-sampler": "frozen_sampler",
}


def diagnose_with_fault_fixes(run: Run, thresholds: Thresholds | None = None) -> Diagnosis:
    """Diagnose `run`, and add the override that disables a diagnosed fault if it was injected."""
    with run.snapshot():
        result, faults = diagnose(run, thresholds), run.info().config.get("faults")
    if not isinstance(faults, dict):
        return result

    def add_override(finding: Finding) -> Finding:
        switch = _SWITCH_BY_CAUSE.get(finding.cause or "")
        if not (faults.get(switch) and finding.remedies):
            return finding
        first, *others = finding.remedies
        fix = replace(first, overrides=first.overrides | {f"faults.{switch}": False})
        return replace(finding, remedies=[fix, *others])

    return replace(result, findings=[add_override(finding) for finding in result.findings])
