"""The definition of a rule. Each is one file in `rules/`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from diagnosis.evidence import Evidence
from diagnosis.failure_criteria import FailureCriterion, Signals, build_midpoint_criterion
from diagnosis.findings import Finding, NotApplicable, NotAssessable
from diagnosis.limits import Limits

Kind = Literal["mismatch", "instability", "damage", "waste", "outcome", "setting", "record"]
"""In order: training-inference mismatch; unstable updates; a degrading policy; wasted compute; the
run misses its objective; a setting has no effect; a fact about the record rather than the training.
"""
ANY_HARM = ("mismatch", "instability", "damage", "waste", "outcome")


@dataclass(frozen=True)
class Rule:
    name: str
    title: str
    explanation: str
    """Markdown, under fixed headings."""
    check: Callable[[Evidence], Finding | NotAssessable | NotApplicable | None]
    """Returns None if the check passes."""
    kind: Kind
    harm: float
    """The cost to a run of a lasting critical failure, from 0 to 1."""
    causes: Mapping[str, str] = field(default_factory=dict)
    """Each cause that it can name, as the clause that ends a finding's summary."""
    limits: type[Limits] | None = None
    leads_to: Sequence[str] = ()
    """The rules, or kinds of rule, that its failure can cause."""
    lasting: bool | tuple[str, ...] = False
    """Whether it, or which of its causes, can have consequences throughout, not only at its onset.
    """
    explains: Callable[[Finding], Sequence[str]] = lambda finding: ()
    """The rules, kinds or causes that a finding explains, regardless of which began first."""
    onset_offset: int = 0
    """Steps added to its onset for ordering, if it is usually a symptom."""
    to_log: Mapping[str, str] = field(default_factory=dict)
    """By cause, what an external trainer would have to log to confirm it."""
    ruled_out: Callable[[Evidence, Finding], Mapping[str, object]] = lambda evidence, finding: {}
    """By cause, whether the log or the config excludes it."""
    directions: Mapping[str | None, Sequence[tuple[str, str]]] = field(default_factory=dict)
    """By cause, or None for any: a setting, and the advice to give if its value is unknown."""
    build_criterion: Callable[[Finding, Signals], FailureCriterion] = build_midpoint_criterion
    """Builds the criterion by which an experiment detects this finding's failure in another run."""
    judges_training: bool = True
    """False if it passes without any metric, so that passing is no evidence of health."""
    judged_by_reward: bool = False
    """Whether no signal shows it, so that an experiment compares arms by validation reward."""
