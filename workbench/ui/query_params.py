"""View state in URL query parameters, so that every view has a link that restores it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import streamlit as st
from streamlit.runtime.scriptrunner import get_script_run_ctx

_PAGES = Path(__file__).resolve().parents[2] / "pages"
_PAGE_MODULES = {"behaviour": "behavior", "importing": "log_import"}
"""Module names of the pages whose URL path differs from them."""
_DESTINATION, _VIEW, _REFRESH, _REFRESHING = "destination", "view", "refresh", "refreshing"
_REBUILT = ("step", "tab", "page")
"""Widgets that Streamlit recreates when a run grows, and that must be set on each rerun."""


def get_page_file(name: str) -> Path:
    return _PAGES / f"{_PAGE_MODULES.get(name, name)}.py"


def get_text(name: str) -> str:
    return st.query_params.get(name, "")


def get_list(name: str) -> list[str]:
    return st.query_params.get_all(name)


def get_integer(name: str) -> int | None:
    value = get_text(name)
    return int(value) if value.isdecimal() and len(value) < 19 else None


def get_float(name: str) -> float | None:
    try:
        value = float(get_text(name))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def get_choice(name: str, options: Collection[str]) -> str:
    """Return parameter `name` if it is in `options`, else the first option."""
    return get_text(name) if get_text(name) in options else next(iter(options))


def update_params(**params: Any) -> None:
    """Set `params` as one history entry. None or an empty string removes a parameter."""
    before = {name: get_list(name) for name in st.query_params}
    after = dict(before)
    for name, value in params.items():
        if value is None or value in ("", []):
            after.pop(name, None)
        else:
            after[name] = value if isinstance(value, list) else [str(value)]
    if after != before:
        st.query_params.from_dict(after)


def bind_value(name: str, value: Any, *resets: str, typed: bool = False) -> dict[str, Any]:
    """Return widget arguments that show `value`, write changes to the URL and clear `resets`."""
    key = f"link-{name}"
    # On another page the same key is a new widget, which shows its default unless it is set.
    # Setting it erases pending input, so a refresh sets only values that differ.
    preserve_input = typed or (st.session_state.get(_REFRESHING) and name not in _REBUILT)
    if not preserve_input or key not in st.session_state or st.session_state[key] != value:
        st.session_state[key] = value
    return _build_widget_arguments(name, resets)


def bind_default(name: str, value: Any, *resets: str) -> dict[str, Any]:
    """Like `bind_value`, for a widget that also receives `value` as its default.

    A session value is sent to the browser once, and is lost if a rerun interrupts that. A default
    is sent on every rerun, and erases no typed text.
    """
    arguments = _build_widget_arguments(name, resets)
    if st.session_state.get(arguments["key"], value) != value:
        st.session_state[arguments["key"]] = value
    return arguments


def _build_widget_arguments(name: str, resets: Sequence[str]) -> dict[str, Any]:
    key = f"link-{name}"
    return {
        "key": key,
        "on_change": lambda: update_params(
            **{name: st.session_state[key]}, **dict.fromkeys(resets)
        ),
    }


def show_select(
    label: str,
    name: str,
    options: Mapping[str, str] | Sequence[str],
    *resets: str,
    **widget_options: Any,
) -> str:
    """Show a select box bound to parameter `name`. A mapping provides option titles."""
    title = options.__getitem__ if isinstance(options, Mapping) else str
    selected = get_choice(name, options)
    widget_options |= bind_default(name, selected, *resets) | {
        "index": list(options).index(selected)
    }
    st.selectbox(label, list(options), format_func=title, **widget_options)
    return selected


def show_segments(
    label: str, name: str, titles: Mapping[str, str], *resets: str, **widget_options: Any
) -> str:
    """Show a segmented control bound to parameter `name`, with its label hidden."""
    selected = get_choice(name, titles)
    widget_options |= bind_default(name, selected, *resets)
    widget_options |= {"default": selected, "required": True, "label_visibility": "collapsed"}
    st.segmented_control(label, list(titles), format_func=titles.__getitem__, **widget_options)
    return selected


def show_text_input(label: str, name: str, *resets: str, **widget_options: Any) -> str:
    st.text_input(label, **bind_value(name, get_text(name), *resets, typed=True), **widget_options)
    return get_text(name)


def show_search_box(label: str, name: str, *resets: str, placeholder: str, width: int) -> str:
    widget_options = {"icon": ":material/search:", "label_visibility": "collapsed"}
    return show_text_input(
        label, name, *resets, placeholder=placeholder, width=width, **widget_options
    )


def navigate_to(page: str, **params: Any) -> None:
    """Request navigation from a callback. `apply_navigation` opens `page` on the next rerun."""
    st.session_state[_DESTINATION] = page, params


def refresh_page() -> NoReturn:
    """Rerun the page with new data, and preserve its widget values."""
    st.session_state[_REFRESH] = True
    st.rerun()


def get_view_state() -> dict[str, Any]:
    """Return state that is not in the URL, and lasts until another page or run is opened."""
    page, run, state = st.session_state[_VIEW]
    if run != get_text("run"):
        state = {}
        st.session_state[_VIEW] = page, get_text("run"), state
    return state


def create_timed_fragment(
    function: Callable[..., None], seconds: float | None
) -> Callable[..., None]:
    """Return `function` as a fragment of this page that reruns every `seconds`."""

    def run_fragment(*arguments: Any) -> None:
        if _DESTINATION in st.session_state:  # A click in a fragment reruns only that fragment.
            st.rerun()
        function(*arguments)

    run_fragment.__qualname__ = (
        f"{function.__qualname__} on {st.session_state.get(_VIEW, [None])[0]}"
    )
    return st.fragment(run_fragment, run_every=seconds)


def apply_navigation(current_page: str) -> None:
    """Apply a pending navigation. Call it before the page is rendered."""
    st.session_state[_REFRESHING] = st.session_state.pop(_REFRESH, False)
    if st.session_state.get(_VIEW, [None])[0] != current_page:
        st.session_state[_VIEW] = current_page, get_text("run"), {}
    if destination := st.session_state.pop(_DESTINATION, None):
        page, params = destination
        url_params = {
            name: value if isinstance(value, list) else str(value)
            for name, value in params.items()
            if value not in (None, "")
        }
        # A timer of the old page may fire during the switch. Streamlit would then go back to that
        # page to run its fragment, and leave the new one blank.
        if context := get_script_run_ctx():
            context.fragment_storage.clear()
        st.switch_page(get_page_file(page), query_params=url_params)
