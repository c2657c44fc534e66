"""Runs a page of the app with Streamlit's AppTest, without a browser."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import streamlit as st
from streamlit.components.v2.component_manager import BidiComponentManager
from streamlit.testing.v1 import AppTest

from store.schema import validation
from workbench.server.launcher import APP


def clear_caches() -> None:
    """Clear the app's in-memory caches, as a restart does."""
    st.cache_resource.clear()
    validation._layouts.clear()


@contextmanager
def isolate_app(*directories: Path) -> Iterator[None]:
    """Point the app at `directories`, with empty memory and disk caches."""
    clear_caches()
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=cache),
        mock.patch.object(sys, "argv", ["app.py", *map(str, directories)]),
    ):
        yield


def visit_page(page: str, **params: Any) -> AppTest:
    app = AppTest.from_file(APP, default_timeout=600)
    app.switch_page(f"../pages/{page}.py")
    app.query_params.update({name: str(value) for name, value in params.items()})
    # A server discovers components once, whereas AppTest would on every visit.
    with mock.patch.object(BidiComponentManager, "discover_and_register_components"):
        app.run()
    if app.exception:
        error = app.exception[0]
        raise RuntimeError("\n".join([f"{page} {params}: {error.message}", *error.stack_trace]))
    return app


def get_markup(app: AppTest) -> str:
    """Return the page's markup as text."""
    page_elements: list[Any] = [*app.get("html"), *app.get("bidi_component")]
    return "\n".join(str(element.proto) for element in page_elements)
