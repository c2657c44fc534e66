"""The slices of a run, and the dataset columns that it can be regrouped by."""

from rollscope import InputError
from rollscope.dataset_rows import (
    MAX_SLICES,
    NO_SLICE,
    describe_missing_column,
    describe_slice_overflow,
)
from store.read.slice_views import SliceSelection, build_column_sql
from store.run import Run

_SAMPLED_ROWS, _MAX_LISTED_SLICES = 200, 20
_COLUMNS = f"""
    WITH fields AS (
        SELECT key, value, type
        FROM (SELECT metadata FROM dataset_rows LIMIT {_SAMPLED_ROWS}), json_each(metadata))
    SELECT key AS name FROM fields WHERE type NOT IN ('OBJECT', 'ARRAY', 'NULL')
    UNION
    SELECT parent.key || '.' || child.key
    FROM (FROM fields WHERE type = 'OBJECT') parent, json_each(parent.value) child
    WHERE child.type NOT IN ('OBJECT', 'ARRAY', 'NULL')
    ORDER BY name LIMIT 200"""


def list_columns(run: Run) -> list[str]:
    """Return the scalar columns of the run's first dataset rows, with one level of nesting."""
    return [row["name"] for row in run.rows(_COLUMNS)]


def list_slices(run: Run, column: str | None = None) -> list[str]:
    """Return the run's slices, or the values of the dataset column `column`.

    It raises `InputError` if `column` is absent, or has too many values.
    """
    if not column:
        return [
            row["slice"] for row in run.rows("SELECT DISTINCT slice FROM slice_signals ORDER BY 1")
        ]
    rows = run.rows(
        f"SELECT slice, count(*) OVER () AS total FROM (SELECT DISTINCT {build_column_sql(column)} "
        f"AS slice FROM dataset_rows) WHERE slice NOT NULL ORDER BY slice LIMIT {MAX_SLICES}"
    )
    if not rows:
        raise InputError(describe_missing_column(column, list_columns(run)))
    if rows[0]["total"] > MAX_SLICES:
        raise InputError(describe_slice_overflow(column, rows[0]["total"]))
    has_blanks = run.rows(
        f"SELECT 1 FROM dataset_rows WHERE {build_column_sql(column)} IS NULL LIMIT 1"
    )
    return [row["slice"] for row in rows] + ([NO_SLICE] if has_blanks else [])


def select_slice(run: Run, name: str | None, column: str | None) -> Run:
    """Return `run` regrouped by `column` and restricted to the slice `name`, if they exist."""
    if not (selection := SliceSelection(name, column)):
        return run
    names = list_slices(run, column)
    if name and name not in names:
        listed = ", ".join(names[:_MAX_LISTED_SLICES]) + (
            ", ..." * (len(names) > _MAX_LISTED_SLICES)
        )
        advice = f"Choose one of: {listed}." if names else "Name a column with --slice-by."
        raise InputError(f"The run has no slice '{name}'. {advice}")
    return Run(run.path, selection=selection)
