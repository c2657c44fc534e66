"""Score a run's rollouts with another reward function, and link to an experiment with it."""

import math
from pathlib import Path

import streamlit as st

from diagnosis.findings import Suspect
from diagnosis.text.reward_comparison import RescoreResult
from store.catalog import CatalogEntry
from store.read.slice_views import SliceSelection
from trainer.config import format_override
from workbench.jobs.rescore_job import RescoreJob
from workbench.render import charts, top_rollouts
from workbench.render.markup import tag, with_link
from workbench.ui import elements, header, plots, query_params

_PAGE_SIZE = 20
_POLL_SECONDS = 0.5
_DESCRIPTION = (
    "Score the recorded rollouts with another reward function, which may have Rollscope's, "
    "TRL's or verl's signature. The run is not changed. The function is imported from the "
    "workbench's working directory."
)


def main() -> None:
    run, _ = header.open_run(live=False, filter_slices=True)
    elements.show_html(elements.build_heading("Try another reward"), tag("p.muted", _DESCRIPTION))
    # The name is typed, and never taken from the link, since it names code to run.
    with (
        st.form("rescore", border=False),
        st.container(horizontal=True, vertical_alignment="bottom"),
    ):
        reward = st.text_input("Reward function", placeholder="my_rewards:fixed_reward").strip()
        is_submitted = st.form_submit_button("Rescore", type="primary")
    jobs = _get_jobs()
    if is_submitted and reward:
        if previous := jobs.get((run.path, run.selection)):
            previous.cancel()
        jobs[run.path, run.selection] = RescoreJob(run.path, reward, run.selection)
        query_params.update_params(page=None)
    if job := jobs.get((run.path, run.selection)):
        if job.is_running:
            query_params.create_timed_fragment(_show_progress, _POLL_SECONDS)(run, job)
        else:
            _show_result(run, job.reward, job.result)


@st.cache_resource(show_spinner=False)
def _get_jobs() -> dict[tuple[Path, SliceSelection], RescoreJob]:
    """Return each run's latest job. It outlives a page change, so Back shows its result."""
    return {}


def _show_progress(run: CatalogEntry, job: RescoreJob) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.text(f"Scoring with {job.reward}: {job.elapsed_seconds:.0f} s")
        if st.button("Cancel", "cancel-rescore"):
            job.cancel()
            _get_jobs().pop((run.path, run.selection), None)
    if not job.is_running:
        query_params.refresh_page()


def _show_result(run: CatalogEntry, reward: str, result: RescoreResult) -> None:
    elements.show_html(elements.build_heading("Result", reward))
    left, right = st.columns(2, gap="medium")
    with left:
        steps = [step_summary.step for step_summary in result.steps]
        traces = [
            {
                "type": "scatter",
                "name": name,
                "x": steps,
                "y": [getattr(s, field) for s in result.steps],
            }
            for name, field in (("Recorded reward", "reward"), ("New reward", "new_reward"))
        ]
        plots.show_plot(charts.create_step_figure(traces, len(steps)), "rescore")
    with right:
        action = None
        if run.info and run.info.source == "rollscope" and not run.selection:
            arm, label = format_override("reward.function", reward), "Test it against a control →"
            action = with_link(
                tag("span.link", label), "experiments", mode="test", run=run.key, arms=arm
            )
        findings_list = tag("ul", [tag("li", line) for line in result.format_summary_lines()])
        elements.show_clickable(tag("", findings_list, tag("p", action)), "rescore-findings")
    if result.flips:
        _show_changed_rollouts(run, result)


def _show_changed_rollouts(run: CatalogEntry, result: RescoreResult) -> None:
    page_count = math.ceil(len(result.flips) / _PAGE_SIZE)
    page = min(query_params.get_integer("page") or 1, page_count)
    start = (page - 1) * _PAGE_SIZE
    rollouts = [
        Suspect(
            flip.step,
            flip.rollout_id,
            f"from {flip.reward:.3g} to {flip.new_reward:.3g}",
            None,
            flip.text or "",
            flip.answer,
        )
        for flip in result.flips[start : start + _PAGE_SIZE]
    ]
    position = f"{start + 1:,} to {start + len(rollouts):,} of {len(result.flips):,}"
    if (changed_count := result.raised + result.lowered) > len(result.flips):
        position += f", the largest of {changed_count:,} changes"
    elements.show_html(elements.build_heading("Rollouts whose reward changes", position))
    if page_count > 1:
        st.number_input("Page", 1, page_count, width=160, **query_params.bind_value("page", page))
    elements.show_clickable(top_rollouts.build_response_table(rollouts, run.key), "flips")


main()
