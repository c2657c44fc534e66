"""Adapts CLI error messages to the names of the page controls."""

import re

_CONTROLS = {
    "fork": "Fork",
    "resume": "Resume",
    "out": "name",
    "step": "step",
    "seeds": "Seeds",
    "try": "Suggested fixes",
    "threshold": "Thresholds",
    "gpus": "“GPUs of each slot”",
    "text": "a text",
    "rollout": "rollout number",
    "without": "excluded rollouts",
}
# The first alternative matches a complete command, which is left unchanged.
_FLAG = re.compile(
    rf"\brollscope [a-z-]+ .*?(?:\. |$)|(?<![\w'`-])--({'|'.join(_CONTROLS)})(?![\w=-])"
)


def replace_flags(message: str) -> str:
    """Replace each command-line flag with the name of the control that does the same."""
    return _FLAG.sub(lambda match: _CONTROLS[match[1]] if match[1] else match[0], message)
