"""One interface to fork, resume and replay a run, whichever trainer produced it."""

from store import Run
from workbench.jobs.backends.native import NativeBackend
from workbench.jobs.backends.protocol import ForkRequest, RunBackend
from workbench.jobs.backends.recorded import RecordedBackend

__all__ = ["ForkRequest", "RunBackend", "get_backend"]


def get_backend(run: Run) -> RunBackend:
    """Return the backend for `run`. For an imported run, its methods raise InputError."""
    return NativeBackend(run) if run.info().source == "rollscope" else RecordedBackend(run)
