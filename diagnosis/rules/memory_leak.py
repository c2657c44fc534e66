"""Memory grows with every step, and the work does not."""

from diagnosis import failure_criteria, limits, statistics
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import Rule
from diagnosis.rules import crash

NAME = "memory-leak"
EXPLANATION = """\
**Detects.** Host or GPU memory that rises steadily through the last steps, and faster than the \
response length. It is a `warning` once memory has grown by `factor`, `critical` if the run then \
ran out of memory, and otherwise `info`.

**Why it matters.** The run will crash at a predictable step, and a smaller batch only delays \
that.

**Evidence.** The growth per step, and the change in response length.

**False alarms.** A cache that is still filling, such as the page cache of a large dataset.

**Fixes.** Find the process that grows, often the inference engine or a reward worker. \
Until it is fixed, save checkpoints often and restart before memory runs out.
"""

CAUSES = {"host-memory": "the leak is in host memory", "gpu-memory": "the leak is in GPU memory"}
_SIGNALS = {
    "host_memory_bytes": "host-memory",
    "peak_memory_bytes": "host-memory",
    "peak_gpu_memory_bytes": "gpu-memory",
}
_MEMORY_CRASHES = ("host-memory", "out-of-memory", "sigkill")
_GB = 2**30


class MemoryLeakLimits(limits.Limits, section=NAME):
    steps: int = limits.define_count(12, "Steps that must be logged.")
    tau: float = limits.define_fraction(0.9, "Kendall's tau from which a rise is steady.")
    gigabytes: float = limits.define_amount(4, "Growth that counts.")
    noted: float = limits.define_factor(1.25, "Factor of growth from which it is `info`.")
    factor: float = limits.define_factor(2, "Factor of growth from which it warns.")
    late_rate: float = limits.define_fraction(
        0.5, "Fraction of its mean rate that it must have at the end."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    steps = evidence.get_limits(MemoryLeakLimits).steps
    logged_names = [name for name in _SIGNALS if len(evidence.get_finite(name)) >= steps]
    if not logged_names:
        return NotAssessable(NAME, [f"{steps} steps of host or GPU memory"])
    return next(filter(None, (_check_signal(evidence, name) for name in logged_names)), None)


def _check_signal(evidence: Evidence, signal: str) -> Finding | None:
    limits = evidence.get_limits(MemoryLeakLimits)
    restart = max([0, *(r.step for r in evidence.restarts)])
    used = (
        evidence.get_finite(signal).loc[restart + 1 :].iloc[1:] / _GB
    )  # The first step allocates.
    if len(used) < limits.steps - 1:
        return None
    first, last, late = used.iloc[0], used.iloc[-1], used.iloc[-len(used) // 3 :]
    rate = (last - first) / (used.index[-1] - used.index[0])
    late_rate = (last - late.iloc[0]) / (late.index[-1] - late.index[0])
    length = evidence.get_finite("response_length").reindex(used.index).dropna()
    longer = length.iloc[-3:].mean() / length.iloc[:3].mean() if length.iloc[:3].any() else 1
    grew = last - first > limits.gigabytes and last > max(limits.noted, longer) * first
    if not (
        grew
        and late_rate > limits.late_rate * rate
        and statistics.run_trend_test(used)[0] > limits.tau
    ):
        return None
    has_memory_crash = crash.classify_error(evidence) in _MEMORY_CRASHES
    cause = _SIGNALS[signal]
    return Finding(
        NAME,
        "critical" if has_memory_crash else "warning" if last > limits.factor * first else "info",
        int(used.index[0]),
        int(used.index[-1]),
        format_summary(
            f"Memory grew by {rate:.2g} GB per step, from {first:.3g} to {last:.3g} GB",
            CAUSES[cause],
        ),
        cause,
        [f"Meanwhile the mean response length changed by {longer - 1:+.0%}."]
        if len(length)
        else [],
        [
            Remedy(
                {},
                "Find the process that grows, such as the inference engine or a reward "
                "worker. A smaller batch only delays the crash.",
            )
        ],
        signals=[signal, "response_length"],
    )


RULE = Rule(
    NAME,
    "Memory leak",
    EXPLANATION,
    check_run,
    kind="waste",
    harm=0.6,
    causes=CAUSES,
    limits=MemoryLeakLimits,
    explains=lambda finding: _MEMORY_CRASHES,
    build_criterion=failure_criteria.build_rising_criterion,
)
