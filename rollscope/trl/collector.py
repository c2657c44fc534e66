"""The interface between `RollscopeCallback` and the adapter of one trainer class."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import numpy as np

ErrorGuard = Callable[[str], AbstractContextManager[None]]
"""Returns a context that records an error as a gap. Its argument says what the step then lacks."""


class BatchCollector:
    """Collects the rollouts of one process."""

    PHASES: ClassVar[dict[str, str]] = {}
    """The phase of each method to time, in addition to those of every `Trainer`."""

    def __init__(self, trainer: Any, guard_errors: ErrorGuard) -> None:
        self._trainer, self._guard_errors = trainer, guard_errors
        self._finished_rollouts: dict[bool, list[dict[str, Any]]] = {True: [], False: []}
        self.warning: str | None = None

    def get_listeners(self) -> dict[str, Any]:
        """Return listeners by method name. Each gets the method's result, then its arguments."""
        raise NotImplementedError

    def attach_to_trainer(self) -> None:
        """Wrap the methods for which a listener does not suffice."""
        raise NotImplementedError

    def finish_step(self) -> None:
        """Called on every process after each optimizer step, before the `pop_` methods."""

    def pop_gradients(self) -> list[dict[str, Any]]:
        return []

    def pop_policy_version(self) -> int | None:
        return None

    def pop_rollouts(self, training: bool) -> list[dict[str, Any]]:
        rollouts, self._finished_rollouts[training] = self._finished_rollouts[training], []
        return rollouts


def build_reward_fields(
    values: np.ndarray, weights: np.ndarray, names: list[str]
) -> dict[str, Any]:
    """Return a rollout's reward and components.

    NaN in `values` marks a function that does not apply.
    """
    named_values = zip(names, values, strict=True)
    return {
        "reward": None if np.isnan(values).all() else np.nansum(values * weights),
        "components": {name: value for name, value in named_values if not np.isnan(value)},
    }
