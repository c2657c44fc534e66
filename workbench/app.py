"""The workbench: `streamlit run workbench/app.py [-- DIR ...]`.

Streamlit imports this file once to find the server, then runs it for each page view.
"""

from pathlib import Path

import streamlit as st

from workbench.ui import access, page_layout

if __name__ == "__main__":
    page_layout.show_page()
else:
    app = st.App(Path(__file__).absolute(), lifespan=access.run_server_lifespan)
