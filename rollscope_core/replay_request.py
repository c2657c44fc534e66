"""The message that the workbench sends to the replay process."""

from pathlib import Path

from pydantic import BaseModel

from store.replays import ExternalWeights


class ReplayRequest(BaseModel):
    run_directory: Path
    step: int
    model: str
    update_index: int
    excluded_rollout_ids: list[int]
    """If empty, the top contributing rollouts are excluded."""
    processes: str | None
    """A process count, `recorded`, or None for the default."""
    weights: ExternalWeights | None
    """The weights to load for a recorded run. A native run restores its own."""
    trusted: bool
