"""The code that runs inside a training process: `Recorder`, and an adapter for each trainer.

It needs only NumPy and pyarrow, runs on Python 3.10, and imports no other Rollscope package.
"""

from typing import TYPE_CHECKING, Any

from rollscope.errors import InputError

if TYPE_CHECKING:
    from rollscope.recorder import Recorder

__all__ = ["InputError", "Recorder"]


def __getattr__(name: str) -> Any:
    """Import `Recorder` on first use, so that the console relay starts without pyarrow."""
    if name != "Recorder":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rollscope.recorder import Recorder

    return Recorder
