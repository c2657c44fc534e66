"""Test a fix or start a sweep, and follow their progress."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import streamlit as st

from rollscope import InputError
from store import catalog
from trainer.config import require_train_extra
from workbench.experiments import design, verdicts
from workbench.jobs import code_trust, job_set, queue
from workbench.render.markup import tag, with_link
from workbench.render.verdict_view import build_verdict_table
from workbench.ui import data, elements, job_forms, query_params

_MODES = {"results": "Results", "test": "Test a fix", "sweep": "New sweep"}
_STATE_STYLES = {
    "done": "passed",
    "running": "running",
    "failed": "failed",
    "interrupted": "warning",
}


def main() -> None:
    mode = query_params.show_segments("View", "mode", _MODES)
    if mode == "test":
        job_forms.show_experiment_form()
    elif mode == "sweep":
        require_train_extra("A sweep")
        job_forms.show_sweep_form()
    else:
        _show_results()


def _show_results() -> None:
    paths = {str(path): path for path in job_set.find_job_sets(data.get_workspace().directories)}
    if not paths:
        text = (
            "An experiment compares fixes with a control on paired seeds. A sweep trains a "
            "grid of settings."
        )
        elements.show_empty_state("No experiment or sweep yet", text, "rollscope experiment RUN")
        return
    requested_directory = query_params.get_text("folder")
    if requested_directory and requested_directory not in paths:
        elements.show_notice(
            "warning", f"There is no experiment or sweep in {requested_directory}."
        )
    titles = {str(path): key for path, key in catalog.compute_keys(paths.values()).items()}
    # Shown first, so that another can be selected if this one is corrupt.
    with (top := elements.create_row()):
        widget_options = {"label_visibility": "collapsed", "width": 340}
        path = paths[
            query_params.show_select("Sweep or experiment", "folder", titles, **widget_options)
        ]
    jobs, has_queue = _read_jobs(path), job_set.has_live_queue(path)
    data.rerun_on_change(lambda: _read_progress(path), (has_queue, [state for _, state, _ in jobs]))
    with top:
        counts = Counter(state for _, state, _ in jobs)
        pills = [
            elements.build_badge(_STATE_STYLES.get(s, s), f"{n} {s}") for s, n in counts.items()
        ]
        compare = with_link(tag("span.link", "Compare the runs →"), "compare", folder=str(path))
        elements.show_clickable(tag(".line", pills, compare), "job-counts")
    unfinished_names = [run.name for run, state, _ in jobs if state not in job_set.TERMINAL_STATES]
    verdict = _load_current_verdict(path, bool(has_queue or unfinished_names))
    restartable = [run.name for run, state, _ in jobs if queue.can_restart(run, state)]
    with st.container():
        if has_queue:
            _show_cancel_button(path)
        elif unfinished_names or (verdict is None and (path / design.FILE).exists()):
            _show_start_button(path, unfinished_names)
        if restartable and not has_queue:
            with st.popover("Restart failed or stopped runs"):
                _show_restart_form(path, restartable, unfinished_names)
    if verdict:
        elements.show_html(build_verdict_table(verdict))
        if not (has_queue or unfinished_names):
            with st.popover("Add seeds"):
                _show_add_seeds_form(path, verdict, [run.name for run, _, _ in jobs])
    keys = {directory: key for key, directory in data.list_run_directories().items()}
    rows = []
    for run, state, reason in sorted(jobs, key=lambda job: job[1] != "failed"):
        pill = elements.build_badge(_STATE_STYLES.get(state, state), state)
        row = tag("tr", tag("td.nowrap", run.name), tag("td", pill), tag("td.muted", reason))
        rows.append(with_link(row, "overview", run=keys[run]) if run in keys else row)
    elements.show_clickable(elements.build_table(["Run", "State", "Exit reason"], rows), "jobs")


def _read_jobs(path: Path) -> list[tuple[Path, job_set.State, str | None]]:
    runs = (path / job.name for job in job_set.read_job_set(path).jobs)
    return [(run, *job_set.get_job_state(run, lambda r: data.get_entry(r.name, r))) for run in runs]


def _read_progress(path: Path) -> object:
    try:
        return job_set.has_live_queue(path), [state for _, state, _ in _read_jobs(path)]
    except InputError:
        return None


def _load_current_verdict(path: Path, is_active: bool) -> verdicts.ExperimentVerdict | None:
    """Return the verdict, recomputed or withheld if it predates a run's latest attempt."""
    if not (path / verdicts.FILE).exists():
        return None
    if is_active:
        text = "The previous verdict is outdated. It is recomputed when every run has ended."
        elements.show_notice("info", text)
        return None
    try:
        verdict = verdicts.ExperimentVerdict.load_json(path / verdicts.FILE)
        if verdicts.is_outdated(verdict, path):
            from workbench.experiments.paired import conclude_experiment  # SciPy is slow to import.

            with st.spinner("Recomputing the verdict"):
                return conclude_experiment(path)
        return verdict
    except (InputError, OSError) as error:
        elements.show_error(f"{error} Or click Continue to recompute the verdict.")
        return None


def _show_restart_form(path: Path, restartable: list[str], unfinished: list[str]) -> None:
    names = st.multiselect("Runs", restartable, restartable, key=f"restart:{path}:{restartable}")
    elements.show_note("Each resumes from its last checkpoint, or restarts if it has none.")
    if names:
        _show_start_button(path, [*names, *unfinished], restarts=names)


def _show_cancel_button(path: Path) -> None:
    is_canceling = (path / job_set.CANCELLED_FILE).exists()
    if st.button("Canceling…" if is_canceling else "Cancel", disabled=is_canceling, key="cancel"):
        queue.cancel_queue(path)
        st.rerun()


def _show_add_seeds_form(path: Path, verdict: verdicts.ExperimentVerdict, jobs: list[str]) -> None:
    suggested_seed_count = max(arm.more_seeds or 0 for arm in verdict.arms) or design.DEFAULT_SEEDS
    count = st.number_input(
        "More seeds", 1, 1000, min(suggested_seed_count, 1000), key=f"seeds:{path}"
    )
    elements.show_note("The verdict pools the new seeds with the existing ones.")
    _show_start_button(path, jobs, count)


def _show_start_button(
    path: Path, jobs: list[str], more_seeds: int = 0, restarts: Sequence[str] = ()
) -> None:
    try:
        if jobs and not job_set.read_job_set(path).is_recorded:
            require_train_extra()
    except InputError as error:  # Still show the results below.
        elements.show_notice("info", str(error))
        return
    code = code_trust.list_job_set_code(path, jobs) if jobs else []
    secret_keys = queue.list_secret_keys(job_set.read_job_set(path)) if jobs else []
    label, key = ("Start them", f"add:{len(jobs)}") if more_seeds else ("Continue", "continue")
    label, key = ("Restart", "restart") if restarts else (label, key)
    secrets = job_forms.prompt_for_secrets(secret_keys, key)
    ready = job_forms.confirm_trust(code, key) and len(secrets) == len(secret_keys)
    if st.button(label, type="primary", key=key, disabled=not ready) and ready:
        try:
            if more_seeds:
                design.add_seeds(path, more_seeds)
            queue.start_detached_queue(path, secrets, trusted=bool(code), restarts=restarts)
        except InputError as error:
            elements.show_error(error)
        except OSError as error:
            elements.show_error(f"Cannot write to {path}: {error.strerror}.")
        else:
            st.rerun()


main()
