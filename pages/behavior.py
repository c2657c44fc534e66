"""Response behaviors whose frequency changes, and how the reward treats them."""

import json

import streamlit as st

from diagnosis.findings import Suspect
from rollscope import InputError
from store.catalog import CatalogEntry
from trainer.config import require_train_extra
from workbench.analysis import behavior_view
from workbench.analysis.behavior_view import BehaviorSummary
from workbench.jobs import subcommands
from workbench.render import charts, top_rollouts
from workbench.render.formats import format_count
from workbench.render.markup import tag, with_link
from workbench.ui import data, elements, header, plots, query_params, slice_filter

_TRENDS = {1: "rises", -1: "falls", 0: "no significant change"}
_REWARD_EFFECTS = {
    1: "The reward favors it",
    -1: "The reward penalizes it",
    0: "No significant association with the reward",
}


def main() -> None:
    run, _ = header.open_run(live=False, filter_slices=True)
    count, summaries = header.read_once(
        run, "behaviours", lambda: data.read_cached(run, behavior_view.discover_behaviors)
    )
    if not count:
        text = "Import the run's rollout dumps with its log, or record the run."
        elements.show_empty_state("This run has no responses", text)
        return
    action = with_link(
        tag("span.link.push", "Rescore with another reward →"),
        "rescore",
        run=run.key,
        **slice_filter.get_link_params(run),
    )
    title = elements.build_heading("Response behaviors", f"from a sample of {count:,} responses")
    elements.show_clickable(tag(".line", title, action), "behaviour-title")
    left, right = st.columns(2)
    with left:
        pattern = query_params.show_text_input(
            "Track a regular expression", "pattern", placeholder=r"let me (re)?check"
        )
    with right:
        try:
            _show_similar_search(run)
        except InputError as error:
            elements.show_error(error)
    try:
        summaries = (
            [data.read_cached(run, behavior_view.track_pattern, pattern), *summaries]
            if pattern
            else summaries
        )
    except InputError as error:
        elements.show_notice("warning", str(error))
    if not summaries:
        elements.show_empty_state(
            "No behavior changed", "No behavior's frequency changed significantly."
        )
    for index, summary in enumerate(summaries):
        _show_behavior(run, summary, index)


def _show_behavior(run: CatalogEntry, summary: BehaviorSummary, index: int) -> None:
    behavior, advantage = summary.behavior, summary.behavior.advantage
    trend = f"{_TRENDS[behavior.direction]}: {behavior.before:.0%} to {behavior.after:.0%}"
    if behavior.direction:
        trend += f", from step {summary.onset}"
    reward_effect = "No group has responses both with and without it."
    if advantage.groups:
        difference = (
            f"{advantage.mean:+.2g} compared with other responses to the same prompt "
            f"({format_count(advantage.groups, 'group')})"
        )
        is_undecided_hack = summary.is_hack and not behavior.reward_direction
        label = (
            "Its association with the reward is uncertain"
            if is_undecided_hack
            else _REWARD_EFFECTS[behavior.reward_direction]
        )
        reward_effect = f"{label}: {difference}"
        reward_effect += (
            f", mostly from the reward component {summary.component}." if summary.component else "."
        )
    if summary.is_hack:
        reward_effect += " Diagnosis reports it as reward hacking."
    with st.container(border=True):
        elements.show_html(
            elements.build_heading(f"A response {behavior.name}", trend), tag("p", reward_effect)
        )
        left, right = st.columns([2, 3], gap="medium")
        with left:
            annotations = charts.Annotations(
                int(summary.fractions.index[-1]), first_step=summary.fractions.index[0]
            )
            figure = charts.plot_curve(summary.fractions, annotations).update_yaxes(
                tickformat=".0%", title_text="responses"
            )
            plots.show_plot(figure, "behaviour", str(index))
        with right:
            elements.show_clickable(
                top_rollouts.build_response_table(summary.examples, run.key), f"examples-{index}"
            )


def _show_similar_search(run: CatalogEntry) -> None:
    with (
        st.form("similar", border=False),
        st.container(horizontal=True, vertical_alignment="bottom"),
    ):
        query = st.text_input("Find responses similar to this text or rollout ID")
        is_submitted = st.form_submit_button("Find")
    if is_submitted and query.strip():
        query_params.get_view_state().pop("similar", None)
        require_train_extra("Finding similar responses")
        option = f"--rollout={query.strip()}" if query.strip().isdecimal() else f"--text={query}"
        with st.spinner("Embedding the responses", show_time=True):
            command = [
                *subcommands.ROLLSCOPE_ARGUMENTS,
                "similar",
                option,
                *subcommands.format_slice_options(run.selection),
                "--json",
                "--",
                str(run.path),
            ]
            query_params.get_view_state()["similar"] = json.loads(
                subcommands.run_json_command(command)
            )
    if matches := query_params.get_view_state().get("similar"):
        examples = [
            Suspect(r["step"], r["rollout_id"], f"similarity {r['similarity']:.2f}", text=r["text"])
            for r in matches
        ]
        elements.show_clickable(
            top_rollouts.build_response_table(examples, run.key), "similar-responses"
        )


main()
