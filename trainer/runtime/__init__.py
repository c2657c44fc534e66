"""The runtime of a run: processes, state, timers, stop handling and the run log."""
