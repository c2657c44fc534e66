"""The `rollscope` command."""

import sys


def main() -> None:
    if sys.version_info < (3, 12):  # noqa: UP036 - The recorder alone installs on 3.10 and 3.11.
        sys.exit("error: The rollscope command needs Python 3.12 or later. Recording does not.")
    from workbench.cli import commands

    commands.main()
