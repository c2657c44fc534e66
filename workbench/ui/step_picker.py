"""A step slider with previous, next and playback controls."""

import math

import streamlit as st

from workbench.render.markup import tag
from workbench.ui import elements, plots, query_params

_PLAYING = "playing"
_FRAME_SECONDS = 1.5
_MAX_MENU_STEPS = 1000


def get_selected_step(steps: list[int], default: int | None = None, name: str = "step") -> int:
    """Return the step nearest to parameter `name`, else `default`, else the last step."""
    if (requested_step := query_params.get_integer(name)) is not None:
        return plots.find_nearest(steps, requested_step)
    return steps[-1] if default is None else default


def show_step_picker(steps: list[int], step: int, *resets: str, playable: bool = True) -> None:
    """Show the slider. Changing the step clears the query parameters in `resets`."""

    def show_arrow(label: str, icon: str, offset: int) -> None:
        index = steps.index(step) + offset
        exists = 0 <= index < len(steps)
        target = {"step": steps[index] if exists else step} | dict.fromkeys(resets)
        st.button(
            "",
            icon=f":material/{icon}:",
            help=label,
            key=f"step-{icon}",
            disabled=not exists,
            on_click=query_params.update_params,
            kwargs=target,
        )

    def handle_change(key: str) -> None:
        if (nearest_step := plots.find_nearest(steps, st.session_state[key])) != step:
            query_params.update_params(step=nearest_step, **dict.fromkeys(resets))

    show_arrow("Previous step", "chevron_left", -1)
    if len(steps) > 1:
        # While the page follows a run, each step gets a new slider. A browser that is one refresh
        # behind reports the previous value, which one slider would treat as user input.
        name = "step" if query_params.get_text("step") else f"step-{step}"
        key = query_params.bind_value(name, step)["key"]
        st.slider(
            "Step",
            steps[0],
            steps[-1],
            step=math.gcd(*(other - steps[0] for other in steps)),
            format="step %d",
            label_visibility="collapsed",
            key=key,
            on_change=handle_change,
            args=[key],
        )
    else:
        elements.show_html(tag("b", f"step {step}"))
    show_arrow("Next step", "chevron_right", 1)
    if playable and len(steps) > 1:
        _show_play_toggle(steps, step, dict.fromkeys(resets))


def select_menu_steps(steps: list[int], step: int) -> list[int]:
    """Return evenly spaced steps for a menu. The URL can still name any other step."""
    return sorted({*steps[:: -(-len(steps) // _MAX_MENU_STEPS)], step, steps[-1]})


def _show_play_toggle(steps: list[int], step: int, resets: dict[str, None]) -> None:
    def rewind_if_finished() -> None:
        if st.session_state[_PLAYING] and step == steps[-1]:
            query_params.update_params(step=steps[0], **resets)

    if step == steps[-1]:
        st.session_state[_PLAYING] = False
    if st.toggle("Play", key=_PLAYING, on_change=rewind_if_finished):
        _advance_step({"step": steps[steps.index(step) + 1], **resets}, [])


@st.fragment(run_every=_FRAME_SECONDS)
def _advance_step(target: dict[str, int | None], calls: list[None]) -> None:
    """Advance to `target` on the timer's call. The first call is part of the page render."""
    calls.append(None)
    if len(calls) > 1:
        query_params.update_params(**target)
        st.rerun()
