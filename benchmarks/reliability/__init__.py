"""Fault-injection trials on real training runs of the tiny test model."""
