"""Plotly rendering, with click and zoom handling."""

from collections.abc import Callable, Iterable

import plotly.graph_objects as go
import streamlit as st

from workbench.ui import elements, query_params

# A click navigates away, so a button resets the zoom instead of a double click.
_CONFIG = {
    "modeBarButtons": [["autoScale2d"]],
    "doubleClick": "autosize",
    "displaylogo": False,
    "showTips": False,
}


def show_plot(figure: go.Figure, group: str, name: str = "only") -> None:
    key = f"plot-{group}-{name}"
    for axis, limits in get_zooms().get(key, {}).items():
        figure.update_layout({axis: {"range": limits, "autorange": False}})
    st.plotly_chart(figure, key=key, config=_CONFIG)


def get_zooms() -> dict[str, dict[str, list[float]]]:
    """Return the zoomed ranges, by plot and axis."""
    return query_params.get_view_state().setdefault("zooms", {})


def persist_zooms() -> None:
    """Restore zooms, which Streamlit discards when a plot's data changes."""

    def store_zoom() -> None:
        if zoom := st.session_state["script-zooms"].get("zoom"):
            previous_ranges = get_zooms().pop(zoom["plot"], {})
            if zoom["ranges"]:
                get_zooms()[zoom["plot"]] = previous_ranges | zoom["ranges"]

    elements.mount_script("zooms", on_zoom_change=store_zoom)


def on_click(group: str, handle: Callable[[str, float], None]) -> None:
    """Call `handle` with the name of the clicked plot in `group` and the x coordinate."""
    key = f"clicks-{group}"

    def handle_click() -> None:
        if click := st.session_state[key].get("click"):
            handle(click["name"], click["x"])

    elements.mount_script(
        "plot_clicks", key, {"prefix": f"plot-{group}-"}, on_click_change=handle_click
    )


def find_nearest(values: Iterable[int], x: float) -> int:
    return int(min(values, key=lambda value: abs(value - x)))
