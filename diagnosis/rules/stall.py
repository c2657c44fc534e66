"""A step does not end."""

import pandas as pd

from diagnosis import failure_criteria, limits
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import Rule
from diagnosis.series import find_peak_step
from rollscope.spool.heartbeat import FOLLOWING, Heartbeat

NAME = "stall"
EXPLANATION = """\
**Detects.** In a live or killed run, a step that has been running for `factor` times the median \
step time, or that has rejected `rejected` batches of groups and is still not full. In any run, a \
past step that took ten times the median and more than `patience` seconds; above only `seconds`, \
it is `info`.

**Why it matters.** A hung step logs nothing, so every metric still looks healthy.

**Evidence.** The heartbeat's phase and stack, and its counts of accepted, rejected and running \
groups.

**False alarms.** A long evaluation or checkpoint, which is why those phases have the timeout \
`patience`.

**Fixes.** A second Ctrl-C or SIGTERM aborts a step that hangs in its rollouts. With one \
process, it saves the previous step. `guards.on_critical=stop` does that automatically.
"""

CAUSES = {
    "batch-not-filling": "dynamic sampling rejects nearly every group",
    "tools": "it waits for a tool, such as the retrieval server",
    "reward": "it waits for the reward function",
    "generation": "it waits for the inference engine",
}
_PHASES = {"tools": "tools", "reward": "reward"} | dict.fromkeys(
    ("generate", "wait", "sync"), "generation"
)
_ABORT_ADVICE = "Send the trainer SIGTERM twice, or Ctrl-C twice, to abort this step. Then resume."
_OCCASIONAL = ("start", "warmup", "evaluate", "checkpoint")


class StallLimits(limits.Limits, section=NAME):
    factor: float = limits.define_factor(
        5, "Multiple of the median step time that the open step must have lasted."
    )
    seconds: float = limits.define_amount(10, "The least that it must have lasted.")
    patience: float = limits.define_amount(
        900, "Seconds that count with nothing to compare with, and for a step that has ended."
    )
    rejected: float = limits.define_amount(
        4, "Batches' worth of groups rejected in the open step that count at any age."
    )
    past_factor: float = limits.define_factor(
        10, "Multiple of the median that counts for a step that has ended."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    seconds, heartbeat = evidence.get_finite("step_seconds"), evidence.get_heartbeat()
    latest = heartbeat or evidence.get_last_heartbeat()
    if latest and (
        finding := _check_open_step(evidence, latest, seconds, alive=heartbeat is not None)
    ):
        return finding
    if seconds.empty:
        return None if heartbeat else NotAssessable(NAME, ["step_seconds"])
    median_seconds = seconds.median()
    limits = evidence.get_limits(StallLimits)
    slow = seconds.loc[
        seconds > max(limits.past_factor * median_seconds, min(limits.seconds, limits.patience))
    ]
    if slow.empty:
        return None
    summary = (
        f"Step {find_peak_step(slow)} took {slow.max():.0f} s, against a median of "
        f"{median_seconds:.3g} s."
    )
    steps = int(slow.index[0]), int(slow.index[-1])
    severity = "warning" if slow.max() > limits.patience else "info"
    return Finding(NAME, severity, *steps, summary, signals=["step_seconds"])


def _check_open_step(
    evidence: Evidence, heartbeat: Heartbeat, seconds: pd.Series, alive: bool
) -> Finding | None:
    limits, now = evidence.get_limits(StallLimits), heartbeat.now
    in_phase, occasional = now - heartbeat.phase_started, heartbeat.phase in _OCCASIONAL
    age = in_phase if occasional or not heartbeat.step_started else now - heartbeat.step_started
    timeout_seconds = limits.patience
    if len(seconds) and not occasional:
        timeout_seconds = max(limits.seconds, limits.factor * seconds.median())
    if evidence.is_external:  # It may log every tenth step, and does not say when it evaluates.
        stride = seconds.index.to_series().diff().fillna(1).median() if len(seconds) else 1
        timeout_seconds = max(limits.patience, timeout_seconds * stride if len(seconds) else 0)
    required = int(evidence.get_number("batch.groups") or 0)
    accepted_count, rejected_count = heartbeat.accepted or 0, heartbeat.rejected or 0
    is_unfilled = required > accepted_count and not occasional
    if age < timeout_seconds and not (is_unfilled and rejected_count >= limits.rejected * required):
        return None
    is_refilling = is_unfilled and rejected_count >= required and in_phase < timeout_seconds
    cause = "batch-not-filling" if is_refilling else _PHASES.get(heartbeat.phase)
    evidence_lines = [
        f"It {'has' if alive else 'had'} been in the phase {heartbeat.phase} for {in_phase:.0f} s."
    ]
    evidence_lines += (
        [f"The trainer's stack: {', called by '.join(heartbeat.stack)}."] if heartbeat.stack else []
    )
    if heartbeat.phase == FOLLOWING:
        if not alive:
            return None
        evidence_lines = [f"The log has shown no new step for {in_phase:.0f} s."]
    symptom = f"Step {heartbeat.step} is still running after {age:.0f} s"
    symptom = symptom if alive else f"The run was killed {age:.0f} s into step {heartbeat.step}"
    remedies = [Remedy({}, _ABORT_ADVICE)] if alive and not evidence.is_external else []
    if is_refilling:
        remedies = [Remedy({"filter.strategy": "none"}, "Turn off dynamic sampling.")]
    if len(seconds):
        evidence_lines.append(f"The median step takes {seconds.median():.3g} s.")
    if accepted_count or rejected_count or heartbeat.running:
        evidence_lines.append(
            f"Groups so far: {accepted_count} accepted of {required} needed, "
            f"{rejected_count} rejected, {heartbeat.running or 0} running."
        )
    return Finding(
        NAME,
        "warning" if age < timeout_seconds else "critical",
        heartbeat.step,
        heartbeat.step,
        format_summary(symptom, CAUSES.get(cause or "")),
        cause,
        evidence_lines,
        remedies,
        signals=["step_seconds", "zero_advantage_fraction"],
    )


RULE = Rule(
    NAME,
    "Stall",
    EXPLANATION,
    check_run,
    kind="waste",
    harm=0.8,
    causes=CAUSES,
    limits=StallLimits,
    leads_to=("crash",),
    build_criterion=failure_criteria.build_rising_criterion,
    judges_training=False,
)
