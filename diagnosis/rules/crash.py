"""The run ended with an error."""

import re

from diagnosis.evidence import Evidence, LogEvent
from diagnosis.findings import Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import Rule
from rollscope.spool.heartbeat import FOLLOWING

NAME = "crash"
EXPLANATION = """\
**Detects.** An error that ends the run or its log, or a killed trainer. It is `critical` if no \
step was completed. Later it is a `warning`, or `info` if it has no known cause and follows the \
last step. A keyboard interrupt does not count, and an external signal is `info`.

**Why it matters.** A run that fails in its first step leaves no metrics to read.

**Evidence.** The error message. If a log has several, it is the first after the last step. An \
error that the run has survived twice does not count.

**False alarms.** An error during cleanup after training.

**Fixes.** For GPU memory, a smaller micro-batch, or less memory for the inference engine. \
For a checkpoint, more disk space.
"""

CAUSES = {
    "out-of-memory": "it ran out of GPU memory",
    "host-memory": "the machine ran out of memory",
    "reward": "the reward function raised an exception",
    "start-up": "it failed at startup",
    "disk-full": "the disk is full",
    "checkpoint": "it was writing a checkpoint",
    "timeout": "a process timed out waiting for another",
    "sigkill": "it received SIGKILL, which usually means that the host ran out of memory",
    "killed": "it was killed, or this is a copy of a run that was still training",
}
_CAUSE_PATTERNS = {
    "host-memory": r"oom.kill|low on memory|\bMemoryError|can(?:'t|not) allocate memory|bad_alloc",
    "out-of-memory": r"out ?of ?memory|\bOOM\b|no available memory for the cache|ALLOC_FAILED",
    "disk-full": r"no space left on device|disk quota exceeded|disk is full",
    "timeout": r"timeout|timed out",
    "sigkill": r"^Killed\b",
}
_CHECK_LIMITS = "Check the job's limits on time and memory, and the kernel's log."
_REMEDIES = {
    "out-of-memory": (
        "Use a smaller micro-batch, or give the inference engine a smaller fraction of GPU memory."
    ),
    "host-memory": "Use fewer workers or less offloading, or ask for more memory. A smaller "
    "micro-batch does not help.",
    "sigkill": _CHECK_LIMITS,
    "reward": (
        "Test the reward function on edge cases, such as an empty response, and make it return a "
        "score."
    ),
    "start-up": "Check the versions, paths and devices that the error names.",
    "disk-full": "Free some space or keep fewer checkpoints, then resume.",
    "checkpoint": "Check the free space and quota where checkpoints go. The last one may be "
    "incomplete, so resume from the one before it.",
    "timeout": "Look in the other ranks' output for the one that stopped or fell behind.",
}
_SAVING = re.compile(
    r"(?:, in |\.)\w*save_(?:checkpoint|ckpt|model|pretrained|state|file)\w*(?:\(\)|$)"
    r"|torch/(?:serialization|distributed/checkpoint/\w+)\.py\", line \d+, in _?(?:legacy_)?save$"
    r"|PytorchStreamWriter|inline_container\.cc.{0,40}unexpected pos|Error while serializing",
    re.MULTILINE,
)
_REWARD_FRAME = re.compile(
    r", in (?!(?:load|get|init|build)_)\w*(?:reward|compute_score)\w*$", re.M
)
_SENT_SIGNAL = re.compile(r"SignalException: Process \d+ got signal: (1|2|15)\b")
_WIDTH = 200


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    error, heartbeat = evidence.get_final_error(), evidence.get_last_heartbeat()
    if heartbeat and heartbeat.phase == "checkpoint":
        summary = format_summary(
            f"The run was killed at step {heartbeat.step}", CAUSES["checkpoint"]
        )
        evidence_line = "Its last heartbeat was in the phase 'checkpoint'."
        remedy = Remedy({}, "Check the job's limits on time and memory, then resume.")
        return Finding(
            NAME,
            "warning",
            heartbeat.step,
            heartbeat.step,
            summary,
            "checkpoint",
            [evidence_line],
            [remedy],
        )
    if heartbeat and not error and heartbeat.phase != FOLLOWING:
        summary = format_summary(
            f"The run ends in step {heartbeat.step} without a recorded exit", CAUSES["killed"]
        )
        evidence_line = f"Its last heartbeat was in the phase '{heartbeat.phase}'."
        remedy = Remedy({}, _CHECK_LIMITS)
        return Finding(
            NAME,
            "warning",
            heartbeat.step,
            heartbeat.step,
            summary,
            "killed",
            [evidence_line],
            [remedy],
        )
    if not error and (evidence.status == "killed" or _lacks_console_output(evidence)):
        return NotAssessable(NAME, ["the trainer's last output"])
    if not error or error.message.startswith("KeyboardInterrupt"):
        return None
    cause, evidence_lines = classify_error(evidence), [error.message[:_WIDTH]]
    if _was_saving(error) and cause != "checkpoint":
        evidence_lines.append("It was writing a checkpoint.")
    has_started = _has_begun(evidence)
    total, steps = evidence.get_number("steps"), evidence.logged_steps
    if hangup := _SENT_SIGNAL.search(error.message):
        summary = f"The run was terminated at step {error.step} by the external signal {hangup[1]}."
        return Finding(NAME, "info", error.step, error.step, summary, evidence=evidence_lines)
    after_training = not cause and bool(total and len(steps) and steps[-1] >= total)
    when = f"at step {error.step}" if has_started else "before it completed a step"
    return Finding(
        NAME,
        "critical" if not has_started else "info" if after_training else "warning",
        error.step,
        error.step,
        format_summary(f"The run ended with an error {when}", CAUSES.get(cause or "")),
        cause,
        evidence_lines,
        [Remedy({}, _REMEDIES[cause])] if cause else [],
    )


def classify_error(evidence: Evidence) -> str | None:
    """Return the cause of the error that ended the run, or None if it is unknown."""
    if not (error := evidence.get_final_error()):
        return None
    named = (
        cause for cause, sign in _CAUSE_PATTERNS.items() if re.search(sign, error.message, re.I)
    )
    if cause := next(named, None):
        return cause
    if _was_saving(error):
        return "checkpoint"
    if error.phase == "reward" or _REWARD_FRAME.search(error.details.get("traceback", "")):
        return "reward"
    return None if _has_begun(evidence) or "rounds" in error.details else "start-up"


def _was_saving(error: LogEvent) -> bool:
    output = f"{error.message}\n{error.details.get('traceback', '')}"
    return error.phase == "checkpoint" or bool(_SAVING.search(output))


def _has_begun(evidence: Evidence) -> bool:
    return bool(evidence.read_rows("SELECT 1 FROM steps LIMIT 1"))


def _lacks_console_output(evidence: Evidence) -> bool:
    formats = {row["format"] for row in evidence.read_rows("SELECT format FROM imports")}
    return bool(formats) and formats.isdisjoint(("console", "wandb", "notebook"))


RULE = Rule(
    NAME,
    "Crash",
    EXPLANATION,
    check_run,
    kind="waste",
    harm=0.9,
    causes=CAUSES,
    directions={
        "out-of-memory": [
            ("memory.micro_batch", "Reduce the micro-batch size: lower {}."),
            ("memory.sampler_share", "Leave the trainer more memory: lower {}."),
        ]
    },
    judges_training=False,
)
