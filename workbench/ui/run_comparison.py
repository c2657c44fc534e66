"""Two runs side by side: where they diverge, and their responses to one prompt."""

import streamlit as st

from rollscope_core.formatting import printable
from store import Run
from store.catalog import CatalogEntry
from store.read.queries import Row
from workbench.analysis import comparison
from workbench.render.markup import Node, tag, with_link
from workbench.ui import data, elements, query_params

_MAX_RESPONSES = 8


def show_comparison(runs: dict[str, CatalogEntry], preferred: list[str]) -> None:
    """Show the comparison. The first two keys of `preferred` are the default pair."""
    defaults, pair = list(dict.fromkeys([*preferred, *runs])), []
    for column, name in zip(st.columns(2), ("first", "second"), strict=True):
        requested_key = data.resolve_run_key(
            query_params.get_text(name), {key: run.path for key, run in runs.items()}
        )
        key = requested_key or next(other for other in defaults if other not in pair)
        column.selectbox(
            f"{name.title()} run", list(runs), **query_params.bind_value(name, key, "prompt")
        )
        pair.append(key)
    divergence = comparison.find_first_difference(
        *(data.read_cached(runs[key], Run.signals) for key in pair)
    )
    text = "The runs have identical metrics at every common step."
    if divergence:
        text = (
            f"The runs diverge at step {divergence[0]}. Largest differences: "
            f"{', '.join(list(divergence[1])[:4])}."
        )
    elements.show_notice("info", text)
    last = min(run.info.last_step for key in pair if (run := runs[key]).info)
    responses = [
        data.read_cached(runs[key], comparison.read_latest_responses, last) for key in pair
    ]
    if not (common_prompts := [key for key in responses[0] if key in responses[1]]):
        elements.show_note("The runs have no prompt in common in their latest steps.")
        return
    titles = {key: printable(responses[0][key][0]["prompt"] or "")[-120:] for key in common_prompts}
    prompt = query_params.show_select("Prompt", "prompt", titles)
    for column, key, run_responses, side in zip(st.columns(2), pair, responses, "ab", strict=True):
        with column:
            rows = [_build_response_row(key, row) for row in run_responses[prompt][:_MAX_RESPONSES]]
            table = elements.build_table([">Step", "Response", ">Reward"], rows)
            elements.show_clickable(table, f"side-{side}")


def _build_response_row(run_key: str, row: Row) -> Node:
    cells = (
        tag("td.num", str(row["step"])),
        tag("td.text", printable(row["response"] or "")),
        elements.build_number_cell(row["reward"]),
    )
    link_params = {"step": row["step"], "rollout": row["rollout_id"], "split": row["split"]}
    return with_link(tag("tr", *cells), "trajectories", run=run_key, **link_params)
