"""The slice filter of a page, which is stored in the `slice` and `by` query parameters."""

from collections.abc import Iterable
from dataclasses import replace

from rollscope import InputError
from store.catalog import CatalogEntry
from store.read import slices
from store.read.slice_views import SliceSelection
from workbench.render.markup import Node
from workbench.ui import data, elements, query_params

_RESET_PARAMETERS = ("rollout", "turn", "position", "prompt", "page")


def select_slice(runs: Iterable[CatalogEntry]) -> SliceSelection:
    """Show a menu of the slices of `runs`, if they have any, and return the selection."""
    column, names, errors = query_params.get_text("by") or None, set[str](), []
    for run in runs:
        try:
            names.update(data.read_cached(run, slices.list_slices, column))
        except InputError as error:
            errors.append(error)
    if column and errors and not names:
        raise errors[0]
    if (requested := query_params.get_text("slice")) and requested not in names:
        elements.show_notice("warning", f"There is no slice '{requested}'. Showing all slices.")
    if not names:
        return SliceSelection()
    titles = {"": f"Every {column}" if column else "All slices"}
    titles |= {name: f"{column}: {name}" if column else name for name in sorted(names)}
    name = query_params.show_select(
        "Slice", "slice", titles, *_RESET_PARAMETERS, label_visibility="collapsed", width=200
    )
    return SliceSelection(name, column) if name else SliceSelection()


def apply_filter(run: CatalogEntry) -> CatalogEntry:
    """Show the menu for `run`, and return an entry that reads only the selected slice."""
    return replace(run, selection=select_slice([run]))


def get_link_params(run: CatalogEntry) -> dict[str, str | None]:
    """Return the query parameters that keep the filter of `run` on another page."""
    return {"slice": run.selection.name, "by": run.selection.column}


def build_sql_link(
    runs: str | list[str], selection: SliceSelection, table: str, sql: str
) -> Node | None:
    """Return a link to `sql` over the slice's rows of `table`. A regrouped run has none."""
    if selection.column:
        return None
    if selection:
        sql = f"WITH {table} AS ({selection.build_views('')[table]})\n{sql}"
    return elements.build_sql_link(runs, sql)
