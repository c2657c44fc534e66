"""The state that a recorder needs to resume a run, in a file that it can read without DuckDB."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from rollscope import run_directory
from rollscope.atomic_write import write_atomically


@dataclass
class RunCounters:
    source: str
    attempt: int = 1
    next_rollout: int = 0

    @staticmethod
    def load_from(run: Path) -> "RunCounters | None":
        try:
            return RunCounters(**json.loads((run / run_directory.COUNTERS).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def save_to(self, run: Path) -> "RunCounters":
        """Write the counters to `run`.

        Call it before the commit that uses them, so that no id is reused.
        """
        with write_atomically(run / run_directory.COUNTERS) as temporary:
            temporary.write_text(json.dumps(asdict(self)))
        return self
