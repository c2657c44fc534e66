"""`rollscope rescore` as a background process, which a page can poll and cancel."""

import time
from functools import cached_property
from pathlib import Path

from diagnosis.text.reward_comparison import RescoreResult
from store.read.slice_views import SliceSelection
from workbench.jobs import subcommands

MAX_LISTED_ROLLOUTS = 10_000


class RescoreJob(subcommands.JsonSubprocess):
    def __init__(self, run_directory: Path, reward: str, selection: SliceSelection) -> None:
        self.reward, self._start_time = reward, time.monotonic()
        options = [f"--reward={reward}", f"--limit={MAX_LISTED_ROLLOUTS}", "--json"]
        options += subcommands.format_slice_options(selection)
        command = [*subcommands.ROLLSCOPE_ARGUMENTS, "rescore", *options, "--", str(run_directory)]
        super().__init__(command, new_process_group=True)

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @cached_property
    def result(self) -> RescoreResult:
        """Raises InputError if the process failed."""
        return RescoreResult.model_validate_json(self.wait_for_result())
