"""Self-contained reports of a run and its diagnosis."""
