"""Multi-turn question answering with a search tool."""
