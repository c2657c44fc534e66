"""Measurements behind the figures in docs/benchmarks.md. Run them with `python -m`."""
