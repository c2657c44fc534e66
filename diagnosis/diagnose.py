"""Running every rule on a run."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from diagnosis.analyses.progress import assess_progress
from diagnosis.analyses.updates import has_kl_jump_before
from diagnosis.evidence import Evidence
from diagnosis.external_remedies import adapt_finding
from diagnosis.findings import Diagnosis, Finding, NotApplicable, NotAssessable, Remedy
from diagnosis.ranking import rank_findings
from diagnosis.rules import BY_NAME, RULES
from diagnosis.thresholds import Thresholds
from store import Run


def diagnose(
    run: Run | str | Path, thresholds: Thresholds | None = None, through_step: int | None = None
) -> Diagnosis:
    """Run every rule on `run`. With `through_step`, only the steps up to it are evidence."""
    run = Run(run) if isinstance(run, str | Path) else run
    with run.snapshot():
        evidence, checkpoints = Evidence(run, thresholds, through_step), run.checkpoints()
        outcomes = {rule.name: rule.check(evidence) for rule in RULES}
        raw_findings = [o for o in outcomes.values() if isinstance(o, Finding)]
        findings = [_add_context(finding, evidence, checkpoints) for finding in raw_findings]
        if evidence.is_external:
            findings = [adapt_finding(f, evidence) if f.severity != "info" else f for f in findings]
        ranked_findings, (outcome, progress) = (
            rank_findings(findings, evidence),
            assess_progress(evidence),
        )
    return Diagnosis(
        _align_clean_checkpoints(ranked_findings),
        [name for name, outcome in outcomes.items() if isinstance(outcome, NotApplicable | None)],
        [outcome for outcome in outcomes.values() if isinstance(outcome, NotAssessable)],
        [outcome for outcome in outcomes.values() if isinstance(outcome, NotApplicable)],
        any(r.judges_training and isinstance(outcomes[r.name], Finding | None) for r in RULES),
        outcome,
        progress,
    )


def _align_clean_checkpoints(findings: list[Finding]) -> list[Finding]:
    """Move each consequence's `clean_checkpoint` back to its root cause's, if that is earlier."""
    clean = {finding.rule: finding.clean_checkpoint for finding in findings}
    return [
        replace(
            f, clean_checkpoint=min(f.clean_checkpoint, clean[f.follows], key=_get_checkpoint_order)
        )
        if f.follows
        else f
        for f in findings
    ]


def _get_checkpoint_order(checkpoint: int | None) -> int:
    return -1 if checkpoint is None else checkpoint


def _add_context(finding: Finding, evidence: Evidence, checkpoints: Iterable[int]) -> Finding:
    """Add to `finding` the last checkpoint before its onset, and any restart just before it."""
    if finding.severity == "info" or BY_NAME[finding.rule].kind == "record":
        return finding
    first_affected_step = finding.onset_step - has_kl_jump_before(evidence, finding.onset_step)
    clean = max((step for step in checkpoints if step < first_affected_step), default=None)
    new = [remedy for remedy in finding.remedies if not _is_already_applied(remedy, evidence)]
    finding = replace(finding, clean_checkpoint=clean, remedies=new)
    if not (restart := evidence.get_restart_before(finding.onset_step)):
        return finding
    changes = ", ".join(
        f"{key} from {json.dumps(old)} to {json.dumps(new)}"
        for key, (old, new) in restart.changes.items()
        if key != "steps"
    )
    evidence_line = f"It began right after the restart at step {restart.step}"
    evidence_line += f", which changed {changes}." if changes else "."
    return replace(finding, restart_step=restart.step, evidence=[evidence_line, *finding.evidence])


def _is_already_applied(remedy: Remedy, evidence: Evidence) -> bool:
    """Return whether the config already has all overrides of `remedy`."""
    changes = remedy.overrides.items()
    return bool(changes) and all(v is not None and evidence.get_setting(k) == v for k, v in changes)
