"""Prompts and reference answers from users' files and from hub datasets. Imports no torch."""

from trainer.datafiles.rows import DatasetRow
from trainer.datafiles.sources import load_rows

__all__ = ["DatasetRow", "load_rows"]
