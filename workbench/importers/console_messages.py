"""A parser of trainers' warnings and errors, which become events that the rules read."""

import re

from workbench.importers.items import LogMessage
from workbench.importers.number_parsing import NUMBER

# Each is a `code` in the event's details, with the number that the message quotes as `value`.
_WARNINGS = {
    "negative-kl": rf"KL divergence is starting to become negative: ({NUMBER})",
    "ratio-skip": rf"average ratio of batch \(({NUMBER})\) exceeds threshold",
    "non-finite": r"(?i:grad(?:ient)?[_ ]norm) is (?:not finite|nan|inf)|NaN in local grad",
    "loss-scale": r"OVERFLOW!.{0,40}Skipping step",
    "reward-none": r"All reward functions returned None",
}
_ANY_WARNING = re.compile("|".join(_WARNINGS.values()))
_HINTS = ("KL div", "ratio of batch", "orm is", "NaN in", "OVERFLOW", "returned None")
_ACCEPTED = re.compile(r"num_prompt_in_batch=(\d{1,9}) < prompt_bsz=(\d{1,9})")
_ROUNDS = re.compile(r"num_gen_batches=(\d{1,9})(?:\. Keep generating| >= max_num_gen_batches)")
_RESUMED = re.compile(
    r"(?:[Ss]etting global step to|Continuing training from global step|"
    r"Loaded the checkpoint.{0,200}global_step'?:) (\d{1,12})"
)
_FINISHED = re.compile(
    r"Final validation metrics|^\W*Training (?:complete[ds]?|finished)\b"
    r"|Training completes!|Training completed\."
)
_OPENING = re.compile(r"Traceback \(most recent call last\)|RayTaskError")
_RAISED = re.compile(
    r"(?:[\w.]{1,100}(?:Error|Exception)(?:\(\w{1,60}\))?(?:: |$)|KeyboardInterrupt)"
)
# Crashes that leave no Python traceback.
_KILLED = re.compile(
    r"slurmstepd: error: .{0,200}(?:CANCELLED|oom.kill|TIME LIMIT)"
    r"|Watchdog caught collective operation timeout|terminate called after throwing"
    r"|\*\*\* SIG(?:ABRT|SEGV|BUS|ILL) received|Fatal Python error: "
    r"|(?:^|(?<=\d ))Killed(?:$|  )"
)
_KILL_HINTS = ("slurmstepd", "Watchdog", "terminate called", "*** SIG", "Fatal Python", "Killed")
_WRAPPING = ("RayTaskError", "ChildFailedError", "CalledProcessError")
# A traceback that was caught begins at the function that caught it. An uncaught one begins at
# the script's top level, or, where Hydra or Ray has cut that off, at `main` or the Ray task.
_UNCAUGHT = re.compile(
    r'.*RayTaskError|.*\n\s*File "(?!<string>).*, in (?:<module>|_run_module_as_main|main)$'
)
_TRACEBACK_LINES, _WIDTH = 200, 500


class MessageFinder:
    def __init__(self) -> None:
        self._batch: dict[str, int] = {}
        self._tracebacks: dict[str | None, list[str]] = {}

    def feed_line(self, text: str, stream: str | None, bar: int | None) -> LogMessage | None:
        if "_batch" in text:
            if counts := _ACCEPTED.search(text):
                self._batch = {"accepted": int(counts[1]), "wanted": int(counts[2])}
            if (rounds := _ROUNDS.search(text)) and "Error" not in text and "{" not in text:
                details = self._batch | {"rounds": int(rounds[1])}
                return LogMessage("refill", text.strip()[:_WIDTH], details=details)
        if error_line := self._collect_traceback(text, stream):
            return error_line
        if any(hint in text for hint in _HINTS) and _ANY_WARNING.search(text):
            return _parse_warning(text, bar)
        if "global" in text and (resume_match := _RESUMED.search(text)):
            return LogMessage("resume", text.strip()[:_WIDTH], int(resume_match[1]))
        if any(hint in text for hint in _KILL_HINTS) and (kill_match := _KILLED.search(text)):
            return LogMessage(
                "exception",
                text[kill_match.start() :][:_WIDTH],
                details={"traceback": "", "fatal": True},
            )
        return LogMessage("finish", "") if "in" in text and _FINISHED.search(text) else None

    def _collect_traceback(self, text: str, stream: str | None) -> LogMessage | None:
        """Collect a traceback, and return it at its last line: the unindented error message."""
        if ("Trace" in text or "RayTask" in text) and _OPENING.search(text):
            self._tracebacks = dict(list(self._tracebacks.items())[-64:]) | {stream: []}
        lines = self._tracebacks.get(stream)
        if lines is None:
            return None
        lines.append(text[:_WIDTH])
        del lines[:-_TRACEBACK_LINES]
        if not _RAISED.match(text) or "RayTaskError" in text:
            return None
        del self._tracebacks[stream]
        details = {"traceback": "\n".join(lines)}
        details |= {"wraps": any(name in text[:200] for name in _WRAPPING)}
        details |= {"fatal": details["wraps"] or bool(_UNCAUGHT.match("\n".join(lines[:2])))}
        if rounds := _ROUNDS.search(text):
            details |= self._batch | {"rounds": int(rounds[1])}
        return LogMessage("exception", text.strip()[:_WIDTH], details=details)


def _parse_warning(text: str, bar: int | None) -> LogMessage | None:
    for code, pattern in _WARNINGS.items():
        if match := re.search(pattern, text):
            value = float(match[1]) if match.lastindex else None
            signals = {"kl_warned": value} if code == "negative-kl" and value is not None else {}
            details = {"code": code, "value": value, "bar": bar}
            details["origin"] = text[: match.start()].rpartition("]")[2][-100:]
            return LogMessage("warning", text[match.start() :][:_WIDTH], None, details, signals)
    return None
