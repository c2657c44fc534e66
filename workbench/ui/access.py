"""Token authentication. No page is rendered before the browser provides the token."""

import contextlib
import hmac
import os
import time
from collections.abc import AsyncIterator

import streamlit as st

from trainer.web.addresses import is_loopback
from workbench.server import launcher
from workbench.server.launcher import TOKEN_VARIABLE, get_token_error
from workbench.ui import elements, query_params

_SIGNED_IN = "signed-in"
_RETRY_DELAY_SECONDS = 1.0


@contextlib.asynccontextmanager
async def run_server_lifespan(_: object) -> AsyncIterator[None]:
    """Generate the server token before Streamlit handles its first request."""
    url = launcher.build_root_url(st.get_option("server.address"), st.get_option("server.port"))
    url += st.get_option("server.baseUrlPath").strip("/")
    if st.get_option("server.sslCertFile"):
        url = url.replace("http", "https", 1)
    token = launcher.get_or_create_token()
    with launcher.announce_url(url, token, browser=not st.get_option("server.headless")):
        os.environ[TOKEN_VARIABLE] = token
        yield


def require_token() -> None:
    """Stop the page unless this browser has provided the token."""
    if not (token := os.environ.get(TOKEN_VARIABLE)):
        # Every server has a token. Streamlit's AppTest has neither a server nor a request.
        if not st.context.headers and is_loopback(st.get_option("server.address") or "localhost"):
            return
        elements.show_notice("failed", "This server has no token. Start it with: rollscope ui")
        st.stop()
    if problem := get_token_error():
        elements.show_notice("failed", problem)
        st.stop()
    if url_token := query_params.get_text("token"):
        # Remove the token from the URL, which users copy and share.
        query_params.update_params(token=None)
        if _is_equal(url_token, token):
            st.session_state[_SIGNED_IN] = _compute_proof()
    # A reload starts a new session, so the browser stores the proof for it.
    proof = (
        _compute_proof() if _is_equal(st.session_state.get(_SIGNED_IN), _compute_proof()) else None
    )
    elements.mount_script(
        "remember", "remember", {"pass": proof}, on_recalled_change=_restore_sign_in
    )
    if proof:
        return
    with st.columns(3)[1], st.form("sign-in"):
        hint = (
            "Open the URL that the server printed at startup, or enter the value of "
            f"{TOKEN_VARIABLE}."
        )
        elements.show_html(elements.build_heading("This workbench needs its token", hint))
        provided_token = st.text_input("Token", type="password", key="token", autocomplete="off")
        if st.form_submit_button("Sign in", type="primary"):
            if _is_equal(provided_token, token):
                st.session_state[_SIGNED_IN] = _compute_proof()
                st.rerun()
            time.sleep(_RETRY_DELAY_SECONDS)
            elements.show_notice("failed", "The token is incorrect.")
    st.stop()


def _restore_sign_in() -> None:
    if _is_equal(st.session_state["remember"].get("recalled"), _compute_proof()):
        st.session_state[_SIGNED_IN] = _compute_proof()


def _compute_proof() -> str | None:
    """Return an HMAC that proves knowledge of the token without revealing it."""
    token = os.environ.get(TOKEN_VARIABLE)
    return hmac.new(os.fsencode(token), b"workbench", "sha256").hexdigest() if token else None


def _is_equal(provided_token: object, expected: str | None) -> bool:
    if not (isinstance(provided_token, str) and expected):
        return False
    return hmac.compare_digest(
        *(text.encode(errors="replace") for text in (provided_token, expected))
    )
