"""Rules that read a run's recorded evidence and name what went wrong."""

from diagnosis.diagnose import diagnose
from diagnosis.findings import Diagnosis, Finding
from diagnosis.rules import RULES
from diagnosis.thresholds import Thresholds

__all__ = ["RULES", "Diagnosis", "Finding", "Thresholds", "diagnose"]
