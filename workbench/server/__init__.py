"""The Streamlit server process and its workspace directories."""
