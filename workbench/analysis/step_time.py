"""Time by step and phase, for the pages that plot it."""

from typing import NamedTuple

import pandas as pd

from diagnosis.analyses import time
from diagnosis.evidence import Evidence
from store import Run


class StepTimes(NamedTuple):
    categories: pd.DataFrame
    """Seconds by category, for each timed step from 1."""
    phases: pd.DataFrame
    """Seconds by recorded phase, including step 0."""


def read_step_times(run: Run) -> StepTimes:
    with run.snapshot():
        evidence = Evidence(run)
        categories = time.compute_wall_time_breakdown(evidence)
        phases = time.read_phase_times(evidence)
    return StepTimes(categories.loc[categories.index.isin(phases.index)], phases)
