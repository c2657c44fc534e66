"""Run reporting: signals, timings, environment, console and W&B."""
