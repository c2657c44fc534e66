"""The store lacks steps that the trainer took."""

from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy
from diagnosis.rule import Rule

NAME = "missing-steps"
EXPLANATION = """\
**Detects.** Steps that were committed but are not in this copy of the run, and steps that a \
recorder could record only in part.

**Why it matters.** The other rules see only the stored steps, so they may miss a failure.

**Evidence.** A break in the step or commit numbers, a heartbeat that is ahead of the last step, \
or a `gap` event from the recorder.

**False alarms.** None are known. A trainer that logs every tenth step has no gap.

**Fixes.** Copy the run again. During training, copy `spool/` before `run.duckdb`.
"""

CAUSES = {
    "incomplete-copy": "it was probably copied during training",
    "not-recorded": "they could not be recorded",
}
_COPY_AGAIN = "Copy the run again. While it trains, copy spool/ first and run.duckdb after it."
_MAX_LISTED_GAPS = 5


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    gaps = evidence.get_gaps()
    if not gaps:
        return None
    first, last = gaps[0].first_step, max(gap.last_step for gap in gaps)
    cause = "incomplete-copy" if any(gap.lost_in_copy for gap in gaps) else "not-recorded"
    where = f"at step {first}" if first == last else f"from step {first} to step {last}"
    return Finding(
        NAME,
        "warning",
        first,
        last,
        f"The run lacks records {where}, which could not be checked: {CAUSES[cause]}.",
        cause,
        [gap.message for gap in gaps[:_MAX_LISTED_GAPS]],
        [Remedy({}, _COPY_AGAIN)] if cause == "incomplete-copy" else [],
    )


RULE = Rule(
    NAME,
    "Missing steps",
    EXPLANATION,
    check_run,
    kind="record",
    harm=0.9,
    causes=CAUSES,
    judges_training=False,
)
