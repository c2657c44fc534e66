"""Widgets for a live run: its log, its current phase and the stop button."""

from pathlib import Path

import streamlit as st

from rollscope import run_directory
from rollscope.spool import heartbeat
from rollscope_core.formatting import printable
from store.catalog import CatalogEntry
from store.read import liveness
from store.read.revision import compute_revision
from workbench.jobs import launch
from workbench.render.formats import format_duration
from workbench.render.markup import tag
from workbench.ui import data, elements, query_params

_STOPPED_EARLY = "stopped-early"


def rerun_on_run_change(path: Path, every_step: bool) -> None:
    """Rerun the page when the run starts or ends, and with `every_step`, when it grows."""
    data.rerun_on_change(
        lambda: (launch.get_lifecycle_key(path), get_revision(path) if every_step else None)
    )


def get_revision(path: Path) -> object:
    """Return a value that changes when the run has new data to show."""
    return compute_revision(path), data.get_stall_tick(path)


def is_followed(path: Path) -> bool:
    heartbeat_state = liveness.read_live_heartbeat(path)
    return launch.is_follower(path) or (
        heartbeat_state is not None and heartbeat_state.phase == heartbeat.FOLLOWING
    )


def show_stop_button(run: CatalogEntry, label: str, effect: str) -> None:
    is_stop_requested = (run.path / run_directory.STOP_REQUEST).exists()
    if st.button(
        "Stopping…" if is_stop_requested else label,
        icon=":material/stop_circle:",
        key=f"stop-{run.key}",
        help=effect,
        disabled=is_stop_requested,
    ):
        if run.info is None and launch.is_follower(run.path):
            st.session_state[_STOPPED_EARLY] = run.key
        launch.stop_run(run.path)
        st.rerun()


def show_early_stop_notice(key: str) -> bool:
    """Show a notice if following `key` stopped before its first step, removing its directory."""
    if stopped := st.session_state.get(_STOPPED_EARLY) == key:
        text = "The log had no step yet, so no run was kept."
        elements.show_notice("stopped", text, f"Stopped following {key}")
    return stopped


def clear_early_stop() -> None:
    """Clear the notice, since a new import may reuse the name."""
    st.session_state.pop(_STOPPED_EARLY, None)


def show_launch_state(run: CatalogEntry, status: str, key: str = "launch-log") -> None:
    """Show the status and log of a launch that has recorded no step."""
    if status == "starting" and launch.is_follower(run.path):
        elements.show_notice(status, "Waiting for the log's first step.", "Following")
        return
    if status == "starting":
        elements.show_notice(
            status,
            "Loading the models and prompts. Curves appear with the first step; a first download "
            "can take minutes.",
            "Starting",
        )
    elif status == "cancelled":
        elements.show_notice(status, "It was stopped before its first step.", "Cancelled")
    elif status == "launch failed":
        elements.show_notice(status, launch.get_failure_message(run.path), "The launch failed")
    show_log(run, live=status in launch.ACTIVE_STATUSES, key=key)


def show_activity(run: CatalogEntry) -> None:
    """Show the current phase. It comes from the heartbeat, so it moves while a step hangs."""
    query_params.create_timed_fragment(_draw_activity, 2)(run.path)


def _draw_activity(path: Path) -> None:
    if heartbeat_state := liveness.read_live_heartbeat(path):
        status_items = [
            f"Step {heartbeat_state.step}: {heartbeat_state.phase} for "
            f"{format_duration(heartbeat_state.now - heartbeat_state.phase_started)}"
        ]
        if heartbeat_state.accepted is not None:
            counts = (
                f"{heartbeat_state.accepted} accepted, {heartbeat_state.rejected} rejected, "
                f"{heartbeat_state.running} running"
            )
            status_items.append(f"groups: {counts}")
        elements.show_html(
            tag(
                "span.muted",
                " · ".join([*status_items, f"PID {heartbeat_state.pid} on {heartbeat_state.host}"]),
            )
        )


def show_log(run: CatalogEntry, live: bool, key: str) -> None:
    query_params.create_timed_fragment(_draw_log, 2 if live else None)(run.path, key)


def _draw_log(path: Path, key: str) -> None:
    _draw_activity(path)
    if text := launch.read_log_tail(path):
        height = 260 if text.count("\n") > 8 else "content"
        with st.container(height=height, autoscroll=True, border=False, key=key):
            st.code(printable(text), language=None, wrap_lines=True)
    elif not (path / run_directory.LOG).exists():
        elements.show_note("There is no log: this run printed to its terminal.")
