"""The option and exit code shared by the commands that run the diagnosis rules."""

from typing import Annotated

import typer

from diagnosis import Diagnosis

ThresholdOverrides = Annotated[
    list[str] | None,
    typer.Option(
        metavar="RULE.NAME=VALUE",
        help="Override a rule's threshold, such as starvation.share=0.6; repeatable.",
    ),
]


def get_exit_code(result: Diagnosis) -> int:
    """Return 1 for a finding above `info`, 3 if no rule had enough data, and otherwise 0."""
    if result.problems:
        return 1
    return 0 if result.has_judged else 3
