"""Views of a run that hold one slice, or that are regrouped by another dataset column."""

from dataclasses import dataclass

from rollscope.dataset_rows import NO_SLICE
from store.read.slice_formulas import build_slice_signals_query
from store.schema.views import quote_literal

_ROLLOUT_DETAIL_TABLES = ("reward_components", "tokens", "turns", "retrievals", "tool_calls")


@dataclass(frozen=True)
class SliceSelection:
    name: str | None = None
    """The only slice to read. Its signals replace the run's, and `metrics` is empty."""
    column: str | None = None
    """The dataset column that replaces the recorded slice. Dots select nested fields."""

    def __bool__(self) -> bool:
        return bool(self.name or self.column)

    def build_views(self, catalog: str) -> dict[str, str]:
        """Return the query of each view that differs from its namesake in `catalog`."""
        prefix = f"{catalog}." if catalog else ""
        views = {}
        for split in ("", "eval_"):
            groups, rollouts = f"{prefix}{split}groups", f"{prefix}{split}rollouts"
            if self.column:
                key = build_column_sql(self.column)
                groups = (
                    f"(SELECT g.* REPLACE (key AS slice) FROM {groups} g LEFT JOIN "
                    f"(SELECT row_id, {key} AS key FROM {prefix}dataset_rows) USING (row_id))"
                )
                rollouts = (
                    f"(SELECT r.* REPLACE (g.slice AS slice) FROM {rollouts} r "
                    f"LEFT JOIN {groups} g USING (step, group_id))"
                )
            views[f"{split}groups"] = f"FROM {groups} WHERE {self._condition}"
            views[f"{split}rollouts"] = f"FROM {rollouts} WHERE {self._condition}"
            for table in _ROLLOUT_DETAIL_TABLES if self.name else ():
                views[split + table] = (
                    f"FROM {prefix}{split}{table} SEMI JOIN ({views[f'{split}rollouts']}) "
                    "USING (step, rollout_id)"
                )
        signals = f"{prefix}slice_signals"
        if self.column:
            regrouped_views = (
                SliceSelection(column=self.column).build_views(catalog) if self.name else views
            )
            signals = f"({build_slice_signals_query(regrouped_views, prefix)})"
        views["slice_signals"] = f"FROM {signals} WHERE {self._condition}"
        if self.name:
            views["signals"] = f"SELECT * EXCLUDE slice FROM ({views['slice_signals']})"
            views["metrics"] = f"FROM {prefix}metrics WHERE false"
        return views

    @property
    def _condition(self) -> str:
        if self.name == NO_SLICE:
            return f"coalesce(slice = '{NO_SLICE}', true)"
        return f"slice = {quote_literal(_remove_nul(self.name))}" if self.name else "true"


def build_column_sql(column: str) -> str:
    """Return SQL for `dataset_rows.get_slice(metadata, column)`."""

    def extract_field(*names: str) -> str:
        pointer = "".join("/" + name.replace("~", "~0").replace("/", "~1") for name in names)
        return f"(metadata ->> {quote_literal(_remove_nul(pointer))})"

    fields = dict.fromkeys([extract_field(column), extract_field(*column.split("."))])
    return f"nullif(coalesce({', '.join(fields)}), '')"


def _remove_nul(text: str) -> str:
    return text.replace("\0", "")
