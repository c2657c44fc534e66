"""Run access for the pages. Results are cached until the run's files change."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Concatenate

import streamlit as st

from diagnosis import Thresholds
from diagnosis.analyses.slices import SliceReport, summarize_slices
from diagnosis.findings import Diagnosis
from rollscope import InputError, run_directory
from store import Run, catalog
from store.catalog import CatalogEntry
from store.read import liveness, user_cache
from store.read.connection import SharedDatabase
from store.read.revision import compute_revision
from store.read.slice_views import SliceSelection
from workbench.analysis.fault_fixes import diagnose_with_fault_fixes
from workbench.server.workspace import Workspace, open_workspace
from workbench.ui import query_params
from workbench.ui.cache import SizedCache

POLL_SECONDS = 3
_STALL_TICK_SECONDS = 10
_RESULT_BYTES = 256 * 2**20
_MAX_ENTRIES, _ENTRY_BYTES = 4096, 16 * 2**10


def get_workspace() -> Workspace:
    # Under a test runner, the command line is the runner's own.
    return open_workspace(sys.argv[1:] if Path(sys.argv[0]).name == "app.py" else [])


def list_run_directories() -> dict[str, Path]:
    return catalog.find(get_workspace().directories)


def get_run_key(path: Path) -> str | None:
    return next((key for key, other in list_run_directories().items() if other == path), None)


def resolve_run_key(key: str, run_directories: dict[str, Path]) -> str | None:
    """Return the current key of the run named by `key`. Keys get longer when names collide."""
    return catalog.resolve_key(key, run_directories, get_entry)


def get_entry(key: str, path: Path) -> CatalogEntry:
    revision, cached = compute_revision(path), _get_entry_cache().get((key, path))
    if cached and cached[0] == revision:
        return cached[1]
    run_entry = catalog.read_entry(key, path, _get_database())
    if not run_entry.error:  # The error may be a lock, whose release changes no file.
        _get_entry_cache().put((key, path), (revision, run_entry), _ENTRY_BYTES)
    return run_entry


def list_entries() -> list[CatalogEntry]:
    run_directories = list_run_directories()
    _get_database().allow_runs(run_directories.values())
    return [get_entry(key, path) for key, path in run_directories.items()]


def find_parent(child: CatalogEntry) -> CatalogEntry | None:
    if not (child.info and child.info.parent_run_id):
        return None
    name = child.info.parent_name
    candidates = [
        get_entry(key, path) for key, path in list_run_directories().items() if path.name == name
    ]
    parent = catalog.find_parent(child, candidates) or catalog.find_parent(child, list_entries())
    return parent and replace(parent, selection=child.selection)


def read_cached[**P, T](
    run: CatalogEntry, query: Callable[Concatenate[Run, P], T], *args: P.args, **kw: P.kwargs
) -> T:
    """Return the cached `query(Run, ...)`. Sessions share the result: do not modify it."""
    results = _get_result_cache()
    request = repr((query.__module__, query.__name__, run.path, run.selection, args, kw))
    revision, cached = compute_revision(run.path), results.get(request)
    if cached is None or cached[0] != revision:
        handle = open_run(run)
        cached = revision, query(handle, *args, **kw)
        results.put((run.path, run.selection), handle, _ENTRY_BYTES + handle.cached_bytes)
        results.put(request, cached)
    return cached[1]


def open_run(run: CatalogEntry) -> Run:
    """Return the shared handle of `run`, which caches the steps that it has read."""
    key = run.path, run.selection
    handle = _get_result_cache().get(key) if run_directory.is_run(run.path) else None
    return handle or Run(run.path, database=_get_database(), selection=run.selection)


def get_problems(run: CatalogEntry) -> Diagnosis | None:
    """Return the diagnosis without `info` findings, or None if `run` is unreadable."""
    try:
        result = get_diagnosis(run) if run.info else None
        return result and replace(result, findings=result.problems)
    except InputError:
        return None


def get_failure_message(run: CatalogEntry) -> str:
    try:
        get_diagnosis(run)
    except InputError as error:
        return str(error)
    return "Reload the page to try again."


def get_diagnosis(run: CatalogEntry, thresholds: Sequence[str] = ()) -> Diagnosis:
    whole_run = replace(run, selection=SliceSelection())
    return read_cached(whole_run, _diagnose_run, tuple(thresholds), get_stall_tick(run.path))


def get_slice_report(run: CatalogEntry) -> SliceReport:
    return read_cached(run, _summarize_slices)


def _summarize_slices(run: Run) -> SliceReport:
    if run.selection:
        return summarize_slices(run)
    return user_cache.get_or_compute(run.path, SliceReport, lambda: summarize_slices(run))


def get_stall_tick(path: Path) -> int | None:
    """Return a counter that increases during a long step, to invalidate the diagnosis."""
    heartbeat = liveness.read_live_heartbeat(path)
    if (
        heartbeat
        and heartbeat.now - (heartbeat.step_started or heartbeat.phase_started)
        > _STALL_TICK_SECONDS
    ):
        return int(heartbeat.now // _STALL_TICK_SECONDS)
    return None


def _diagnose_run(run: Run, thresholds: tuple[str, ...], _: int | None) -> Diagnosis:
    if thresholds:
        return diagnose_with_fault_fixes(run, Thresholds.parse(thresholds))
    return user_cache.get_or_compute(run.path, Diagnosis, lambda: diagnose_with_fault_fixes(run))


def rerun_on_change(fingerprint: Callable[[], object], initial_value: object = None) -> None:
    """Rerun the page when `fingerprint()` changes.

    Call it before reading, so that no change is missed, or pass the value at read time as
    `initial_value`.
    """
    query_params.create_timed_fragment(_poll_fingerprint, POLL_SECONDS)(
        fingerprint, fingerprint() if initial_value is None else initial_value, []
    )


def _poll_fingerprint(
    fingerprint: Callable[[], object], initial_value: object, calls: list[None]
) -> None:
    calls.append(None)
    if len(calls) > 1 and fingerprint() != initial_value:
        query_params.refresh_page()


@st.cache_resource(show_spinner=False)
def _get_database() -> SharedDatabase:
    return SharedDatabase()


@st.cache_resource(show_spinner=False)
def _get_entry_cache() -> SizedCache:
    return SizedCache(_MAX_ENTRIES * _ENTRY_BYTES)


@st.cache_resource(show_spinner=False)
def _get_result_cache() -> SizedCache:
    return SizedCache(_RESULT_BYTES)
