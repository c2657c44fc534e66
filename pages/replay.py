"""Replay one update, to see which rollouts and tokens produced its gradient."""

import streamlit as st

from store import Run, replays
from store.catalog import CatalogEntry
from store.replays import Replay, ReplayableUpdate
from trainer.config import require_train_extra
from workbench.jobs import replay_job
from workbench.jobs.backends import get_backend
from workbench.render.formats import format_number
from workbench.ui import data, elements, gradient_attribution, header, query_params
from workbench.ui.job_forms import confirm_trust
from workbench.ui.step_picker import get_selected_step, show_step_picker


def main() -> None:
    run, info = header.open_run()
    norms = data.read_cached(run, replays.read_max_grad_norms)
    if not (info.forkable and norms):
        text = "A replay needs the updates recorded by the built-in trainer or by rollscope record."
        elements.show_empty_state("Nothing to replay", text)
        return
    require_train_extra("Replay")
    saved_spikes = replays.list_spikes(run.path)
    step = saved_spikes[0].step if saved_spikes else max(norms, key=norms.__getitem__)
    step = get_selected_step(list(norms), step)
    updates = {
        f"{u.model}-{u.update_index}": u for u in data.read_cached(run, replays.list_updates, step)
    }
    largest = max(updates, key=lambda name: updates[name].sortable_norm)
    titles = {name: _format_update(updates[name], saved_spikes) for name in [largest, *updates]}
    with elements.create_row():
        show_step_picker(list(norms), step, "update", "without", playable=False)
        widget_options = {"label_visibility": "collapsed", "width": 330}
        name = query_params.show_select("Update", "update", titles, "without", **widget_options)
    update = updates[name]
    first_replayable_step = data.read_cached(run, replays.find_first_replayable_step)
    if update not in saved_spikes and (
        first_replayable_step is None or step < first_replayable_step
    ):
        _show_unavailable(
            step, first_replayable_step if first_replayable_step in norms else None, saved_spikes
        )
        return
    without = [
        int(text)
        for text in query_params.get_list("without")
        if text in map(str, update.rollout_ids)
    ]
    if result := _get_or_run_replay(run, update, without, update in saved_spikes):
        gradient_attribution.show_attribution(
            result, run.key, data.read_cached(run, _read_stopped_rollout_ids, step)
        )


def _show_unavailable(
    step: int, first_replayable_step: int | None, saved_spikes: list[ReplayableUpdate]
) -> None:
    earlier_steps = sorted(
        {
            spike.step
            for spike in saved_spikes
            if first_replayable_step is None or spike.step < first_replayable_step
        }
    )
    alternatives = [
        f"the gradient spike saved at step {spike_step}" for spike_step in earlier_steps
    ]
    alternatives += [f"step {first_replayable_step} and later"] if first_replayable_step else []
    choice = (
        f"You can replay {', or '.join(alternatives)}."
        if alternatives
        else "No other step can be replayed either."
    )
    reason = "No earlier checkpoint remains, and no spike snapshot was saved for this update."
    elements.show_empty_state(f"Step {step} cannot be replayed", f"{reason} {choice}")


def _read_stopped_rollout_ids(run: Run, step: int) -> set[int]:
    rows = run.rows("SELECT rollout_id FROM turns WHERE step = ? AND outcome = 'stop'", [step])
    return {row["rollout_id"] for row in rows}


def _format_update(update: ReplayableUpdate, saved_spikes: list[ReplayableUpdate]) -> str:
    label = (
        f"{update.model} update {update.update_index}, grad norm {format_number(update.grad_norm)}"
    )
    return f"{label}, snapshot saved" if update in saved_spikes else label


def _get_or_run_replay(
    run: CatalogEntry, update: ReplayableUpdate, without: list[int], has_snapshot: bool
) -> Replay | None:
    cached_replays = _get_replay_cache(str(run.path), repr(update))
    if tuple(without) in cached_replays:
        return cached_replays[tuple(without)]
    # Opening a link starts no process. After the first requested replay, its variants run
    # automatically.
    weights_description, code = get_backend(Run(run.path)).preview_replay(update, has_snapshot)
    ready = confirm_trust(code)
    is_requested = cached_replays or st.button(
        "Replay this update", "replay", type="primary", disabled=not ready
    )
    if not (is_requested and ready):
        text = (
            f"The replay loads the run's model and starts from {weights_description}. "
            "It attributes the gradient to each rollout and token, and recomputes it "
            "without the top contributing rollouts."
        )
        elements.show_empty_state(f"Step {update.step} has not been replayed", text)
        return None
    status = st.empty()
    with st.spinner("Replaying", show_time=True):
        cached_replays[tuple(without)] = replay_job.run_replay(
            Run(run.path), update, without, status.text, True
        )
    return st.rerun()


@st.cache_resource(max_entries=32, show_spinner=False)
def _get_replay_cache(path: str, update: str) -> dict[tuple[int, ...], Replay]:
    """Return the cache of this update's replays, keyed by the excluded rollout ids."""
    return {}


main()
