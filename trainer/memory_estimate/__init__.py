"""Estimation of a run's memory use per GPU, before launch."""
