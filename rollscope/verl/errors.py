"""Error handling in verl's workers, which have no recording session to report a gap to."""

import contextlib
from collections.abc import Iterator

from rollscope.errors import print_warning


@contextlib.contextmanager
def suppress_and_warn(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Training must continue after any error.
        print_warning(f"{subject} is not recorded: {error!r}")
