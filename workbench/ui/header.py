"""The header of each single-run page: the run selector, its status and its actions."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import streamlit as st

from rollscope import InputError, run_directory
from store import RunInfo
from store.catalog import CatalogEntry
from workbench.jobs import job_set, launch
from workbench.render.markup import Node, tag, with_link
from workbench.server.workspace import is_sample
from workbench.ui import data, elements, monitor, plots, query_params, slice_filter

_LAST_RUN = "last-run"
_RUN_PARAMETERS = (
    *("step", "rollout", "turn", "position", "prompt", "split", "page", "checkpoint", "set"),
    *("signals", "metrics", "from", "to", "before", "after", "ended", "finding", "rule", "arms"),
    *("update", "without", "slice", "by"),
)
"""Query parameters that are cleared when another run is selected."""
_STEP_PARAMETERS = ("step", "to", "rollout", "turn", "position", "page", "update", "without")
"""Query parameters that pin a page to an earlier step."""
_SNAPSHOTS = "held"


def show_no_runs() -> None:
    directories = ", ".join(str(path) for path in data.get_workspace().directories)
    elements.show_empty_state(
        "No runs yet",
        f"No runs were found in {directories}. Start one on the Launch page, or from a terminal.",
        "rollscope train sentiment-ppo",
    )


def get_current_key(run_directories: dict[str, Path]) -> str | None:
    """Return the run in the URL, else the last viewed run, else the newest."""
    if requested_key := query_params.get_text("run"):
        return data.resolve_run_key(requested_key, run_directories)
    if st.session_state.get(_LAST_RUN) in run_directories:
        return st.session_state[_LAST_RUN]
    return max(
        run_directories, key=lambda key: _get_modification_time(run_directories[key]), default=None
    )


def select_run(run_directories: dict[str, Path], label: str | None = None) -> CatalogEntry | None:
    key = get_current_key(run_directories)
    st.selectbox(
        label or "Run",
        list(run_directories),
        index=None if key is None else list(run_directories).index(key),
        placeholder="Choose a run",
        label_visibility="visible" if label else "collapsed",
        width="stretch" if label else 290,
        **query_params.bind_default("run", key, *_RUN_PARAMETERS),
    )
    if key is None:
        elements.show_notice(
            "warning", f"Run '{query_params.get_text('run')}' was not found. Choose another."
        )
        return None
    query_params.update_params(run=key)
    st.session_state[_LAST_RUN] = key
    return data.get_entry(key, run_directories[key])


def open_run(live: bool | None = None, filter_slices: bool = False) -> tuple[CatalogEntry, RunInfo]:
    """Show the header, and stop the page unless the run has a readable store.

    `live` is whether the page follows an active run by default. With None it never does.
    With `filter_slices`, the header has a slice menu, and the entry reads the selected slice.
    """
    run_directories = data.list_run_directories()
    if query_params.get_text("run") not in run_directories and monitor.show_early_stop_notice(
        query_params.get_text("run")
    ):
        elements.show_clickable(with_link(tag("span.link", "Back to the runs →"), "runs"), "back")
        st.stop()
    if not run_directories:
        show_no_runs()
        st.stop()
    is_following = (
        live is not None and query_params.get_choice("live", [str(live), str(not live)]) == "True"
    )
    initial_revision = None
    if key := get_current_key(run_directories):
        monitor.rerun_on_run_change(run_directories[key], every_step=is_following)
        initial_revision = monitor.get_revision(run_directories[key])
    with elements.create_row():
        run = select_run(run_directories)
        if run is None:
            st.stop()
        if filter_slices and run.info:
            run = slice_filter.apply_filter(run)
        status = launch.get_status(run)
        active = status in launch.ACTIVE_STATUSES
        if is_following:
            query_params.get_view_state().pop(_SNAPSHOTS, None)
        query_params.create_timed_fragment(
            _show_status, data.POLL_SECONDS if active and not is_following else None
        )(run.key, run.path, None if is_following else initial_revision)
        if active and live is not None:
            binding = query_params.bind_default("live", is_following)
            st.toggle("Live", is_following, help="Show new steps as they are recorded.", **binding)
        _show_actions(run, status)
        if active or plots.get_zooms():
            plots.persist_zooms()
    if run.error:
        raise InputError(run.error)
    # Always created, so that later elements keep their position and state.
    with st.container():
        if run.info is None or (live is not None and status in ("starting", "launch failed")):
            monitor.show_launch_state(run, status)
    if run.info is None:
        if (
            status not in launch.ACTIVE_STATUSES
            and (run.path.parent / job_set.JOB_SET_FILE).is_file()
        ):
            action = tag("span.link", f"Restart it in {run.path.parent.name} →")
            target = with_link(action, "experiments", folder=str(run.path.parent))
            elements.show_clickable(target, "restart-job")
        if status == "starting" and any(map(is_sample, run_directories.values())):
            hint = with_link(tag("span.link", "While it starts, explore the sample runs →"), "runs")
            elements.show_clickable(hint, "meanwhile")
        st.stop()
    return run, run.info


def read_once[T](run: CatalogEntry, name: str, read: Callable[[], T]) -> T:
    """Return the first result of `read` on this page, until the user requests new steps."""
    snapshots = query_params.get_view_state().setdefault(_SNAPSHOTS, {})
    if (key := (name, run.selection)) not in snapshots:
        snapshots[key] = monitor.get_revision(run.path), read()
    return snapshots[key][1]


def _show_status(key: str, path: Path, rendered_revision: object) -> None:
    """Show the run status, which refreshes while the rest of a paused page does not."""
    run = data.get_entry(key, path)
    revisions = [
        rendered_revision,
        *(revision for revision, _ in query_params.get_view_state().get(_SNAPSHOTS, {}).values()),
    ]
    with elements.create_row():
        elements.show_clickable(_build_status_line(run, launch.get_status(run)), "run-facts")
        is_outdated = rendered_revision and any(
            revision != monitor.get_revision(path) for revision in revisions
        )
        if is_outdated and st.button(
            "Show the latest", icon=":material/refresh:", key="show-latest"
        ):
            query_params.get_view_state().pop(_SNAPSHOTS, None)
            query_params.update_params(**dict.fromkeys(_STEP_PARAMETERS))
            query_params.refresh_page()


def format_progress(info: RunInfo) -> str:
    total = info.config.get("steps")
    return f"{info.last_step:,} / {total:,}" if isinstance(total, int) else f"{info.last_step:,}"


def get_model_name(info: RunInfo) -> str:
    """For another trainer's run, that trainer."""
    if info.source != "rollscope":
        return f"from {info.source}"
    model = info.config.get("model")
    return str(model.get("name", "")) if isinstance(model, dict) else ""


def _build_status_line(run: CatalogEntry, status: str) -> Node:
    nodes = [elements.build_badge(status)]
    if info := run.info:
        nodes += [
            tag("span", f"step {format_progress(info)}"),
            tag("span.muted", get_model_name(info)),
        ]
        if info.parent_run_id:
            name = tag("span", info.parent_name or info.parent_run_id)
            if parent := data.find_parent(run):
                name = with_link(tag("span.link", parent.key), "overview", run=parent.key)
            nodes.append(tag("span.muted", "fork of ", name, f" after step {info.fork_step}"))
            nodes += elements.build_change_chips(info.changes, limit=2)
            if parent:
                nodes.append(
                    with_link(tag("span.link", "Compare →"), "compare", runs=[parent.key, run.key])
                )
    return tag(".line", nodes)


def show_stop_buttons(run: CatalogEntry) -> None:
    if launch.is_follower(run.path) or (run.info and not run.info.forkable):
        if monitor.is_followed(run.path):  # An external trainer ignores the stop request.
            monitor.show_stop_button(
                run, "Stop following", "Stop importing new steps. The trainer keeps running."
            )
        return
    monitor.show_stop_button(run, "Stop training", "Finish this step, save a checkpoint and stop.")
    if (run.path / run_directory.STOP_REQUEST).exists():
        with st.popover("Kill process", key=f"force-{run.key}"):
            text = "Use this if a step hangs. Resuming repeats the steps since the last checkpoint."
            elements.show_html(tag("p", text))
            if st.button("Kill the trainer now", type="primary", key=f"kill-{run.key}"):
                launch.kill_trainer(run.path)
                st.rerun()


def _show_actions(run: CatalogEntry, status: str) -> None:
    if status in launch.ACTIVE_STATUSES:
        show_stop_buttons(run)
    if not (run.info and run.info.forkable):
        return
    modes = {"fork": "fork_right"}
    if status not in (*launch.ACTIVE_STATUSES, "finished") and not is_sample(run.path):
        modes = {"resume": "play_arrow"} | modes
    for mode, icon in modes.items():
        st.button(
            mode.title(),
            icon=f":material/{icon}:",
            key=f"open-{mode}",
            on_click=query_params.navigate_to,
            args=("launch",),
            kwargs={"mode": mode, "run": run.key},
        )


def _get_modification_time(path: Path) -> float:
    with contextlib.suppress(OSError):
        return (path / run_directory.STORE if run_directory.is_run(path) else path).stat().st_mtime
    return 0.0
