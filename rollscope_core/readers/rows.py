"""The row type of every table reader."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

ColumnPredicate = Callable[[str], bool]
"""Whether the caller recognizes a column name."""


class TableRow(NamedTuple):
    location: str
    """The row's position in the file, for error messages: `line 3` or `row 3`."""
    fields: Any
    """Values by column. An item of a JSON array may instead be a string or a list."""


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
