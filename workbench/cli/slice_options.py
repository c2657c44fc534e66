"""The options with which a reading command selects a slice."""

from typing import Annotated

import typer

SliceName = Annotated[
    str | None, typer.Option("--slice", metavar="NAME", help="Read only this slice.")
]
SliceColumn = Annotated[
    str | None,
    typer.Option(
        "--slice-by",
        metavar="COLUMN",
        help="Regroup the rollouts by this dataset column, instead of the recorded slice.",
    ),
]
