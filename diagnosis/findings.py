"""The data types of a diagnosis."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from rollscope.strict_json import to_strict_json

Severity = Literal["info", "warning", "critical"]
Outcome = Literal["learning", "plateaued", "not-learning", "declined", "unknown"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")


@dataclass(frozen=True)
class Remedy:
    """A suggested fix, as overrides for a fork, or as settings of an imported run's trainer."""

    overrides: dict[str, Any]
    why: str


@dataclass(frozen=True)
class Suspect:
    """A rollout, or one token of it, that is evidence for a finding."""

    step: int
    rollout_id: int
    why: str
    position: int | None = None
    text: str | None = None
    answer: str | None = None
    """The reference answer. It and `text`, the response's end, are set if the text is the evidence.
    """


@dataclass(frozen=True)
class Candidate:
    """A cause that the evidence neither confirms nor excludes."""

    cause: str
    log: str
    """What to log, to confirm it or rule it out."""


@dataclass(frozen=True)
class MetricChange:
    """A logged metric's median just before an onset, and just after."""

    name: str
    before: float
    after: float


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    onset_step: int
    last_step: int
    summary: str
    cause: str | None = None
    evidence: list[str] = field(default_factory=list)
    remedies: list[Remedy] = field(default_factory=list)
    signals: list[str] = field(default_factory=list)
    """The signals that show it, most relevant first."""
    suspects: list[Suspect] = field(default_factory=list)
    follows: str | None = None
    """The rule whose finding this one is a consequence of."""
    clean_checkpoint: int | None = None
    """The last checkpoint before the onset."""
    restart_step: int | None = None
    """Set if it began right after the resume or fork that followed this step."""
    candidates: list[Candidate] = field(default_factory=list)
    changed_with: list[MetricChange] = field(default_factory=list)
    """The trainer's metrics that changed at the onset."""


@dataclass(frozen=True)
class NotAssessable:
    rule: str
    missing: list[str]


@dataclass(frozen=True)
class NotApplicable:
    """The fault cannot occur in this kind of run, so no further data would help."""

    rule: str
    why: str


@dataclass(frozen=True)
class Diagnosis:
    """Every rule appears in one of the three lists. The most harmful problem comes first."""

    findings: list[Finding]
    clear: list[str]
    not_assessable: list[NotAssessable]
    not_applicable: list[NotApplicable] = field(default_factory=list)
    """Those of the `clear` rules whose fault cannot occur in this run."""
    has_judged: bool = True
    """Whether any rule had training metrics to evaluate."""
    outcome: Outcome = "unknown"
    progress: str = ""
    """The outcome as a sentence, with its size and uncertainty."""

    @property
    def worst(self) -> Finding | None:
        """The root cause of the most harmful problem."""
        return next(iter(self.problems), None)

    @property
    def verdict(self) -> tuple[str, str]:
        """`progress`, split into the outcome and the metrics that support it."""
        outcome, colon, metrics = self.progress.partition(": ")
        return outcome + colon.strip(), metrics

    @property
    def problems(self) -> list[Finding]:
        """The findings above `info`."""
        return [finding for finding in self.findings if finding.severity != "info"]

    def get_consequences(self, root: Finding) -> list[Finding]:
        return [finding for finding in self.findings if finding.follows == root.rule]

    @property
    def headline(self) -> str:
        """A one-sentence summary."""
        if self.problems:
            return self.problems[0].summary
        if crash := next((finding for finding in self.findings if finding.rule == "crash"), None):
            return f"{crash.summary} No rule found a problem before it."
        if not self.has_judged:
            return "Nothing could be checked: the run has none of the metrics that the rules need."
        if len(self.not_assessable) > 4 * (
            checked_count := len(self.clear) - len(self.not_applicable)
        ):
            return f"No problem was found, but the data allowed only {checked_count} of the checks."
        return "No problem was found."

    def to_json(self) -> dict[str, Any]:
        return to_strict_json(
            {"outcome": self.outcome} | asdict(self) | {"headline": self.headline}
        )


def format_summary(symptom: str, reason: str | None = None) -> str:
    return f"{symptom}: {reason}." if reason else f"{symptom}."
