"""Grouping of consequences under their root cause, and ranking of findings by harm."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from diagnosis import limits
from diagnosis.evidence import Evidence
from diagnosis.findings import SEVERITIES, Finding
from diagnosis.rules import BY_NAME


class RankingLimits(limits.Limits, section="order"):
    aftermath: int = limits.define_count(
        10, "Logged steps after a cause ends in which it can still have effects."
    )
    lag: int = limits.define_count(
        40, "Logged steps after its onset in which a transient cause can have effects."
    )
    warning: float = limits.define_fraction(
        0.6, "Weight of a warning's harm, against a critical one's."
    )
    ended: float = limits.define_fraction(0.6, "Weight of a problem that ended before the run did.")


def rank_findings(findings: list[Finding], evidence: Evidence) -> list[Finding]:
    """Sort `findings` by harm, each root cause followed by its consequences, and `info` last."""
    ranker = _Ranker(evidence.logged_steps, evidence.get_limits(RankingLimits))
    problems = sorted((f for f in findings if f.severity != "info"), key=ranker.get_onset_key)
    roots = ranker.find_roots(problems)
    chains = [
        [
            root,
            *(
                replace(f, follows=root.rule)
                for f in problems
                if f is not root and roots[f.rule] is root
            ),
        ]
        for root in problems
        if roots[root.rule] is root
    ]
    chains.sort(key=lambda chain: -max(map(ranker.compute_harm, chain)))
    for chain in chains:  # A root cause is at least as severe as its consequences.
        chain[0] = replace(
            chain[0], severity=max((f.severity for f in chain), key=SEVERITIES.index)
        )
    return [f for chain in chains for f in chain] + [f for f in findings if f.severity == "info"]


class _Ranker:
    """Compares findings by logged steps, since a log may skip steps or count episodes."""

    def __init__(self, steps: pd.Index, limits: RankingLimits) -> None:
        self._steps, self._limits = steps, limits

    def get_onset_key(self, finding: Finding) -> tuple[int, int]:
        index = self._get_step_index(finding.onset_step) + BY_NAME[finding.rule].onset_offset
        return index, list(BY_NAME).index(finding.rule)

    def compute_harm(self, finding: Finding) -> float:
        has_ended = self._get_step_index(finding.last_step) + self._limits.aftermath < len(
            self._steps
        )
        weight = 1 if finding.severity == "critical" else self._limits.warning
        return BY_NAME[finding.rule].harm * weight * (self._limits.ended if has_ended else 1)

    def find_roots(self, problems: list[Finding]) -> dict[str, Finding]:
        causes: dict[str, Finding] = {}
        for finding in problems:
            explicit_causes = (other for other in problems if _is_explained_by(other, finding))
            preceding_causes = (other for other in problems if self._leads_to(other, finding))
            for cause in (*explicit_causes, *preceding_causes):
                if _find_root(cause, causes) is not finding:
                    causes[finding.rule] = cause
                    break
        return {finding.rule: _find_root(finding, causes) for finding in problems}

    def _leads_to(self, cause: Finding, effect: Finding) -> bool:
        """Return whether the rule of `cause` can lead to `effect`, with consistent timing."""
        rule, begins = BY_NAME[cause.rule], self._get_step_index(effect.onset_step)
        if cause is effect or not _is_among(effect, rule.leads_to):
            return False
        if effect.rule == "no-learning":  # It has no onset.
            return (
                self._get_step_index(cause.last_step) - self._get_step_index(cause.onset_step)
                > len(self._steps) / 2
            )
        under_way = begins <= self._get_step_index(cause.last_step) + self._limits.aftermath
        is_persistent = rule.lasting is True or cause.cause in (rule.lasting or ())
        soon = is_persistent or begins <= self._get_step_index(cause.onset_step) + self._limits.lag
        return self.get_onset_key(cause) < self.get_onset_key(effect) and under_way and soon

    def _get_step_index(self, step: int) -> int:
        return int(self._steps.searchsorted(step))


def _find_root(finding: Finding, causes: dict[str, Finding]) -> Finding:
    while finding.rule in causes:
        finding = causes[finding.rule]
    return finding


def _is_explained_by(cause: Finding, effect: Finding) -> bool:
    return cause is not effect and _is_among(effect, BY_NAME[cause.rule].explains(cause))


def _is_among(finding: Finding, names: Sequence[str]) -> bool:
    return not {finding.rule, BY_NAME[finding.rule].kind, finding.cause}.isdisjoint(names)
