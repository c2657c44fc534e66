"""A form that corrects the mapping from an imported log's metrics to signals."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import streamlit as st

from rollscope import InputError
from rollscope.signals.definitions import SIGNALS
from rollscope_core.readers.text import read_text
from store import Run
from store.read import queries
from workbench.analysis import source_metrics
from workbench.importers import mapping_overrides
from workbench.importers.metric_mappings import list_saved_maps
from workbench.ui import elements

_MAX_MAP_BYTES = 2**20


@dataclass(frozen=True)
class LogMetrics:
    run_name: str
    names: list[str]
    sources: dict[str, str]
    """The source metric of each signal."""
    trainer: str | None = None
    """None for a log that could not be imported."""

    @classmethod
    def read_run(cls, path: Path) -> Self:
        run = Run(path)
        sources = queries.read_import_details(run).get("signals", {})
        return cls(path.name, source_metrics.list_names(run, "metrics"), sources, run.info().source)


def show_mapping_form(
    metrics: LogMetrics,
    previous_map: str,
    expanded: bool,
    reimport: Callable[[str], None] | None,
) -> None:
    """Show the form. `reimport` receives `previous_map` merged with the corrections."""
    if not metrics.names:
        return
    with st.expander("Metric mapping", expanded=expanded):
        columns, selections = st.columns(3), {}
        for index, signal in enumerate(mapping_overrides.CORRECTABLE):
            source = metrics.sources.get(signal)
            selections[signal] = columns[index % 3].selectbox(
                SIGNALS[signal].title,
                [None, *dict.fromkeys(filter(None, [source, *metrics.names]))],
                index=int(source is not None),
                format_func=lambda name: name or "Not logged",
                help=SIGNALS[signal].meaning,
                key=f"name-{metrics.run_name}-{source}-{signal}",
            )
        mapping_yaml = mapping_overrides.as_map(metrics.sources, selections, previous_map)
        scope = "Applies to later logs of the same trainer that have these metrics."
        with elements.create_row():
            is_unchanged = mapping_yaml == previous_map
            should_reimport = reimport and st.button(
                "Import again with this mapping", disabled=is_unchanged
            )
            should_save = st.button("Save for similar logs", disabled=not mapping_yaml, help=scope)
            st.download_button(
                "Download the mapping", mapping_yaml, "names.yaml", disabled=not mapping_yaml
            )
        if should_save:
            scoped_yaml = mapping_overrides.scope_map(mapping_yaml, metrics.trainer, metrics.names)
            elements.show_notice(
                "finished",
                str(mapping_overrides.save_mapping(scoped_yaml, metrics.run_name)),
                "Saved",
            )
        if should_reimport and reimport:
            reimport(mapping_yaml)


def show_saved_maps() -> None:
    if not (paths := list_saved_maps()):
        return
    with st.expander(f"Saved mappings: {len(paths)}"):
        for path in paths:
            with elements.create_row():
                elements.show_note(str(path))
                should_remove = st.button("Remove", key=f"remove-map-{path.name}", size="small")
            try:
                if should_remove:
                    path.unlink(missing_ok=True)
                    st.rerun()
                st.code(read_text(path, limit_bytes=_MAX_MAP_BYTES), language="yaml")
            except (InputError, OSError) as error:
                elements.show_error(error)
