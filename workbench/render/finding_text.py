"""A diagnosis as text, for the terminal, pages and reports."""

from diagnosis import Diagnosis, Finding
from diagnosis.rules import BY_NAME
from workbench.render.markup import Node, tag


def build_outcome(result: Diagnosis) -> Node:
    verdict, details = result.verdict
    return tag("p.outcome", tag("b", verdict), f" {details}")


def format_evidence(finding: Finding) -> list[str]:
    lines = list(finding.evidence)
    changes = [
        f"{change.name} from {change.before:.3g} to {change.after:.3g}"
        for change in finding.changed_with
        if not any(change.name in line for line in lines)
    ]
    if changes:
        lines.append(f"Metrics that changed at the same time: {'; '.join(changes)}.")
    return lines


def format_possible_causes(finding: Finding) -> list[str]:
    """Return each cause that the log cannot rule out, and what to log to decide it."""
    descriptions = BY_NAME[finding.rule].causes if finding.candidates else {}
    return [
        (
            f"Possible cause: {descriptions.get(candidate.cause, candidate.cause)}. To "
            f"confirm, log {candidate.log}."
        )
        for candidate in finding.candidates
    ]


def format_details(finding: Finding) -> list[str]:
    return [*format_evidence(finding), *format_possible_causes(finding)]


def list_passed_rules(result: Diagnosis) -> list[str]:
    """Return the rules that passed, excluding those that do not apply to this run."""
    skipped = {skipped.rule for skipped in result.not_applicable}
    return [rule for rule in result.clear if rule not in skipped]
