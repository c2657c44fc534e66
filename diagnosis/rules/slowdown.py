"""Steps take much longer than they did."""

from diagnosis import failure_criteria, limits
from diagnosis.analyses import progress
from diagnosis.analyses.time import slowdown_parts
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import Rule
from diagnosis.series import (
    Drift,
    compute_baseline,
    compute_rolling_median,
    detect_drift,
    find_peak_step,
    select_steps,
)

NAME = "slowdown"
EXPLANATION = """\
**Detects.** The median step time or rollout time over five steps is `factor` times its earlier \
level. Isolated slow steps, as for validation or checkpoints, do not count.

**Why it matters.** With dynamic sampling, step time is the only metric that shows discarded \
groups. It often ends in a stall.

**Evidence.** The increase in seconds, decomposed into discarded groups, longer outputs, \
retrieval, queueing, and the same work taking longer. A part that is over half of the increase is \
the cause.

**False alarms.** Another job on the same machine. So if the same work takes longer, it warns \
only from `same_work`. Longer outputs are `info` while the reward improves, as is a slowdown that \
has ended.

**Fixes.** The fix for the finding that it follows from. Otherwise, investigate the largest \
part.
"""

CAUSES = {
    "discarded-groups": "the extra time is spent on groups that dynamic sampling discards",
    "longer-outputs": "responses have grown",
    "retrieval": "searches or other tools take longer",
    "queueing": "the trainer waits for rollouts",
}
_TO_LOG = {
    "discarded-groups": "the zero-variance fraction before filtering, and the sampling rounds",
    "longer-outputs": "the longest response of each step",
    "retrieval": "the seconds spent in tools",
    "queueing": "the seconds that the trainer waits for rollouts",
}
_PARTS = {
    "discarded": ("discarded-groups", "discarded groups"),
    "longer_outputs": ("longer-outputs", "longer outputs"),
    "retrieval": ("retrieval", "retrieval and tools"),
    "queueing": ("queueing", "queueing"),
    "other": (None, "other"),
}
_REMEDIES = {
    "discarded-groups": Remedy({"filter.strategy": "none"}, "Turn off dynamic sampling."),
    "retrieval": Remedy({}, "Check the tool's or retrieval server's load, or give it a device."),
    "queueing": Remedy({}, "Give generation more devices, or raise the staleness limit."),
}


class SlowdownLimits(limits.Limits, section=NAME):
    factor: float = limits.define_factor(
        2, "Multiple of the earlier step time, or rollout time, that counts."
    )
    seconds: float = limits.define_amount(5, "Rise that counts where no added work explains it.")
    same_work: float = limits.define_factor(
        5, "Multiple below which the same work taking longer is `info`."
    )
    steps: int = limits.define_count(5, "Steps whose median is taken.")
    cause_share: float = limits.define_fraction(0.5, "Fraction of the rise that names a cause.")
    more_work: float = limits.define_amount(
        0.05, "Seconds that count where added work explains them."
    )
    more_discarded: float = limits.define_factor(
        2.5, "Factor by which the fraction of kept groups must fall to be the cause."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    limits = evidence.get_limits(SlowdownLimits)
    series = [evidence.get_finite(name) for name in ("step_seconds", "rollout_seconds")]
    if all(len(seconds) < limits.steps + 3 for seconds in series):
        step_count_text = (
            f"{limits.steps + 3} steps of " if any(len(seconds) for seconds in series) else ""
        )
        return NotAssessable(NAME, [f"{step_count_text}step_seconds"])
    for seconds in series:
        smooth, baseline = compute_rolling_median(seconds, limits.steps), compute_baseline(seconds)
        limit = limits.factor * baseline.reindex(smooth.index)
        drift_result = detect_drift(seconds, smooth > limit, baseline)
        if drift_result and (finding := _build_finding(evidence, str(seconds.name), drift_result)):
            return finding
    return None


def _build_finding(evidence: Evidence, signal: str, drift_result: Drift) -> Finding | None:
    limits = evidence.get_limits(SlowdownLimits)
    time_changes = slowdown_parts(evidence, drift_result.onset, drift_result.last)
    rise = sum(time_changes.values())
    largest = max(time_changes, key=lambda part: time_changes[part], default="other")
    cause = (
        _PARTS[largest][0]
        if rise > 0 and time_changes[largest] > rise * limits.cause_share
        else None
    )
    # Waiting grows on a busy machine too, so it is no proof of added work.
    more_work = cause not in (None, "queueing") and _has_work_grown(evidence, cause, drift_result)
    if not more_work and drift_result.extreme - drift_result.before < limits.seconds:
        return None
    recorded_rows = evidence.read_rows(
        "SELECT 1 FROM timings WHERE step = ? LIMIT 1", [drift_result.onset]
    )
    busy = (
        recorded_rows
        and not more_work
        and drift_result.extreme < limits.same_work * drift_result.before
    )
    earned = (
        cause == "longer-outputs"
        and progress.compare_reward_after(evidence, drift_result.onset) == 1
    )
    split = ", ".join(f"{_PARTS[part][1]} {s:+.3g} s" for part, s in time_changes.items() if s)
    evidence_lines = (
        [f"The mean step took {rise:.3g} s more than before: {split}."] if time_changes else []
    )
    if not recorded_rows and cause is None and not _rule_out_causes(evidence)["discarded-groups"]:
        evidence_lines.append(
            "With dynamic sampling, log the fraction of zero-variance groups before filtering."
        )
    smooth = select_steps(
        evidence.get_finite(signal).rolling(3, min_periods=1).median(),
        drift_result.onset,
        drift_result.last,
    )
    evidence_lines.append(
        f"{drift_result.before:.3g} s is the median before the rise, and "
        f"{drift_result.extreme:.3g} s the median of the three steps up to step "
        f"{find_peak_step(smooth)}."
    )
    if drift_result.recovered:
        evidence_lines.append(f"It recovered after step {drift_result.last}.")
    return Finding(
        NAME,
        "info" if busy or earned or (drift_result.recovered and not more_work) else "warning",
        drift_result.onset,
        drift_result.last,
        format_summary(
            f"From step {drift_result.onset}, {signal.removesuffix('_seconds')} time rose from "
            f"{drift_result.before:.3g} s to {drift_result.extreme:.3g} s",
            CAUSES.get(cause or ""),
        ),
        cause,
        evidence_lines,
        [_REMEDIES[cause]] if cause in _REMEDIES else [],
        signals=[signal, "refill_rounds", "response_length"],
    )


def _has_work_grown(evidence: Evidence, cause: str | None, drift_result: Drift) -> bool:
    """A busy machine stretches every part alike, the largest included."""
    limits = evidence.get_limits(SlowdownLimits)
    if cause != "discarded-groups":
        return drift_result.extreme - drift_result.before > limits.more_work
    kept_fraction = evidence.get_finite("kept_fraction")
    kept_fraction = (
        kept_fraction if len(kept_fraction) else 1 / evidence.get_finite("refill_rounds")
    )
    return (
        kept_fraction.loc[drift_result.onset : drift_result.last].median() * limits.more_discarded
        <= kept_fraction.loc[: drift_result.onset - 1].median()
    )


def _rule_out_causes(evidence: Evidence, finding: Finding | None = None) -> dict[str, object]:
    refill_signal = evidence.get_finite("kept_fraction", "refill_rounds", "dropped_groups")
    return {
        "discarded-groups": len(refill_signal) or evidence.get_setting("filter.strategy") == "none",
        "longer-outputs": len(evidence.get_finite("response_length_max")),
        "retrieval": not evidence.uses_tools,
    }


RULE = Rule(
    NAME,
    "Slowdown",
    EXPLANATION,
    check_run,
    kind="waste",
    harm=0.3,
    ruled_out=_rule_out_causes,
    causes=CAUSES,
    limits=SlowdownLimits,
    leads_to=("stall",),
    to_log=_TO_LOG,
    build_criterion=failure_criteria.build_rising_criterion,
)
