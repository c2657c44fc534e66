"""The frame of every page: navigation, authentication and error display."""

from pathlib import Path

import streamlit as st
from streamlit import config

from rollscope import InputError
from workbench.ui import access, elements, query_params

_ASSETS = Path(__file__).parent
_PAGES = {
    "": {
        "runs": "Runs",
        "overview": "Overview",
        "diagnosis": "Diagnosis",
        "slices": "Slices",
        "trajectories": "Trajectories",
    },
    "Analyze": {
        "prompts": "Prompts",
        "behaviour": "Behavior",
        "timing": "Timing",
        "replay": "Replay",
        "rescore": "Rescore",
        "sql": "SQL",
    },
    "Test a fix": {"experiments": "Experiments", "compare": "Compare"},
    "Add a run": {"launch": "Launch", "importing": "Import"},
}
"""Page titles by menu and URL path. The pages of the unnamed menu are direct links."""


def show_page() -> None:
    # `bind_default` sets a widget that also has a default when the URL changes.
    config.set_option("global.disableWidgetStateDuplicationWarning", True)
    # The browser would fetch a `:material/` page icon from Google.
    st.set_page_config(page_icon=_ASSETS / "icon.svg", layout="wide")
    st.logo(str(_ASSETS / "logo.svg"), size="large")
    st.html(_ASSETS / "style.css")
    menus = {
        menu: [
            st.Page(
                query_params.get_page_file(path), title=title, url_path=path, default=path == "runs"
            )
            for path, title in titles.items()
        ]
        for menu, titles in _PAGES.items()
    }
    page = st.navigation(menus, position="top")
    st.set_page_config(page_title=f"{page.title} · Rollscope")
    elements.mount_script("history")
    access.require_token()
    query_params.apply_navigation(page.title)
    elements.mount_script("downloads")
    try:
        page.run()
    except InputError as error:
        elements.show_error(error)
